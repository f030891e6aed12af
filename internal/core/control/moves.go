package control

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// moveWatch times a move's lack of progress.
type moveWatch struct {
	progress   uint64
	progressAt time.Duration
	// listened is how long the leader had listened by then.
	listened time.Duration
}

// leg is one placement's part in a move, with what each end says of it.
type leg struct {
	*pb.Leg
	placement      *pb.Placement
	source, target report
}

type legs []leg

func (ls legs) all(ok func(leg) bool) bool {
	return !slices.ContainsFunc(ls, func(l leg) bool { return !ok(l) })
}

func (ls legs) placements() []*pb.Placement {
	placements := make([]*pb.Placement, len(ls))
	for i, l := range ls {
		placements[i] = l.placement
	}
	return placements
}

func (l leg) carries() bool { return l.GetTarget().GetFromHolder() != nil }

func switched(move *pb.Move) bool { return move.GetStep() >= pb.MoveStep_MOVE_STEP_SWITCH }

// attempts gives the attempt under which each end of a move knows a placement.
// The target has none before the switch, so a restart at the source does not disturb it.
func attempts(move *pb.Move, p *pb.Placement) (source, target uint32) {
	if switched(move) {
		return p.GetAttempt() - 1, p.GetAttempt()
	}
	return p.GetAttempt(), 0
}

func (s *State) legs(move *pb.Move) legs {
	ls := make(legs, len(move.GetLegs()))
	for i, l := range move.GetLegs() {
		p := s.doc.Placements.Get(l.GetPlacement())
		source, target := attempts(move, p)
		ls[i] = leg{l, p, s.report(move.GetFrom(), l.GetSource(), source), s.report(move.GetTo(), l.GetTarget(), target)}
	}
	return ls
}

func (s *State) startMove(unit fleet.Unit, to string, cause pb.MoveCause, why, actor string) *pb.Move {
	s.doc.Head.Moves++
	head, id := unit.Head(), fmt.Sprint("mv", s.doc.Head.GetMoves())
	move := &pb.Move{
		Id: id, Keyspace: head.GetKeyspace(), Programs: unit.Programs(), From: head.GetMember(), To: to,
		Forced: cause != pb.MoveCause_MOVE_CAUSE_GAIN, Cause: cause, Why: clip(why), State: pb.MoveState_MOVE_STATE_RUNNING,
		TraceId: fleet.TraceID(s.doc.Head.GetIncarnation(), id), Version: s.version(), StartedAt: s.timestamp(),
	}
	// A move keeps the spec that a roll-out has yet to replace, unless that roll-out cannot happen here, or would book differently there.
	demand := s.view.Demand(unit)
	move.Scores = compared(s.shownRanking(unit), move)
	updates := s.view.Misfit(unit) != nil || demand.Wants != demand.Holds
	specs := make([]*pb.Spec, len(unit))
	for i, p := range unit {
		if specs[i] = s.doc.Spec(p); updates || specs[i].GetNeeds().GetGpus() > 0 {
			specs[i] = s.doc.Specs.Get(s.doc.Program(p).GetSpec())
		}
	}
	dealt, _ := s.view.Deal(unit, specs, s.doc.Members.Get(to)) // The filter has passed.
	for i, p := range unit {
		spec := specs[i]
		l := &pb.Leg{Placement: fleet.PlacementID(p), Source: p.GetDirectory(), Target: s.newDirectory(p, spec), SourceSpec: p.GetSpec(), TargetSpec: spec.GetId()}
		if l.Target.Name += id; dealt != nil {
			l.SourceGpus, l.TargetGpus = p.GetGpus(), dealt[i]
		}
		if s.doc.Mobility(p).Carries {
			l.Target.FromManifest, l.Target.Shipped = "", p.GetDirectory().GetShipped()
			l.Target.FromHolder = &pb.Holder{Member: p.GetMember(), Directory: p.GetDirectory().GetName()}
			l.DiskBytes = s.view.Carried(p)
		}
		move.Legs = append(move.Legs, l)
		s.join(p, id)
	}
	s.markStep(move, pb.MoveStep_MOVE_STEP_WARM)
	s.doc.Moves.Put(move)
	s.rebalancer.Began(move, s.now.Elapsed)
	s.emitMove(move, "started", actor, "starts: %s", why)
	return move
}

func (s *State) markStep(move *pb.Move, step pb.MoveStep) {
	move.Step = step
	move.Steps = append(move.Steps, &pb.StepStart{Step: step, Leader: s.doc.Head.GetLeader(), At: s.timestamp()})
	delete(s.watches, move.GetId())
}

func (s *State) emitMove(move *pb.Move, kind, actor, format string, args ...any) {
	e := &pb.Event{Kind: "move." + kind, Keyspace: move.GetKeyspace(), Name: move.GetPrograms()[0], Actor: actor, Move: move}
	s.emit(e, "%s (%s, %s to %s) %s", move.GetId(), strings.Join(move.GetPrograms(), ", "), move.GetFrom(), move.GetTo(), fmt.Sprintf(format, args...))
}

func (s *State) advanceMoves() {
	for _, id := range s.doc.Moves.IDs() {
		if !s.room() {
			return
		}
		// A group's moves switch together, so an earlier one may have changed this.
		move := s.doc.Moves.Get(id)
		switch ls := s.legs(move); move.GetStep() {
		case pb.MoveStep_MOVE_STEP_WARM, pb.MoveStep_MOVE_STEP_STOP:
			s.prepare(move, ls)
		case pb.MoveStep_MOVE_STEP_SWITCH, pb.MoveStep_MOVE_STEP_REVERT:
			s.judge(move, ls)
		case pb.MoveStep_MOVE_STEP_UNSPECIFIED:
		}
	}
}

// prepare takes a move through its warm and stop steps. The target cannot have started, so a failure reverts at once.
func (s *State) prepare(move *pb.Move, ls legs) {
	failure := s.failure(move, ls)
	switch {
	case !s.doc.Up(move.GetTo()):
		s.revert(move, ls, "the target was lost", true)
	case !s.doc.Up(move.GetFrom()):
		s.revert(move, ls, sourceLost, true)
	case failure != "":
		s.revert(move, ls, failure, true)
	case move.GetStep() == pb.MoveStep_MOVE_STEP_WARM:
		if ls.all(func(l leg) bool { return l.target.GetPhase() == pb.Phase_PHASE_WARM }) {
			s.beginStop(move, ls)
		}
	case !ls.all(func(l leg) bool { return l.source.stopped() }):
	case s.doc.Program(ls[0].placement).GetLockstep():
		// Waiting for the other ranks is no lack of progress.
		delete(s.watches, move.GetId())
		s.launch(s.doc.Program(ls[0].placement))
	default:
		s.beginSwitch(move, ls)
	}
}

const sourceLost = "the source was lost before the target had everything"

// failure says why a move cannot go on, if it cannot.
func (s *State) failure(move *pb.Move, ls legs) string {
	var progress uint64
	limit := s.doc.Settings().MoveTimeout
	for _, l := range ls {
		name := s.doc.Label(l.placement)
		switch {
		case s.doc.Program(l.placement).GetDeleting():
			return name + " was deleted"
		case !switched(move) && s.doc.Program(l.placement).GetLockstep() && !s.forming(s.doc.Program(l.placement)):
			return "its group could not form"
		case !switched(move) && l.source.GetOutcome() != nil && l.placement.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED:
			return name + " came to its end first"
		case move.GetStep() == pb.MoveStep_MOVE_STEP_WARM && halting(s.doc.Task(l.placement)):
			return name + " was paused or cancelled"
		case !switched(move) && l.source.stopped() && l.source.GetProcess().GetStays():
			return name + " stays: " + l.source.GetProcess().GetTrouble()
		case l.target.GetYield() != nil && !l.target.GetProved():
			return "the target had to make way: " + clip(l.target.GetYield().GetWhy())
		case l.target.ended() && (!l.target.GetProved() || !l.target.GetWhole()):
			return fmt.Sprintf("on %s, %s %s", move.GetTo(), name, l.target.GetDetail())
		case !switched(move) && l.carries() && (l.source.GetLost() || l.source.stopped() && !l.source.GetWhole()):
			return fmt.Sprintf("on %s, %s %s", move.GetFrom(), name, l.source.GetDetail())
		}
		progress += l.source.GetProgress() + l.target.GetProgress()
		if move.GetStep() == pb.MoveStep_MOVE_STEP_STOP {
			limit += s.doc.Spec(l.placement).GetStop().GetGrace().AsDuration()
		}
	}
	watch := s.watches[move.GetId()]
	if watch == nil || watch.progress != progress {
		watch = &moveWatch{progress, s.now.Elapsed, s.listened()}
		s.watches[move.GetId()] = watch
	}
	if s.now.Elapsed-watch.progressAt <= limit {
		return ""
	}
	text := fmt.Sprintf("no progress for %s in its %s step", units.Duration(limit), fleet.Word(move.GetStep()))
	for _, l := range ls {
		if waiting := l.target.GetDetail(); waiting != "" {
			return fmt.Sprintf("%s: on %s, %s %s", text, move.GetTo(), s.doc.Label(l.placement), waiting)
		}
	}
	return text
}

func halting(t *pb.Task) bool {
	return t.GetState() == fleet.Pausing || t.GetState() == fleet.Reverting && t.GetStage() != fleet.RevertStage
}

func (s *State) beginStop(move *pb.Move, ls legs) {
	for _, l := range ls {
		s.halt(l.placement, l.placement.GetHalt())
	}
	move = s.doc.Moves.Edit(move, func(m *pb.Move) { s.markStep(m, pb.MoveStep_MOVE_STEP_STOP) })
	s.emitMove(move, "stopping", "", "is warm, and stops its guests")
}

// beginSwitch is the commit after which the target may start.
func (s *State) beginSwitch(move *pb.Move, ls legs) {
	move = s.doc.Moves.Edit(move, func(m *pb.Move) {
		s.markStep(m, pb.MoveStep_MOVE_STEP_SWITCH)
		for i, l := range ls {
			noteHow(m, l)
			p := s.depart(l.placement, l.source)
			if m.Legs[i].Source = p.GetDirectory(); l.carries() {
				m.Legs[i].Target.Shipped, m.Legs[i].Target.SetUpFor = p.GetDirectory().GetShipped(), l.source.GetSetUpFor()
			}
			if process := l.source.GetProcess(); process.GetTrouble() != "" && !process.GetImaged() {
				m.Outcome = clip(s.doc.Label(p) + " restarts from its directory: " + process.GetTrouble())
			}
			if i := l.source.interruption(); i != nil {
				m.Outcome = clip(s.doc.Label(p) + ": " + words.Interruption(s.doc.Label(p), i))
			} else if l.source.GetKilled() {
				m.Outcome = s.doc.Label(p) + " " + l.source.killedNote()
			}
			s.switchTo(p, m.GetTo(), m.Legs[i])
		}
	})
	s.emitMove(move, "switching", "", "has stopped its guests, and starts them on %s", move.GetTo())
}
