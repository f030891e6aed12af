package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The stages of a task.
const (
	PlanStage   = pb.Stage_STAGE_PLAN
	WorkStage   = pb.Stage_STAGE_WORK
	RevertStage = pb.Stage_STAGE_REVERT
)

// TaskID is a task's id in its table. Tasks and programs share their names, and so their ids.
func TaskID(t *pb.Task) string { return ProgramID(t.GetWork()) }

// RecipeID is the id of a recipe, and of its task.
func RecipeID(r *pb.Recipe) string { return Qualify(r.GetKeyspace(), r.GetName()) }

// resultsPerPage keeps a page cheap to write again for each result.
const resultsPerPage = 32

// ResultsID is a page's id in its table. Ids sort by step and then by index.
func ResultsID(r *pb.Results) string {
	return fmt.Sprintf("%s.%s.%03d.%08d", r.GetKeyspace(), r.GetName(), r.GetStep(), r.GetPage())
}

// Task returns the task that a placement belongs to, or nil for a program's.
func (d *Document) Task(p *pb.Placement) *pb.Task { return d.Tasks.Get(ProgramOf(p)) }

// Work returns a program or the like part of a task, or nil.
func (d *Document) Work(id string) *pb.Program {
	if program := d.Programs.Get(id); program != nil {
		return program
	}
	return d.Tasks.Get(id).GetWork()
}

// Recipe returns what a task runs.
func (d *Document) Recipe(t *pb.Task) *pb.Recipe { return d.Recipes.Get(TaskID(t)) }

// Step returns a task's current step.
func (d *Document) Step(t *pb.Task) *pb.Step { return d.Recipe(t).GetSteps()[t.GetStep()-1] }

// Current returns the subtasks of a task's current stage.
func Current(t *pb.Task) *pb.Subtasks {
	if t.GetStage() == WorkStage {
		return t.GetSubtasks()
	}
	return t.GetErrand()
}

// Fans reports whether a step may have any number of subtasks.
func Fans(step *pb.Step) bool {
	return step.GetArray() != "" || step.GetEach() != nil || len(step.GetPlan()) > 0
}

// Admitted reports whether a task counts towards max_tasks.
func Admitted(t *pb.Task) bool {
	return t.GetStartedAt() != nil && (t.GetState() == Pending || t.GetState() == Running)
}

// Resting reports whether a subtask has stopped in order to carry on later.
func Resting(p *pb.Placement) bool {
	return (p.GetHalt() == pb.Halt_HALT_PAUSED || p.GetHalt() == pb.Halt_HALT_QUEUED) && p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED
}

// Resumable reports whether a subtask may be stopped and started again.
func Resumable(spec *pb.Spec) bool { return !spec.GetBatch().GetOnce() || spec.GetBatch().GetSaves() }

// StageSpec makes the spec of a task's current stage.
func StageSpec(t *pb.Task, r *pb.Recipe) *pb.Spec {
	step, spec := r.GetSteps()[t.GetStep()-1], proto.CloneOf(r.GetSpec())
	batch := spec.GetBatch()
	batch.Stage, batch.Step, batch.StepName, batch.InputsBefore = t.GetStage(), t.GetStep(), step.GetName(), t.GetStep()
	batch.Meta, batch.Paths, batch.Time = r.GetMeta(), r.GetPaths(), r.GetTime()
	switch t.GetStage() {
	case PlanStage:
		// Half of a plan's lines are of no use, so it always starts over.
		spec.Command, spec.Migrate, spec.Exclusive, batch.Once, batch.Saves = step.GetPlan(), pb.Migrate_MIGRATE_FRESH, false, false, false
	case RevertStage:
		spec.Command, batch.InputsBefore = r.GetOnRevert(), t.GetStep()+1
	default:
		// An earlier step hands on all that it makes.
		if spec.Command, batch.Items = step.GetCommand(), t.GetItems(); t.GetStep() == t.GetSteps() {
			batch.Outputs = r.GetOutputs()
		}
	}
	targets := r.GetTargetSteps()
	if len(targets) == 0 || slices.Contains(targets, step.GetName()) || slices.Contains(targets, strconv.Itoa(int(t.GetStep()))) {
		batch.Slots = r.GetMaxRuntimeSlots()
	}
	spec.Id, _ = specID(spec) // Its text has been checked.
	return spec
}

// taskIndexes are the indexes that only tasks have.
type taskIndexes struct {
	active, admitted Set
	keys             map[string]string // tasks by keyspace and key
	dependents       multimap
	pages, runners   multimap
	outputs          map[string]int // by task and manifest
}

func newTaskIndexes() taskIndexes {
	return taskIndexes{active: Set{}, admitted: Set{}, keys: map[string]string{}, dependents: multimap{}, pages: multimap{}, runners: multimap{}, outputs: map[string]int{}}
}

func (d *Document) taskChanged(before, after *pb.Task) {
	d.weighTask(before, after)
	relink(before, after, func(t *pb.Task, linked bool) {
		id, keyspace, index := TaskID(t), t.GetWork().GetKeyspace(), &d.index
		index.touchedPrograms.Add(id)
		d.useSpec(t.GetWork().GetSpec(), id, linked)
		index.active.put(id, linked && !Ended(t))
		if t.GetRunner() != nil {
			index.runners.link(Qualify(keyspace, t.GetRunner().GetPool()), id, linked)
		}
		index.admitted.put(id, linked && Admitted(t))
		if delete(index.keys, Qualify(keyspace, t.GetKey())); linked {
			index.keys[Qualify(keyspace, t.GetKey())] = id
		}
		for _, entry := range t.GetAfter() {
			_, name := SplitAfter(entry)
			index.dependents.link(Qualify(keyspace, name), id, linked)
		}
		if before.GetState() != after.GetState() || (before.GetStartedAt() == nil) != (after.GetStartedAt() == nil) || after.GetWork().GetDeleting() {
			maps.Copy(index.touchedPrograms, index.dependents[id])
		}
	})
}

func (d *Document) resultsChanged(before, after *pb.Results) {
	relink(before, after, func(page *pb.Results, linked bool) {
		task := Qualify(page.GetKeyspace(), page.GetName())
		d.index.pages.link(task, ResultsID(page), linked)
		d.weighResults(page, linked)
		for _, result := range page.GetResults() {
			key := Qualify(task, result.GetOutput())
			if d.index.outputs[key] += sign(linked); d.index.outputs[key] == 0 {
				delete(d.index.outputs, key)
			}
		}
	})
}

// ActiveTasks returns the tasks that have not ended, by id.
func (d *Document) ActiveTasks() []*pb.Task { return d.Tasks.pick(d.index.active.Sorted()) }

// TaskCounts counts the tasks that have not ended, and those that count towards max_tasks.
func (d *Document) TaskCounts() (active, admitted int) {
	return len(d.index.active), len(d.index.admitted)
}

// TaskByKey returns a task, or nil.
func (d *Document) TaskByKey(keyspace, key string) *pb.Task {
	return d.Tasks.Get(d.index.keys[Qualify(keyspace, key)])
}

// PagesOf returns the ids of a task's pages of results, in order.
func (d *Document) PagesOf(taskID string) []string { return d.index.pages[taskID].Sorted() }

// IsOutput reports whether a manifest is the output of one of a task's subtasks.
func (d *Document) IsOutput(taskID, manifest string) bool {
	return d.index.outputs[Qualify(taskID, manifest)] > 0
}

func (d *Document) pageFor(t *pb.Task, index uint32) *pb.Results {
	page := &pb.Results{Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName(), Step: t.GetStep(), Page: index / resultsPerPage}
	page.Results = d.Results.Get(ResultsID(page)).GetResults()
	return page
}

// Result returns how a subtask of the current step last ended, or nil.
func (d *Document) Result(t *pb.Task, index uint32) *pb.Result {
	for _, result := range d.pageFor(t, index).GetResults() {
		if result.GetIndex() == index {
			return result
		}
	}
	return nil
}

// SetResult replaces the result of a subtask of the current step. With nil it only removes it.
func (d *Document) SetResult(t *pb.Task, index uint32, result *pb.Result) {
	page := d.pageFor(t, index)
	if page.Results = slices.DeleteFunc(slices.Clone(page.GetResults()), func(r *pb.Result) bool { return r.GetIndex() == index }); result != nil {
		page.Results = append(page.Results, result)
	}
	slices.SortFunc(page.Results, func(a, b *pb.Result) int { return cmp.Compare(a.GetIndex(), b.GetIndex()) })
	if len(page.GetResults()) == 0 {
		d.Results.Delete(ResultsID(page))
	} else {
		d.Results.Put(page)
	}
}

// Scopes are matched with a member's label of this name.
const (
	scopeLabel      = "scope"
	backgroundScope = "background"
)

// ScopeOf returns a member's scope, which is "" if it has no such label.
func ScopeOf(m *pb.Member) string { return m.GetFacts().GetLabels()[scopeLabel] }

// Scope returns the scope that a task's members must have. Without one of its own, it has the background members if any is up.
func (d *Document) Scope(t *pb.Task) string {
	switch scope := t.GetScope(); {
	case scope != "" && scope != backgroundScope:
		return scope
	case len(d.index.background) > 0:
		return backgroundScope
	}
	return ""
}
