package definition

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Limits on a task.
const (
	// MaxMetaBytes lets the meta travel in a variable, and in a beat.
	MaxMetaBytes = 32 << 10
	// MaxItemsBytes bounds a step's list, and maxItemBytes one line of it.
	MaxItemsBytes = 64 << 20
	maxItemBytes  = 32 << 10

	// MaxRetries is for each subtask.
	MaxRetries = 1000
	// MaxListed is how many of its placements are listed.
	MaxListed = 500

	maxSteps       = 100
	maxKeyBytes    = 200
	maxRecipeBytes = 256 << 10
)

const (
	emptyMeta   = "{}"
	defaultType = "command"
	onlyStep    = "main"
)

// completeTask leaves the name and key empty if there is no name, for the leader to give.
func completeTask(def *pb.Definition) (*pb.Definition, error) {
	in, given := def.GetProgram(), def.GetTask()
	work := &pb.Program{
		Keyspace: in.GetKeyspace(), Name: cmp.Or(in.GetName(), "unnamed"), User: in.GetUser(),
		Priority: cmp.Or(in.GetPriority(), fleet.DefaultPriority), Pin: in.GetPin(),
		Prefer: slices.Clone(in.GetPrefer()), Require: slices.Clone(in.GetRequire()), Avoid: slices.Clone(in.GetAvoid()),
		Pack:         in.GetPack(),
		ColocateWith: in.GetColocateWith(),
	}
	copyPlacing(work, in)
	task := &pb.Task{
		Key: cmp.Or(given.GetKey(), in.GetName()), Type: cmp.Or(given.GetType(), defaultType), Scope: given.GetScope(),
		MaxMembers: given.GetMaxMembers(),
		Held:       given.GetHeld(), RetryOn: given.GetRetryOn(),
		PerMember: given.GetPerMember(), Begin: given.GetBegin(), Retries: given.GetRetries(),
		After: slices.Compact(slices.Sorted(slices.Values(given.GetAfter()))),
	}
	recipe, spec := &pb.Recipe{}, withDefaults(def.GetSpec(), work)
	proto.Merge(recipe, def.GetRecipe())
	recipe.Spec, recipe.Meta, recipe.Idempotent =
		spec, cmp.Or(recipe.GetMeta(), emptyMeta), new(recipe.Idempotent == nil || recipe.GetIdempotent())
	spec.Batch = &pb.Batch{Once: !recipe.GetIdempotent()}
	spec.Exclusive = spec.GetExclusive() || spec.GetBatch().GetOnce()
	// A dump could not carry its connections to the program beside it.
	spec.ModeUnnamed = spec.GetModeUnnamed() && work.GetColocateWith() == ""
	settleMode(spec, def.GetSpec())
	if err := completeSteps(recipe); err != nil {
		return nil, err
	}
	if err := cmp.Or(completeRanks(work, in, task, recipe), checkProgram(work), checkTerms(work), checkTask(task),
		checkSecrets(spec), CheckRecipe(recipe), checkPlacing(work, spec, recipe),
		completeInput(work, recipe, def.GetSpec())); err != nil {
		return nil, err
	}
	var err error
	if recipe.Notify, err = notify.ParseEvents(recipe.GetNotify()); err != nil {
		return nil, &FieldError{"notify", err}
	}
	work.Name = in.GetName()
	return &pb.Definition{Program: work, Spec: spec, Task: task, Recipe: recipe}, nil
}

// settleMode gives a task's spec what follows from the mode that its user has named, if any.
func settleMode(spec, named *pb.Spec) {
	spec.Batch.Saves = fleet.MobilityOf(named).Carries
	if can := fleet.MobilityOf(spec); !can.Resumable && can.KeepsFiles {
		spec.Migrate = pb.Migrate_MIGRATE_NEVER
	}
}

// NameMode gives a task's spec a mode, which drops the fallback of another. See also CheckModified.
func NameMode(spec *pb.Spec, mode pb.Migrate) {
	if mode != spec.GetMigrate() {
		spec.Fallback = pb.Fallback_FALLBACK_UNSPECIFIED
	}
	spec.Migrate, spec.ModeUnnamed = mode, false
	settleMode(spec, spec)
}

// CheckModified says what is wrong with a task's recipe after a change.
func CheckModified(work *pb.Program, r *pb.Recipe) error {
	return cmp.Or(CheckRecipe(r), checkPlacing(work, r.GetSpec(), r))
}

// completeSteps gives every step a name and a command. The spec's command belongs to a task of one step.
func completeSteps(r *pb.Recipe) error {
	if len(r.GetSteps()) == 0 {
		r.Steps = []*pb.Step{{}}
	}
	switch first, command := r.GetSteps()[0], r.GetSpec().GetCommand(); {
	case len(r.GetSteps()) == 1 && len(first.GetCommand()) == 0 && first.GetName() == "":
		first.Name, first.Command, r.Spec.Command = onlyStep, command, nil
	case len(command) > 0:
		return wrong("command", "a task has either a command or steps; make the command a step")
	}
	for i, step := range r.GetSteps() {
		step.Name = cmp.Or(step.GetName(), fmt.Sprint("step", i+1))
		if step.GetNeeds() != nil {
			step.Needs = withDefaults(&pb.Spec{Needs: step.GetNeeds()}, nil).GetNeeds()
		}
	}
	return nil
}

func checkTask(t *pb.Task) error {
	for _, entry := range t.GetAfter() {
		if err := checkAfter(entry); err != nil {
			return &FieldError{"after", err}
		}
	}
	switch {
	case len(t.GetKey()) > maxKeyBytes || !utf8.ValidString(t.GetKey()) ||
		strings.ContainsFunc(t.GetKey(), unicode.IsControl):
		return wrong("key", "must be one line of up to %d bytes", maxKeyBytes)
	case !fleet.LabelPattern.MatchString(t.GetType()):
		return wrong("type", "%.80q is not a word; use up to 63 letters, digits and _./-", t.GetType())
	case len(t.GetScope()) > fleet.MaxLabelLength:
		return wrong("scope", "is longer than a label can be")
	case len(t.GetAfter()) > maxTerms:
		return wrong("after", "names more than %d tasks", maxTerms)
	}
	return CheckRetries(t.GetRetries())
}

// CheckRetries says what is wrong with a number of retries.
func CheckRetries(n uint32) error {
	if n > MaxRetries {
		return wrong("retries", "%d is more than the limit of %d", n, MaxRetries)
	}
	return nil
}

// CheckMeta says what is wrong with a task's meta.
func CheckMeta(meta string) error {
	if len(meta) > MaxMetaBytes {
		return wrong("meta", "is over %s; ship it as a file, or make it a step's output", units.Size(MaxMetaBytes))
	}
	if !utf8.ValidString(meta) || !json.Valid([]byte(meta)) {
		return wrong("meta", `%.40q is not JSON; write one such as {"epochs": 3}`, meta)
	}
	return nil
}

// CheckRecipe says what is wrong with a recipe that has its defaults.
func CheckRecipe(r *pb.Recipe) error {
	switch limit, can := r.GetTime().AsDuration(), fleet.MobilityOf(r.GetSpec()); {
	case can.Once && !can.KeepsFiles:
		return wrong("migrate", "fresh starts a subtask over, which one that is not idempotent may not do; "+
			"use state if it saves, or leave migrate out")
	case r.GetSpec().GetReady() != nil:
		return wrong("ready", "is for programs; a task has no ready check")
	case len(r.GetSteps()) > maxSteps:
		return wrong("steps", "has more than %d", maxSteps)
	case proto.Size(r) > maxRecipeBytes:
		return wrong("steps", "are over %s together; ship long text as a file", units.Size(maxRecipeBytes))
	case pb.OnError_name[int32(r.GetOnError())] == "":
		return wrong("on_error", "is none of revert, continue and wait")
	case limit != 0 && limit < time.Second:
		return wrong("time", "is under 1s; 0 is no limit")
	case len(r.GetOutputs()) > maxTerms || len(r.GetPaths()) > maxTerms:
		return wrong("output", "or needs.paths has more than %d entries", maxTerms)
	}
	// Whether idle_timeout has a GPU to watch is asked of each step.
	shared := proto.CloneOf(r.GetSpec())
	shared.IdleTimeout = nil
	return cmp.Or(checkSpec(shared), CheckMeta(r.GetMeta()), checkPaths(r), checkSteps(r))
}

func checkPaths(r *pb.Recipe) error {
	for i, pattern := range r.GetOutputs() {
		clean := path.Clean(pattern)
		if !doublestar.ValidatePattern(clean) || pattern == "" || path.IsAbs(clean) || clean == ".." ||
			strings.HasPrefix(clean, "../") {
			return wrong("output", "%.80q is not a path inside the working directory; write one such as results or '*.csv'",
				pattern)
		}
		r.Outputs[i] = clean
	}
	for _, needed := range r.GetPaths() {
		if !path.IsAbs(needed) || strings.ContainsRune(needed, 0) {
			return wrong("needs.paths", "%.80q is not an absolute path; write it as the members have it, such as /data/imagenet",
				needed)
		}
	}
	return nil
}

func checkSteps(r *pb.Recipe) error {
	var names, numbers []string
	for i, step := range r.GetSteps() {
		// What is written at the top of a file has no "steps" in its key.
		key := fmt.Sprintf("steps.%d.", i+1)
		if len(r.GetSteps()) == 1 && step.GetName() == onlyStep {
			key = ""
		}
		if slices.Contains(names, step.GetName()) {
			return wrong(key+"name", "%s names two steps; give each its own", step.GetName())
		}
		if err := checkStep(StepSpec(r, step), step, key); err != nil {
			return err
		}
		names, numbers = append(names, step.GetName()), append(numbers, strconv.Itoa(i+1))
	}
	for _, target := range r.GetTargetSteps() {
		if !slices.Contains(names, target) && !slices.Contains(numbers, target) {
			return wrong("target_steps", "no step %.80q; %s", target, suggest.Hint(target, "steps", names))
		}
	}
	if len(r.GetOnRevert()) == 0 {
		return nil
	}
	return checkStage(StepSpec(r, r.GetSteps()[0]), "on_revert", r.GetOnRevert(), &pb.Batch{Stage: fleet.RevertStage})
}

func checkStep(base *pb.Spec, step *pb.Step, key string) error {
	if err := fleet.CheckName(step.GetName()); err != nil {
		return &FieldError{key + "name", err}
	}
	if err := checkHints(step.GetHints()); err != nil {
		return &FieldError{key + "hints", err}
	}
	sources, batch := 0, &pb.Batch{Stage: fleet.WorkStage}
	if step.GetArray() != "" {
		if _, _, err := fleet.ParseArray(step.GetArray()); err != nil {
			return &FieldError{key + "array", err}
		}
		sources++
	}
	if each := step.GetEach(); each != nil {
		if each.GetCount() > fleet.MaxSubtasks || each.GetManifest() != "" && !fleet.IsManifest(each.GetManifest()) {
			return wrong(key+"each", "is not a stored list of up to %d lines", fleet.MaxSubtasks)
		}
		sources, batch.Items = sources+1, "some"
	}
	if len(step.GetPlan()) > 0 {
		if err := checkStage(base, key+"plan", step.GetPlan(), &pb.Batch{Stage: fleet.PlanStage}); err != nil {
			return err
		}
		sources, batch.Items = sources+1, "some"
	}
	if len(step.GetGrid()) > 0 {
		if err := checkGrid(step, base); err != nil {
			return &FieldError{key + "grid", err}
		}
		sources++
	}
	switch limit := step.GetTime().AsDuration(); {
	case sources > 1:
		return wrong(key+"array", "a step's subtasks come from only one of array, each, grid and plan")
	case limit != 0 && limit < time.Second:
		return wrong(key+"time", "is under 1s; 0 is no limit")
	}
	err := cmp.Or(checkStage(base, key+"command", step.GetCommand(), batch), checkSecrets(base))
	if field, ok := errors.AsType[*FieldError](err); ok {
		ownNeeds := step.GetNeeds() != nil && strings.HasPrefix(field.Key, "needs")
		if ownNeeds || len(step.GetEnv()) > 0 && field.Key == "env" {
			field.Key = key + field.Key
		}
	}
	return err
}

func checkStage(base *pb.Spec, key string, command []string, batch *pb.Batch) error {
	spec := proto.CloneOf(base)
	spec.Command, spec.Batch = command, batch
	if err := checkCommands(spec, key); err != nil {
		return err
	}
	_, err := specID(spec)
	return cmp.Or(err, checkSpec(spec))
}

// OnError returns what a failure in a step leads to.
// Unless the task says, or has an on_revert, a list that its user gave is seen through.
func OnError(r *pb.Recipe, step *pb.Step) pb.OnError {
	switch {
	case r.GetOnError() != pb.OnError_ON_ERROR_UNSPECIFIED:
		return r.GetOnError()
	case len(r.GetOnRevert()) == 0 && fleet.Fans(step) && len(step.GetPlan()) == 0:
		return pb.OnError_ON_ERROR_CONTINUE
	}
	return pb.OnError_ON_ERROR_REVERT
}

func checkAfter(entry string) error {
	condition, name := fleet.SplitAfter(entry)
	var err error
	if known := []string{fleet.AfterOK, fleet.AfterStart, fleet.AfterAny, fleet.AfterFailed}; !slices.Contains(known,
		condition) {
		err = fmt.Errorf("there is no condition %.40q; %s", condition, suggest.Hint(condition, "conditions", known))
	}
	return cmp.Or(err, fleet.CheckName(name))
}
