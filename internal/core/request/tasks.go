package request

import (
	"cmp"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var causes = map[pb.TaskAction]fleet.Cause{
	pb.TaskAction_TASK_ACTION_CANCEL: fleet.Cancel, pb.TaskAction_TASK_ACTION_PAUSE: fleet.Pause,
	pb.TaskAction_TASK_ACTION_RESUME: fleet.Resume,
	pb.TaskAction_TASK_ACTION_MODIFY: fleet.Modify, pb.TaskAction_TASK_ACTION_RETRY: fleet.Retry,
}

// Task carries out a cancel, pause, resume, modify or retry.
func (s *Commands) Task(caller string, req *pb.TaskRequest) (*pb.WriteReply, error) {
	cause := causes[req.GetAction()]
	name, indexes, err := fleet.ParseSelection(req.GetName())
	switch {
	case err != nil:
		return nil, err
	case cause == "":
		return nil, fleet.Refuse(fleet.Invalid, "the action is none of cancel, pause, resume, modify and retry")
	case cause == fleet.Modify && indexes != nil:
		return nil, fleet.Refuse(fleet.Invalid, "modify is for a whole task; name %.63s", name)
	}
	t, err := s.Doc.Find.Task(req.GetKeyspace(), name)
	if err != nil {
		return nil, err
	}
	if t.GetWork().GetDeleting() {
		return nil, fleet.Refuse(fleet.Conflict, "cannot %s %s: it is being deleted", cause, name)
	}
	if t.GetRunner() != nil && cause != fleet.Cancel {
		return nil, fleet.Refuse(fleet.Conflict, "cannot %s %s: it is a runner, which runs once; change its pool %s",
			cause, name, t.GetRunner().GetPool())
	}
	if indexes = selected(t, cause, indexes); indexes != nil {
		return s.subtasks(caller, t, cause, indexes, req.GetModification())
	}
	if _, ok := fleet.Next(t, cause); !ok {
		advice := ""
		if fleet.Retriable(t) && cause == fleet.Modify {
			advice = "; `sublet retry` takes the same flags"
		}
		return nil, fleet.Refuse(fleet.Conflict, "cannot %s %s: its state is %s, and %s takes one of %s%s",
			cause, name, fleet.Word(t.GetState()), cause, strings.Join(fleet.StatesFor(cause), ", "), advice)
	}
	if err := s.checkCode(t, cause, req.GetModification().GetCode()); err != nil {
		return nil, err
	}
	note := ""
	switch cause {
	case fleet.Cancel:
		t = s.work.Records.Turn(s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Error = cancellation(caller, t.GetError()) }), cause,
			caller, "is cancelled")
	case fleet.Pause:
		if running := fleet.In(fleet.Current(t), fleet.SubRunning).Len(); running > 0 &&
			!fleet.MobilityOf(s.Doc.Specs.Get(t.GetWork().GetSpec())).Resumable {
			note = fmt.Sprintf("(it is not idempotent and names no migrate: state, so its %s will run to the end first)",
				units.Count(running, "running subtask"))
		}
		t = s.work.Records.Turn(t, cause, caller, "is pausing")
	case fleet.Modify:
		if note, err = s.checkModification(caller, t, req.GetModification()); err == nil && note == "" {
			err = fleet.Refuse(fleet.Invalid,
				"there is nothing to modify in %s; `sublet modify --help` lists what can change", name)
		}
		if err != nil {
			return nil, err
		}
		s.modify(caller, t, req.GetModification(), note)
		return commit.Effect(name, "modified", "("+note+")"), nil
	case fleet.Retry:
		return s.retryTask(caller, t, req.GetModification())
	default:
		t = s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.PausedByIndex = nil })
		t = s.work.Records.Turn(t, cause, caller, "is resuming")
	}
	return commit.Effect(name, fleet.Word(t.GetState()), note), nil
}

func cancellation(caller string, first *pb.TaskError) *pb.TaskError {
	text := "cancelled by " + caller
	if first != nil {
		text = commit.Clip(first.GetText() + "; then it was " + text)
	}
	return &pb.TaskError{Text: text, ExitCode: work.ExitCancelled, Cancelled: true}
}

func (s *Commands) retryTask(caller string, t *pb.Task, change *pb.Modification) (*pb.WriteReply, error) {
	name := t.GetWork().GetName()
	if why, remedy := s.work.Tasks.Hopeless(t); why != "" {
		return nil, fleet.Refuse(fleet.Conflict, "cannot retry %s: %s; %s", name, why, remedy)
	}
	note, err := s.checkModification(caller, t, change)
	if err != nil {
		return nil, err
	}
	if t = s.reopen(caller, t); note != "" {
		s.modify(caller, t, change, note)
		note = "(" + note + ")"
	}
	return commit.Effect(name, fleet.Word(t.GetState()), note), nil
}

// reopen has all of the current step that did not succeed run again.
func (s *Commands) reopen(caller string, t *pb.Task) *pb.Task {
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		stage := fleet.WorkStage
		if t.GetSubtasks() == nil {
			stage = fleet.PlanStage
		}
		t.PausedByIndex, t.CancelledByIndex = nil, nil
		t.Error, t.RevertError, t.Retried, t.Held = nil, "", t.GetRetried()+1, false
		s.work.Records.EnterStage(t, stage)
	})
	for _, state := range []pb.SubtaskState{fleet.SubFailed, fleet.SubCanceled, fleet.SubPaused} {
		t = s.work.Records.ShiftAll(t, state, fleet.SubPending)
	}
	t = s.work.Tasks.Regroup(t)
	return s.work.Records.Turn(t, fleet.Retry, caller, "is retried, with %s to run",
		units.Count(fleet.In(fleet.Current(t), fleet.SubPending).Len(), "subtask"))
}

// checkModification says what a modification would change, which may be nothing.
func (s *Commands) checkModification(caller string, t *pb.Task, change *pb.Modification) (note string, err error) {
	name, edited, recipe := t.GetWork().GetName(), proto.CloneOf(t), proto.CloneOf(s.Doc.Recipe(t))
	changes := alter(edited, recipe, cmp.Or(change, &pb.Modification{}))
	if len(changes) == 0 {
		return "", nil
	}
	err = cmp.Or(definition.CheckModified(edited.GetWork(), recipe), definition.CheckRetries(edited.GetRetries()))
	if priority := edited.GetWork().GetPriority(); priority == 0 || priority > fleet.MaxPriority {
		err = field("priority", "%d is not from 1 to %d", priority, fleet.MaxPriority)
	}
	if err == nil && edited.GetWork().GetPriority() < t.GetWork().GetPriority() {
		err = s.definitions.checkStanding(caller, edited.GetWork(), nil)
	}
	if grows := len(recipe.GetMeta()) - len(s.Doc.Recipe(t).GetMeta()); err == nil && grows > 0 {
		err = s.bounds.CheckGrowth(t.GetWork().GetKeyspace(), grows)
	}
	spec := definition.StepSpec(recipe, recipe.GetSteps()[t.GetStep()-1])
	if err == nil && !proto.Equal(spec, definition.StepSpec(s.Doc.Recipe(t), s.Doc.Step(t))) {
		if why := s.view.NeverFits(edited.GetWork(), edited, spec, s.Doc.Members.All()); why != "" {
			err = field("needs", "no member could then take it even when empty: %s", why)
		}
	}
	// A plugin may have a rule about any of these.
	asks := change.CpuMillis != nil || change.MemoryBytes != nil || change.Time != nil || change.Priority != nil
	if err == nil && asks {
		err = s.queue.ValidateStep(edited, edited.GetWork(), recipe, recipe.GetSteps()[t.GetStep()-1])
	}
	if err != nil {
		return "", fleet.Refuse(fleet.Invalid, "cannot modify %s: %v", name, err)
	}
	return strings.Join(changes, ", "), nil
}

// modify needs nothing of any member, so a task is modifying only within one commit.
func (s *Commands) modify(caller string, t *pb.Task, change *pb.Modification, note string) {
	t = s.Doc.Tasks.Edit(s.work.Records.Turn(t, fleet.Modify, caller, "is being given %s", note), func(t *pb.Task) {
		recipe := proto.CloneOf(s.Doc.Recipe(t))
		alter(t, recipe, change)
		s.Doc.Recipes.Put(recipe)
		s.work.Records.Respecify(t)
	})
	s.work.Records.Turn(t, fleet.Settled, "", "is modified")
}

// alter makes a modification, and says what it changed. As upstream, no cores or no members is no change.
func alter(t *pb.Task, r *pb.Recipe, m *pb.Modification) (changes []string) {
	count := func(name string, into, value *uint32) {
		if value != nil {
			*into, changes = *value, append(changes, fmt.Sprint(name, " ", *value))
		}
	}
	// What the current step has of its own is what it runs with, so that is what changes.
	step := r.GetSteps()[t.GetStep()-1]
	needs, limit := cmp.Or(step.GetNeeds(), r.GetSpec().GetNeeds()), &r.Time
	if step.GetTime() != nil {
		limit = &step.Time
	}
	if m.GetCpuMillis() > 0 {
		fleet.NameCores(needs, m.GetCpuMillis())
		changes = append(changes, "cpu "+units.Cores(m.GetCpuMillis()))
	}
	if m.MemoryBytes != nil {
		needs.MemoryBytes, changes = m.GetMemoryBytes(), append(changes, "memory "+units.Size(m.GetMemoryBytes()))
	}
	if m.GetMaxMembers() > 0 {
		count("max_members", &t.MaxMembers, m.MaxMembers)
	}
	count("max_runtime_slots", &r.MaxRuntimeSlots, m.MaxRuntimeSlots)
	count("priority", &t.Work.Priority, m.Priority)
	count("retries", &t.Retries, m.Retries)
	count("subtasks at once", &t.AtOnce, m.AtOnce)
	if m.GetTime() != nil {
		*limit, changes = m.GetTime(), append(changes, "time "+units.Duration(m.GetTime().AsDuration()))
	}
	if m.GetRelease() && t.GetHeld() {
		t.Held, changes = false, append(changes, "leave to start")
	}
	if m.Meta != nil {
		r.Meta, changes = m.GetMeta(), append(changes, "a new meta")
	}
	if mode := m.GetMigrate(); mode != pb.Migrate_MIGRATE_UNSPECIFIED {
		definition.NameMode(r.GetSpec(), mode)
		changes = append(changes, "migrate "+fleet.Word(mode))
	}
	if fallback := m.GetFallback(); fallback != pb.Fallback_FALLBACK_UNSPECIFIED {
		r.Spec.Fallback, changes = fallback, append(changes, "fallback "+fleet.Word(fallback))
	}
	return append(changes, reship(t, r, m.GetCode())...)
}

// checkCode refuses new code while a subtask has a directory, which would end up as a mix of two shipments.
func (s *Commands) checkCode(t *pb.Task, cause fleet.Cause, code *pb.Code) error {
	name := t.GetWork().GetName()
	switch placed := s.Doc.Placed(fleet.TaskID(t)); {
	case code == nil:
		return nil
	case cause != fleet.Retry && !t.GetHeld():
		return fleet.Refuse(fleet.Invalid,
			"only a retry can give %s new code; cancel it, then `sublet retry %[1]s --ship`", name)
	case placed > 0:
		return fleet.Refuse(fleet.Conflict,
			"cannot give %s new code with %s under way; wait for that or cancel it, and then retry",
			name, units.Count(placed, "subtask"))
	case !fleet.IsManifest(code.GetShip()) || definition.CheckRevision(code.GetRevision()) != nil:
		return fleet.Refuse(fleet.Invalid,
			"the new code of %s is not a stored directory with a commit's id; ship it first", name)
	}
	return nil
}

// reship changes a task and its recipe, which are being edited, and says what it changed.
func reship(t *pb.Task, r *pb.Recipe, code *pb.Code) (changes []string) {
	spec := r.GetSpec()
	if code == nil || cmp.Or(code.GetShipDigest(), code.GetShip()) == cmp.Or(spec.GetShipDigest(), spec.GetShip()) {
		return nil
	}
	r.EarlierShips = append(r.EarlierShips, spec.GetShip())
	spec.Ship, spec.ShipDigest, t.Work.Revision = code.GetShip(), code.GetShipDigest(), code.GetRevision()
	return []string{"new code"}
}
