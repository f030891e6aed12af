package spec

import (
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const programKind, taskKind, poolKind, accountKind = "program", "task", "pool", "account"

// nested names the key under which each of these belongs, for those who write them at the top.
var nested = map[string]string{
	"cpu": "needs", "memory": "needs", "disk": "needs", "ports": "needs", "paths": "needs", "gpus": "needs",
	"gpu_memory": "needs", "gpu_model": "needs",
	"open_files": "needs", "signal": "stop", "grace": "stop",
}

func (r *reader) definition(v value) *Definition {
	def := &Definition{
		Definition: &pb.Definition{Program: &pb.Program{}, Spec: &pb.Spec{Needs: &pb.Needs{}, Stop: &pb.Stop{}}},
		lines:      map[string]int{"": v.line()},
	}
	r.lines = def.lines
	kind, known := r.kind(v), r.workKeys(def)
	switch kind {
	case programKind:
		maps.Copy(known, r.programKeys(def))
		r.read(v, "", known)
	case taskKind:
		r.task(v, def, known)
	case poolKind:
		r.pool(v, def, known)
	case accountKind:
		r.account(v, def)
	}
	return def
}

// workKeys are those of programs and tasks alike.
func (r *reader) workKeys(def *Definition) keys {
	p, s := def.GetProgram(), def.GetSpec()
	return keys{
		"kind":     func(value) {},
		"name":     scalar(r, &p.Name, word),
		"keyspace": scalar(r, &p.Keyspace, word),
		"command":  func(v value) { s.Command = r.command(v) },
		"setup":    func(v value) { s.Setup = r.shellCommand(v) },
		"env":      func(v value) { s.Env = r.env(v) },
		"secrets":  r.list(&s.Secrets),
		"ship":     scalar(r, &def.Ship, word),
		"migrate":  scalar(r, &s.Migrate, Migrate),
		"fallback": scalar(r, &s.Fallback, Fallback),
		"needs": func(v value) {
			needs := r.needsKeys(s.Needs)
			if def.GetRecipe() != nil {
				needs["paths"] = r.list(&def.Recipe.Paths)
			}
			r.read(v, "{cpu: 0.5, memory: 256MiB}", needs)
		},
		"stop": func(v value) {
			r.read(v, "{signal: TERM, grace: 30s}", keys{
				"signal": scalar(r, &s.Stop.Signal, Signal), "grace": scalar(r, &s.Stop.Grace, Duration),
				"to": scalar(r, &s.Stop.To, word),
			})
		},
		"environment": func(v value) {
			// Compose files keep variables under this key.
			if !v.is(yaml.ScalarNode) {
				r.wrong(v, "takes the path of a conda or virtual environment; variables go in env")
				return
			}
			scalar(r, &def.Environment, word)(v)
		},
		"data":           r.list(&def.Data),
		"image":          scalar(r, &def.Image, word),
		"image_secret":   scalar(r, &def.ImageSecret, word),
		"exclusive":      scalar(r, &s.Exclusive, truth),
		"snapshot_every": scalar(r, &s.SnapshotEvery, Duration),
		"idle_timeout":   scalar(r, &s.IdleTimeout, Duration),
		"priority":       scalar(r, &p.Priority, Priority),
		"account":        scalar(r, &p.Account, word),
		"pin":            scalar(r, &p.Pin, word),
		"pack":           scalar(r, &p.Pack, truth),
		"prefer":         r.list(&p.Prefer),
		"require":        r.list(&p.Require),
		"avoid":          r.list(&p.Avoid),
		"labels":         func(v value) { p.Labels = r.labels(v) },
		"constraint":     scalar(r, &p.Constraint, word),
		"reform":         scalar(r, &p.Reforms, Reform),
	}
}

// list reads names, terms or paths, none of which begins or ends with a space.
func (r *reader) list(into *[]string) func(value) {
	return func(v value) {
		*into = r.texts(v)
		for i, text := range *into {
			(*into)[i] = strings.TrimSpace(text)
		}
	}
}

// kind is read first, since another kind's keys would only make noise. It is "" once it has been complained of.
func (r *reader) kind(v value) string {
	before := len(r.problems)
	pairs := r.pairs(v, "kind: program", 0)
	if len(r.problems) > before {
		return ""
	}
	i := slices.IndexFunc(pairs, func(p pair) bool { return p.name == "kind" })
	if i < 0 {
		for _, p := range pairs {
			if suggest.Nearest(p.name, []string{"kind"}) != "" {
				r.wrong(p.at, "unknown key %.80q; did you mean \"kind\"?", p.name)
				return ""
			}
		}
		r.wrong(v, "kind is missing; start with kind: program or kind: task")
		return ""
	}
	text, ok := r.text(pairs[i].value)
	kind, kinds := strings.ToLower(strings.TrimSpace(text)), []string{programKind, taskKind, poolKind, accountKind}
	if ok && !slices.Contains(kinds, kind) {
		r.wrong(pairs[i].value, "there is no kind %.80q; %s", text, suggest.Hint(text, "kinds", kinds))
	}
	return kind
}

// command must be a list: splitting a line would need a shell's rules, and arguments are promised to arrive as typed.
func (r *reader) command(v value) []string {
	args := r.texts(v)
	if !v.is(yaml.SequenceNode) && len(args) == 1 && strings.ContainsAny(strings.TrimSpace(args[0]), " \t\n") {
		r.wrong(v, "is one line, and must be a list; write [%.60s], or for a shell [sh, -c, \"…\"]",
			strings.Join(strings.Fields(args[0]), ", "))
	}
	return args
}

// shellCommand is a list, or a line for the shell.
func (r *reader) shellCommand(v value) []string {
	args := r.texts(v)
	if !v.is(yaml.SequenceNode) && len(args) == 1 {
		return []string{"sh", "-c", args[0]}
	}
	return args
}

// labels are a map, or a list of KEY=VALUE.
func (r *reader) labels(v value) (terms []string) {
	if !v.is(yaml.MappingNode) {
		return r.texts(v)
	}
	for key, val := range r.env(v) {
		terms = append(terms, key+"="+val)
	}
	slices.Sort(terms)
	return terms
}

func (r *reader) env(v value) map[string]string {
	env := map[string]string{}
	for _, p := range r.pairs(v, "{LOG_LEVEL: debug}", 0) {
		env[p.name], _ = r.text(p.value)
	}
	return env
}

func (r *reader) needsKeys(needs *pb.Needs) keys {
	return keys{
		"cpu":        scalar(r, &needs.CpuMillis, Cores),
		"memory":     scalar(r, &needs.MemoryBytes, units.ParseSize),
		"disk":       scalar(r, &needs.DiskBytes, units.ParseSize),
		"gpus":       scalar(r, &needs.Gpus, Whole),
		"gpu_memory": scalar(r, &needs.GpuMemoryBytes, units.ParseSize),
		"gpu_model":  scalar(r, &needs.GpuModel, word),
		"ports":      scalar(r, &needs.Ports, Whole),
		"open_files": scalar(r, &needs.OpenFiles, Whole),
	}
}
