package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The stages of a task.
const (
	PlanStage   = pb.Stage_STAGE_PLAN
	WorkStage   = pb.Stage_STAGE_WORK
	RevertStage = pb.Stage_STAGE_REVERT
)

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
	return step.GetArray() != "" || step.GetEach() != nil || len(step.GetPlan()) > 0 || len(step.GetGrid()) > 0
}

// Admitted reports whether a task counts towards max_tasks.
func Admitted(t *pb.Task) bool {
	return competes(t) && t.GetStartedAt() != nil && !t.GetAwaitsAdmission()
}

// NeedsAdmission reports whether a task would come to count towards max_tasks by starting a subtask.
func NeedsAdmission(t *pb.Task) bool { return competes(t) && !Admitted(t) }

func competes(t *pb.Task) bool { return t.GetState() == Pending || t.GetState() == Running }

// Resting reports whether a subtask has stopped in order to carry on later.
func Resting(p *pb.Placement) bool {
	return (p.GetHalt() == pb.Halt_HALT_PAUSED || p.GetHalt() == pb.Halt_HALT_QUEUED) &&
		p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED
}

// Tasks is their table, with its indexes.
type Tasks struct {
	Table[*pb.Task]
	active, admitted    Set
	keys                map[string]string // by keyspace and key
	dependents, runners multimap
}

func (x *indexes) taskChanged(before, after *pb.Task) {
	x.doc.Holdings.weighTask(before, after)
	relink(before, after, func(t *pb.Task, linked bool) {
		id, keyspace, tasks := TaskID(t), t.GetWork().GetKeyspace(), &x.doc.Tasks
		x.touchedPrograms.Add(id)
		x.useSpec(t.GetWork().GetSpec(), id, linked)
		tasks.active.put(id, linked && !Ended(t))
		if anchor := t.GetWork().GetColocateWith(); anchor != "" {
			x.followers.link(Qualify(keyspace, anchor), id, linked && !Ended(t))
		}
		if t.GetRunner() != nil {
			tasks.runners.link(Qualify(keyspace, t.GetRunner().GetPool()), id, linked)
		}
		tasks.admitted.put(id, linked && Admitted(t))
		if delete(tasks.keys, Qualify(keyspace, t.GetKey())); linked {
			tasks.keys[Qualify(keyspace, t.GetKey())] = id
		}
		for _, entry := range t.GetAfter() {
			_, name := SplitAfter(entry)
			tasks.dependents.link(Qualify(keyspace, name), id, linked)
		}
		if before.GetState() != after.GetState() || (before.GetStartedAt() == nil) != (after.GetStartedAt() == nil) ||
			after.GetWork().GetDeleting() {
			maps.Copy(x.touchedPrograms, tasks.dependents[id])
		}
	})
}

// Active returns the tasks that have not ended, by id.
func (ts *Tasks) Active() []*pb.Task { return ts.pick(ts.active.Sorted()) }

// Counts counts the tasks that have not ended, and those that count towards max_tasks.
func (ts *Tasks) Counts() (active, admitted int) {
	return len(ts.active), len(ts.admitted)
}

// ByKey returns a task, or nil.
func (ts *Tasks) ByKey(keyspace, key string) *pb.Task {
	return ts.Get(ts.keys[Qualify(keyspace, key)])
}

// Scopes are matched with a member's label of this name.
const (
	scopeLabel      = "scope"
	backgroundScope = "background"
)

// ScopeOf returns a member's scope, which is "" if it has no such label.
func ScopeOf(m *pb.Member) string { return m.GetFacts().GetLabels()[scopeLabel] }

// IsBackground reports whether a member takes the tasks that name no scope before others do.
func IsBackground(m *pb.Member) bool { return ScopeOf(m) == backgroundScope }

// Scope returns the scope that a task's members must have.
// Without one of its own, it has the background members if any is up, unless it goes where a program is.
func (d *Document) Scope(t *pb.Task) string {
	switch scope := t.GetScope(); {
	case scope != "" && scope != backgroundScope:
		return scope
	case len(d.index.background) > 0 && t.GetWork().GetColocateWith() == "":
		return backgroundScope
	}
	return ""
}

// Runners returns a pool's runners, those that have ended included.
func (ts *Tasks) Runners(poolID string) []*pb.Task {
	return ts.pick(ts.runners[poolID].Sorted())
}

// RunnerCount counts those of all pools.
func (ts *Tasks) RunnerCount() (n int) {
	for _, runners := range ts.runners {
		n += len(runners)
	}
	return n
}

// What a task may wait for another to do.
const (
	AfterOK     = "ok"
	AfterStart  = "start"
	AfterAny    = "any"
	AfterFailed = "failed"
)

// SplitAfter reads an entry of after: NAME, or a condition and NAME with a colon between them.
func SplitAfter(entry string) (condition, name string) {
	if condition, name, ok := strings.Cut(entry, ":"); ok {
		return strings.ToLower(strings.TrimSpace(condition)), strings.TrimSpace(name)
	}
	return AfterOK, entry
}

// Indexes returns those of the subtasks in every state. s may be nil.
func Indexes(s *pb.Subtasks) (all Ranges) {
	for state := SubPending; state <= SubPaused; state++ {
		all = all.With(In(s, state))
	}
	return all
}

// Retries counts the requests to retry that a subtask of the current step may have been part of.
func Retries(t *pb.Task, index uint32) uint32 {
	if Ranges(t.GetRetriedByIndex()).Has(index) {
		return t.GetRetried() + 1
	}
	return t.GetRetried()
}

// SlurmType is the type of a task that came through Slurm's commands.
const SlurmType = "slurm"

// Results is the table of their pages, with its indexes.
type Results struct {
	Table[*pb.Results]
	holdings *Holdings
	pages    multimap
	outputs  map[string]int // by task and manifest
}

// resultsPerPage keeps a page cheap to write again for each result.
const resultsPerPage = 32

// ResultsID is a page's id in its table. Ids sort by step and then by index.
func ResultsID(r *pb.Results) string {
	return fmt.Sprintf("%s.%s.%03d.%08d", r.GetKeyspace(), r.GetName(), r.GetStep(), r.GetPage())
}

func (rs *Results) changed(before, after *pb.Results) {
	relink(before, after, func(page *pb.Results, linked bool) {
		task := Qualify(page.GetKeyspace(), page.GetName())
		rs.pages.link(task, ResultsID(page), linked)
		rs.holdings.weighResults(page, linked)
		for _, result := range page.GetResults() {
			key := Qualify(task, result.GetOutput())
			if rs.outputs[key] += sign(linked); rs.outputs[key] == 0 {
				delete(rs.outputs, key)
			}
		}
	})
}

// PagesOf returns the ids of a task's pages of results, in order.
func (rs *Results) PagesOf(taskID string) []string { return rs.pages[taskID].Sorted() }

// IsOutput reports whether a manifest is the output of one of a task's subtasks.
func (rs *Results) IsOutput(taskID, manifest string) bool {
	return rs.outputs[Qualify(taskID, manifest)] > 0
}

func (rs *Results) pageFor(t *pb.Task, index uint32) *pb.Results {
	page := &pb.Results{
		Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName(), Step: t.GetStep(), Page: index / resultsPerPage,
	}
	page.Results = rs.Get(ResultsID(page)).GetResults()
	return page
}

// Of returns how a subtask of the current step last ended, or nil.
func (rs *Results) Of(t *pb.Task, index uint32) *pb.Result {
	for _, result := range rs.pageFor(t, index).GetResults() {
		if result.GetIndex() == index {
			return result
		}
	}
	return nil
}

// Set replaces the result of a subtask of the current step. With nil it only removes it.
func (rs *Results) Set(t *pb.Task, index uint32, result *pb.Result) {
	page := rs.pageFor(t, index)
	if page.Results = slices.DeleteFunc(slices.Clone(page.GetResults()),
		func(r *pb.Result) bool { return r.GetIndex() == index }); result != nil {
		page.Results = append(page.Results, result)
	}
	slices.SortFunc(page.Results, func(a, b *pb.Result) int { return cmp.Compare(a.GetIndex(), b.GetIndex()) })
	if len(page.GetResults()) == 0 {
		rs.Delete(ResultsID(page))
	} else {
		rs.Put(page)
	}
}

// AddConsumed returns what a subtask has used, with one more attempt that a member has reported.
// An attempt counts once.
func AddConsumed(sum, more *pb.Consumed) *pb.Consumed {
	if more == nil || more.GetAttempt() <= sum.GetAttempt() {
		return sum
	}
	added := &pb.Consumed{
		Attempt:            more.GetAttempt(),
		Over:               durationpb.New(sum.GetOver().AsDuration() + max(more.GetOver().AsDuration(), 0)),
		PeakMemoryBytes:    max(sum.GetPeakMemoryBytes(), more.GetPeakMemoryBytes()),
		PeakGpuMemoryBytes: max(sum.GetPeakGpuMemoryBytes(), more.GetPeakGpuMemoryBytes()),
		CpuSeconds:         sum.GetCpuSeconds() + soundSeconds(more.GetCpuSeconds()),
	}
	if more.GpuSeconds != nil || sum != nil && sum.GpuSeconds != nil {
		added.GpuSeconds = new(sum.GetGpuSeconds() + soundSeconds(more.GetGpuSeconds()))
	}
	return added
}

// soundSeconds keeps out a member's NaN or infinity, which JSON could not show.
func soundSeconds(seconds float64) float64 {
	if seconds > 0 && seconds < math.MaxInt64 {
		return seconds
	}
	return 0
}
