package move

import (
	"cmp"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// MaxMovesPerMember counts those that leave it and those that arrive.
	MaxMovesPerMember = 2
	// A stopped guest loses nothing by another try. A running one is interrupted by each, so it is left longer.
	firstRetryStopped = 5 * time.Second
	firstRetryRunning = time.Minute
)

// Compulsion says what forces a unit off its member, if anything does.
func (s *Moves) Compulsion(unit fleet.Unit) (pb.MoveCause, string) {
	here := unit.Head().GetMember()
	if bound, why := s.view.Bound(unit); bound != "" && bound != here {
		return pb.MoveCause_MOVE_CAUSE_PIN, why
	}
	if s.Doc.Members.Get(here).GetDraining() {
		return pb.MoveCause_MOVE_CAUSE_DRAIN, here + " is drained"
	}
	if why := s.Ousted(unit); why != "" {
		return pb.MoveCause_MOVE_CAUSE_OWNER, why
	}
	if misfit := s.view.Misfit(unit); misfit != nil {
		return pb.MoveCause_MOVE_CAUSE_MISFIT, here + " " + misfit.String()
	}
	return pb.MoveCause_MOVE_CAUSE_UNSPECIFIED, ""
}

// Force moves a unit that may not stay. With nowhere to go from a drained member or a returned owner,
// it stops and keeps its directory.
func (s *Moves) Force(unit fleet.Unit) {
	if unit.Moving() {
		return
	}
	head := s.placements.NoteParking(unit).Head()
	cause, why := s.Compulsion(unit)
	draining, ousted := s.Doc.Members.Get(head.GetMember()).GetDraining(), cause == pb.MoveCause_MOVE_CAUSE_OWNER
	if !draining && !ousted {
		s.resume(unit)
	}
	if cause == pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
		s.placements.Backoff.ClearTargets(fleet.PlacementID(head))
		return
	}
	s.Agenda.Revisit(head)
	// Moving for a changed spec is a roll-out too, and goes one replica at a time.
	if s.Doc.Anchor(head).GetMove() != "" ||
		cause == pb.MoveCause_MOVE_CAUSE_MISFIT && fleet.Unit(s.Doc.Replicas(fleet.ProgramOf(head))).Moving() {
		return
	}
	if ousted && s.hasOtherCards(unit) {
		s.forceOff(unit, "to carry on with another GPU, as "+why)
		return
	}
	targets := s.Targets(unit)
	if _, ok := targets.Best(); !ok {
		if (draining || ousted && s.stopsForOwner(unit)) && !s.staysPut(unit) {
			s.forceOff(unit, "since "+why+" and it cannot move now")
		}
		return
	}
	free := targets.Where(func(c sched.Candidate) bool { return s.CanMove(head.GetMember(), c.Member) })
	if best, ok := free.Best(); ok {
		s.Start(s.Doc.UnitOf(head), best.Member, cause, why, "")
	}
}

// Targets ranks the members that a unit could move to now.
func (s *Moves) Targets(unit fleet.Unit) sched.Ranking {
	if s.Doc.Rooted(unit) != "" || s.Unready(unit.Head()) {
		return nil
	}
	return s.view.Choices(unit).Where(func(c sched.Candidate) bool {
		return s.placements.Backoff.Allows(unit.Head(), c.Member)
	})
}

// Unready reports a subtask that cannot be moved yet, since only its own member knows what its first directory
// should hold.
func (s *Moves) Unready(p *pb.Placement) bool {
	return s.Doc.Task(p) != nil &&
		(!p.GetDirectory().GetEstablished() || p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING)
}

// CanMove reports whether both members have room for one more move.
func (s *Moves) CanMove(from, to string) bool {
	return len(s.Doc.MovesOf(from)) < MaxMovesPerMember && len(s.Doc.MovesOf(to)) < MaxMovesPerMember
}

func (s *Moves) forceOff(unit fleet.Unit, why string) {
	for _, p := range unit {
		if p.GetHalt() == pb.Halt_HALT_UNSPECIFIED {
			s.EmitFor(s.placements.Halt(p, pb.Halt_HALT_FORCED_OFF), "stopping", "stops, %s", why)
		}
	}
}

func (s *Moves) resume(unit fleet.Unit) {
	for _, p := range unit {
		// Until it has stopped it holds its cards, and its time has not been counted.
		if p.GetHalt() == pb.Halt_HALT_FORCED_OFF && p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED {
			s.EmitFor(s.placements.Restart(p), "resumed", "resumes on %s", p.GetMember())
		}
	}
}

// avoidTarget keeps forced moves from trying a reverted move's target again at once.
func (s *Moves) avoidTarget(move *pb.Move) {
	id, first := move.GetLegs()[0].GetPlacement(), firstRetryRunning
	if s.Doc.Members.Get(move.GetFrom()).GetDraining() || move.GetCause() == pb.MoveCause_MOVE_CAUSE_OWNER {
		first = firstRetryStopped
	}
	s.placements.Backoff.TargetFailed(id, move.GetTo(), move.GetOutcome(), first)
}

// An agent parks a guest by itself. What is left to the leader is to take it elsewhere if the owner stays.

// Ousted says why a unit has to make way for its member's owner, or returns "".
func (s *Moves) Ousted(unit fleet.Unit) string {
	settings := s.Doc.Settings()
	for _, p := range unit {
		yield := s.members.ReportOf(p).GetYield()
		// One that could not wake to save is given longer, in case the owner leaves and nothing need be lost.
		wait := settings.OwnerFor
		if yield.GetStuck() {
			wait = max(wait, settings.ParkFor)
		}
		if yield != nil && (yield.GetSince().AsDuration() >= wait || p.GetHalt() == pb.Halt_HALT_FORCED_OFF) {
			return commit.Clip(yield.GetWhy())
		}
	}
	if slices.ContainsFunc(unit, func(p *pb.Placement) bool { return p.GetHalt() == pb.Halt_HALT_FORCED_OFF }) {
		if shut := s.view.Shut(unit); shut != nil {
			return unit.Head().GetMember() + " " + shut.String()
		}
	}
	return ""
}

// stopsForOwner reports whether a unit with nowhere to go should stop. One that might not save loses nothing by
// staying parked.
func (s *Moves) stopsForOwner(unit fleet.Unit) bool {
	return !slices.ContainsFunc(unit, func(p *pb.Placement) bool {
		r, can := s.members.ReportOf(p), s.Doc.Mobility(p)
		return r.GetPhase() == pb.Phase_PHASE_ALIVE && (r.GetYield().GetStuck() || !can.Carries || !can.Saves)
	})
}

// hasOtherCards reports whether a unit need only stop, to start again on other cards of the same member.
func (s *Moves) hasOtherCards(unit fleet.Unit) bool {
	m := s.Doc.Members.Get(unit.Head().GetMember())
	blocked := slices.ContainsFunc(m.GetFacts().GetGpus(), func(card *pb.Gpu) bool {
		return card.GetBlocked() != "" &&
			slices.ContainsFunc(unit, func(p *pb.Placement) bool { return slices.Contains(p.GetGpus(), card.GetUuid()) })
	})
	return blocked && s.Doc.Rooted(unit) == "" && !m.GetCordoned() && s.view.Shut(unit) == nil
}

// staysPut reports whether a unit has a process that could not be dumped, and would rather run on than be restarted.
func (s *Moves) staysPut(unit fleet.Unit) bool {
	return slices.ContainsFunc(unit, func(p *pb.Placement) bool {
		can := fleet.MobilityOf(s.Doc.Spec(p))
		return can.Live && !can.FallsBack && p.GetProcess().GetTrouble() != ""
	})
}

const maxCandidates = 12

// ShownRanking also rules out the member that a unit has to leave. Fits asks of that one only whether it has room.
func (s *Moves) ShownRanking(unit fleet.Unit) sched.Ranking {
	ranking, here := s.view.Rank(s.view.Demand(unit)), unit.Head().GetMember()
	if i := slices.IndexFunc(ranking, func(c sched.Candidate) bool { return c.Member == here }); i >= 0 {
		if cause, _ := s.Compulsion(unit); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
			ranking[i].Refusal = cmp.Or(ranking[i].Refusal, sched.Closed(s.Doc.Members.Get(here)))
		}
	}
	return ranking
}

// Candidates keeps the best few, and the member that the unit is on.
func Candidates(ranking sched.Ranking, here string) []*pb.Candidate {
	var list []*pb.Candidate
	for i, c := range ranking {
		if i >= maxCandidates && c.Member != here {
			continue
		}
		row := &pb.Candidate{Member: c.Member, Score: c.Score, Terms: c.Terms.Map()}
		if c.Refusal != nil {
			row.Refusal = c.Refusal.String()
		}
		list = append(list, row)
	}
	return list
}
