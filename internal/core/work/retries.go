package work

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// retry starts a failed subtask again after a back-off, with the files that it has left. The fault may be its member's,
// so it goes to another if one can take it.
func (s *Subtasks) retry(t *pb.Task, p *pb.Placement, r liveness.Report) {
	member, wait := p.GetMember(), placement.RestartDelay(p.GetFailures()+1)
	if p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		p = s.placements.Fail(p, r)
		s.EmitRoutine(p, "ended", "on %s %s; retry %d of %d is in %s",
			member, p.GetLastExit(), p.GetFailures()+1, s.RetriesOf(t), units.Duration(wait))
	}
	to, awaited, left := "", "", s.placements.Backoff.Start(fleet.PlacementID(p), wait)
	if left <= 0 {
		to, awaited = s.RetryTarget(t, p)
	}
	if left > 0 || awaited != "" && -left < s.Doc.Settings().PreferFor {
		s.Agenda.Revisit(p)
		return
	}
	switch spent := s.placements.SpendRetry(p, to != ""); {
	case to != "":
		// Its files are handed on as by `sublet retry`, in its result.
		if t.GetStage() == fleet.WorkStage {
			s.record(t, p, fleet.SubRunning, r.GetOutcome(), p.GetLastExit())
		}
		s.members.Release(member, p.GetDirectory())
		s.Agenda.RoomFreed = true
		why := fmt.Sprintf("placed on %s for retry %d: on %s it %s", to, spent.GetFailures(), member, p.GetLastExit())
		s.EmitRoutine(s.placements.Place(p, to, nil, why), "placed", "%s", why)
	case !s.Doc.Mobility(p).KeepsFiles:
		s.members.Release(member, p.GetDirectory())
		s.requeue(t, p)
	default:
		s.placements.Restart(p)
	}
}

// RetryTarget returns another member for a retry, or else one that is worth waiting for, or neither.
func (s *Subtasks) RetryTarget(t *pb.Task, p *pb.Placement) (to, awaited string) {
	// Files that are not in the store can be found only where they are.
	unit, outcome := fleet.Unit{p}, s.members.ReportOf(p).GetOutcome()
	onlyThere := t.GetStage() != fleet.WorkStage || outcome.GetUnstored() || outcome.GetSpared() || outcome.GetUnstarted()
	// One that has asked to run again has no quarrel with its member.
	if s.Doc.Rooted(unit) != "" || t.GetRetryOn() != 0 || onlyThere && s.Doc.Mobility(p).KeepsFiles {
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
		if c.Refusal.Short() && !slices.ContainsFunc(s.Doc.Ledger.Guests(c.Member), failsToo) {
			return "", c.Member
		}
	}
	best, _ := choices.Best()
	return best.Member, ""
}

// unreserved ranks the other members that a subtask may be sent to without passing through the queue.
func (s *Subtasks) unreserved(t *pb.Task, unit fleet.Unit) sched.Ranking {
	return s.view.Choices(unit).Where(func(c sched.Candidate) bool {
		return s.view.Reservation.Task == t.GetId() || !slices.Contains(s.view.Reservation.Members, c.Member)
	})
}

// FailedOn lists the members that a waiting subtask would rather not go back to.
func (s *Subtasks) FailedOn(t *pb.Task, p *pb.Placement) []string {
	if len(p.GetFailedOn()) == 0 && fleet.Retries(t, p.GetIndex()) > 0 && t.GetStage() == fleet.WorkStage {
		if last := s.Doc.Results.Of(t, p.GetIndex()); last.GetState() == fleet.SubFailed {
			return []string{last.GetMember()}
		}
	}
	return p.GetFailedOn()
}

// Hint names the member that a waiting subtask's user has given it, or else the one whose caches are likeliest to hold
// what it needs. Each hint costs a search of its own, so those of the step before are only for a narrow step.
func (s *Subtasks) Hint(t *pb.Task, p *pb.Placement) sched.Hint {
	const ranLast = "it last ran there"
	if t.GetStage() != fleet.WorkStage || len(s.FailedOn(t, p)) > 0 {
		return sched.Hint{}
	}
	for _, hint := range s.Doc.Step(t).GetHints() {
		if fleet.Ranges(hint.GetIndexes()).Has(p.GetIndex()) {
			return sched.Hint{Member: hint.GetMember(), Why: "its hints name it"}
		}
	}
	if last := fleet.LatestOnly(p.GetInterruptions()); len(last) > 0 {
		return sched.Hint{Member: last[0].GetMember(), Why: ranLast}
	}
	if fleet.Retries(t, p.GetIndex()) > 0 {
		return sched.Hint{Member: s.Doc.Results.Of(t, p.GetIndex()).GetMember(), Why: ranLast}
	}
	if t.GetStep() > 1 && fleet.Narrow(t) {
		before := s.Doc.Results.Of(&pb.Task{Work: t.GetWork(), Step: t.GetStep() - 1}, p.GetIndex())
		if fleet.HasFiles(before) {
			return sched.Hint{Member: before.GetMember(), Why: "its index made its files there in the step before"}
		}
	}
	return sched.Hint{}
}
