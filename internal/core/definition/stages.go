package definition

import (
	"cmp"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// StageSpec makes the spec of a task's current stage.
func StageSpec(t *pb.Task, r *pb.Recipe) *pb.Spec {
	step := r.GetSteps()[t.GetStep()-1]
	spec := StepSpec(r, step)
	batch := spec.GetBatch()
	batch.Stage, batch.Step, batch.StepName, batch.InputsBefore = t.GetStage(), t.GetStep(), step.GetName(), t.GetStep()
	batch.Meta, batch.Paths, batch.Time = r.GetMeta(), r.GetPaths(), cmp.Or(step.GetTime(), r.GetTime())
	switch t.GetStage() {
	case fleet.PlanStage:
		// Half of a plan's lines are of no use, so it always starts over.
		spec.Command, spec.Migrate, spec.Exclusive, batch.Once, batch.Saves =
			step.GetPlan(), pb.Migrate_MIGRATE_FRESH, false, false, false
	case fleet.RevertStage:
		spec.Command, batch.InputsBefore = r.GetOnRevert(), t.GetStep()+1
	default:
		spec.Command, batch.Items, batch.Grid = step.GetCommand(), t.GetItems(), step.GetGrid()
		nameGridVariables(spec, step.GetGrid())
		// An earlier step hands on all that it makes.
		if t.GetStep() == t.GetSteps() {
			batch.Outputs = r.GetOutputs()
		}
	}
	targets := r.GetTargetSteps()
	if len(targets) == 0 || slices.Contains(targets, step.GetName()) ||
		slices.Contains(targets, strconv.Itoa(int(t.GetStep()))) {
		batch.Slots = r.GetMaxRuntimeSlots()
	}
	spec.Id, _ = specID(spec) // Its text has been checked.
	return spec
}

// StepSpec returns a copy of a task's spec with one step's own needs, environment and env.
func StepSpec(r *pb.Recipe, step *pb.Step) *pb.Spec {
	spec := proto.CloneOf(r.GetSpec())
	if own := proto.CloneOf(step.GetEnvironment()); own != nil {
		spec.Layers, spec.Env, spec.EntryPoint = own.GetLayers(), own.GetEnv(), own.GetEntryPoint()
		spec.Setup, spec.SetupInputs = own.GetSetup(), own.GetSetupInputs()
	}
	proto.Merge(spec, &pb.Spec{Env: step.GetEnv()})
	if step.GetNeeds() != nil {
		spec.Needs = proto.CloneOf(step.GetNeeds())
		spec.Needs.Revocable = r.GetSpec().GetNeeds().GetRevocable()
	}
	// A task's idle_timeout is for those of its steps that have a GPU.
	hasGPU := func(s *pb.Step) bool { return cmp.Or(s.GetNeeds(), r.GetSpec().GetNeeds()).GetGpus() > 0 }
	if !hasGPU(step) && slices.ContainsFunc(r.GetSteps(), hasGPU) {
		spec.IdleTimeout = nil
	}
	return spec
}
