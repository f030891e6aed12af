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
			loans, err := v.guestsSince(ctx, time.Now().Add(-back))
			return v.report(loans, err, func(out *cli.Page) {
				for _, loan := range loans {
					out.Line("%s", standingLine(loan))
					if len(loan.GetGuests()) > 0 {
						out.Table("  ", append(cli.Heading("USER|KEYSPACE|NAME|RUNS|GPUS|STARTED|ENDED|TIME|STATE|USES|COMMAND"),
							cli.Map(loan.GetGuests(), stayRow)...)...)
					} else {
						out.Line("  no guests on record in the last %s", units.Duration(back))
					}
					describeCards(out, loan)
				}
			})
		})
	cmd.Long = cmd.Short + ". It also lists your own processes that keep a GPU from being lent, " +
		"and each time that one of them was held while guests left a GPU."
	cmd.Flags().StringVar(&since, "since", "7d", "how far back to look, as a `DURATION`; 0 shows only those here now")
	return cmd
}

func (v *invocation) guestsSince(ctx context.Context, since time.Time) ([]*pb.Loan, error) {
	req := &pb.OwnerRequest{Order: &pb.OwnerRequest_GuestsSince{GuestsSince: timestamppb.New(since)}}
	return v.ask(ctx, func(int) *pb.OwnerRequest { return req })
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
		units.Seconds(s.GetTime().AsDuration()), strings.Join(states, ", "), useText(s), s.GetCommand(),
	}
}

func useText(s *pb.Stay) string {
	use := s.GetUse()
	if use == nil {
		return ""
	}
	text := fmt.Sprintf("%.1f cores, %s", use.GetCores(), units.Size(use.GetMemoryBytes()))
	if len(s.GetGpus()) > 0 {
		text += fmt.Sprintf("; GPU %s, %s", cli.Percent(use.GetGpus()), units.Size(use.GetGpuMemoryBytes()))
	}
	return text
}

// describeCards shows which of the owner's processes keep GPUs from being lent, and which had to wait for one.
func describeCards(out *cli.Page, loan *pb.Loan) {
	for _, note := range loan.GetGpuNotes() {
		out.Line("  %s", note)
	}
	if processes := loan.GetGpuProcesses(); len(processes) > 0 {
		out.Line("")
		out.Table("  ", append(cli.Heading("ON GPU|PID|COMMAND|MEMORY|AGE|LAST ACTIVE|EFFECT"),
			cli.Map(processes, processRow)...)...)
	}
	if held := loan.GetHeld(); len(held) > 0 {
		out.Line("")
		out.Table("  ", append(cli.Heading("HELD FOR GPU|PID|COMMAND|AT|TIME|OUTCOME"), cli.Map(held, heldRow)...)...)
	}
}

func processRow(p *pb.GpuProcess) []string {
	size, age, effect := "unknown", "", "the GPU is not lent"
	if p.GetMemoryBytes() > 0 {
		size = units.Size(p.GetMemoryBytes())
	}
	if p.GetStarted() != nil {
		age = units.Seconds(time.Since(p.GetStarted().AsTime()))
	}
	if p.GetIdle() {
		effect = "idle, so the GPU's free memory may be lent"
	}
	return []string{
		cli.Number(p.GetGpu()), cli.Number(p.GetPid()), p.GetCommand(), size, age, cli.Clock(p.GetLastActive()), effect,
	}
}

func heldRow(p *pb.HeldProcess) []string {
	return []string{
		gpuList(p.GetGpus()), cli.Number(p.GetPid()), p.GetCommand(), cli.Clock(p.GetStarted()),
		units.Duration(p.GetTime().AsDuration()), p.GetOutcome(),
	}
}

// tellOfParked is for an owner who has sent guests away, and would otherwise wonder at their processes.
func (v *invocation) tellOfParked(ctx context.Context) {
	if ctx.Err() != nil {
		return
	}
	loans, _ := v.guestsSince(ctx, time.Now()) // The order itself has been answered.
	for _, loan := range loans {
		parked := 0
		for _, stay := range loan.GetGuests() {
			parked += int(stay.GetStates()["parked"])
		}
		if parked > 0 {
			v.Remark("%s still has %s, frozen until another member has room; `sublet guests` says whose",
				loan.GetMember(), units.Count(parked, "guest"))
		}
	}
}
