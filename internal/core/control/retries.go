package control

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// retry starts a failed subtask again after a back-off, with the files that it has left. The fault may be its member's,
// so it goes to another if one can take it.
func (s *State) retry(t *pb.Task, p *pb.Placement, r report) {
	member, wait := p.GetMember(), restartDelay(p.GetFailures()+1)
	if p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		p = s.fail(p, r)
		s.emitRoutine(p, "ended", "on %s %s; retry %d of %d is in %s",
			member, p.GetLastExit(), p.GetFailures()+1, s.retriesOf(t), units.Duration(wait))
	}
	to, awaited, left := "", "", s.backoff.Start(fleet.PlacementID(p), wait)
	if left <= 0 {
		to, awaited = s.retryTarget(t, p)
	}
	if left > 0 || awaited != "" && -left < s.doc.Settings().PreferFor {
		s.revisit(p)
		return
	}
	switch spent := s.spendRetry(p, to != ""); {
	case to != "":
		// Its files are handed on as by `sublet retry`, in its result.
		if t.GetStage() == fleet.WorkStage {
			s.record(t, p, fleet.SubRunning, r.GetOutcome(), p.GetLastExit())
		}
		s.release(member, p.GetDirectory())
		s.stir()
		why := fmt.Sprintf("placed on %s for retry %d: on %s it %s", to, spent.GetFailures(), member, p.GetLastExit())
		s.emitRoutine(s.placeOn(p, to, nil, why), "placed", "%s", why)
	case !s.doc.Mobility(p).KeepsFiles:
		s.release(member, p.GetDirectory())
		s.requeue(t, p)
	default:
		s.restart(p)
	}
}

// retryTarget returns another member for a retry, or else one that is worth waiting for, or neither.
func (s *State) retryTarget(t *pb.Task, p *pb.Placement) (to, awaited string) {
	// Files that are not in the store can be found only where they are.
	unit, outcome := fleet.Unit{p}, s.reportOf(p).GetOutcome()
	onlyThere := t.GetStage() != fleet.WorkStage || outcome.GetUnstored() || outcome.GetSpared() || outcome.GetUnstarted()
	if s.doc.Rooted(unit) != "" || onlyThere && s.doc.Mobility(p).KeepsFiles {
		return "", ""
	}
	choices := s.unreserved(t, unit)
	untried := choices.Where(func(c sched.Candidate) bool { return !slices.Contains(p.GetFailedOn(), c.Member) })
	if best, ok := untried.Best(); ok {
		return best.Member, ""
	}
	// A member that fails everything is the one that always has room. But where the task is failing too, the fault is
	// likely its own, and waiting would only put off its end.
	for _, c := range untried {
		failsToo := func(other *pb.Placement) bool {
			return fleet.ProgramOf(other) == fleet.TaskID(t) && other.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
		}
		if c.Refusal.Short() && !slices.ContainsFunc(s.doc.Guests(c.Member), failsToo) {
			return "", c.Member
		}
	}
	best, _ := choices.Best()
	return best.Member, ""
}

// unreserved ranks the other members that a subtask may be sent to without passing through the queue.
func (s *State) unreserved(t *pb.Task, unit fleet.Unit) sched.Ranking {
	return s.choices(unit).Where(func(c sched.Candidate) bool {
		return s.reservation.task == t.GetId() || !slices.Contains(s.reservation.members, c.Member)
	})
}

// failedOn lists the members that a waiting subtask would rather not go back to.
func (s *State) failedOn(t *pb.Task, p *pb.Placement) []string {
	if len(p.GetFailedOn()) == 0 && t.GetRetried() > 0 && t.GetStage() == fleet.WorkStage {
		if last := s.doc.Result(t, p.GetIndex()); last.GetState() == fleet.SubFailed {
			return []string{last.GetMember()}
		}
	}
	return p.GetFailedOn()
}

// explainRetry covers a retry whose back-off is over, and that holds out for another member.
func (s *State) explainRetry(t *pb.Task, p *pb.Placement) (now, change string) {
	wait, timing := s.backoff.Left(fleet.PlacementID(p))
	failed := p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
	if !failed || !timing || wait > 0 || t.GetWork().GetLockstep() {
		return "", ""
	}
	_, awaited := s.retryTarget(t, p)
	if awaited == "" {
		return "", ""
	}
	left := units.Seconds(wait + s.doc.Settings().PreferFor)
	return fmt.Sprintf("it %s, and waits for room on another member for its retry", p.GetLastExit()),
		fmt.Sprintf("room on %s; or in %s it is tried where it has already failed", awaited, left)
}
