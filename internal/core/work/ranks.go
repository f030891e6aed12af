package work

import (
	"fmt"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/placement"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What is particular to the ranks of a task, which come to an end and are started by the queue.

const notWhole = ", and another rank has ended, so the group cannot start again"

// tendRank deals with whatever would start one rank again by itself. It reports whether it has.
func (s *Subtasks) tendRank(t *pb.Task, p *pb.Placement, r liveness.Report) bool {
	work, outcome, over := t.GetWork(), r.GetOutcome(), len(t.GetSubtasks().GetSucceed()) > 0
	switch {
	case p.GetMember() == "" && over && fleet.In(t.GetSubtasks(), fleet.SubPending).Has(p.GetIndex()) &&
		!work.GetDeleting():
		s.conclude(s.records.Shift(t, fleet.One(p.GetIndex()), fleet.SubPending, fleet.SubRunning), p, unstored(exitFailure),
			"was waiting"+notWhole)
		return true
	case p.GetMember() == "" || fleet.Retired(p) || fleet.Halting(t) || p.GetHalt() == pb.Halt_HALT_CANCELLED ||
		p.GetHalt() == pb.Halt_HALT_PAUSED:
		return false
	case s.Doc.Forming(work):
		return true
	case !s.Doc.Up(p.GetMember()) || !r.Ended() || outcome.GetSucceeded() || outcome.GetUnstarted() && fleet.Started(p):
		return false
	case over:
		s.conclude(t, p, &pb.Outcome{
			ExitCode: max(outcome.GetExitCode(), exitFailure), Exited: outcome.GetExited(), Output: outcome.GetOutput(),
			Unstored: outcome == nil,
		},
			commit.Clip(r.GetDetail())+notWhole)
		return true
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
