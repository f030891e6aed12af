// Package move says what has to leave its member, and takes each move through its five steps.
package move

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Moves starts moves and sees them to their verdict.
type Moves struct {
	*commit.Commit
	view       sched.View
	rebalancer *sched.Rebalancer
	members    *liveness.Tracker
	placements *placement.Lifecycle

	watches map[string]*moveWatch
}

// NewMoves times the moves that are under way from now.
func NewMoves(c *commit.Commit, view sched.View, rebalancer *sched.Rebalancer, members *liveness.Tracker,
	placements *placement.Lifecycle,
) *Moves {
	return &Moves{
		Commit: c, view: view, rebalancer: rebalancer, members: members, placements: placements,
		watches: map[string]*moveWatch{},
	}
}

// noteHow says in a move that is being edited what a leg that has departed carries on from. A unit's gives the worst.
func (s *Moves) noteHow(move *pb.Move, l leg, p *pb.Placement) {
	process, i, name := l.source.GetProcess(), l.source.Interruption(), s.Doc.Label(p)
	live := process.GetImaged() && s.Doc.MovesLive(move, p)
	if process.GetImaged() && !live && l.carries() && s.Doc.Task(p) != nil {
		i = s.placements.GiveUpDump(p)
	}
	how, lost := pb.How_HOW_STATE, time.Duration(0)
	switch {
	case live:
		how = pb.How_HOW_PROCESS
	case !l.carries():
		how, lost = pb.How_HOW_FRESH, l.source.GetRanFor().AsDuration()
	case i != nil:
		how, lost = i.GetHow(), i.GetLost().AsDuration()
	default:
		lost = l.source.GetUnsaved().AsDuration()
	}
	move.How, move.LostMs = max(move.GetHow(), how), max(move.GetLostMs(), float64(lost.Milliseconds()))

	var notes []string
	if i != nil {
		notes = append(notes, name+": "+words.Interruption(name, i))
	} else if l.source.GetKilled() {
		notes = append(notes, name+" "+l.source.KilledNote())
	}
	if process.GetTrouble() != "" && !process.GetImaged() && s.Doc.MovesLive(move, p) {
		notes = append(notes, name+" restarts from its directory: "+process.GetTrouble())
	} else if move.GetFollows() != "" {
		notes = append(notes, name+" restarts from its directory: "+move.GetNotLive())
	}
	move.Outcome = cmp.Or(commit.Clip(strings.Join(notes, "; ")), move.GetOutcome())
}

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
	source, target liveness.Report
}

// legs pairs each of a move's placements with what both ends say of it.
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

// waking reports whether a process that was frozen for a move that failed is on its way back, to get its stop signal.
func (l leg) waking(move *pb.Move) bool {
	return move.GetFollows() != "" && l.source.GetPhase() < pb.Phase_PHASE_ALIVE && l.source.GetYield() == nil
}

// legs pairs each of a move's placements with what both ends say of it.
func (s *Moves) legs(move *pb.Move) legs {
	ls := make(legs, len(move.GetLegs()))
	for i, l := range move.GetLegs() {
		p := s.Doc.Placements.Get(l.GetPlacement())
		source, target := fleet.Attempts(move, p)
		ls[i] = leg{
			l, p, s.members.Report(move.GetFrom(), l.GetSource(), source), s.members.Report(move.GetTo(), l.GetTarget(), target),
		}
	}
	return ls
}

// Start begins a move to a member that the unit fits. actor is whoever asked for it.
func (s *Moves) Start(unit fleet.Unit, to string, cause pb.MoveCause, why, actor string) *pb.Move {
	return s.start(unit, to, cause, why, actor, nil)
}

func (s *Moves) nextID() string { return fmt.Sprint("mv", s.Doc.Head.GetMoves()+1) }

// start is given the live move that this one follows, if any.
func (s *Moves) start(unit fleet.Unit, to string, cause pb.MoveCause, why, actor string, failed *pb.Move) *pb.Move {
	head, id := unit.Head(), s.nextID()
	s.Doc.Head.Moves++
	move := &pb.Move{
		Id: id, Keyspace: head.GetKeyspace(), Programs: unit.Programs(), From: head.GetMember(), To: to,
		Forced: cause != pb.MoveCause_MOVE_CAUSE_GAIN, Cause: cause, Why: commit.Clip(why),
		State:   pb.MoveState_MOVE_STATE_RUNNING,
		TraceId: fleet.TraceID(s.Doc.Head.GetIncarnation(), id), Version: s.Version(), StartedAt: s.Timestamp(),
	}
	if failed != nil {
		move.Follows, move.NotLive = failed.GetId(), failed.GetOutcome()
	} else if i := slices.IndexFunc(unit, s.tries); i >= 0 {
		move.NotLive = commit.Clip(s.view.NotLive(unit[i], s.Doc.Members.Get(to)))
	}
	// A move keeps the spec that a roll-out has yet to replace, unless that roll-out cannot happen here,
	// or would book differently there.
	demand := s.view.Demand(unit)
	move.Scores = compared(s.ShownRanking(unit), move)
	updates := s.view.Misfit(unit) != nil || demand.Wants != demand.Holds
	specs := make([]*pb.Spec, len(unit))
	for i, p := range unit {
		if specs[i] = s.Doc.Spec(p); updates || specs[i].GetNeeds().GetGpus() > 0 {
			specs[i] = s.Doc.Specs.Get(s.Doc.Program(p).GetSpec())
		}
	}
	dealt, _ := s.view.Cards().Deal(unit, specs, s.Doc.Members.Get(to)) // The filter has passed.
	for i, p := range unit {
		spec := specs[i]
		l := &pb.Leg{
			Placement: fleet.PlacementID(p), Source: p.GetDirectory(), Target: s.placements.NewDirectory(p, spec),
			SourceSpec: p.GetSpec(), TargetSpec: spec.GetId(),
		}
		if l.Target.Name += id; dealt != nil {
			l.SourceGpus, l.TargetGpus = p.GetGpus(), dealt[i]
		}
		if s.Doc.Mobility(p).Carries {
			l.Target.FromManifest, l.Target.Shipped = "", p.GetDirectory().GetShipped()
			l.Target.FromHolder = &pb.Holder{Member: p.GetMember(), Directory: p.GetDirectory().GetName()}
			l.DiskBytes = s.view.Carried(p)
		}
		move.Legs = append(move.Legs, l)
		s.placements.Join(p, id)
	}
	s.markStep(move, pb.MoveStep_MOVE_STEP_WARM)
	s.Doc.Moves.Put(move)
	s.rebalancer.Began(move, s.Now.Elapsed)
	s.emit(move, "started", actor, "starts: %s", why)
	return move
}

func (s *Moves) tries(p *pb.Placement) bool { return fleet.MobilityOf(s.Doc.Spec(p)).Tries() }

func (s *Moves) markStep(move *pb.Move, step pb.MoveStep) {
	move.Step = step
	move.Steps = append(move.Steps, &pb.StepStart{Step: step, Leader: s.Doc.Head.GetLeader(), At: s.Timestamp()})
	delete(s.watches, move.GetId())
}

func (s *Moves) emit(move *pb.Move, kind, actor, format string, args ...any) {
	e := &pb.Event{
		Kind: "move." + kind, Keyspace: move.GetKeyspace(), Name: move.GetPrograms()[0], Actor: actor, Move: move,
	}
	s.Emit(e, "%s (%s, %s to %s) %s",
		move.GetId(), strings.Join(move.GetPrograms(), ", "), move.GetFrom(), move.GetTo(), fmt.Sprintf(format, args...))
}

// Advance takes each move as far as it can go. launch is called for a group once one of its ranks could switch.
func (s *Moves) Advance(launch func(*pb.Program)) {
	for _, id := range s.Doc.Moves.IDs() {
		if !s.HasRoom() {
			return
		}
		// A group's moves switch together, so an earlier one may have changed this.
		move := s.Doc.Moves.Get(id)
		switch ls := s.legs(move); move.GetStep() {
		case pb.MoveStep_MOVE_STEP_WARM, pb.MoveStep_MOVE_STEP_STOP:
			s.prepare(move, ls, launch)
		case pb.MoveStep_MOVE_STEP_SWITCH, pb.MoveStep_MOVE_STEP_REVERT:
			s.judge(move, ls)
		case pb.MoveStep_MOVE_STEP_UNSPECIFIED:
		}
	}
}

// prepare takes a move through its warm and stop steps. The target cannot have started, so a failure reverts at once.
func (s *Moves) prepare(move *pb.Move, ls legs, launch func(*pb.Program)) {
	failure := s.failure(move, ls)
	switch {
	case !s.Doc.Up(move.GetTo()):
		s.revert(move, ls, "the target was lost", true)
	case !s.Doc.Up(move.GetFrom()):
		s.revert(move, ls, sourceLost, true)
	case failure != "":
		s.revert(s.noteTargetFailed(move, ls), ls, failure, true)
	case move.GetStep() == pb.MoveStep_MOVE_STEP_WARM:
		if ls.all(func(l leg) bool { return l.target.GetPhase() == pb.Phase_PHASE_WARM && !l.waking(move) }) {
			s.beginStop(move, ls)
		}
	case !ls.all(func(l leg) bool { return l.source.Stopped() }):
	case s.Doc.Program(ls[0].placement).GetLockstep():
		// Waiting for the other ranks is no lack of progress.
		delete(s.watches, move.GetId())
		launch(s.Doc.Program(ls[0].placement))
	default:
		s.Switch(move)
	}
}

const sourceLost = "the source was lost before the target had everything"

// failure says why a move cannot go on, if it cannot.
func (s *Moves) failure(move *pb.Move, ls legs) string {
	var progress uint64
	limit := s.Doc.Settings().MoveTimeout
	for _, l := range ls {
		name := s.Doc.Label(l.placement)
		switch {
		case s.Doc.Program(l.placement).GetDeleting():
			return name + " was deleted"
		case !fleet.Switched(move) && s.Doc.Program(l.placement).GetLockstep() && !s.Doc.Forming(s.Doc.Program(l.placement)):
			return "its group could not form"
		case !fleet.Switched(move) && l.source.GetOutcome() != nil &&
			l.placement.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED:
			return name + " came to its end first"
		case move.GetStep() == pb.MoveStep_MOVE_STEP_WARM && fleet.Halting(s.Doc.Task(l.placement)):
			return name + " was paused or cancelled"
		case !fleet.Switched(move) && l.source.Stopped() && l.source.GetProcess().GetStays():
			return name + " stays: " + l.source.GetProcess().GetTrouble()
		case l.target.GetYield() != nil && !l.target.GetProved():
			return "the target had to make way: " + commit.Clip(l.target.GetYield().GetWhy())
		case l.target.Ended() && (!l.target.GetProved() || !l.target.GetWhole()):
			return fmt.Sprintf("on %s, %s %s", move.GetTo(), name, l.target.GetDetail())
		case !fleet.Switched(move) && l.carries() && (l.source.GetLost() || l.source.Stopped() && !l.source.GetWhole()):
			return fmt.Sprintf("on %s, %s %s", move.GetFrom(), name, l.source.GetDetail())
		}
		progress += l.source.GetProgress() + l.target.GetProgress()
		if move.GetStep() == pb.MoveStep_MOVE_STEP_STOP {
			limit += s.graceOf(l.placement)
		}
	}
	watch := s.watches[move.GetId()]
	if watch == nil || watch.progress != progress {
		watch = &moveWatch{progress, s.Now.Elapsed, s.members.Listened()}
		s.watches[move.GetId()] = watch
	}
	if s.Now.Elapsed-watch.progressAt <= limit {
		return ""
	}
	text := fmt.Sprintf("no progress for %s in its %s step", units.Duration(limit), fleet.Word(move.GetStep()))
	for _, l := range ls {
		if waiting := l.target.GetDetail(); waiting != "" {
			return fmt.Sprintf("%s: on %s, %s %s", text, move.GetTo(), s.Doc.Label(l.placement), waiting)
		}
	}
	return text
}

// graceOf includes the time that the subtasks beside a replica have, since they stop first.
func (s *Moves) graceOf(p *pb.Placement) time.Duration {
	var first time.Duration
	for _, follower := range s.Doc.Followers(p) {
		first = max(first, s.Doc.Spec(follower).GetStop().GetGrace().AsDuration())
	}
	return first + s.Doc.Spec(p).GetStop().GetGrace().AsDuration()
}

func (s *Moves) beginStop(move *pb.Move, ls legs) {
	for _, l := range ls {
		s.placements.Halt(l.placement, l.placement.GetHalt())
	}
	move = s.Doc.Moves.Edit(move, func(m *pb.Move) { s.markStep(m, pb.MoveStep_MOVE_STEP_STOP) })
	s.emit(move, "stopping", "", "is warm, and stops its guests")
}

// Switch is the commit after which the target may start.
func (s *Moves) Switch(move *pb.Move) {
	ls := s.legs(move)
	move = s.Doc.Moves.Edit(move, func(m *pb.Move) {
		s.markStep(m, pb.MoveStep_MOVE_STEP_SWITCH)
		for i, l := range ls {
			p := s.placements.Depart(l.placement, l.source)
			if m.Legs[i].Source = p.GetDirectory(); l.carries() {
				m.Legs[i].Target.Shipped, m.Legs[i].Target.SetUpFor = p.GetDirectory().GetShipped(), l.source.GetSetUpFor()
			}
			s.noteHow(m, l, p)
			s.placements.SwitchTo(p, m.GetTo(), m.Legs[i])
		}
	})
	s.emit(move, "switching", "", "has stopped its guests, and starts them on %s", move.GetTo())
}

// ForgiveStalls keeps the time in which the leader could not listen from counting as a move's lack of progress.
func (s *Moves) ForgiveStalls(forgiven liveness.Forgive) {
	for _, watch := range s.watches {
		watch.progressAt = forgiven(watch.progressAt, watch.listened)
	}
}

// CouldSwitch reports whether the guest of a rank's move has stopped.
func (s *Moves) CouldSwitch(move *pb.Move) bool {
	return move.GetStep() == pb.MoveStep_MOVE_STEP_STOP && s.legs(move)[0].source.Stopped()
}

// compared keeps few candidates, since each of a move's events holds them.
func compared(ranking sched.Ranking, move *pb.Move) []*pb.Candidate {
	const others = 2
	rest := ranking.Without(move.GetFrom()).Without(move.GetTo())
	list := Candidates(slices.Concat(ranking.Only(move.GetFrom()), ranking.Only(move.GetTo()),
		rest[:min(len(rest), others)]), "")
	for _, c := range list {
		c.Refusal = commit.Clip(c.GetRefusal())
	}
	return list
}

// Explain says how far a move has come, and what it waits for.
func (s *Moves) Explain(move *pb.Move) (now, change string) {
	now = fmt.Sprintf("it is moving from %s to %s (%s, in its %s step): %s",
		move.GetFrom(), move.GetTo(), move.GetId(), fleet.Word(move.GetStep()), move.GetWhy())
	if to := move.GetTo(); !s.Doc.Up(to) {
		left := s.members.Patience(to, s.legs(move).placements()) - s.members.Silence(to)
		return now + "; " + to + " is down, and may have started it",
			fmt.Sprintf("%s returning, or a revert in %s", to, units.Seconds(left))
	}
	for _, l := range s.legs(move) {
		if detail := l.source.GetDetail(); detail != "" && !l.source.Ended() {
			now += fmt.Sprintf("; on %s, %s %s", move.GetFrom(), s.Doc.Label(l.placement), detail)
		}
		if detail := l.target.GetDetail(); detail != "" {
			now += fmt.Sprintf("; on %s, %s %s", move.GetTo(), s.Doc.Label(l.placement), detail)
		}
	}
	return now, fmt.Sprintf("its verdict; %s without progress reverts it", units.Duration(s.Doc.Settings().MoveTimeout))
}
