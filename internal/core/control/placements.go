package control

import (
	"cmp"
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// placing identifies like searches, so that a thousand replicas that do not fit cost one.
type placing struct {
	size  int
	bound string
}

// tend takes one placement's next step.
func (s *State) tend(p *pb.Placement, hopeless map[placing]bool) {
	switch {
	case p.GetMove() != "":
		// From the stop onwards the move alone decides.
		if s.doc.Moves.Get(p.GetMove()).GetStep() == pb.MoveStep_MOVE_STEP_WARM {
			s.keepUp(p)
		}
	case fleet.Retired(p):
		s.finishRetiring(p)
	case p.GetMember() == "":
		s.place(s.doc.UnitOf(p), hopeless)
	case !s.doc.Up(p.GetMember()):
		s.recoverLost(s.doc.UnitOf(p))
	default:
		s.force(s.doc.UnitOf(s.keepUp(p)))
	}
}

// awaited says which anchor a unit cannot be placed without, or "".
func (s *State) awaited(unit fleet.Unit) string {
	head := unit.Head()
	name, anchor := s.doc.Program(head).GetColocateWith(), s.doc.Anchor(head)
	switch {
	case name != "" && anchor == nil:
		return fmt.Sprintf("%s has no replica %d to be beside", name, head.GetIndex())
	case anchor.GetMove() != "":
		return name + " is moving"
	}
	return ""
}

// choices ranks the members that a unit may go to.
func (s *State) choices(unit fleet.Unit) sched.Ranking {
	bound, _ := s.view.Bound(unit)
	return s.view.Rank(s.view.Demand(unit)).Without(unit.Head().GetMember()).Only(bound)
}

func (s *State) place(unit fleet.Unit, hopeless map[placing]bool) {
	bound, why := s.view.Bound(unit)
	search := placing{len(unit), bound}
	if s.awaited(unit) != "" || hopeless[search] {
		s.revisit(unit.Head())
		return
	}
	ranking := s.choices(unit)
	best, ok := ranking.Best()
	if !ok {
		hopeless[search] = true
		s.revisit(unit.Head())
		return
	}
	if bound == "" {
		why = ranking.WhyBest()
	} else {
		why = "it is " + why
	}
	for _, p := range unit {
		s.settle(p, best.Member, why)
		why = "it goes with " + s.doc.Label(unit.Head())
	}
}

func latestSnapshot(p *pb.Placement) *pb.Snapshot {
	if len(p.GetSnapshots()) == 0 {
		return nil
	}
	return p.GetSnapshots()[0]
}

// settle gives a waiting replica its member.
func (s *State) settle(p *pb.Placement, member, why string) {
	p = s.placeOn(p, member, nil, "placed on "+member+": "+why)
	s.emitRoutine(p, "placed", "%s", p.GetReason())
}

// keepUp takes in a replica's report, and restarts one that has ended once its back-off is over.
func (s *State) keepUp(p *pb.Placement) *pb.Placement {
	before, r := p.GetState(), s.reportOf(p)
	if p = s.observe(p); r.Report == nil || p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		return p
	}
	wait := restartDelay(p.GetFailures())
	if r.GetInterrupted() {
		wait = 0
	}
	if before != p.GetState() {
		exit := cmp.Or(p.GetLastExit(), "ended")
		s.emitFor(p, "ended", "on %s %s; it restarts in %s", p.GetMember(), exit, units.Duration(wait))
	}
	if s.backoff.Start(fleet.PlacementID(p), wait) > 0 || r.GetLost() && p.GetMove() != "" {
		s.revisit(p)
		return p
	}
	return s.recoverEnded(p, r)
}
