package control

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxMovesPerMember = 2
	// A stopped guest loses nothing by another try. A running one is interrupted by each, so it is left longer.
	firstRetryStopped = 5 * time.Second
	firstRetryRunning = time.Minute
)

// compulsion says what forces a unit off its member, if anything does.
func (s *State) compulsion(unit fleet.Unit) (pb.MoveCause, string) {
	here := unit.Head().GetMember()
	if bound, why := s.view.Bound(unit); bound != "" && bound != here {
		return pb.MoveCause_MOVE_CAUSE_PIN, why
	}
	if s.doc.Members.Get(here).GetDraining() {
		return pb.MoveCause_MOVE_CAUSE_DRAIN, here + " is drained"
	}
	if why := s.ousted(unit); why != "" {
		return pb.MoveCause_MOVE_CAUSE_OWNER, why
	}
	if misfit := s.view.Misfit(unit); misfit != nil {
		return pb.MoveCause_MOVE_CAUSE_MISFIT, here + " " + misfit.Detail
	}
	return pb.MoveCause_MOVE_CAUSE_UNSPECIFIED, ""
}

// force moves a unit that may not stay. With nowhere to go from a drained member or a returned owner, it stops and keeps its directory.
func (s *State) force(unit fleet.Unit) {
	if unit.Moving() {
		return
	}
	head := s.noteParking(unit).Head()
	cause, why := s.compulsion(unit)
	draining, ousted := s.doc.Members.Get(head.GetMember()).GetDraining(), cause == pb.MoveCause_MOVE_CAUSE_OWNER
	if !draining && !ousted {
		s.resume(unit)
	}
	if cause == pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
		s.backoff.ClearTargets(fleet.PlacementID(head))
		return
	}
	s.revisit(head)
	// Moving for a changed spec is a roll-out too, and goes one replica at a time.
	if s.doc.Anchor(head).GetMove() != "" || cause == pb.MoveCause_MOVE_CAUSE_MISFIT && fleet.Unit(s.doc.Replicas(fleet.ProgramOf(head))).Moving() {
		return
	}
	if ousted && s.hasOtherCards(unit) {
		s.forceOff(unit, "to carry on with another GPU, as "+why)
		return
	}
	targets := s.forcedTargets(unit)
	if _, ok := targets.Best(); !ok {
		if (draining || ousted && s.stopsForOwner(unit)) && !s.staysPut(unit) {
			s.forceOff(unit, "since "+why+" and it cannot move now")
		}
		return
	}
	free := targets.Where(func(c sched.Candidate) bool { return s.canMove(head.GetMember(), c.Member) })
	if best, ok := free.Best(); ok {
		s.startMove(s.doc.UnitOf(head), best.Member, cause, why, "")
	}
}

func (s *State) forcedTargets(unit fleet.Unit) sched.Ranking {
	if s.doc.Rooted(unit) != "" || s.unready(unit.Head()) {
		return nil
	}
	return s.choices(unit).Where(func(c sched.Candidate) bool { return s.backoff.Allows(unit.Head(), c.Member) })
}

// unready reports a subtask that cannot be moved yet, since only its own member knows what its first directory should hold.
func (s *State) unready(p *pb.Placement) bool {
	return s.doc.Task(p) != nil && (!p.GetDirectory().GetEstablished() || p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING)
}

func (s *State) canMove(from, to string) bool {
	return len(s.doc.MovesOf(from)) < maxMovesPerMember && len(s.doc.MovesOf(to)) < maxMovesPerMember
}

func (s *State) forceOff(unit fleet.Unit, why string) {
	for _, p := range unit {
		if p.GetHalt() == pb.Halt_HALT_UNSPECIFIED {
			s.emitFor(s.halt(p, pb.Halt_HALT_FORCED_OFF), "stopping", "stops, %s", why)
		}
	}
}

func (s *State) resume(unit fleet.Unit) {
	for _, p := range unit {
		// Until it has stopped it holds its cards, and its time has not been counted.
		if p.GetHalt() == pb.Halt_HALT_FORCED_OFF && p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED {
			s.emitFor(s.restart(p), "resumed", "resumes on %s", p.GetMember())
		}
	}
}

// shun keeps forced moves from trying a reverted move's target again at once.
func (s *State) shun(move *pb.Move) {
	id, first := move.GetLegs()[0].GetPlacement(), firstRetryRunning
	if s.doc.Members.Get(move.GetFrom()).GetDraining() || move.GetCause() == pb.MoveCause_MOVE_CAUSE_OWNER {
		first = firstRetryStopped
	}
	s.backoff.TargetFailed(id, move.GetTo(), move.GetOutcome(), first)
}
