package move

import (
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// AbandonAll gives back to their sources the moves that were under way. If one went on to succeed, its target says so.
func (s *Moves) AbandonAll() {
	for _, move := range s.Doc.Moves.All() {
		if !s.HasRoom() {
			return
		}
		ls := s.legs(move)
		for _, l := range ls {
			s.placements.GoBack(l.placement, move, l.Leg, liveness.Report{}, liveness.Report{},
				move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME)
		}
		s.emit(s.end(move, ls, pb.MoveState_MOVE_STATE_REVERTED, "the fleet was restored from a backup taken while it ran"),
			"reverted", "", "is given up, as the fleet was restored")
	}
}

// judge decides a move whose target may have started. Going back needs proof that nothing runs there:
// the target's own word, or a silence long enough to treat it as a lost member.
func (s *Moves) judge(move *pb.Move, ls legs) {
	from, to := move.GetFrom(), move.GetTo()
	whole := ls.all(func(l leg) bool { return l.target.GetWhole() })
	// With the source away, a whole copy on the target is the only one within reach.
	onlyCopy := whole && !s.Doc.Up(from) && slices.ContainsFunc(ls, leg.carries)
	switch {
	case whole && ls.all(func(l leg) bool { return l.target.GetProved() }):
		// After a takeover, the source's next beat brings the start of the gap.
		if s.members.LastBeat(from) != nil || !s.Doc.Up(from) {
			s.finish(move, ls, move.GetOutcome())
		}
	case !s.Doc.Up(to):
		delete(s.watches, move.GetId())
		if s.members.Silence(to) >= s.members.Patience(to, ls.placements()) {
			s.revert(move, ls, "the target was lost", false)
		}
	case move.GetStep() == pb.MoveStep_MOVE_STEP_SWITCH:
		failure := s.failure(move, ls)
		if !s.Doc.Up(from) && !ls.all(func(l leg) bool { return !l.carries() || l.target.GetFilled() }) {
			failure = sourceLost
		}
		if failure != "" {
			s.beginRevert(s.noteTargetFailed(move, ls), ls, failure)
		}
	case !ls.all(func(l leg) bool { return l.target.Stopped() }):
	case onlyCopy:
		// The source's untouched copy is the better one, so it is waited for as any lost member's is.
		if s.members.Silence(from) >= s.members.Patience(from, ls.placements()) {
			s.finish(move, ls, move.GetOutcome()+"; it stays there, since the source was lost")
		}
	default:
		s.revert(move, ls, move.GetOutcome(), true)
	}
}

// noteTargetFailed marks a live move of work that names no mode, if it is failing for what its stop signal might get
// round: the target has ended by itself, or is stuck with the process. What only waits to resume is better off waiting.
func (s *Moves) noteTargetFailed(move *pb.Move, ls legs) *pb.Move {
	l := ls[0]
	failed := l.target.Ended() || fleet.Switched(move) && l.target.GetFilled()
	disturbed := l.target.GetInterrupted() || l.target.GetYield() != nil
	if !failed || disturbed || !s.tries(l.placement) || !s.Doc.MovesLive(move, l.placement) ||
		move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME || fleet.Switched(move) && move.GetHow() != pb.How_HOW_PROCESS {
		return move
	}
	return s.Doc.Moves.Edit(move, func(m *pb.Move) { m.TargetFailed = true })
}

// mayFollow reports whether a move that is being reverted is to be made again, with the stop signal.
func (s *Moves) mayFollow(move *pb.Move, l leg) bool {
	p := l.placement
	wanted := p.GetHalt() == pb.Halt_HALT_UNSPECIFIED || p.GetHalt() == pb.Halt_HALT_FORCED_OFF
	return move.GetTargetFailed() && wanted && s.Doc.Up(move.GetFrom()) && s.Doc.Up(move.GetTo()) &&
		l.source.GetOutcome() == nil && !s.Doc.Program(p).GetDeleting() && !fleet.Halting(s.Doc.Task(p))
}

func (s *Moves) beginRevert(move *pb.Move, ls legs, failure string) {
	for _, l := range ls {
		s.placements.Halt(l.placement, l.placement.GetHalt())
	}
	move = s.Doc.Moves.Edit(move, func(m *pb.Move) {
		s.markStep(m, pb.MoveStep_MOVE_STEP_REVERT)
		m.Outcome = commit.Clip(failure)
	})
	s.emit(move, "reverting", "", "failed, and stops what it started: %s", failure)
}

// finish gives the unit to the target and releases the source's copy of whatever has proved ok.
func (s *Moves) finish(move *pb.Move, ls legs, outcome string) {
	var gap time.Duration
	for _, l := range ls {
		if l.source.StoppedAt != nil && l.target.UpAt != nil {
			gap = max(gap, *l.target.UpAt-*l.source.StoppedAt)
		}
		if l.target.GetProved() {
			s.members.Release(move.GetFrom(), l.GetSource())
		}
		why := fmt.Sprintf("moved from %s by %s: %s%s", move.GetFrom(), move.GetId(), move.GetWhy(), reason.Aside(outcome))
		p := s.placements.Arrive(l.placement, l.target, why)
		if move.GetStep() == pb.MoveStep_MOVE_STEP_REVERT {
			s.placements.Restart(p)
		}
	}
	move = s.end(move, ls, pb.MoveState_MOVE_STATE_DONE, outcome)
	move.GapMs = math.Round(gap.Seconds()*1e4) / 10
	s.emit(move, "done", "", "is done: a gap of %.1f ms, %s sent%s",
		move.GetGapMs(), units.Size(move.GetBytes()), reason.Aside(outcome))
}

// revert gives the unit back to its source, whose directory no step has touched.
// A target that went silent after it may have started is not told to delete its copy, which could hold newer state.
func (s *Moves) revert(move *pb.Move, ls legs, outcome string, releaseTarget bool) {
	draining, follow := s.Doc.Members.Get(move.GetFrom()).GetDraining(), s.mayFollow(move, ls[0])
	for _, l := range ls {
		if releaseTarget {
			s.members.Release(move.GetTo(), l.GetTarget())
		}
		// Starting from the source's copy would do again whatever it did on the target.
		spoilt := fleet.Switched(move) && fleet.MobilityOf(s.Doc.Specs.Get(l.GetSourceSpec())).Once &&
			(!releaseTarget || l.target.GetBegun())
		// Nothing has run at the source of one that was to resume, and nothing is booked there for it.
		rests := move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME && !spoilt
		switch p := s.placements.GoBack(l.placement, move, l.Leg, l.source, l.target, rests); {
		case spoilt:
			exit := "may have run on " + move.GetTo() + " in a move that failed (" + outcome + ")"
			s.placements.NoteExit(s.placements.Halt(p, pb.Halt_HALT_SPOILT), pb.End_END_UNSPECIFIED, exit)
		case rests:
		case !fleet.Switched(move) && l.source.GetOutcome() != nil &&
			p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED:
			// Another attempt would hide that it has ended.
		case move.GetStep() != pb.MoveStep_MOVE_STEP_WARM && s.Doc.MovesLive(move, p), follow && fleet.Stranded(p):
			// Its process is thawed first, whatever forces it off next.
			s.placements.Restart(p)
		case follow:
		case draining || move.GetCause() == pb.MoveCause_MOVE_CAUSE_OWNER && move.GetStep() != pb.MoveStep_MOVE_STEP_WARM:
			s.placements.Halt(p, pb.Halt_HALT_FORCED_OFF)
		case move.GetStep() != pb.MoveStep_MOVE_STEP_WARM:
			s.placements.Restart(p)
		}
	}
	move = s.end(move, ls, pb.MoveState_MOVE_STATE_REVERTED, outcome)
	unit := s.Doc.UnitOf(s.Doc.Placements.Get(ls[0].GetPlacement()))
	if follow && !unit.Moving() && s.view.FitsAnew(unit, s.Doc.Members.Get(move.GetTo())) {
		move.FollowedBy = s.nextID()
		s.emit(move, "reverted", "", "is reverted, and made again with the stop signal: %s", outcome)
		s.start(unit, move.GetTo(), move.GetCause(), move.GetWhy(), "", move)
		return
	}
	s.avoidTarget(move)
	s.emit(move, "reverted", "", "is reverted: %s", outcome)
}

// end takes a move out of the document, and returns the record that its last event keeps as history.
func (s *Moves) end(move *pb.Move, ls legs, state pb.MoveState, outcome string) *pb.Move {
	s.Doc.Moves.Delete(move.GetId())
	delete(s.watches, move.GetId())
	s.Agenda.RoomFreed = true
	ended := proto.CloneOf(move)
	ended.State, ended.Outcome, ended.EndedAt = state, commit.Clip(outcome), s.Timestamp()
	for _, l := range ls {
		ended.Bytes += l.target.GetReceivedBytes()
	}
	return ended
}
