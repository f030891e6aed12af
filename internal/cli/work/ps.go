package work

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const membersInPs = 6

func psCommand() *cobra.Command {
	var opts client.WorkOptions
	cmd := cli.WorkCommand("ps", "List work, and where it runs", func(ctx context.Context, s *cli.Session) error {
		work, err := s.Work(ctx, opts)
		if err != nil {
			return err
		}
		if len(work) == 0 && !s.JSON {
			s.Remark("nothing is running in this keyspace; start something with `sublet run -- COMMAND`, " +
				"or see other keyspaces and what has ended with --all")
			return nil
		}
		return s.Result(cli.JSONList(work), func(out *cli.Page) {
			rows := cli.Heading("KEYSPACE|NAME|KIND|STATE|RUNNING|WHERE|PROGRESS")
			for _, w := range work {
				running, where := whereabouts(w.GetPlacements())
				if s := w.GetSummary(); s != nil {
					running = fmt.Sprintf("%d/%d", s.GetRunning(), s.GetTotal())
				}
				rows = append(rows, []string{
					w.GetKeyspace(), w.GetName(), w.GetKind(), stateOf(w), running, where, words.Progress(w.GetSummary()),
				})
			}
			if !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[len(row)-1] != "" }) {
				rows = cli.Map(rows, func(row []string) []string { return row[:len(row)-1] })
			}
			if !opts.All {
				rows = cli.Map(rows, func(row []string) []string { return row[1:] })
			}
			out.Table("", rows...)
		})
	})
	cmd.Flags().BoolVarP(&opts.All, "all", "a", false,
		"include tasks that have ended, and every keyspace that you may see")
	return cmd
}

// stateOf adds the stage of a task of which nothing runs.
func stateOf(w *pb.WorkView) string {
	if s := w.GetSummary(); s.GetQueueStage() != "" && s.GetRunning() == 0 {
		return s.GetWords() + " (" + s.GetQueueStage() + ")"
	}
	return cmp.Or(w.GetSummary().GetWords(), w.GetState())
}

func whereabouts(placements []*pb.PlacementView) (running, where string) {
	var count int
	var places []string
	for _, p := range placements {
		if p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING {
			count++
		}
		place := p.GetMember()
		if len(p.GetPorts()) > 0 {
			place += ":" + cli.Number(p.GetPorts()[0])
		}
		if len(p.GetGpus()) > 0 {
			place += " GPU " + strings.Join(cli.Map(p.GetGpus(), cli.Number), "+")
		}
		if p.GetState() == pb.PlacementState_PLACEMENT_STATE_PARKED {
			place += " (parked)"
		}
		if p.GetMove() != "" {
			place += " (moving)"
		}
		if place != "" && !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	if len(places) > membersInPs {
		places = append(places[:membersInPs], fmt.Sprintf("and %d more", len(places)-membersInPs))
	}
	return fmt.Sprintf("%d/%d", count, len(placements)), strings.Join(places, ", ")
}
