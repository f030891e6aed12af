package spec

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const programKind = "program"

// nested names the key under which each of these belongs, for those who write them at the top.
var nested = map[string]string{"cpu": "needs", "memory": "needs", "disk": "needs", "ports": "needs", "signal": "stop", "grace": "stop"}

func (r *reader) program(v value) *Definition {
	p, s := &pb.Program{}, &pb.Spec{Needs: &pb.Needs{}, Stop: &pb.Stop{}}
	v = r.resolve(v)
	def := &Definition{Definition: &pb.Definition{Program: p, Spec: s}, lines: map[string]int{"": v.line()}}
	if r.lines = def.lines; !r.isProgram(v) {
		return def
	}
	list := func(into *[]string) func(value) { return func(v value) { *into = r.texts(v) } }
	r.read(v, "", keys{
		"kind":     func(value) {},
		"name":     scalar(r, &p.Name, word),
		"keyspace": scalar(r, &p.Keyspace, word),
		"command":  func(v value) { s.Command = r.command(v) },
		"setup":    func(v value) { s.Setup = r.shellCommand(v) },
		"env":      func(v value) { s.Env = r.env(v) },
		"secrets":  list(&s.Secrets),
		"ship":     scalar(r, &def.Ship, word),
		"migrate":  scalar(r, &s.Migrate, migrate),
		"replicas": func(v value) { r.replicas(v, p) },
		"needs": func(v value) {
			r.read(v, "{cpu: 0.5, memory: 256MiB}", keys{
				"cpu":    scalar(r, &s.Needs.CpuMillis, cores),
				"memory": scalar(r, &s.Needs.MemoryBytes, units.ParseSize),
				"disk":   scalar(r, &s.Needs.DiskBytes, units.ParseSize),
				"ports":  scalar(r, &s.Needs.Ports, whole),
			})
		},
		"ready": func(v value) {
			s.Ready = &pb.Ready{}
			r.read(v, "{port: 0}", keys{
				"port":    func(v value) { s.Ready.Port = new(uint32); scalar(r, s.Ready.Port, whole)(v) },
				"command": func(v value) { s.Ready.Command = r.shellCommand(v) },
			})
		},
		"stop": func(v value) {
			r.read(v, "{signal: TERM, grace: 30s}", keys{"signal": scalar(r, &s.Stop.Signal, signal), "grace": scalar(r, &s.Stop.Grace, duration)})
		},
		"exclusive":      scalar(r, &s.Exclusive, truth),
		"snapshot_every": scalar(r, &s.SnapshotEvery, duration),
		"priority":       scalar(r, &p.Priority, priority),
		"pin":            scalar(r, &p.Pin, word),
		"colocate_with":  scalar(r, &p.ColocateWith, word),
		"pack":           scalar(r, &p.Pack, truth),
		"feeds":          list(&p.Feeds),
		"prefer":         list(&p.Prefer),
		"require":        list(&p.Require),
		"avoid":          list(&p.Avoid),
	})
	return def
}

// isProgram reads the kind first, since another kind's keys would only make noise.
func (r *reader) isProgram(v value) bool {
	before := len(r.problems)
	pairs := r.pairs(v, "kind: program", 0)
	if len(r.problems) > before {
		return false
	}
	i := slices.IndexFunc(pairs, func(p pair) bool { return p.name == "kind" })
	if i < 0 {
		for _, p := range pairs {
			if suggest.Nearest(p.name, []string{"kind"}) != "" {
				r.wrong(p.at, "unknown key %.80q; did you mean \"kind\"?", p.name)
				return false
			}
		}
		r.wrong(v, "kind is missing; start with kind: program")
		return false
	}
	kind, ok := r.text(pairs[i].value)
	if ok && !strings.EqualFold(strings.TrimSpace(kind), programKind) {
		r.wrong(pairs[i].value, "there is no kind %.80q; %s", kind, suggest.Hint(kind, "kinds", []string{programKind}))
		return false
	}
	return ok
}

// command must be a list: splitting a line would need a shell's rules, and arguments are promised to arrive as typed.
func (r *reader) command(v value) []string {
	args := r.texts(v)
	if _, isList := v.node.(*ast.SequenceNode); !isList && len(args) == 1 && strings.ContainsAny(strings.TrimSpace(args[0]), " \t\n") {
		r.wrong(v, "is one line, and must be a list; write [%.60s], or for a shell [sh, -c, \"…\"]", strings.Join(strings.Fields(args[0]), ", "))
	}
	return args
}

// shellCommand is a list, or a line for the shell.
func (r *reader) shellCommand(v value) []string {
	args := r.texts(v)
	if _, isList := v.node.(*ast.SequenceNode); !isList && len(args) == 1 {
		return []string{"sh", "-c", args[0]}
	}
	return args
}

func (r *reader) env(v value) map[string]string {
	env := map[string]string{}
	for _, p := range r.pairs(v, "{LOG_LEVEL: debug}", 0) {
		env[p.name], _ = r.text(p.value)
	}
	return env
}

func (r *reader) replicas(v value, p *pb.Program) {
	const everywhere = "everywhere"
	scalar(r, &p.Replicas, func(text string) (*uint32, error) {
		if p.Everywhere = strings.EqualFold(text, everywhere); p.GetEverywhere() {
			return nil, nil
		}
		n, err := whole(text)
		if err != nil {
			return nil, fmt.Errorf("%.80q is neither a whole number nor %s", text, everywhere)
		}
		return &n, nil
	})(v)
}

func word(text string) (string, error) { return text, nil }

func whole(text string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%.80q is not a whole number of 0 or more", text)
	}
	return uint32(n), nil
}

func priority(text string) (uint32, error) {
	n, err := whole(text)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%.80q is not a whole number from 1 to %d; lower goes first", text, fleet.MaxPriority)
	}
	return n, nil
}

func cores(text string) (uint32, error) {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || !(n >= 0.001 && n*1000 <= math.MaxUint32) {
		return 0, fmt.Errorf("%.80q is not a number of cores; write one from 0.001 up, such as 0.5 or 4", text)
	}
	return uint32(math.Round(n * 1000)), nil
}

func truth(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%.80q is neither true nor false", text)
}

func duration(text string) (*durationpb.Duration, error) {
	d, err := units.ParseDuration(text)
	return durationpb.New(d), err
}

func signal(text string) (string, error) {
	if text == "" {
		return "", errors.New("is empty; write one such as TERM")
	}
	return strings.TrimPrefix(strings.ToUpper(text), "SIG"), nil
}

func migrate(text string) (pb.Migrate, error) {
	mode := pb.Migrate(pb.Migrate_value["MIGRATE_"+strings.ToUpper(text)])
	if mode == pb.Migrate_MIGRATE_UNSPECIFIED {
		return mode, fmt.Errorf("there is no mode %.80q; %s", text, suggest.Hint(text, "modes", []string{"state", "fresh", "never"}))
	}
	return mode, nil
}
