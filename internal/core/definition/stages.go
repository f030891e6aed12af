package definition

import (
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// StageSpec makes the spec of a task's current stage.
func StageSpec(t *pb.Task, r *pb.Recipe) *pb.Spec {
	step, spec := r.GetSteps()[t.GetStep()-1], proto.CloneOf(r.GetSpec())
	batch := spec.GetBatch()
	batch.Stage, batch.Step, batch.StepName, batch.InputsBefore = t.GetStage(), t.GetStep(), step.GetName(), t.GetStep()
	batch.Meta, batch.Paths, batch.Time = r.GetMeta(), r.GetPaths(), r.GetTime()
	switch t.GetStage() {
	case fleet.PlanStage:
		// Half of a plan's lines are of no use, so it always starts over.
		spec.Command, spec.Migrate, spec.Exclusive, batch.Once, batch.Saves = step.GetPlan(), pb.Migrate_MIGRATE_FRESH, false, false, false
	case fleet.RevertStage:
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
