//go:build linux

package agent

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestTimeLimitHoldsWhileASnapshotWaitsForTheStore(t *testing.T) {
	r := newRig(t)
	r.serveSpec(&pb.Spec{
		Id: "spec", User: "ann", Keyspace: "ann", Command: []string{"sleep", "600"}, Stop: &pb.Stop{Signal: "TERM"},
		Migrate: pb.Migrate_MIGRATE_STATE, SnapshotEvery: durationpb.New(time.Millisecond),
		Batch: &pb.Batch{Stage: fleet.WorkStage, Time: durationpb.New(4 * time.Second)},
	})
	assignment := &pb.Assignment{Mark: &pb.Mark{Incarnation: "x", Epoch: 1, Version: 1}, Orders: []*pb.Order{{
		Directory: &pb.Directory{Name: "d"}, Goal: pb.Goal_GOAL_RUN, Keyspace: "ann", Name: "task", Attempt: 1, Spec: "spec",
		Subtask:  true,
		Snapshot: content.Sum(nil).String(),
	}}}
	r.startAgent()
	var outcome *pb.Outcome
	r.await("the subtask to run out of time", func() bool {
		beat, answer := r.nextBeat()
		answer(assignment)
		for _, report := range beat.GetReports() {
			outcome = report.GetOutcome()
		}
		return outcome != nil
	})
	if outcome.GetExitCode() != reconcile.ExitOverdue {
		t.Errorf("it ended with %v", outcome)
	}
}
