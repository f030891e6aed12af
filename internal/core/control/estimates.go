package control

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// estimateNotes says when a task that waits for room is likely to get some, if that can be foreseen.
func (s *State) estimateNotes(t *pb.Task) []string {
	at := s.estimatedStart(t)
	wait := at.AsTime().Sub(s.now.Wall)
	// Of one that there seems to be room for, the other notes say what holds it.
	if at == nil || wait < time.Second {
		return nil
	}
	if wait = wait.Round(time.Second); wait > 2*time.Minute {
		wait = wait.Round(time.Minute)
	}
	return []string{"it is expected to start in about " + units.Duration(wait)}
}

func (s *State) estimatedStart(t *pb.Task) *timestamppb.Timestamp {
	// What had to stop is not in the queue, and goes to the first room there is.
	if replicas := s.doc.Replicas(fleet.TaskID(t)); s.stranded(t) > 0 {
		unit := fleet.Unit{replicas[slices.IndexFunc(replicas, isStranded)]}
		if s.doc.Rooted(unit) != "" {
			return nil
		}
		demand := s.view.Demand(unit)
		return forecast{s, map[string][]span{}}.bookOn(s.planner.Promising(demand), demand, ranksOf(t), 0)
	}
	if s.shownStage(t, s.running()) != string(queue.Sched) {
		return nil
	}
	for _, row := range s.Queue(s.doc.Rights(fleet.Admin)).GetTasks() {
		if row.GetKeyspace() == t.GetWork().GetKeyspace() && row.GetName() == t.GetWork().GetName() {
			return row.GetEstimatedStart()
		}
	}
	return nil
}
