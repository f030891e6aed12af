package work

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/placement"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What is particular to the ranks of a task, which come to an end and are started by the queue.

// Regroup has the ranks that have succeeded wait with one that has to start again, since it cannot run without them.
// A group's success is therefore on record only once all its ranks have succeeded. Each starts from the files that it
// had left, which its result hands on as for a retry.
func (s *Tasks) Regroup(t *pb.Task) *pb.Task {
	ranks := t.GetSubtasks()
	if !t.GetWork().GetLockstep() || len(ranks.GetPending()) == 0 || len(ranks.GetFailed())+len(ranks.GetCanceled()) > 0 {
		return t
	}
	// Otherwise ranks that took turns to fail would never use up their retries.
	var spent uint32
	for _, p := range s.Doc.Ranks(t.GetWork()) {
		spent = max(spent, p.GetFailures())
	}
	for index := range fleet.In(ranks, fleet.SubSucceed).All() {
		p, result := s.records.NewSubtask(t, index), &pb.Result{Index: index}
		proto.Merge(result, s.Doc.Results.Of(t, index))
		p.Attempt, p.Failures, p.Consumed = result.GetAttempt(), spent, result.GetConsumed()
		result.State = fleet.SubRunning
		s.Doc.Results.Set(t, index, result)
		s.placements.Add(p)
		s.EmitFor(p, "requeued", "had succeeded, and is queued again, since its group starts only whole")
	}
	return s.records.ShiftAll(t, fleet.SubSucceed, fleet.SubPending)
}

// dropRestarts lets go of the files that a group's ranks have kept in case they had to start again.
func (s *Tasks) dropRestarts(t *pb.Task) {
	if !t.GetWork().GetLockstep() {
		return
	}
	for index := range t.GetWork().GetReplicas() {
		if result := proto.CloneOf(s.Doc.Results.Of(t, index)); result.GetResume() != "" {
			result.Resume = ""
			s.Doc.Results.Set(t, index, result)
		}
	}
}

// tendRank deals with whatever would start one rank again by itself. It reports whether it has.
func (s *Subtasks) tendRank(t *pb.Task, p *pb.Placement, r liveness.Report) bool {
	work, outcome := t.GetWork(), r.GetOutcome()
	switch {
	case p.GetMember() == "" || fleet.Retired(p) || fleet.Halting(t) || p.GetHalt() == pb.Halt_HALT_CANCELLED ||
		p.GetHalt() == pb.Halt_HALT_PAUSED:
		return false
	case s.Doc.Forming(work):
		return true
	case !s.Doc.Up(p.GetMember()) || !r.Ended() || outcome.GetSucceeded() || outcome.GetUnstarted() && fleet.Started(p):
		return false
	case !fleet.Started(p):
		// Ranks crash when their peers stop, which is no failure of theirs.
		s.watch(t, s.placements.Observe(p))
		return true
	}
	why := fmt.Sprintf("rank %d on %s %s", p.GetIndex(), p.GetMember(), commit.Clip(r.GetDetail()))
	if outcome != nil && !r.GetInterrupted() {
		switch excuse, known := s.excuse(t, p); {
		case !known:
			s.Agenda.Revisit(p)
			return true
		case excuse != "":
			why = excuse
		case p.GetFailures() >= t.GetRetries():
			return false
		default:
			p = s.placements.SpendRetry(p, false)
			s.placements.Backoff.Reset(fleet.TaskID(t), placement.RestartDelay(p.GetFailures()))
		}
	}
	// The port at which the ranks were to meet was taken, and the next may be so too.
	if outcome == nil && r.GetEnd() == pb.End_END_UNSTARTED {
		s.placements.Backoff.Reset(fleet.TaskID(t), placement.RestartDelay(p.GetAttempt()))
	}
	if r.GetLost() && s.placements.LoseDirectory(p).GetReseeds() > maxReseeds {
		return false
	}
	s.groups.disband(work, why, "")
	return true
}

// excuse says what else may have made a rank fail.
// That is known only once every other rank's member has been heard from since, or is down.
func (s *Subtasks) excuse(t *pb.Task, failed *pb.Placement) (why string, known bool) {
	sinceFailure := -s.placements.Backoff.Start(fleet.PlacementID(failed), 0)
	known = true
	for _, p := range s.Doc.Ranks(t.GetWork()) {
		switch r := s.members.ReportOf(p); {
		case p.GetIndex() == failed.GetIndex():
		case !s.Doc.Up(p.GetMember()):
			return p.GetMember() + " is down", true
		case r.GetYield() != nil || r.GetInterrupted():
			return fmt.Sprintf("rank %d was interrupted on %s", p.GetIndex(), p.GetMember()), true
		case s.members.Silence(p.GetMember()) >= sinceFailure:
			known = false
		}
	}
	return "", known
}
