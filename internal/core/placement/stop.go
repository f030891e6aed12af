package placement

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Halt orders a stop. Halting for the reason that it has already, or for none, is how a move stops a guest.
func (s *Lifecycle) Halt(p *pb.Placement, why pb.Halt) *pb.Placement {
	s.Backoff.Clear(fleet.PlacementID(p))
	return s.edit(p, func(p *pb.Placement) {
		if p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && why != pb.Halt_HALT_UNSPECIFIED {
			p.RestsAsDump = why != pb.Halt_HALT_RETIRED && why != pb.Halt_HALT_CANCELLED &&
				fleet.MobilityOf(s.Doc.Spec(p)).Tries() && s.view.Leaving(p).Alive()
		}
		p.Halt = why
		transition(p, onHalt)
	})
}

// NoteExit records what became of an attempt, where the leader knows better than its member.
func (s *Lifecycle) NoteExit(p *pb.Placement, end pb.End, exit string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) { p.LastEnd, p.LastExit = end, commit.Clip(exit) })
}

// Requeue sends a subtask back to the queue. It keeps its snapshots, and its count of attempts.
func (s *Lifecycle) Requeue(p *pb.Placement) {
	s.Agenda.RoomFreed = true
	s.edit(p, func(p *pb.Placement) { transition(p, onRequeue) })
}

// Retire removes a placement that is no longer wanted, once it is known not to run.
func (s *Lifecycle) Retire(p *pb.Placement) {
	if member := p.GetMember(); member != "" {
		gone := !s.Doc.Up(member) && s.members.Silence(member) >= s.members.LeaseRunsOut(member, p)
		if !gone && !s.members.ReportOf(p).Stopped() {
			s.Agenda.Revisit(p)
			return
		}
		// What runs everywhere can lose a member by a mistyped label, so its directory is left to be kept for a day.
		if program := s.Doc.Program(p); !program.GetEverywhere() || program.GetDeleting() {
			s.members.Release(member, p.GetDirectory())
		}
		s.EmitRoutine(p, "removed", "is removed from %s", member)
	}
	s.Remove(p)
}

// Remove takes a placement out of the document.
func (s *Lifecycle) Remove(p *pb.Placement) {
	s.meter.Charge(p)
	if r := s.members.ReportOf(p); s.Doc.Task(p) != nil && r.Ended() && r.GetRanFor() != nil {
		s.meter.RefundOverhead(p, r.GetRanFor().AsDuration())
	}
	id := fleet.PlacementID(p)
	s.Backoff.Clear(id)
	s.Backoff.ClearTargets(id)
	delete(s.view.Stalls, id)
	s.Doc.Placements.Delete(id)
	s.Agenda.RoomFreed = true
}

// GiveUpAfter is how long the member of a unit must be silent before the unit is given up. What is cancelled, or has
// been told to leave with its group, waits only until it is surely dead.
func (s *Lifecycle) GiveUpAfter(unit fleet.Unit) time.Duration {
	p := unit.Head()
	told := s.Doc.Task(p) != nil && slices.Contains(s.Doc.Group(s.Doc.Program(p)).GetGivenUp(), p.GetMember())
	if told || p.GetHalt() == pb.Halt_HALT_CANCELLED {
		return s.members.LeaseRunsOut(p.GetMember(), p)
	}
	return s.members.Patience(p.GetMember(), unit)
}

// Overdue reports whether that time has come for a unit whose member is down. Until then it is looked at again.
func (s *Lifecycle) Overdue(unit fleet.Unit) bool {
	s.Agenda.Revisit(unit.Head())
	return !unit.Moving() && s.members.Silence(unit.Head().GetMember()) >= s.GiveUpAfter(unit)
}
