package spec

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const programKind, taskKind, poolKind, accountKind = "program", "task", "pool", "account"

var kinds = []string{programKind, taskKind, poolKind, accountKind}

// nested names the key under which each of these belongs, for those who write them at the top.
var nested = map[string]string{
	"cpu": "needs", "memory": "needs", "disk": "needs", "ports": "needs", "paths": "needs", "gpus": "needs",
	"gpu_memory": "needs", "gpu_model": "needs",
	"open_files": "needs", "signal": "stop", "grace": "stop",
}

func newDefinition() *Definition {
	return &Definition{
		Definition: &pb.Definition{Program: &pb.Program{}, Spec: &pb.Spec{Needs: &pb.Needs{}, Stop: &pb.Stop{}}},
	}
}

func (r *reader) definition(v value) *Definition {
	def := newDefinition()
	def.lines = map[string]int{"": v.line()}
	r.lines = def.lines
	if kind := r.kind(v); slices.Contains(kinds, kind) {
		known, finish := r.kindKeys(kind, def)
		if r.read(v, "", known.keys()); finish != nil {
			finish()
		}
	}
	return def
}

// kindKeys returns the keys that fill in a definition, and what is left to do once they have been read, if anything.
func (r *reader) kindKeys(kind string, def *Definition) (known table, finish func()) {
	switch kind {
	case programKind:
		known = r.programKeys(def)
	case taskKind:
		known, finish = r.taskKeys(def)
	case poolKind:
		known = r.poolKeys(def)
	case accountKind:
		known = r.accountKeys(def)
	}
	return append(known, key{"kind", oneOf(kinds...), func(value) {}, "What is defined."}), finish
}

// workKeys are those of programs and tasks alike.
func (r *reader) workKeys(def *Definition, moreNeeds ...key) table {
	p, s := def.GetProgram(), def.GetSpec()
	return slices.Concat(r.placingKeys(p), r.stoppingKeys(s), table{
		{"name", aText, scalar(r, &p.Name, word),
			"Letters, digits, `-` and `_`, unique in its keyspace. A task's is made from its command by " +
				"default."},
		{"keyspace", aText, scalar(r, &p.Keyspace, word), "The keyspace, by default your own."},
		{"command", someTexts, func(v value) { s.Command = r.command(v) },
			"The command, as a list. `${SUBLET_…}` is replaced, and all else arrives as typed."},
		{"setup", someTexts, func(v value) { s.Setup = r.shellCommand(v) },
			"A shell line or a list that runs before the command, with a `HOME` of its own. A program's runs " +
				"in each new directory and after an update. A task's runs once on each member, and again when a " +
				"file is added or removed, or one that it opened or names has changed. If it or its scripts look at " +
				"sizes or times, as `make`, `ls` and `stat` do, it runs again after any edit."},
		{"env", mapOf(aText), func(v value) { s.Env = r.env(v) },
			"Variables to add. `${SUBLET_…}` is replaced in them."},
		{"secrets", someTexts, r.list(&s.Secrets),
			"Up to 16 secrets, each given as a variable of its name with `_` for `-`."},
		{"ship", aText, scalar(r, &def.Ship, word),
			"The directory that the work starts with, relative to this file. By default nothing is shipped."},
		{"environment", aText, func(v value) { r.environment(v, def) },
			"The path of a conda, pixi or virtual environment, or `none`. By default it is the active one, " +
				"which a program takes only if its command mentions one of the environment's programs."},
		{"data", someTexts, r.list(&def.Data),
			"Files, directories or data sets to show read-only, each as `PATH[:AT]` or " +
				"`NAME[@VERSION][:AT]`."},
		{"image", aText, scalar(r, &def.Image, word),
			"An OCI image to run in, as a registry's reference or an archive's path. Its `ENV`, " +
				"`ENTRYPOINT`, `CMD` and `WORKDIR` apply, and its `USER` does not."},
		{"image_secret", aText, scalar(r, &def.ImageSecret, word),
			"A secret that holds `USER:PASSWORD` for the image's registry. The work is not given it."},
		r.nest("needs", "{cpu: 0.5, memory: 256MiB}", append(r.needsKeys(s.Needs), moreNeeds...),
			"What to book for each replica or subtask."),
		{"priority", aCount, scalar(r, &p.Priority, Priority),
			"From 1 to 1024, and 512 by default. Lower goes first. Under 512 takes an admin or an `urgent` " +
				"account."},
		{"account", aText, scalar(r, &p.Account, word), "The account to charge, by default your first by name."},
	})
}

func (r *reader) placingKeys(p *pb.Program) table {
	return table{
		{"pin", aText, scalar(r, &p.Pin, word), "The one member that it may run on."},
		{"pack", aTruth, scalar(r, &p.Pack, truth), "Prefers the fullest member to the emptiest."},
		{"prefer", someTexts, r.list(&p.Prefer),
			"Members to go to first, as `member=m1` or a label such as `room=lab2`. Every member has the " +
				"label `arch`."},
		{"require", someTexts, r.list(&p.Require), "Terms, as in `prefer`, that a member must match."},
		{"avoid", someTexts, r.list(&p.Avoid), "Terms, as in `prefer`, that rule a member out."},
		{"labels", either(mapOf(aText), someTexts), func(v value) { p.Labels = r.labels(v) },
			"Labels of this work, for constraints to count."},
		{"constraint", aText, scalar(r, &p.Constraint, word),
			"A condition on the member, such as `room=lab2 and work(job=db) < 1`. See `sublet help placing`."},
		{"reform", oneOf("auto", "manual"), scalar(r, &p.Reforms, Reform),
			"With `auto`, a group goes to better members without waiting for `sublet reform`."},
	}
}

func (r *reader) stoppingKeys(s *pb.Spec) table {
	stop := table{
		{"signal", aText, scalar(r, &s.Stop.Signal, Signal), "The signal that asks it to save, by default `TERM`."},
		{"grace", aDuration, scalar(r, &s.Stop.Grace, Duration), "The time until it is killed, by default 30s."},
		{"to", oneOf("all"), scalar(r, &s.Stop.To, word),
			"With `all`, every process gets the signal at once, and not first those that catch it."},
	}
	return table{
		r.nest("stop", "{signal: TERM, grace: 30s}", stop,
			"How it is stopped."),
		{"migrate", wordsOf(s.GetMigrate()), scalar(r, &s.Migrate, Migrate),
			"What a move takes along: with `state` the directory, with `process` the live process too, and " +
				"with `fresh` nothing. With `never` it is not moved, and a drain stops it. By default it moves " +
				"live where it can, and otherwise with its directory."},
		{"fallback", wordsOf(s.GetFallback()), scalar(r, &s.Fallback, Fallback),
			"With `migrate: process`, whether a process that cannot be dumped is to `stay`, which is the " +
				"default, or `restart`."},
		{"exclusive", aTruth, scalar(r, &s.Exclusive, truth),
			"Two copies never run at once, even when a member is cut off. It stops when no leader has " +
				"answered for half of `lost_after`."},
		{"snapshot_every", aDuration, scalar(r, &s.SnapshotEvery, Duration),
			"The time between snapshots, by default 10m, or 0 for none. The first is taken after a minute, " +
				"and two are kept."},
		{"idle_timeout", aDuration, scalar(r, &s.IdleTimeout, Duration),
			"Stops it once it has left all its GPUs unused for this long."},
	}
}

func (r *reader) needsKeys(needs *pb.Needs) table {
	return table{
		{"cpu", aNumber, scalar(r, &needs.CpuMillis, Cores), "Cores. By default it books what it is seen to use."},
		{"memory", aSize, scalar(r, &needs.MemoryBytes, units.ParseSize),
			"Memory, which is also a limit. Shared pages count once, `/dev/shm` counts, and the page cache " +
				"does not."},
		{"disk", aSize, scalar(r, &needs.DiskBytes, units.ParseSize), "Disk. This steers placement, and is no limit."},
		{"gpus", aCount, scalar(r, &needs.Gpus, Whole), "Cards, all on one member."},
		{"gpu_memory", aSize, scalar(r, &needs.GpuMemoryBytes, units.ParseSize),
			"Takes only this much of each card, and shares the rest. As much host memory is booked, for " +
				"parking."},
		{"gpu_model", aText, scalar(r, &needs.GpuModel, word),
			"A part of the card's name in any case, or several as `t4|a10`. `a10` does not match an A100."},
		{"ports", aCount, scalar(r, &needs.Ports, Whole),
			"How many ports to publish on the member, for TCP and UDP. The first is in `SUBLET_PORT`."},
		{"open_files", aCount, scalar(r, &needs.OpenFiles, Whole), "The file descriptors that one process needs."},
	}
}

func (r *reader) environment(v value, def *Definition) {
	// Compose files keep variables under this key.
	if !v.is(yaml.ScalarNode) {
		r.wrong(v, "takes the path of a conda or virtual environment; variables go in env")
		return
	}
	scalar(r, &def.Environment, word)(v)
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
	kind := strings.ToLower(strings.TrimSpace(text))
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
