package control

import (
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The exit codes of what ended without one of its own.
const (
	exitFailure   = 1
	exitCancelled = 130
)

// tendTask takes in what a task's subtasks report, and moves it on as far as it can go.
func (s *State) tendTask(id string) {
	for more := true; more && s.room(); {
		// A state that only passes goes first, so that subtasks are judged by the one that follows it.
		state := s.doc.Tasks.Get(id).GetState()
		passing := (state == fleet.Resuming || state == fleet.Cancelling) && !s.doc.Tasks.Get(id).GetWork().GetDeleting()
		if work := s.doc.Work(id); work.GetLockstep() && !passing {
			s.tendGroup(work)
		}
		for _, p := range s.toTend(id) {
			switch {
			case passing:
			case s.room():
				// A rank's end changes its peers' records.
				s.tendSubtask(s.doc.Tasks.Get(id), s.doc.Placements.Get(fleet.PlacementID(p)))
			default:
				s.doc.Touch(p)
			}
		}
		more = s.room() && s.advance(s.doc.Tasks.Get(id))
	}
	if !s.room() {
		s.due.Add(id)
	}
	if !s.wide(id) {
		delete(s.tendedAs, id)
	}
	s.enqueue(id, false)
}

// advance reports whether it changed the task's state or stage.
func (s *State) advance(t *pb.Task) bool {
	if t.GetWork().GetDeleting() {
		s.remove(t)
		return false
	}
	switch t.GetState() {
	case fleet.Pending, fleet.Running:
		return s.proceed(t)
	case fleet.Cancelling:
		s.turn(t, fleet.Settled, "", "stops its subtasks")
		return true
	case fleet.Reverting:
		return s.windDown(t)
	case fleet.Pausing:
		if t = s.shiftAll(t, fleet.SubPending, fleet.SubPaused); len(fleet.Current(t).GetRunning()) == 0 {
			s.turn(t, fleet.Settled, "", "is paused")
		}
	case fleet.Resuming:
		s.turn(s.shiftAll(t, fleet.SubPaused, fleet.SubPending), fleet.Settled, "", "carries on")
		return true
	default:
	}
	return false
}

// proceed is the life of a task that nobody has asked anything of.
func (s *State) proceed(t *pb.Task) bool {
	if depends(t) {
		return s.awaitOthers(t)
	}
	current, placed := fleet.Current(t), s.doc.Placed(fleet.TaskID(t)) > 0
	failed, unrunnable := len(current.GetFailed()) > 0, t.GetError().GetUnrunnable()
	switch {
	case t.GetState() == fleet.Pending && t.GetStartedAt() != nil && t.GetStage() == fleet.WorkStage:
		s.turn(t, fleet.Stepped, "", "%s", s.describeStep(t))
	case failed && t.GetStage() == fleet.WorkStage && t.GetOnError() == pb.OnError_ON_ERROR_WAIT:
		s.turn(t, fleet.Held, "", "waits for `sublet retry` or `sublet cancel`: %s", t.GetError().GetText())
	case failed && (t.GetStage() == fleet.PlanStage || t.GetOnError() == pb.OnError_ON_ERROR_REVERT) && (!unrunnable || len(s.doc.Recipe(t).GetOnRevert()) > 0):
		s.turn(t, fleet.GaveUp, "", "gives up: %s", t.GetError().GetText())
	case len(current.GetPending()) > 0 && (unrunnable || len(current.GetFailed()) > 2*fleet.MaxStretches):
		s.emitTask(s.shiftAll(t, fleet.SubPending, fleet.SubCanceled), "curtailed", "", "starts no more subtasks, since they could not run or so many have failed")
	case placed || len(current.GetPending()) > 0:
		return false
	case failed || len(current.GetCanceled()) > 0:
		s.turn(t, fleet.Broke, "", "has failed: %s", t.GetError().GetText())
	case t.GetStep() == t.GetSteps():
		s.turn(t, fleet.Finished, "", "has succeeded")
	default:
		if t = s.doc.Tasks.Edit(t, func(t *pb.Task) { s.enterStep(t, t.GetStep()+1) }); t.GetState() == fleet.Running {
			s.turn(t, fleet.Stepped, "", "%s", s.describeStep(t))
		}
	}
	return true
}

func (s *State) describeStep(t *pb.Task) string {
	switch step, total := s.doc.Step(t), fleet.Total(t.GetSubtasks()); {
	case t.GetStage() == fleet.PlanStage:
		return "plans its step " + step.GetName()
	case t.GetSteps() > 1:
		return fmt.Sprintf("runs its step %s, of %s", step.GetName(), units.Count(total, "subtask"))
	case fleet.Fans(step):
		return "runs its " + units.Count(total, "subtask")
	}
	return "is running"
}

// windDown ends a task that is reverting: its subtasks stop, and then on_revert runs.
func (s *State) windDown(t *pb.Task) bool {
	if t.GetStage() != fleet.RevertStage {
		t = s.shiftAll(s.shiftAll(t, fleet.SubPending, fleet.SubCanceled), fleet.SubPaused, fleet.SubCanceled)
	}
	switch {
	case s.doc.Placed(fleet.TaskID(t)) > 0 || len(fleet.Current(t).GetPending()) > 0:
		return false
	case t.GetStage() != fleet.RevertStage && t.GetStartedAt() != nil && len(s.doc.Recipe(t).GetOnRevert()) > 0:
		s.doc.Tasks.Edit(t, func(t *pb.Task) { s.enterStage(t, fleet.RevertStage) })
	case t.GetRevertError() != "":
		s.turn(t, fleet.Settled, "", "has ended (%s), though %s", s.errorWords(t), t.GetRevertError())
	default:
		s.turn(t, fleet.Settled, "", "has ended: %s", t.GetError().GetText())
	}
	return true
}

// enterStep and enterStage change a record that is being edited.
func (s *State) enterStep(t *pb.Task, number uint32) {
	t.Step, t.Subtasks, t.Items, t.AtOnce = number, nil, "", 0
	step, indexes := s.doc.Step(t), fleet.One(0)
	switch t.OnError = fleet.OnError(s.doc.Recipe(t), step); {
	case len(step.GetPlan()) > 0:
		s.enterStage(t, fleet.PlanStage)
		return
	case step.GetArray() != "":
		indexes, t.AtOnce, _ = fleet.ParseArray(step.GetArray()) // It was checked when it was submitted.
	case step.GetEach() != nil:
		indexes, t.Items = fleet.Span(0, step.GetEach().GetCount()), step.GetEach().GetManifest()
	}
	t.Subtasks = &pb.Subtasks{Pending: indexes}
	s.enterStage(t, fleet.WorkStage)
}

func (s *State) enterStage(t *pb.Task, stage pb.Stage) {
	if t.Stage, t.Errand, t.Unfit = stage, nil, nil; stage != fleet.WorkStage {
		t.Errand = &pb.Subtasks{Pending: fleet.One(0)}
	}
	s.respecify(t)
}

func (s *State) respecify(t *pb.Task) {
	spec := fleet.StageSpec(t, s.doc.Recipe(t))
	if t.Work.Spec = spec.GetId(); s.doc.Specs.Get(spec.GetId()) == nil {
		s.doc.Specs.Put(spec)
	}
}

// turn is the only way for a task to change state. Callers have made sure that the table allows it.
func (s *State) turn(t *pb.Task, cause fleet.Cause, actor, format string, args ...any) *pb.Task {
	t = s.doc.Tasks.Edit(t, func(t *pb.Task) {
		next, ok := fleet.Next(t, cause)
		if !ok {
			panic(fmt.Sprintf("task %s is %s, where %q cannot happen", fleet.TaskID(t), fleet.Word(t.GetState()), cause))
		}
		if t.ModifiedFrom = pb.TaskState_TASK_STATE_UNSPECIFIED; cause == fleet.Modify {
			t.ModifiedFrom = t.GetState()
		}
		if t.State, t.ChangedAt, t.EndedAt, t.Fetched = next, s.timestamp(), nil, false; fleet.Ended(t) {
			t.EndedAt = s.timestamp()
		}
	})
	s.emitTask(t, fleet.Word(t.GetState()), actor, format, args...)
	return t
}

func (s *State) shift(t *pb.Task, which fleet.Ranges, from, to pb.SubtaskState) *pb.Task {
	if len(which) == 0 {
		return t
	}
	return s.doc.Tasks.Edit(t, func(t *pb.Task) {
		if err := fleet.Shift(fleet.Current(t), which, from, to); err != nil {
			panic(fmt.Sprintf("task %s: %v", fleet.TaskID(t), err))
		}
	})
}

func (s *State) shiftAll(t *pb.Task, from, to pb.SubtaskState) *pb.Task {
	return s.shift(t, fleet.In(fleet.Current(t), from), from, to)
}

// fault keeps the first error. That nothing more can run is noted whenever it comes.
func (s *State) fault(t *pb.Task, err *pb.TaskError) *pb.Task {
	return s.doc.Tasks.Edit(t, func(t *pb.Task) {
		if err.Text = clip(err.GetText()); t.GetError() == nil {
			t.Error = err
		}
		t.Error.Unrunnable = t.GetError().GetUnrunnable() || err.GetUnrunnable()
	})
}

func (s *State) emitTask(t *pb.Task, kind, actor, format string, args ...any) {
	work := t.GetWork()
	e := &pb.Event{Kind: "task." + kind, Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor}
	if kind == fleet.Word(t.GetState()) {
		e.Finished = s.finished(t)
	}
	s.emit(e, "%s %s", work.GetName(), fmt.Sprintf(format, args...))
}
