package owner

import (
	"cmp"
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/lending"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func lendCommand(find FindMembers) *cobra.Command {
	var cmd *cobra.Command
	cmd = ownerCommand("lend [MEMBER]", "Lend this machine again, or change its terms", find,
		func(ctx context.Context, v *invocation) error {
			if strings.Contains(v.member, ":") {
				return cli.Usage("%.80s is no member's name; for hours, write --hours 19:00-08:00", v.member)
			}
			change := &pb.LendingChange{Terms: &pb.Lending{}}
			for _, term := range lending.Terms {
				if flag := cmd.Flags().Lookup(term.Name); flag.Changed {
					if err := term.Change(change, flag.Value.String()); err != nil {
						return cli.Usage("--%s: %v (--%s '' clears it)", term.Name, err, term.Name)
					}
				}
			}
			loans, err := v.ask(ctx, func(int) *pb.OwnerRequest {
				return &pb.OwnerRequest{Order: &pb.OwnerRequest_Lend{Lend: change}}
			})
			return v.report(loans, err, func(out *cli.Page) {
				for _, loan := range loans {
					out.Line("%s", standingLine(loan))
					out.Table("  ", cli.Map(lending.Terms, func(t lending.Term) []string {
						return []string{t.Name, cmp.Or(t.Text(loan.GetTerms()), t.Unset)}
					})...)
				}
			})
		})
	cmd.Long = "With no flags, end every eviction, and every reclaim that has begun. " +
		"With flags, change those terms, and leave the rest as it is. " +
		"Either way, print the terms. A flag given as '' clears its term."
	for _, term := range lending.Terms {
		cmd.Flags().String(term.Name, "", term.Help)
	}
	return cmd
}
