package faults

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// retries outlast the crashes that a run inflicts.
const retries = "retries: 50"

// duty is what a guest is there to do. A placement's id does not say, since each step of a task uses the same ids
// again. A program's has no step and no stage.
type duty struct {
	work        string
	index, step uint32
	stage       pb.Stage
}

func dutyOf(work string, index uint32, spec *pb.Spec) duty {
	return duty{work, index, spec.GetBatch().GetStep(), spec.GetBatch().GetStage()}
}

func (d duty) placement() string { return fleet.ReplicaID(d.work, d.index) }

func (d duty) String() string {
	switch {
	case d.stage == fleet.PlanStage:
		return fmt.Sprintf("the plan of step %d of %s", d.step, d.work)
	case d.step > 0:
		return fmt.Sprintf("%s of step %d", d.placement(), d.step)
	}
	return d.placement()
}

// precedes reports whether a task must be done with d before it comes to a stage of a step.
func (d duty) precedes(step uint32, stage pb.Stage) bool {
	return d.step < step || d.step == step && d.stage == fleet.PlanStage && stage == fleet.WorkStage
}

// submit gives as each command how many saves its work has.
func (u *users) submit() {
	name := fmt.Sprint("t", len(u.tasks))
	id := fleet.Qualify(keyspace, name)
	keys := oneOf(u.world, retries, unnamed+", "+retries, stateful+", "+retries, live+", "+retries,
		"migrate: fresh, "+retries, stateful+", idempotent: false", "idempotent: false")
	command, width := fmt.Sprintf("command: [%d]", 1+u.rng.IntN(80)), uint32(1)
	switch u.rng.IntN(8) {
	case 0, 1, 2:
		command, width = u.drawSteps(id), 0
		keys += oneOf(u.world, "", ", exclusive: true")
	case 3:
		keys, width = "array: 0-2, "+retries, 3
	case 4:
		keys, width = stateful+", members: 2, "+retries, 2
	}
	u.expect(id, 1, fleet.WorkStage, width)
	needs := oneOf(u.world, "cpu: 1", "cpu: 1", "cpu: 2", "cpu: 0.5, gpus: 1")
	u.apply("{kind: task, name: %s, %s, needs: {%s}, priority: %d, %s, %s}",
		name, command, needs, oneOf(u.world, 100, 512, 512), common, keys+u.drawSetup())
}

// drawSteps keeps each step short, so that many faults fall near the end of one.
// A plan's second word is how many lines it prints.
func (u *users) drawSteps(task string) string {
	var steps []string
	for i := range 2 + u.rng.Uint32N(2) {
		step, width := fmt.Sprintf("command: [%d]", 1+u.rng.IntN(25)), 1+u.rng.Uint32N(3)
		if u.chance(0.3) {
			width--
			step += fmt.Sprintf(", plan: [%d, %d]", 1+u.rng.IntN(10), width)
			u.expect(task, i+1, fleet.PlanStage, 1)
		} else if width > 1 {
			step += fmt.Sprint(", array: 0-", width-1)
		}
		u.expect(task, i+1, fleet.WorkStage, width)
		steps = append(steps, "{"+step+"}")
	}
	return "steps: [" + strings.Join(steps, ", ") + "]"
}

func (u *users) expect(task string, step uint32, stage pb.Stage, width uint32) {
	for index := range width {
		u.tasks[task] = append(u.tasks[task], duty{task, index, step, stage})
	}
}

// addLines gives the outcome of a plan what the plan has printed.
func addLines(outcome *pb.Outcome, spec *pb.Spec) {
	if spec.GetBatch().GetStage() == fleet.PlanStage && outcome.GetSucceeded() {
		lines, _ := strconv.Atoi(spec.GetCommand()[1]) // The users write it.
		outcome.Items, outcome.Output = uint32(lines), manifest(lines)
	}
}

func manifest(number int) string { return fmt.Sprintf("%064x", number) }

// checkTask takes a task's coming to a step as its word that all before has succeeded, since the record lists only the
// current one's subtasks.
func (w *world) checkTask(t *pb.Task) {
	id := fleet.TaskID(t)
	for _, d := range w.users.tasks[id] {
		if d.precedes(t.GetStep(), t.GetStage()) || t.GetState() == fleet.Succeed {
			w.checkFinished(d)
		}
	}
	// A group's success is on record only as a whole.
	if t.GetWork().GetLockstep() {
		return
	}
	for index := range fleet.In(t.GetSubtasks(), fleet.SubSucceed).All() {
		w.checkFinished(duty{id, index, t.GetStep(), fleet.WorkStage})
	}
}

func (w *world) checkFinished(d duty) {
	if w.checks.finished[d] != 0 {
		return
	}
	w.checks.finished[d] = w.checks.version
	if !slices.ContainsFunc(w.successes, func(r *run) bool { return r.duty == d }) {
		w.violate("%s is recorded as a success, and never had one", d)
	}
}

// checkTurn holds that a step starts only once the end of all that precedes it has been committed.
func (w *world) checkTurn(r *run) {
	for _, d := range w.users.tasks[r.duty.work] {
		if d.precedes(r.duty.step, r.duty.stage) && w.checks.finished[d] == 0 {
			w.violate("%s starts before %s has ended", r.duty, d)
		}
	}
}
