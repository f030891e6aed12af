package control

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// halt orders a stop. Halting for the reason that it has already, or for none, is how a move stops a guest.
func (s *State) halt(p *pb.Placement, why pb.Halt) *pb.Placement {
	s.backoff.Clear(fleet.PlacementID(p))
	return s.edit(p, func(p *pb.Placement) {
		p.Halt = why
		transition(p, onHalt)
	})
}

// noteExit records what became of an attempt, where the leader knows better than its member.
func (s *State) noteExit(p *pb.Placement, exit string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) { p.LastExit = clip(exit) })
}

// leaveMember sends a subtask back to the queue. It keeps its snapshots, and its count of attempts.
func (s *State) leaveMember(p *pb.Placement) {
	s.stir()
	s.edit(p, func(p *pb.Placement) { transition(p, onRequeue) })
}

// finishRetiring removes a placement that is no longer wanted, once it is known not to run.
func (s *State) finishRetiring(p *pb.Placement) {
	if member := p.GetMember(); member != "" {
		gone := !s.doc.Up(member) && s.silence(member) >= s.leaseRunsOut(member, p)
		if !gone && !s.reportOf(p).stopped() {
			s.revisit(p)
			return
		}
		// What runs everywhere can lose a member by a mistyped label, so its directory is left to be kept for a day.
		if program := s.doc.Program(p); !program.GetEverywhere() || program.GetDeleting() {
			s.release(member, p.GetDirectory())
		}
		s.emitRoutine(p, "removed", "is removed from %s", member)
	}
	s.drop(p)
}

// drop takes a placement out of the document.
func (s *State) drop(p *pb.Placement) {
	s.charge(p)
	id := fleet.PlacementID(p)
	s.backoff.Clear(id)
	s.backoff.ClearTargets(id)
	delete(s.view.Stalls, id)
	s.doc.Placements.Delete(id)
	s.stir()
}

// giveUpAfter is how long the member of a unit must be silent before the unit is given up. What is cancelled, or has
// been told to leave with its group, waits only until it is surely dead.
func (s *State) giveUpAfter(unit fleet.Unit) time.Duration {
	p := unit.Head()
	told := s.doc.Task(p) != nil && slices.Contains(s.groupOf(s.doc.Program(p)).GetGivenUp(), p.GetMember())
	if told || p.GetHalt() == pb.Halt_HALT_CANCELLED {
		return s.leaseRunsOut(p.GetMember(), p)
	}
	return s.patience(p.GetMember(), unit)
}

// overdue reports whether that time has come for a unit whose member is down. Until then it is looked at again.
func (s *State) overdue(unit fleet.Unit) bool {
	s.revisit(unit.Head())
	return !unit.Moving() && s.silence(unit.Head().GetMember()) >= s.giveUpAfter(unit)
}
