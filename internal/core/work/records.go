package work

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Records is the only writer of a task's state, stage and subtasks, and holds them to the tables in package fleet.
type Records struct {
	*commit.Commit
}

// TaskRanks returns a placement for every rank of a task, making up those that have none yet.
func (s *Records) TaskRanks(t *pb.Task) []*pb.Placement {
	ranks := make([]*pb.Placement, t.GetWork().GetReplicas())
	for i := range uint32(len(ranks)) {
		if ranks[i] = s.Doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), i)); ranks[i] == nil {
			ranks[i] = s.NewSubtask(t, i)
		}
	}
	return ranks
}

// NewSubtask counts attempts on from a retried subtask's last, where that is known.
func (s *Records) NewSubtask(t *pb.Task, index uint32) *pb.Placement {
	p := fleet.NewReplica(t.GetWork(), index)
	if p.Attempt = fleet.Retries(t, index); t.GetStage() == fleet.WorkStage && p.GetAttempt() > 0 {
		p.Attempt = max(p.GetAttempt(), s.Doc.Results.Of(t, index).GetAttempt())
	}
	return p
}

// Stranded counts the subtasks that were forced off and have nowhere to go. To the state machine they are running,
// and to people they wait.
func (s *Records) Stranded(t *pb.Task) (n uint32) {
	running := fleet.In(fleet.Current(t), fleet.SubRunning)
	for _, p := range s.Doc.Replicas(fleet.TaskID(t)) {
		if fleet.Stranded(p) && running.Has(p.GetIndex()) {
			n++
		}
	}
	return n
}

// StepResults returns some results of the current step, failures first.
func (s *Records) StepResults(t *pb.Task) (results []*pb.Result) {
	for _, state := range []pb.SubtaskState{fleet.SubFailed, fleet.SubCanceled, fleet.SubSucceed} {
		looked := 0
		for index := range fleet.In(t.GetSubtasks(), state).All() {
			if looked++; looked > fleet.NarrowStep {
				break
			}
			if r := s.Doc.Results.Of(t, index); r != nil {
				results = append(results, r)
			}
		}
	}
	return results[:min(len(results), fleet.NarrowStep)]
}

// DescribeStep says what a task has begun to do.
func (s *Records) DescribeStep(t *pb.Task) string {
	switch step, total := s.Doc.Step(t), fleet.Total(t.GetSubtasks()); {
	case t.GetStage() == fleet.PlanStage:
		return "plans its step " + step.GetName()
	case t.GetSteps() > 1:
		return fmt.Sprintf("runs its step %s, of %s", step.GetName(), units.Count(total, "subtask"))
	case fleet.Fans(step):
		return "runs its " + units.Count(total, "subtask")
	}
	return "is running"
}

// EnterStep begins a step, in a record that is being edited.
func (s *Records) EnterStep(t *pb.Task, number uint32) {
	t.Step, t.Subtasks, t.Items, t.AtOnce = number, nil, "", 0
	t.PausedByIndex, t.CancelledByIndex, t.RetriedByIndex = nil, nil, nil
	step, indexes := s.Doc.Step(t), fleet.One(0)
	switch t.OnError = definition.OnError(s.Doc.Recipe(t), step); {
	case len(step.GetPlan()) > 0:
		s.EnterStage(t, fleet.PlanStage)
		return
	case step.GetArray() != "":
		indexes, t.AtOnce, _ = fleet.ParseArray(step.GetArray()) // It was checked when it was submitted.
	case len(step.GetGrid()) > 0:
		indexes = fleet.Span(0, definition.Trials(step.GetGrid()))
	case step.GetEach() != nil:
		indexes, t.Items = fleet.Span(0, step.GetEach().GetCount()), step.GetEach().GetManifest()
	}
	t.Subtasks = &pb.Subtasks{Pending: indexes}
	s.EnterStage(t, fleet.WorkStage)
}

// EnterStage begins a stage of the present step, in a record that is being edited.
func (s *Records) EnterStage(t *pb.Task, stage pb.Stage) {
	if t.Stage, t.Errand, t.Unfit = stage, nil, nil; stage != fleet.WorkStage {
		t.Errand = &pb.Subtasks{Pending: fleet.One(0)}
	}
	s.Respecify(t)
}

// Respecify gives a record that is being edited the spec of its stage.
func (s *Records) Respecify(t *pb.Task) {
	spec := definition.StageSpec(t, s.Doc.Recipe(t))
	if t.Work.Spec = spec.GetId(); s.Doc.Specs.Get(spec.GetId()) == nil {
		s.Doc.Specs.Put(spec)
	}
}

// Turn is the only way for a task to change state. Callers have made sure that the table allows it.
func (s *Records) Turn(t *pb.Task, cause fleet.Cause, actor, format string, args ...any) *pb.Task {
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		next, ok := fleet.Next(t, cause)
		if !ok {
			panic(fmt.Sprintf("task %s is %s, where %q cannot happen", fleet.TaskID(t), fleet.Word(t.GetState()), cause))
		}
		if t.ModifiedFrom = pb.TaskState_TASK_STATE_UNSPECIFIED; cause == fleet.Modify {
			t.ModifiedFrom = t.GetState()
		}
		// Another task may have taken its place under max_tasks meanwhile.
		if cause == fleet.Resume || cause == fleet.Retry {
			t.AwaitsAdmission = len(fleet.Current(t).GetRunning()) == 0
		}
		if t.State, t.ChangedAt, t.EndedAt, t.Fetched = next, s.Timestamp(), nil, false; fleet.Ended(t) {
			t.EndedAt = s.Timestamp()
		}
	})
	work := t.GetWork()
	s.Emit(&pb.Event{
		Kind: "task." + fleet.Word(t.GetState()), Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor,
		Finished: s.finished(t),
	}, "%s %s", work.GetName(), fmt.Sprintf(format, args...))
	if fleet.Ended(t) || t.GetState() == fleet.Awaiting {
		s.notifyOfEnd(t, work.GetName()+" "+fmt.Sprintf(format, args...))
	}
	return t
}

// Shift changes the state of some subtasks. Callers have made sure that the table allows it.
func (s *Records) Shift(t *pb.Task, which fleet.Ranges, from, to pb.SubtaskState) *pb.Task {
	if len(which) == 0 {
		return t
	}
	return s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		if err := fleet.Shift(fleet.Current(t), which, from, to); err != nil {
			panic(fmt.Sprintf("task %s: %v", fleet.TaskID(t), err))
		}
	})
}

// ShiftAll does so for all that are in a state.
func (s *Records) ShiftAll(t *pb.Task, from, to pb.SubtaskState) *pb.Task {
	return s.Shift(t, fleet.In(fleet.Current(t), from), from, to)
}

// fault keeps the first error. That nothing more can run is noted whenever it comes.
func (s *Records) fault(t *pb.Task, err *pb.TaskError) *pb.Task {
	return s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		if err.Text = commit.Clip(err.GetText()); t.GetError() == nil {
			t.Error = err
		}
		t.Error.Unrunnable = t.GetError().GetUnrunnable() || err.GetUnrunnable()
	})
}

// finishedText keeps a finished task's record small, since every task leaves one.
const finishedText = 160

// finished returns nil for a task that has not ended.
func (s *Records) finished(t *pb.Task) *pb.FinishedTask {
	if !fleet.Ended(t) {
		return nil
	}
	work, needs := t.GetWork(), cmp.Or(s.Doc.Step(t).GetNeeds(), s.Doc.Recipe(t).GetSpec().GetNeeds())
	return &pb.FinishedTask{
		Keyspace: work.GetKeyspace(), Name: work.GetName(), Kind: reason.TaskKind(t), User: work.GetUser(),
		Account: work.GetAccount(),
		Result:  reason.TaskResult(t), ExitCode: t.GetError().GetExitCode(),
		Error:     commit.ClipTo(t.GetError().GetText(), finishedText),
		Command:   commit.ClipTo(strings.Join(s.Doc.Step(t).GetCommand(), " "), finishedText),
		Subtasks:  fleet.Total(t.GetSubtasks()),
		CpuMillis: needs.GetCpuMillis(), Gpus: needs.GetGpus(), CreatedAt: work.GetCreatedAt(), StartedAt: t.GetStartedAt(),
		EndedAt: t.GetEndedAt(),
	}
}

// notifyOfEnd quotes the output of a subtask that has failed, if there is one. A cancel is no failure.
func (s *Records) notifyOfEnd(t *pb.Task, text string) {
	switch failed := fleet.In(t.GetSubtasks(), fleet.SubFailed); {
	case t.GetState() == fleet.Succeed || t.GetError().GetCancelled():
		s.Notify(t, notify.End, nil, text)
	case len(failed) > 0:
		s.Notify(t, notify.Fail, new(failed[0]), text)
	default:
		s.Notify(t, notify.Fail, nil, text)
	}
}
