package work

import (
	"cmp"
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// recoverLost gives up on a unit's member, once that is safe and there is somewhere else to go.
// Until both hold the unit stays assigned, and simply carries on if its member returns.
func (s *Programs) recoverLost(unit fleet.Unit) {
	member := unit.Head().GetMember()
	if s.Doc.Rooted(unit) != "" && s.Doc.IsMember(member) || !s.placements.Overdue(unit) {
		return
	}
	best, ok := s.view.Choices(unit).Best()
	if !ok {
		return
	}
	for _, p := range unit {
		reason := fmt.Sprintf("placed anew on %s after %s was silent for %s; %s",
			best.Member, member, units.Seconds(s.members.Silence(member)), s.placements.Origin(p))
		s.EmitFor(s.placements.Place(s.placements.Lose(p), best.Member, nil, reason), "replaced", "is %s", reason)
	}
}

// placing identifies like searches, so that a thousand replicas that do not fit cost one.
type placing struct {
	size  int
	bound string
}

// tendReplica takes one placement's next step.
func (s *Programs) tendReplica(p *pb.Placement, hopeless map[placing]bool) {
	switch {
	case p.GetMove() != "":
		// From the stop onwards the move alone decides.
		if s.Doc.Moves.Get(p.GetMove()).GetStep() == pb.MoveStep_MOVE_STEP_WARM {
			s.keepUp(p)
		}
	case fleet.Retired(p):
		s.placements.Retire(p)
	case p.GetMember() == "":
		s.place(s.Doc.UnitOf(p), hopeless)
	case !s.Doc.Up(p.GetMember()):
		s.recoverLost(s.Doc.UnitOf(p))
	default:
		s.moves.Force(s.Doc.UnitOf(s.keepUp(p)))
	}
}

// Awaited says which anchor a unit cannot be placed without, or "".
func (s *Programs) Awaited(unit fleet.Unit) string {
	head := unit.Head()
	name, anchor := s.Doc.Program(head).GetColocateWith(), s.Doc.Anchor(head)
	switch {
	case name != "" && anchor == nil && s.Doc.Task(head) == nil:
		return fmt.Sprintf("%s has no replica %d to be beside", name, head.GetIndex())
	case anchor.GetMove() != "":
		return name + " is moving"
	}
	return ""
}

func (s *Programs) place(unit fleet.Unit, hopeless map[placing]bool) {
	bound, why := s.view.Bound(unit)
	search := placing{len(unit), bound}
	if s.Awaited(unit) != "" || hopeless[search] {
		s.Agenda.Revisit(unit.Head())
		return
	}
	ranking := s.view.Choices(unit)
	best, ok := ranking.Best()
	if !ok {
		hopeless[search] = true
		s.Agenda.Revisit(unit.Head())
		return
	}
	if bound == "" {
		why = ranking.WhyBest()
	} else {
		why = "it is " + why
	}
	for _, p := range unit {
		s.settle(p, best.Member, why)
		why = "it goes with " + s.Doc.Label(unit.Head())
	}
}

// settle gives a waiting replica its member.
func (s *Programs) settle(p *pb.Placement, member, why string) {
	p = s.placements.Place(p, member, nil, "placed on "+member+": "+why)
	s.EmitRoutine(p, "placed", "%s", p.GetReason())
}

// keepUp takes in a replica's Report_, and restarts one that has ended once its back-off is over.
func (s *Programs) keepUp(p *pb.Placement) *pb.Placement {
	before, r := p.GetState(), s.members.ReportOf(p)
	if p = s.placements.Observe(p); r.Report == nil || p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		return p
	}
	wait := placement.RestartDelay(p.GetFailures())
	if r.GetInterrupted() {
		wait = 0
	}
	if before != p.GetState() {
		exit := cmp.Or(p.GetLastExit(), "ended")
		s.EmitFor(p, "ended", "on %s %s; it restarts in %s", p.GetMember(), exit, units.Duration(wait))
	}
	if s.placements.Backoff.Start(fleet.PlacementID(p), wait) > 0 || r.GetLost() && p.GetMove() != "" {
		s.Agenda.Revisit(p)
		return p
	}
	return s.placements.Recover(p, r)
}
