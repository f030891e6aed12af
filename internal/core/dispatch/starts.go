package dispatch

import (
	"cmp"
	"iter"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/histogram"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// AtOnce is how many of a step's subtasks may run.
// Each can leave a gap in the ranges of a record that must fit one message.
func AtOnce(t *pb.Task) uint32 {
	return min(cmp.Or(t.GetAtOnce(), fleet.MaxStretches), fleet.MaxStretches)
}

// AtLimit reports whether a task runs as many subtasks as it may, with so many more.
func AtLimit(t *pb.Task, starting uint32) bool {
	return t.GetStage() == fleet.WorkStage && fleet.In(t.GetSubtasks(), fleet.SubRunning).Len()+starting >= AtOnce(t)
}

// HoldsOut reports whether a task that has yet to start still waits for a member that it names in prefer.
func (s *Dispatcher) HoldsOut(t *pb.Task) bool {
	work := t.GetWork()
	if len(work.GetPrefer()) == 0 || work.GetLockstep() || t.GetStartedAt() != nil ||
		s.Now.Wall.Sub(t.GetChangedAt().AsTime()) >= s.Doc.Settings().PreferFor {
		return false
	}
	return slices.ContainsFunc(work.GetPrefer(), func(term string) bool {
		m := s.Doc.Members.Get(fleet.NamedMember(term))
		return sched.Open(m) && (work.GetPin() == "" || work.GetPin() == m.GetName()) &&
			s.view.NeverFits(work, t, s.Doc.Specs.Get(work.GetSpec()), []*pb.Member{m}) == ""
	})
}

// startSubtasks starts up to most of a task's subtasks, on the members that admit passes.
// fitted is false if it ran out of those.
func (s *Dispatcher) startSubtasks(t *pb.Task, most int, admit func(string) bool) (indexes []uint32, fitted bool) {
	var started fleet.Ranges
	if pending := fleet.In(fleet.Current(t), fleet.SubPending); !t.GetWork().GetLockstep() {
		started, fitted = s.startEach(t, most, admit)
	} else if fitted = pending.Len() == t.GetWork().GetReplicas() &&
		s.work.Groups.Form(t.GetWork(), s.work.Records.TaskRanks(t), admit); fitted {
		started = pending
	}
	if len(started) == 0 {
		return nil, fitted
	}
	if t.GetStartedAt() == nil {
		histogram.Observe(s.Waits, s.Now.Wall.Sub(t.GetWork().GetCreatedAt().AsTime()))
	}
	s.NoteStarted(t, started)
	return slices.Collect(started.All()), fitted
}

// NoteStarted records that subtasks have been given members.
func (s *Dispatcher) NoteStarted(t *pb.Task, started fleet.Ranges) {
	t = s.Doc.Tasks.Edit(s.work.Records.Shift(t, started, fleet.SubPending, fleet.SubRunning), func(t *pb.Task) {
		t.StartedAt, t.LastStartAt = cmp.Or(t.GetStartedAt(), s.Timestamp()), s.Timestamp()
		t.AwaitsAdmission = false
	})
	s.worstPriority = max(s.worstPriority, s.standingOf(t))
	if t.GetState() == fleet.Pending && t.GetStage() == fleet.WorkStage {
		s.work.Records.Turn(t, fleet.Stepped, "", "%s", s.work.Records.DescribeStep(t))
	}
}

func (s *Dispatcher) startEach(t *pb.Task, most int, admit func(string) bool) (started fleet.Ranges, fitted bool) {
	if anywhere := admit; s.HoldsOut(t) {
		admit = func(member string) bool {
			return anywhere(member) && slices.ContainsFunc(t.GetWork().GetPrefer(),
				func(term string) bool { return fleet.NamedMember(term) == member })
		}
	}
	// One search serves every subtask that starts afresh.
	var next func() (sched.Choice, bool)
	stop, fitted := func() {}, true
	defer func() { stop() }()
	for index := range fleet.In(fleet.Current(t), fleet.SubPending).All() {
		if AtLimit(t, started.Len()) || int(started.Len()) >= most || !s.HasRoom() {
			break
		}
		p := s.Doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), index))
		if p.GetMember() != "" {
			if next = nil; s.wake(p, admit) {
				started = started.With(fleet.One(index))
			} else {
				fitted = false
			}
			continue
		}
		if p == nil {
			p = s.work.Records.NewSubtask(t, index)
		}
		// One that resumes from a dump fits fewer members than the rest, one that has run may book more,
		// and one with a hint ranks them otherwise.
		hint, failedOn := s.work.Subtasks.Hint(t, p), s.work.Subtasks.FailedOn(t, p)
		unlike := p.GetProcess() != nil || p.GetCpuMeasured() || hint.Member != ""
		search := func(admit func(string) bool) sched.Choice {
			stop()
			demand := s.view.Demand(fleet.Unit{p})
			demand.Hint = hint
			next, stop = iter.Pull(s.planner.Place(demand, admit))
			choice, _ := next()
			return choice
		}
		var choice sched.Choice
		switch {
		case len(failedOn) > 0:
			choice = search(func(member string) bool { return !slices.Contains(failedOn, member) && admit(member) })
			if choice.Member == "" {
				choice = search(admit)
			}
		case next == nil || unlike:
			choice = search(admit)
		default:
			choice, _ = next()
		}
		if unlike || len(failedOn) > 0 {
			next = nil
		}
		if choice.Member == "" {
			return started, false
		}
		if p.GetLastExit() != "" && len(t.GetUnfit()) == 0 {
			choice.Why += "; before, it " + p.GetLastExit() + ", and " + s.placements.Origin(p)
		}
		p = s.placements.Place(p, choice.Member, choice.GPUs, "placed on "+choice.Member+": "+choice.Why)
		s.EmitRoutine(p, "placed", "%s", p.GetReason())
		started = started.With(fleet.One(index))
	}
	return started, fitted
}

// wake has a resting subtask carry on: where its directory is, or else by a move.
func (s *Dispatcher) wake(p *pb.Placement, admit func(string) bool) bool {
	unit, here := fleet.Unit{p}, p.GetMember()
	if !fleet.Resting(p) || p.GetMove() != "" || !s.Doc.Up(here) || p.GetSpec() != s.Doc.Program(p).GetSpec() {
		return false
	}
	refusal, pin := s.view.Fits(s.view.Demand(unit), s.Doc.Members.Get(here)), s.Doc.Program(p).GetPin()
	if refusal == nil && admit(here) && (pin == "" || pin == here) {
		s.EmitRoutine(s.placements.Restart(p), "resumed", "resumes on %s", here)
		return true
	}
	best, ok := s.moves.Targets(unit).Where(func(c sched.Candidate) bool {
		return s.moves.CanMove(here, c.Member) && admit(c.Member)
	}).Best()
	if why := "it carries on, and is pinned to " + pin; ok {
		if pin == "" {
			why = "it carries on, and " + here + " is held for other work"
		}
		if refusal != nil {
			why = "it carries on, and " + here + " " + refusal.String()
		}
		s.moves.Start(unit, best.Member, pb.MoveCause_MOVE_CAUSE_RESUME, why, "")
	}
	return ok
}
