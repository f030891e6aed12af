package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// GuestsCommand lists who has run on this machine.
func GuestsCommand(find FindDesks) *cobra.Command {
	var since string
	cmd := ownerCommand("guests [MEMBER]", "List who runs on this machine, and who has", find, func(ctx context.Context, v *visit) error {
		back, err := units.ParseDuration(since)
		if err != nil {
			return Usage("--since: %v", err)
		}
		req := &pb.OwnerRequest{Order: &pb.OwnerRequest_GuestsSince{GuestsSince: timestamppb.New(time.Now().Add(-back))}}
		loans, err := v.ask(ctx, func(int) *pb.OwnerRequest { return req })
		return v.report(loans, err, func(out *page) {
			for _, loan := range loans {
				out.line("%s", standingLine(loan))
				if len(loan.GetGuests()) > 0 {
					out.table("  ", append(heading("USER|KEYSPACE|NAME|RUNS|GPUS|STARTED|ENDED|TIME|STATE"), mapped(loan.GetGuests(), stayRow)...)...)
				} else {
					out.line("  no guests on record in the last %s", units.Duration(back))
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
		name += "/" + number(s.GetIndex())
	}
	if s.GetEnded() != nil {
		ended = clock(s.GetEnded())
	}
	states := slices.Sorted(maps.Keys(s.GetStates()))
	if len(states) > 1 {
		states = mapped(states, func(state string) string { return fmt.Sprint(s.GetStates()[state], " ", state) })
	}
	return []string{
		s.GetUser(), s.GetKeyspace(), name, number(s.GetRuns()), gpuList(s.GetGpus()), clock(s.GetStarted()), ended,
		units.Seconds(s.GetTime().AsDuration()), strings.Join(states, ", "),
	}
}
