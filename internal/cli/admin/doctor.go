package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/doctor"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func doctorCommand(release string, local func(context.Context) []*pb.Finding) *cobra.Command {
	cmd := cli.Command("doctor [MEMBER]",
		"Check the bus, the services and each member, and name the fix for what is wrong", nil)
	cmd.Long = cmd.Short + ".\n\nIt exits 1 if a check fails, but not for a warning. " +
		"On a member where nobody has logged in, it checks that member. " +
		"On a member with systemd, it also keeps one core busy for a second, to measure what a guest takes from your session."
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		checkup, err := examine(cmd, client.DoctorOptions{Member: strings.Join(args, ""), Release: release})
		if err != nil {
			return err
		}
		checkup.Findings = append(checkup.Findings, local(cmd.Context())...)
		failed := 0
		rows := cli.Heading("WHERE|CHECK|RESULT|DETAIL")
		for _, f := range checkup.GetFindings() {
			rows = append(rows, []string{
				cmp.Or(f.GetMember(), "fleet"), f.GetCheck(), fleet.Word(f.GetVerdict()), f.GetDetail(),
			})
			if f.GetFix() != "" {
				rows = append(rows, []string{" ", " ", " ", "fix: " + f.GetFix()})
			}
			if f.GetVerdict() == pb.Verdict_VERDICT_FAIL {
				failed++
			}
		}
		err = cli.PrinterOf(cmd).Result(cli.JSONList(checkup.GetFindings()), func(out *cli.Page) { out.Table("", rows...) })
		if err == nil && failed > 0 {
			return fmt.Errorf("%s failed", units.Count(failed, "check"))
		}
		return err
	}
	return cmd
}

func examine(cmd *cobra.Command, opts client.DoctorOptions) (*pb.Checkup, error) {
	c, err := client.Connect(client.Options{})
	if members := client.Joined(""); errors.Is(err, client.ErrNoLogin) && len(members) > 0 {
		opts.Member = cmp.Or(opts.Member, members[0])
		c, err = client.Connect(client.Options{Member: members[0]})
	}
	if errors.Is(err, client.ErrNoFleet) || errors.Is(err, client.ErrRevoked) {
		detail, fix, _ := strings.Cut(err.Error(), "; ")
		return &pb.Checkup{Findings: []*pb.Finding{doctor.Fail("bus", detail, fix)}}, nil
	}
	if err != nil {
		return nil, err
	}
	defer c.Close()
	return c.Doctor(cmd.Context(), opts)
}
