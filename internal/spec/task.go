package spec

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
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

func (r *reader) task(v value, def *Definition, known keys) {
	t, recipe, only := &pb.Task{}, &pb.Recipe{}, &pb.Step{}
	def.Task, def.Recipe = t, recipe
	var slots uint32
	maps.Copy(known, r.fanKeys(def, only))
	maps.Copy(known, keys{
		"steps":             func(v value) { recipe.Steps = r.taskSteps(v, def) },
		"key":               scalar(r, &t.Key, word),
		"type":              scalar(r, &t.Type, word),
		"scope":             scalar(r, &t.Scope, word),
		"max_members":       scalar(r, &t.MaxMembers, Whole),
		"per_member":        scalar(r, &t.PerMember, Whole),
		"retries":           scalar(r, &t.Retries, Whole),
		"after":             r.list(&t.After),
		"begin":             scalar(r, &t.Begin, Moment),
		"slots":             scalar(r, &slots, Cores),
		"max_runtime_slots": scalar(r, &recipe.MaxRuntimeSlots, Whole),
		"target_steps":      r.list(&recipe.TargetSteps),
		"on_error":          scalar(r, &recipe.OnError, OnError),
		"on_revert":         func(v value) { recipe.OnRevert = r.shellCommand(v) },
		"idempotent":        func(v value) { recipe.Idempotent = new(bool); scalar(r, recipe.Idempotent, truth)(v) },
		"time":              scalar(r, &recipe.Time, TimeLimit),
		"output":            r.list(&recipe.Outputs),
		"meta":              func(v value) { recipe.Meta = r.meta(v) },
		"interactive":       func(v value) { r.input(v, def.GetSpec(), pb.Input_INPUT_PIPE) },
		"tty":               func(v value) { r.input(v, def.GetSpec(), pb.Input_INPUT_TERMINAL) },
		"forward": func(v value) {
			for _, node := range v.items() {
				var port uint32
				scalar(r, &port, Whole)(r.resolve(node, v.key))
				recipe.Forward = append(recipe.Forward, port)
			}
		},
		"notify":        r.list(&recipe.Notify),
		"colocate_with": scalar(r, &def.Program.ColocateWith, word),
		"revocable":     scalar(r, &def.Spec.Needs.Revocable, truth),
		"strategy":      scalar(r, &def.Program.Strategy, word),
		"rank_hint":     scalar(r, &def.Program.RankHint, word),
		"members": func(v value) {
			def.Program.Lockstep, def.Program.Replicas = true, new(uint32)
			scalar(r, def.Program.Replicas, Whole)(v)
		},
		// These are as the flags of `run` are named.
		"on":         known["pin"],
		"needs_path": r.list(&recipe.Paths),
	})
	r.read(v, "", known)
	needs := def.GetSpec().GetNeeds()
	if slots > 0 && needs.GetCpuMillis() > 0 && slots != needs.GetCpuMillis() {
		r.complain(def.Line("slots"), "slots: means the same as needs.cpu, and they differ; keep one of the two")
	}
	needs.CpuMillis = max(needs.GetCpuMillis(), slots)
	switch fans := fleet.Fans(only); {
	case fans && len(recipe.GetSteps()) > 0:
		r.complain(def.Line("steps"), "steps: with steps, array, each, grid and plan belong in a step")
	case fans:
		recipe.Steps = []*pb.Step{only}
	}
}

// fanKeys are those that give a step its subtasks.
func (r *reader) fanKeys(def *Definition, step *pb.Step) keys {
	return keys{
		"array": func(v value) { step.Array = strings.Join(r.texts(v), ",") },
		"grid":  func(v value) { step.Grid = r.grid(v) },
		"plan":  func(v value) { step.Plan = r.shellCommand(v) },
		"each": func(v value) {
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
		},
	}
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
		known := r.fanKeys(def, step)
		known["name"], known["command"] = scalar(r, &step.Name, word), func(v value) { step.Command = r.command(v) }
		known["env"], known["time"] = func(v value) { step.Env = r.env(v) }, scalar(r, &step.Time, TimeLimit)
		known["environment"] = func(v value) {
			text, _ := r.text(v)
			def.StepEnvironments[i] = strings.TrimSpace(text)
		}
		known["needs"] = func(v value) {
			step.Needs = &pb.Needs{}
			r.read(v, "{cpu: 4, gpus: 1}", r.needsKeys(step.Needs))
		}
		r.lines[item.key] = item.line()
		r.read(item, example, known)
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
