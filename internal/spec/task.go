package spec

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Each is where a step's lines come from: the definition itself, or a file relative to it.
type Each struct {
	Step *pb.Step
	// Key is the path of the key that says so.
	Key, Text, File string
}

func (r *reader) taskKeys(def *Definition) (known table, finish func()) {
	p, t, recipe, only := def.GetProgram(), &pb.Task{}, &pb.Recipe{}, &pb.Step{}
	def.Task, def.Recipe = t, recipe
	var slots uint32
	paths := key{"paths", someTexts, r.list(&recipe.Paths), "Absolute paths that it must be able to read on the member."}
	steps := func() schema { return schema{"type": "array", "items": r.stepKeys(def, &pb.Step{}, 0).shape()} }
	known = slices.Concat(r.workKeys(def, paths), r.fanKeys(def, only), r.recipeKeys(def), table{
		{"steps", steps, func(v value) { recipe.Steps = r.taskSteps(v, def) },
			"Steps that run in order, each once all subtasks of the last have succeeded. A step also takes " +
				"`array`, `each`, `grid` or `plan`."},
		{"key", aText, scalar(r, &t.Key, word),
			"A task with the key of another is refused, history included. By default it is the name."},
		{"type", aText, scalar(r, &t.Type, word), "A label of your own, by default `command`."},
		{"scope", aText, scalar(r, &t.Scope, word),
			"It runs only on members with this label `scope`. With none or `background`, it starts on " +
				"`background` members if any is up, and otherwise on those with no scope."},
		{"max_members", aCount, scalar(r, &t.MaxMembers, Whole), "How many members it may use at once."},
		{"per_member", aCount, scalar(r, &t.PerMember, Whole), "How many subtasks may run on each member."},
		{"retries", aCount, scalar(r, &t.Retries, Whole),
			"How often a subtask that fails or runs out of time starts again, with its files and on another " +
				"member if it can. The default is 0."},
		{"after", someTexts, r.list(&t.After),
			"Tasks to wait for, as `NAME` or `ok:NAME`, `start:NAME`, `any:NAME` or `failed:NAME`. It fails " +
				"if that can no longer happen."},
		{"begin", aText, scalar(r, &t.Begin, Moment), "Its earliest start, as `19:00`, `+2h` or a date and time."},
		{"slots", aNumber, scalar(r, &slots, Cores), "The same as `needs.cpu`."},
		{"revocable", aTruth, scalar(r, &def.Spec.Needs.Revocable, truth),
			"Runs on CPU that is booked but unused, and saves and stops when that is wanted back. It cannot " +
				"have a GPU."},
		{"strategy", oneOf(fleet.Strategies...), scalar(r, &p.Strategy, word),
			"How its subtasks are placed: `fit`, `pack` or `spread`. See `sublet help placing`."},
		{"rank_hint", oneOf(fleet.RankHints...), scalar(r, &p.RankHint, word),
			"The order among equal members: `first` by name, `defrag` by least room, `load` or `random`."},
		{"members", aCount, func(v value) { p.Lockstep = true; pointer(r, &p.Replicas, Whole)(v) },
			"Makes it a group with this many ranks, each on a member of its own."},
		{"colocate_with", aText, scalar(r, &p.ColocateWith, word),
			"A program. The task runs beside one of its replicas, in its network, and follows it when it moves."},
		// These are as the flags of `run` are named.
		{"on", aText, scalar(r, &p.Pin, word), "The same as `pin`."},
		{"needs_path", someTexts, paths.read, "The same as `needs.paths`."},
	})
	return known, func() { r.finishTask(def, only, slots) }
}

func (r *reader) finishTask(def *Definition, only *pb.Step, slots uint32) {
	needs := def.GetSpec().GetNeeds()
	if slots > 0 && needs.GetCpuMillis() > 0 && slots != needs.GetCpuMillis() {
		r.complain(def.Line("slots"), "slots: means the same as needs.cpu, and they differ; keep one of the two")
	}
	needs.CpuMillis = max(needs.GetCpuMillis(), slots)
	switch fans := fleet.Fans(only) || len(only.GetHints()) > 0; {
	case fans && len(def.GetRecipe().GetSteps()) > 0:
		r.complain(def.Line("steps"), "steps: with steps, array, each, grid, plan and hints belong in a step")
	case fans:
		def.Recipe.Steps = []*pb.Step{only}
	}
}

func (r *reader) recipeKeys(def *Definition) table {
	recipe := def.GetRecipe()
	return table{
		{"time", aDuration, scalar(r, &recipe.Time, TimeLimit),
			"How long each subtask may run. It adds up over moves and pauses, and starts afresh with a " +
				"retry."},
		{"output", someTexts, r.list(&recipe.Outputs),
			"The paths or patterns to keep of the last step, where `**` crosses directories. By default all " +
				"that it made or changed is kept."},
		{"idempotent", aTruth, pointer(r, &recipe.Idempotent, truth),
			"With `false`, a subtask that is interrupted fails and is not run again. It is then exclusive, " +
				"and is moved only if it has `migrate: state`."},
		{"on_error", wordsOf(recipe.GetOnError()), scalar(r, &recipe.OnError, OnError),
			"What follows a subtask's last failure. `revert` stops the others and runs `on_revert`, " +
				"`continue` finishes the step, and `wait` waits for `retry` or `cancel`. The default is " +
				"`continue` for an `array`, `each` or `grid` with no `on_revert`, and otherwise `revert`."},
		{"on_revert", someTexts, func(v value) { recipe.OnRevert = r.shellCommand(v) },
			"A command that cleans up after a revert or a cancel. It sees every output so far, and gets at " +
				"least three tries."},
		{"meta", anyValue, func(v value) { recipe.Meta = r.meta(v) },
			"Any value, which subtasks find as JSON in `SUBLET_META`."},
		{"max_runtime_slots", aCount, scalar(r, &recipe.MaxRuntimeSlots, Whole),
			"A cap on `SUBLET_SLOTS`, which leaves the booking as it is."},
		{"target_steps", someTexts, r.list(&recipe.TargetSteps),
			"The steps that `max_runtime_slots` applies to, by name or by number from 1. The default is all."},
		{"interactive", aTruth, func(v value) { r.input(v, def.GetSpec(), pb.Input_INPUT_PIPE) },
			"Gives it the input of `sublet attach`."},
		{"tty", aTruth, func(v value) { r.input(v, def.GetSpec(), pb.Input_INPUT_TERMINAL) },
			"Gives it a terminal, for `sublet attach`."},
		{"forward", listOf(aCount), func(v value) { recipe.Forward = r.ports(v) },
			"Ports that `sublet attach` brings to your machine."},
		{"notify", someTexts, r.list(&recipe.Notify),
			"What you are told of: any `end`, a `fail`, or run time that was `lost`."},
	}
}

func (r *reader) ports(v value) []uint32 {
	ports := make([]uint32, len(v.items()))
	for i, node := range v.items() {
		scalar(r, &ports[i], Whole)(r.resolve(node, v.key))
	}
	return ports
}

// fanKeys are those that give a step its subtasks, or name them by index.
func (r *reader) fanKeys(def *Definition, step *pb.Step) table {
	return table{
		{"array", someTexts, func(v value) { step.Array = strings.Join(r.texts(v), ",") },
			"A subtask for each index of `1-200`, `0-90:10` or `1,5,7-9`. With `%8` after it, at most eight " +
				"run at once."},
		{"grid", either(mapOf(someTexts), someTexts), func(v value) { step.Grid = r.grid(v) },
			"A subtask for each combination, as in `{lr: [0.1, 0.01], seed: 1-3}`. It finds each value in " +
				"the variable of that name, and `{lr}` is replaced in its command and `env`. The last key " +
				"changes fastest, and double quotes keep a value whole."},
		{"plan", someTexts, func(v value) { step.Plan = r.shellCommand(v) },
			"A subtask for each line that this command prints. It runs on a member."},
		{"each", someTexts, func(v value) { r.each(v, def, step) },
			"A subtask for each value of a list, or each line of a file beside this one. Blank lines are " +
				"left out."},
		{"hints", mapOf(someTexts), func(v value) { step.Hints = r.hints(v) },
			"The member that each subtask would rather have, by index, as in `{m1: 0-3, m2: [4, 7]}`. It counts " +
				"for less than `prefer`, and nothing waits for it. A step takes its own."},
	}
}

func (r *reader) hints(v value) (hints []*pb.Hint) {
	for _, p := range r.pairs(v, "{m1: 0-3, m2: [4, 7]}", 0) {
		indexes, atOnce, err := fleet.ParseArray(strings.Join(r.texts(p.value), ","))
		if err != nil {
			r.wrong(p.value, "%v", err)
		} else if atOnce > 0 {
			r.wrong(p.value, "takes only indexes; a limit with %% belongs in array")
		}
		hints = append(hints, &pb.Hint{Member: p.name, Indexes: indexes})
	}
	return hints
}

func (r *reader) each(v value, def *Definition, step *pb.Step) {
	each := Each{Step: step, Key: v.key}
	if !v.is(yaml.SequenceNode) {
		each.File, _ = r.text(v)
	}
	lines := r.texts(v)
	for _, line := range lines {
		if strings.TrimSpace(line) == "" || strings.ContainsAny(line, "\r\n") {
			r.wrong(v, "takes a file's name, or a list of values of one line each")
		}
	}
	each.Text = strings.Join(lines, "\n") + strings.Repeat("\n", min(1, len(lines)))
	step.Each, def.Each = &pb.Items{}, append(def.Each, each)
}

func (r *reader) stepKeys(def *Definition, step *pb.Step, index int) table {
	needs := &pb.Needs{}
	environment := func(v value) {
		text, _ := r.text(v)
		def.StepEnvironments[index] = strings.TrimSpace(text)
	}
	return append(r.fanKeys(def, step), table{
		{"name", aText, scalar(r, &step.Name, word), "The step's name."},
		{"command", someTexts, func(v value) { step.Command = r.command(v) }, "Its command, as a list."},
		{"env", mapOf(aText), func(v value) { step.Env = r.env(v) }, "Variables to add to the task's."},
		{"time", aDuration, scalar(r, &step.Time, TimeLimit), "Replaces the task's `time`."},
		{"environment", aText, environment, "Replaces the task's `environment`."},
		r.nest("needs", "{cpu: 4, gpus: 1}", r.needsKeys(needs),
			"Replaces the task's `needs`, so that a step books only what it uses.").andThen(func() { step.Needs = needs }),
	}...)
}

func (r *reader) taskSteps(v value, def *Definition) (steps []*pb.Step) {
	const example = "{name: train, command: [python, train.py]}"
	if !v.is(yaml.SequenceNode) {
		r.wrong(v, "should be a list of steps, each such as %s", example)
		return nil
	}
	def.StepEnvironments = map[int]string{}
	for i, node := range v.items() {
		step, item := &pb.Step{}, r.resolve(node, fmt.Sprint(v.key, ".", i+1))
		r.lines[item.key] = item.line()
		r.read(item, example, r.stepKeys(def, step, i).keys())
		steps = append(steps, step)
	}
	return steps
}

// meta is any YAML, or JSON in a string.
func (r *reader) meta(v value) string {
	if v.is(yaml.ScalarNode) && json.Valid([]byte(v.node.Value)) {
		return strings.TrimSpace(v.node.Value)
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(r.plain(v, 0)); err != nil {
		r.wrong(v, "%v", err)
	}
	return strings.TrimSpace(out.String())
}

// plain keeps a number as it was typed. What JSON would not read as a number or a truth value, such as 010 or no,
// stays text.
func (r *reader) plain(v value, depth int) any {
	switch {
	case v.absent():
		return nil
	case depth > maxNesting:
		r.wrong(v, "is nested more than %d deep; flatten it", maxNesting)
		r.steps = maxSteps
		return nil
	case v.is(yaml.SequenceNode):
		items := make([]any, len(v.items()))
		for i, item := range v.items() {
			items[i] = r.plain(r.resolve(item, v.key), depth+1)
		}
		return items
	case v.is(yaml.MappingNode):
		fields := map[string]any{}
		for _, p := range r.pairs(v, "", 0) {
			fields[p.name] = r.plain(p.value, depth+1)
		}
		return fields
	case v.node.Style == 0 && json.Valid([]byte(v.node.Value)):
		return json.RawMessage(v.node.Value)
	}
	return v.node.Value
}

// input reads a truth value. A terminal includes input, whichever comes first.
func (r *reader) input(v value, spec *pb.Spec, kind pb.Input) {
	var wanted bool
	if scalar(r, &wanted, truth)(v); wanted {
		spec.Input = max(spec.GetInput(), kind)
	}
}
