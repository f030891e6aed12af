package work

import (
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/redact"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Tasks takes each task through its steps.
type Tasks struct {
	base
	records  *Records
	groups   *Groups
	runners  *Runners
	subtasks *Subtasks
	bounds   *quota.Bounds
	// tendedAs holds each wide task as it was when all its placements were last looked at.
	tendedAs map[string]*pb.Task
	begins   map[string]time.Time
}

// remove takes a deleted task away once nothing of it runs, over as many commits as its results need.
func (s *Tasks) remove(t *pb.Task) {
	id := fleet.TaskID(t)
	if s.Doc.Placed(id) > 0 {
		return
	}
	for _, page := range s.Doc.Results.PagesOf(id) {
		if !s.HasRoom() {
			return
		}
		s.Doc.Results.Delete(page)
	}
	s.Doc.Recipes.Delete(id)
	s.Doc.Tasks.Delete(id)
	s.groups.forget(id)
	s.bounds.ForgetAdvice()
	s.EmitWork(t.GetWork(), "task.deleted", "", "is gone, with its files")
	s.runners.DropPool(fleet.Qualify(t.GetWork().GetKeyspace(), t.GetRunner().GetPool()))
}

// The exit codes of what ended without one of its own.
const (
	exitFailure   = 1
	ExitCancelled = 130
)

// Tend takes in what a task's subtasks Report_, and moves it on as far as it can go.
func (s *Tasks) Tend(id string) {
	for more := true; more && s.HasRoom(); {
		// A state that only passes goes first, so that subtasks are judged by the one that follows it.
		state := s.Doc.Tasks.Get(id).GetState()
		passing := (state == fleet.Resuming || state == fleet.Cancelling) && !s.Doc.Tasks.Get(id).GetWork().GetDeleting()
		if work := s.Doc.Work(id); work.GetLockstep() && !passing {
			s.groups.tend(work)
		}
		for _, p := range s.toTend(id) {
			switch {
			case passing:
			case s.HasRoom():
				s.Look()
				// A rank's end changes its peers' records.
				s.subtasks.tend(s.Doc.Tasks.Get(id), s.Doc.Placements.Get(fleet.PlacementID(p)))
			default:
				s.Doc.Touch(p)
			}
		}
		more = s.HasRoom() && s.advance(s.Doc.Tasks.Get(id))
	}
	if !s.HasRoom() {
		s.Agenda.Due.Add(id)
	}
	if !s.wide(id) {
		delete(s.tendedAs, id)
	}
}

// advance reports whether it changed the task's state or stage.
func (s *Tasks) advance(t *pb.Task) bool {
	if t.GetWork().GetDeleting() {
		s.remove(t)
		return false
	}
	if s.followIndexes(t) {
		return true
	}
	switch t.GetState() {
	case fleet.Pending, fleet.Running:
		return s.proceed(t)
	case fleet.Cancelling:
		s.records.Turn(t, fleet.Settled, "", "stops its subtasks")
		return true
	case fleet.Reverting:
		return s.windDown(t)
	case fleet.Pausing:
		if t = s.records.ShiftAll(t, fleet.SubPending, fleet.SubPaused); len(fleet.Current(t).GetRunning()) == 0 {
			s.records.Turn(t, fleet.Settled, "", "is paused")
		}
	case fleet.Resuming:
		woken := fleet.In(fleet.Current(t), fleet.SubPaused).Without(t.GetPausedByIndex())
		s.records.Turn(s.records.Shift(t, woken, fleet.SubPaused, fleet.SubPending), fleet.Settled, "", "carries on")
		return true
	default:
	}
	return false
}

// followIndexes pauses or cancels the subtasks that were named in a request and do not run. It reports whether there
// were any.
func (s *Tasks) followIndexes(t *pb.Task) bool {
	if t.GetStage() != fleet.WorkStage || len(t.GetPausedByIndex())+len(t.GetCancelledByIndex()) == 0 {
		return false
	}
	before := t
	shift := func(named fleet.Ranges, from, to pb.SubtaskState) {
		t = s.records.Shift(t, named.Within(fleet.In(t.GetSubtasks(), from)), from, to)
	}
	shift(t.GetCancelledByIndex(), fleet.SubPending, fleet.SubCanceled)
	shift(t.GetCancelledByIndex(), fleet.SubPaused, fleet.SubCanceled)
	shift(t.GetPausedByIndex(), fleet.SubPending, fleet.SubPaused)
	return t != before
}

// proceed is the life of a task that nobody has asked anything of.
func (s *Tasks) proceed(t *pb.Task) bool {
	if fleet.Depends(t) {
		return s.awaitOthers(t)
	}
	t = s.Regroup(t)
	current, placed := fleet.Current(t), s.Doc.Placed(fleet.TaskID(t)) > 0
	failed, unrunnable := len(current.GetFailed()) > 0, t.GetError().GetUnrunnable()
	switch {
	case t.GetState() == fleet.Pending && t.GetStartedAt() != nil && t.GetStage() == fleet.WorkStage:
		s.records.Turn(t, fleet.Stepped, "", "%s", s.records.DescribeStep(t))
	case failed && t.GetStage() == fleet.WorkStage && t.GetOnError() == pb.OnError_ON_ERROR_WAIT:
		s.records.Turn(t, fleet.Held, "", "waits for `sublet retry` or `sublet cancel`: %s", t.GetError().GetText())
	case failed && (t.GetStage() == fleet.PlanStage || t.GetOnError() == pb.OnError_ON_ERROR_REVERT) &&
		(!unrunnable || len(s.Doc.Recipe(t).GetOnRevert()) > 0):
		s.records.Turn(t, fleet.GaveUp, "", "gives up: %s", t.GetError().GetText())
	case len(current.GetPending()) > 0 && (unrunnable || len(current.GetFailed()) > 2*fleet.MaxStretches):
		s.EmitWork(s.records.ShiftAll(t, fleet.SubPending, fleet.SubCanceled).GetWork(), "task.curtailed", "",
			"starts no more subtasks, since they could not run or so many have failed")
	case placed || len(current.GetPending()) > 0 || len(current.GetPaused()) > 0:
		return false
	case len(current.GetCanceled()) > 0 && t.GetError() == nil:
		text := fmt.Sprintf("%s/%s was cancelled", t.GetWork().GetName(), fleet.In(current, fleet.SubCanceled))
		t = s.records.fault(t, &pb.TaskError{Text: text, ExitCode: ExitCancelled, Cancelled: true})
		s.records.Turn(t, fleet.Broke, "", "has ended: %s", text)
	case failed || len(current.GetCanceled()) > 0:
		s.records.Turn(t, fleet.Broke, "", "has failed: %s", t.GetError().GetText())
	case t.GetStep() == t.GetSteps():
		s.dropRestarts(t)
		s.records.Turn(s.cleanUp(t), fleet.Finished, "", "has succeeded")
	default:
		if t = s.Doc.Tasks.Edit(t,
			func(t *pb.Task) { s.records.EnterStep(t, t.GetStep()+1) }); t.GetState() == fleet.Running {
			s.records.Turn(t, fleet.Stepped, "", "%s", s.records.DescribeStep(t))
		}
	}
	return true
}

// cleanUp takes the credentials out of the meta of a task that has succeeded, so that its history and backups have
// none. One that has ended otherwise needs them for a retry, and only shows them no more.
func (s *Tasks) cleanUp(t *pb.Task) *pb.Task {
	recipe := s.Doc.Recipe(t)
	meta := redact.JSON(recipe.GetMeta())
	if meta == recipe.GetMeta() {
		return t
	}
	s.Doc.Recipes.Edit(recipe, func(r *pb.Recipe) { r.Meta = meta })
	return s.Doc.Tasks.Edit(t, s.records.Respecify)
}

// windDown ends a task that is reverting: its subtasks stop, and then on_revert runs.
func (s *Tasks) windDown(t *pb.Task) bool {
	if t.GetStage() != fleet.RevertStage {
		t = s.records.ShiftAll(s.records.ShiftAll(t, fleet.SubPending, fleet.SubCanceled), fleet.SubPaused, fleet.SubCanceled)
	}
	switch {
	case s.Doc.Placed(fleet.TaskID(t)) > 0 || len(fleet.Current(t).GetPending()) > 0:
		return false
	case t.GetStage() != fleet.RevertStage && t.GetStartedAt() != nil && len(s.Doc.Recipe(t).GetOnRevert()) > 0:
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { s.records.EnterStage(t, fleet.RevertStage) })
	case t.GetRevertError() != "":
		s.records.Turn(t, fleet.Settled, "", "has ended (%s), though %s", reason.TaskError(t), t.GetRevertError())
	default:
		s.records.Turn(t, fleet.Settled, "", "has ended: %s", t.GetError().GetText())
	}
	return true
}

// wide reports whether a task has several placements, of which each is judged by itself.
func (s *Tasks) wide(id string) bool { return s.Doc.Placed(id) > 1 && !s.Doc.Work(id).GetLockstep() }

// toTend lists the placements of a task that need a look.
// One subtask's end should cost the same however many others run.
func (s *Tasks) toTend(id string) []*pb.Placement {
	t, touched := s.Doc.Tasks.Get(id), s.Doc.TouchedReplicas(id)
	if s.wide(id) && asksTheSame(s.tendedAs[id], t) {
		return touched
	}
	s.tendedAs[id] = t
	return s.Doc.Replicas(id)
}

// asksTheSame compares all that a task's record means for a subtask whose own record has not changed.
func asksTheSame(a, b *pb.Task) bool {
	return a.GetState() == b.GetState() && a.GetStep() == b.GetStep() && a.GetStage() == b.GetStage() &&
		a.GetRetries() == b.GetRetries() &&
		slices.Equal(fleet.Current(a).GetCanceled(), fleet.Current(b).GetCanceled()) &&
		slices.Equal(a.GetPausedByIndex(), b.GetPausedByIndex()) &&
		slices.Equal(a.GetCancelledByIndex(), b.GetCancelledByIndex()) &&
		proto.Equal(a.GetChangedAt(), b.GetChangedAt()) && proto.Equal(a.GetWork(), b.GetWork())
}
