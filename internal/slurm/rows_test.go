package slurm

import (
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAJobEndsOnlyOnceItsFilesAreBack(t *testing.T) {
	work := &pb.WorkDetail{
		Name: "slurm-7", Recipe: &pb.Recipe{Meta: `{"Logs": {"Array": true}}`},
		Task: &pb.Task{Subtasks: &pb.Subtasks{
			Succeed: fleet.Span(0, 2), Failed: fleet.One(2), Running: fleet.Span(3, 6), Paused: fleet.One(6),
			Pending: fleet.Span(7, 9),
		}},
		Placements: []*pb.PlacementView{
			{Index: 3, Member: "m1", State: pb.PlacementState_PLACEMENT_STATE_PARKED},
			{Index: 4, Member: "m1", State: pb.PlacementState_PLACEMENT_STATE_LOST},
			{Index: 5, Member: "m1", State: pb.PlacementState_PLACEMENT_STATE_STOPPED, Move: "mv1"},
		},
	}
	results := []*pb.Result{{Index: 2, Member: "m1", ExitCode: 124, Detail: "ran out of its time of 1m"}}
	rows := rowsOf(work, results, everyIndex, fleet.Span(1, 3))
	got := strings.Join(cli.Map(rows, func(r row) string { return r.id() + " " + shortStates[r.state] }), ", ")
	if want := "7_0 R, 7_1 CD, 7_2 TO, 7_3 R, 7_4 R, 7_5 R, 7_[6-8] PD"; got != want {
		t.Errorf("got %s", got)
	}
}
