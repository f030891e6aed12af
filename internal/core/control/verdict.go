package control

import (
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// judge decides a move whose target may have started. Going back needs proof that nothing runs there:
// the target's own word, or a silence long enough to treat it as a lost member.
func (s *State) judge(move *pb.Move, ls legs) {
	from, to := move.GetFrom(), move.GetTo()
	whole := ls.all(func(l leg) bool { return l.target.GetWhole() })
	// With the source away, a whole copy on the target is the only one within reach.
	onlyCopy := whole && !s.doc.Up(from) && slices.ContainsFunc(ls, leg.carries)
	switch {
	case whole && ls.all(func(l leg) bool { return l.target.GetProved() }):
		// After a takeover, the source's next beat brings the start of the gap.
		if s.contact(from).beat != nil || !s.doc.Up(from) {
			s.finish(move, ls, move.GetOutcome())
		}
	case !s.doc.Up(to):
		delete(s.watches, move.GetId())
		if s.silence(to) >= s.patience(to, ls.placements()) {
			s.revert(move, ls, "the target was lost", false)
		}
	case move.GetStep() == pb.MoveStep_MOVE_STEP_SWITCH:
		failure := s.failure(move, ls)
		if !s.doc.Up(from) && !ls.all(func(l leg) bool { return !l.carries() || l.target.GetFilled() }) {
			failure = sourceLost
		}
		if failure != "" {
			s.beginRevert(move, ls, failure)
		}
	case !ls.all(func(l leg) bool { return l.target.stopped() }):
	case onlyCopy:
		// The source's untouched copy is the better one, so it is waited for as any lost member's is.
		if s.silence(from) >= s.patience(from, ls.placements()) {
			s.finish(move, ls, move.GetOutcome()+"; it stays there, since the source was lost")
		}
	default:
		s.revert(move, ls, move.GetOutcome(), true)
	}
}

func (s *State) beginRevert(move *pb.Move, ls legs, failure string) {
	for _, l := range ls {
		s.halt(l.placement, l.placement.GetHalt())
	}
	move = s.doc.Moves.Edit(move, func(m *pb.Move) {
		s.markStep(m, pb.MoveStep_MOVE_STEP_REVERT)
		m.Outcome = clip(failure)
	})
	s.emitMove(move, "reverting", "", "failed, and stops what it started: %s", failure)
}

// finish gives the unit to the target and releases the source's copy of whatever has proved ok.
func (s *State) finish(move *pb.Move, ls legs, outcome string) {
	var gap time.Duration
	for _, l := range ls {
		if l.source.stoppedAt != nil && l.target.upAt != nil {
			gap = max(gap, *l.target.upAt-*l.source.stoppedAt)
		}
		if l.target.GetProved() {
			s.release(move.GetFrom(), l.GetSource())
		}
		why := fmt.Sprintf("moved from %s by %s: %s%s", move.GetFrom(), move.GetId(), move.GetWhy(), aside(outcome))
		p := s.arrive(l.placement, l.target, why)
		if move.GetStep() == pb.MoveStep_MOVE_STEP_REVERT {
			s.restart(p)
		}
	}
	move = s.end(move, ls, pb.MoveState_MOVE_STATE_DONE, outcome)
	move.GapMs = math.Round(gap.Seconds()*1e4) / 10
	s.emitMove(move, "done", "", "is done: a gap of %.1f ms, %s sent%s", move.GetGapMs(), units.Size(move.GetBytes()), aside(outcome))
}

func aside(text string) string {
	if text == "" {
		return ""
	}
	return " (" + text + ")"
}

// revert gives the unit back to its source, whose directory no step has touched.
// A target that went silent after it may have started is not told to delete its copy, which could hold newer state.
func (s *State) revert(move *pb.Move, ls legs, outcome string, releaseTarget bool) {
	draining := s.doc.Members.Get(move.GetFrom()).GetDraining()
	for _, l := range ls {
		if releaseTarget {
			s.release(move.GetTo(), l.GetTarget())
		}
		// Starting from the source's copy would do again whatever it did on the target.
		spoilt := switched(move) && fleet.MobilityOf(s.doc.Specs.Get(l.GetSourceSpec())).Once &&
			(!releaseTarget || l.target.GetBegun())
		// Nothing has run at the source of one that was to resume, and nothing is booked there for it.
		rests := move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME && !spoilt
		switch p := s.goBack(l.placement, move, l.Leg, l.source, l.target, rests); {
		case spoilt:
			s.noteExit(s.halt(p, pb.Halt_HALT_SPOILT), "may have run on "+move.GetTo()+" in a move that failed ("+outcome+")")
		case rests:
		case !switched(move) && l.source.GetOutcome() != nil && p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED:
			// Another attempt would hide that it has ended.
		case move.GetStep() != pb.MoveStep_MOVE_STEP_WARM && fleet.MobilityOf(s.doc.Spec(p)).Live:
			// Its process is thawed first, whatever forces it off next.
			s.restart(p)
		case draining || move.GetCause() == pb.MoveCause_MOVE_CAUSE_OWNER && move.GetStep() != pb.MoveStep_MOVE_STEP_WARM:
			s.halt(p, pb.Halt_HALT_FORCED_OFF)
		case move.GetStep() != pb.MoveStep_MOVE_STEP_WARM:
			s.restart(p)
		}
	}
	move = s.end(move, ls, pb.MoveState_MOVE_STATE_REVERTED, outcome)
	s.shun(move)
	s.emitMove(move, "reverted", "", "is reverted: %s", outcome)
}

// end takes a move out of the document, and returns the record that its last event keeps as history.
func (s *State) end(move *pb.Move, ls legs, state pb.MoveState, outcome string) *pb.Move {
	s.doc.Moves.Delete(move.GetId())
	delete(s.watches, move.GetId())
	s.stir()
	ended := proto.CloneOf(move)
	ended.State, ended.Outcome, ended.EndedAt = state, clip(outcome), s.timestamp()
	for _, l := range ls {
		ended.Bytes += l.target.GetReceivedBytes()
	}
	return ended
}
