package owner

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func guestsCommand(find FindMembers) *cobra.Command {
	var since string
	cmd := ownerCommand("guests [MEMBER]", "List who runs on this machine, and who has", find,
		func(ctx context.Context, v *invocation) error {
			back, err := units.ParseDuration(since)
			if err != nil {
				return cli.Usage("--since: %v", err)
			}
			req := &pb.OwnerRequest{Order: &pb.OwnerRequest_GuestsSince{GuestsSince: timestamppb.New(time.Now().Add(-back))}}
			loans, err := v.ask(ctx, func(int) *pb.OwnerRequest { return req })
			return v.report(loans, err, func(out *cli.Page) {
				for _, loan := range loans {
					out.Line("%s", standingLine(loan))
					if len(loan.GetGuests()) > 0 {
						out.Table("  ", append(cli.Heading("USER|KEYSPACE|NAME|RUNS|GPUS|STARTED|ENDED|TIME|STATE"),
							cli.Map(loan.GetGuests(), stayRow)...)...)
					} else {
						out.Line("  no guests on record in the last %s", units.Duration(back))
					}
				}
			})
		})
	cmd.Flags().StringVar(&since, "since", "7d", "how far back to look, as a `DURATION`; 0 shows only those here now")
	return cmd
}

func stayRow(s *pb.Stay) []string {
	name, ended := s.GetName(), ""
	if s.GetIndex() > 0 {
		name += "/" + cli.Number(s.GetIndex())
	}
	if s.GetEnded() != nil {
		ended = cli.Clock(s.GetEnded())
	}
	states := slices.Sorted(maps.Keys(s.GetStates()))
	if len(states) > 1 {
		states = cli.Map(states, func(state string) string { return fmt.Sprint(s.GetStates()[state], " ", state) })
	}
	return []string{
		s.GetUser(), s.GetKeyspace(), name, cli.Number(s.GetRuns()), gpuList(s.GetGpus()), cli.Clock(s.GetStarted()), ended,
		units.Seconds(s.GetTime().AsDuration()), strings.Join(states, ", "),
	}
}
