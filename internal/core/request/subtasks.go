package request

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// selected returns the subtasks that a request is for, or nil if it is for the task as a whole.
func selected(t *pb.Task, cause fleet.Cause, named fleet.Ranges) fleet.Ranges {
	all := fleet.Indexes(t.GetSubtasks())
	_, allowed := fleet.Next(t, cause)
	switch {
	case named == nil && cause == fleet.Resume && !allowed && len(t.GetPausedByIndex()) > 0:
		return t.GetPausedByIndex()
	case t.GetSteps() == 1 && all.Len() == 1 && slices.Equal(named, all):
		return nil
	}
	return named
}

// takenBy has the states of the subtasks that each request acts on.
var takenBy = map[fleet.Cause][]pb.SubtaskState{
	fleet.Cancel: {fleet.SubPending, fleet.SubRunning, fleet.SubPaused},
	fleet.Pause:  {fleet.SubPending, fleet.SubRunning},
	fleet.Resume: {fleet.SubPaused},
	fleet.Retry:  {fleet.SubFailed, fleet.SubCanceled},
}

// subtasks cancels, pauses, resumes or retries some subtasks of the current step. Those of a range that the request
// does not apply to are left as they are.
func (s *Commands) subtasks(caller string, t *pb.Task, cause fleet.Cause, named fleet.Ranges, change *pb.Modification,
) (*pb.WriteReply, error) {
	which, err := takenOf(t, cause, named)
	if err == nil {
		err = s.checkCode(t, cause, change.GetCode())
	}
	if err != nil {
		return nil, err
	}
	label := fmt.Sprintf("%s/%s", t.GetWork().GetName(), which)
	var result, note string
	switch cause {
	case fleet.Cancel:
		result = "cancelled"
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.CancelledByIndex = which.With(t.GetCancelledByIndex()) })
	case fleet.Pause:
		result = "paused"
		running := which.Within(t.GetSubtasks().GetRunning())
		if len(running) > 0 && !fleet.MobilityOf(s.Doc.Specs.Get(t.GetWork().GetSpec())).Resumable {
			return nil, fleet.Refuse(fleet.Conflict, "cannot pause %s/%s: it is running, is not idempotent and names "+
				"no migrate: state; let it end, or cancel it", t.GetWork().GetName(), running)
		}
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.PausedByIndex = which.With(t.GetPausedByIndex()) })
	case fleet.Resume:
		result = "resumed"
		s.resumeSome(caller, t, which)
	default:
		result = "retried"
		if note, err = s.retrySome(caller, t, which, change); err != nil {
			return nil, err
		}
	}
	s.Emit(&pb.Event{
		Kind: "subtasks." + result, Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName(), Actor: caller,
	}, "%s is %s", label, result)
	return commit.Effect(label, result, note), nil
}

// takenOf returns those of the named subtasks that a request acts on, or says why there are none.
func takenOf(t *pb.Task, cause fleet.Cause, named fleet.Ranges) (which fleet.Ranges, err error) {
	name, all := t.GetWork().GetName(), fleet.Indexes(t.GetSubtasks())
	refuse := func(code uint32, format string, args ...any) (fleet.Ranges, error) {
		return nil, fleet.Refuse(code, "cannot %s %s/%s: %s", cause, name, named, fmt.Sprintf(format, args...))
	}
	var states []string
	for _, state := range takenBy[cause] {
		which = which.With(named.Within(fleet.In(t.GetSubtasks(), state)))
		states = append(states, fleet.Word(state))
	}
	if cause == fleet.Resume {
		which = which.With(named.Within(t.GetPausedByIndex()).Within(t.GetSubtasks().GetRunning()))
	}
	recorded := len(t.GetPausedByIndex()) + len(t.GetCancelledByIndex()) + len(t.GetRetriedByIndex())
	switch {
	case t.GetWork().GetLockstep():
		return refuse(fleet.Invalid, "the ranks of a group start and stop together; name %s", name)
	case t.GetSubtasks() == nil:
		return refuse(fleet.Conflict, "its step has no subtasks until it has been planned; name %s", name)
	case len(named.Within(all)) == 0:
		return refuse(fleet.NotFound, "its current step has only the subtasks %s", all)
	case t.GetState() == fleet.Reverting || t.GetState() == fleet.Pausing && cause != fleet.Cancel:
		return refuse(fleet.Conflict, "%s is %s; ask again once its subtasks have stopped", name, fleet.Word(t.GetState()))
	case len(which) == 0:
		return refuse(fleet.Conflict, "the state of %[3]s/%[4]d is %[5]s, and %[1]s takes one of %[2]s",
			cause, strings.Join(states, ", "), name, named.Within(all)[0],
			fleet.Word(fleet.StateOf(t.GetSubtasks(), named.Within(all)[0])))
	case recorded+len(which) > 2*fleet.MaxStretches:
		return refuse(fleet.Invalid, "more than %d separate ranges of its subtasks have been named; name %s",
			fleet.MaxStretches, name)
	}
	return which, nil
}

func (s *Commands) resumeSome(caller string, t *pb.Task, which fleet.Ranges) {
	whole, paused := t.GetState() == fleet.Paused, fleet.In(t.GetSubtasks(), fleet.SubPaused)
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		t.PausedByIndex = paused.With(t.GetPausedByIndex()).Without(which)
	})
	if t = s.work.Records.Shift(t, which.Within(paused), fleet.SubPaused, fleet.SubPending); whole {
		s.work.Records.Turn(t, fleet.Resume, caller, "is resuming")
	}
}

func (s *Commands) retrySome(caller string, t *pb.Task, which fleet.Ranges, change *pb.Modification) (string, error) {
	name, failed := t.GetWork().GetName(), fleet.In(t.GetSubtasks(), fleet.SubFailed)
	if why, remedy := s.work.Tasks.Hopeless(t); why != "" {
		return "", fleet.Refuse(fleet.Conflict, "cannot retry %s: %s; %s", name, why, remedy)
	}
	left := failed.Without(which)
	if len(left) > 0 && t.GetOnError() != pb.OnError_ON_ERROR_CONTINUE {
		return "", fleet.Refuse(fleet.Conflict, "cannot retry only %s/%s: %[1]s/%[3]s has failed too, which under "+
			"on_error: %s stops the rest; name those as well", name, which, left, fleet.Word(t.GetOnError()))
	}
	for _, p := range s.Doc.Replicas(fleet.TaskID(t)) {
		if which.Has(p.GetIndex()) {
			return "", fleet.Refuse(fleet.TryLater, "cannot retry %s yet: it is still being stopped", s.Doc.Label(p))
		}
	}
	note, err := s.checkModification(caller, t, change)
	if err != nil {
		return "", err
	}
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		t.RetriedByIndex, t.RevertError = which.With(t.GetRetriedByIndex()), ""
		t.PausedByIndex = fleet.Ranges(t.GetPausedByIndex()).Without(which)
		t.CancelledByIndex = fleet.Ranges(t.GetCancelledByIndex()).Without(which)
		t.Error = s.firstError(t, left)
		s.work.Records.EnterStage(t, fleet.WorkStage)
	})
	t = s.work.Records.Shift(t, which.Within(failed), fleet.SubFailed, fleet.SubPending)
	if t = s.work.Records.Shift(t, which.Without(failed), fleet.SubCanceled, fleet.SubPending); fleet.Retriable(t) {
		t = s.work.Records.Turn(t, fleet.Retry, caller, "is retried, with %s to run", units.Count(which.Len(), "subtask"))
	}
	if note == "" {
		return "", nil
	}
	s.modify(caller, t, change, note)
	return "(all of " + name + " now has " + note + ")", nil
}

// firstError is that of the failures which a retry leaves, or nil if it leaves none.
func (s *Commands) firstError(t *pb.Task, failed fleet.Ranges) *pb.TaskError {
	if len(failed) == 0 {
		return nil
	}
	r := s.Doc.Results.Of(t, failed[0])
	text := fmt.Sprintf("%s/%d %s", t.GetWork().GetName(), failed[0], cmp.Or(r.GetDetail(), "has failed"))
	exited := strings.HasPrefix(r.GetDetail(), "exited")
	return &pb.TaskError{Text: commit.Clip(text), ExitCode: max(r.GetExitCode(), 1), Exited: exited}
}
