package control

import (
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What is particular to the ranks of a task, which come to an end and are started by the queue.

const notWhole = ", and another rank has ended, so the group cannot start again"

// taskRanks returns a placement for every rank of a task, making up those that have none yet.
func (s *State) taskRanks(t *pb.Task) []*pb.Placement {
	ranks := make([]*pb.Placement, t.GetWork().GetReplicas())
	for i := range uint32(len(ranks)) {
		if ranks[i] = s.doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), i)); ranks[i] == nil {
			ranks[i] = s.newSubtask(t, i)
		}
	}
	return ranks
}

// tendRank deals with whatever would start one rank again by itself. It reports whether it has.
func (s *State) tendRank(t *pb.Task, p *pb.Placement, r report) bool {
	work, outcome, over := t.GetWork(), r.GetOutcome(), len(t.GetSubtasks().GetSucceed()) > 0
	switch {
	case p.GetMember() == "" && over && fleet.In(t.GetSubtasks(), fleet.SubPending).Has(p.GetIndex()) && !work.GetDeleting():
		s.conclude(s.shift(t, fleet.One(p.GetIndex()), fleet.SubPending, fleet.SubRunning), p, unstored(exitFailure), "was waiting"+notWhole)
		return true
	case p.GetMember() == "" || fleet.Retired(p) || halting(t) || p.GetHalt() == pb.Halt_HALT_CANCELLED || p.GetHalt() == pb.Halt_HALT_PAUSED:
		return false
	case s.forming(work):
		return true
	case !s.doc.Up(p.GetMember()) || !r.ended() || outcome.GetSucceeded() || outcome.GetUnstarted() && started(p):
		return false
	case over:
		s.conclude(t, p, &pb.Outcome{ExitCode: max(outcome.GetExitCode(), exitFailure), Exited: outcome.GetExited(), Output: outcome.GetOutput(), Unstored: outcome == nil},
			clip(r.GetDetail())+notWhole)
		return true
	case !started(p):
		// Ranks crash when their peers stop, which is no failure of theirs.
		s.watch(t, s.observe(p))
		return true
	}
	why := fmt.Sprintf("rank %d on %s %s", p.GetIndex(), p.GetMember(), clip(r.GetDetail()))
	if outcome != nil && !r.GetInterrupted() {
		switch excuse, known := s.excuse(t, p); {
		case !known:
			s.revisit(p)
			return true
		case excuse != "":
			why = excuse
		case p.GetFailures() >= t.GetRetries():
			return false
		default:
			p = s.spendRetry(p, false)
			s.backoff.Reset(fleet.TaskID(t), restartDelay(p.GetFailures()))
		}
	}
	if r.GetLost() && s.loseDirectory(p).GetReseeds() > maxReseeds {
		return false
	}
	s.disband(work, why, "")
	return true
}

// excuse says what else may have made a rank fail. That is known only once every other rank's member has been heard from since, or is down.
func (s *State) excuse(t *pb.Task, failed *pb.Placement) (why string, known bool) {
	sinceFailure := -s.backoff.Start(fleet.PlacementID(failed), 0)
	known = true
	for _, p := range s.ranks(t.GetWork()) {
		switch r := s.reportOf(p); {
		case p.GetIndex() == failed.GetIndex():
		case !s.doc.Up(p.GetMember()):
			return p.GetMember() + " is down", true
		case r.GetYield() != nil || r.GetInterrupted():
			return fmt.Sprintf("rank %d was interrupted on %s", p.GetIndex(), p.GetMember()), true
		case s.silence(p.GetMember()) >= sinceFailure:
			known = false
		}
	}
	return "", known
}
