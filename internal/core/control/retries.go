package control

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// keptFailedOn bounds the members that a subtask remembers having failed on.
const keptFailedOn = 8

// retry starts a failed subtask again after a back-off, with the files that it has left. The fault may be its member's,
// so it goes to another if one can take it.
func (s *State) retry(t *pb.Task, p *pb.Placement, r report) {
	id, wait := fleet.PlacementID(p), doubling(p.GetFailures()+1, firstBackOff, maxBackOff)
	if p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		s.charge(p)
		p = s.doc.Placements.Edit(p, func(p *pb.Placement) {
			absorbDirectory(p, r)
			p.State, p.LastExit, p.Ports = pb.PlacementState_PLACEMENT_STATE_RESTARTING, clip(r.GetDetail()), nil
			p.FailedOn = append(p.FailedOn, p.GetMember())
			p.FailedOn = p.FailedOn[max(0, len(p.FailedOn)-keptFailedOn):]
		})
		s.emitRoutine(p, "ended", "on %s %s; retry %d of %d is in %s",
			p.GetMember(), p.GetLastExit(), p.GetFailures()+1, s.retriesOf(t), units.Duration(wait))
	}
	if _, timing := s.restartAt[id]; !timing {
		s.restartAt[id] = s.now.Elapsed + wait
	}
	if s.now.Elapsed < s.restartAt[id] {
		s.revisit(p)
		return
	}
	to, awaited := s.retryTarget(t, p)
	if awaited != "" && s.now.Elapsed < s.restartAt[id]+s.doc.Settings().PreferFor {
		s.revisit(p)
		return
	}
	p = s.doc.Placements.Edit(p, func(p *pb.Placement) { p.Failures, p.RanFor = p.GetFailures()+1, nil })
	switch fresh := s.doc.Mode(p) == pb.Migrate_MIGRATE_FRESH; {
	case to != "":
		s.retryOn(t, p, to, r.GetOutcome())
	case fresh:
		s.release(p.GetMember(), p.GetDirectory())
		s.requeue(t, p)
	default:
		s.restart(p)
	}
}

// retryTarget returns another member for a retry, or else one that is worth waiting for, or neither.
func (s *State) retryTarget(t *pb.Task, p *pb.Placement) (to, awaited string) {
	// Files that are not in the store can be found only where they are.
	unit, outcome := fleet.Unit{p}, s.reportOf(p).GetOutcome()
	unstored := t.GetStage() != fleet.WorkStage || outcome.GetUnstored() || outcome.GetSpared() || outcome.GetUnstarted()
	if s.doc.Rooted(unit) != "" || unstored && s.doc.Mode(p) != pb.Migrate_MIGRATE_FRESH {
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

// retryOn hands a failed subtask's files on as `sublet retry` does, by its result.
func (s *State) retryOn(t *pb.Task, p *pb.Placement, member string, outcome *pb.Outcome) {
	if t.GetStage() == fleet.WorkStage {
		s.record(t, p, fleet.SubRunning, outcome, p.GetLastExit())
	}
	s.release(p.GetMember(), p.GetDirectory())
	s.stir()
	reason := fmt.Sprintf("placed on %s for retry %d: on %s it %s", member, p.GetFailures(), p.GetMember(), p.GetLastExit())
	// Its snapshots are older than what it left at its end.
	p = s.doc.Placements.Edit(p, func(p *pb.Placement) { p.Snapshots = nil })
	s.emitRoutine(s.relocate(p, member, reason), "placed", "%s", reason)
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
	due, timing := s.restartAt[fleet.PlacementID(p)]
	failed := p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
	if !failed || !timing || s.now.Elapsed < due || t.GetWork().GetLockstep() {
		return "", ""
	}
	_, awaited := s.retryTarget(t, p)
	if awaited == "" {
		return "", ""
	}
	left := units.Seconds(due + s.doc.Settings().PreferFor - s.now.Elapsed)
	return fmt.Sprintf("it %s, and waits for room on another member for its retry", p.GetLastExit()),
		fmt.Sprintf("room on %s; or in %s it is tried where it has already failed", awaited, left)
}
