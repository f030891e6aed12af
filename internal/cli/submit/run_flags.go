package submit

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/sublet/sublet/internal/slurm/job"

	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// runFlags fill in a definition.
type runFlags struct {
	def                *pb.Definition
	step               *pb.Step
	each, lines, setup string
	env                []string
	layers             client.LayerOptions
	returns, inPlace   bool
	// job is set if the task is one of Slurm's, and also is shipped for it even if git ignores that.
	job                   *job.Job
	also                  []string
	shipLimit             uint64
	interactive, tty      bool
	idempotent            bool
	detach, noShip, quiet bool
}

func newRunFlags() *runFlags {
	step := &pb.Step{}
	return &runFlags{step: step, def: &pb.Definition{
		Program: &pb.Program{}, Spec: &pb.Spec{Needs: &pb.Needs{}, Stop: &pb.Stop{}, Env: map[string]string{}},
		Task: &pb.Task{}, Recipe: &pb.Recipe{Steps: []*pb.Step{step}},
	}}
}

func word(text string) (string, error) { return text, nil }

// given keeps a variable that is not set from turning a sweep into one subtask.
func given(text string) (string, error) {
	if text == "" {
		return "", errors.New("it is empty")
	}
	return text, nil
}

func (f *runFlags) add(set *pflag.FlagSet) {
	work, s, t, r := f.def.GetProgram(), f.def.GetSpec(), f.def.GetTask(), f.def.GetRecipe()
	// What follows the command is the command's, with or without the --.
	set.SetInterspersed(false)
	set.SortFlags = false
	cli.ParsedFlag(set, &work.Name, "name", word, "the task's `NAME` (default: made from the command)")
	set.BoolVarP(&f.detach, "detach", "d", false, "print the name, and leave it running")
	set.StringArrayVar(&f.layers.Data, "data", nil,
		"show it a `PATH` from here, or a data set by name, read-only; PATH:AT puts it elsewhere; may be repeated")
	cli.ParsedFlag(set, &f.layers.Environment, "environment", given,
		"the `PATH` of a conda or virtual environment, or none (default: the active one, or .venv)")
	cli.ParsedFlag(set, &f.layers.Image, "image", given, "run it in an OCI image, from a registry's `REF` or an archive")
	cli.ParsedFlag(set, &f.layers.ImageSecret, "image-secret", given,
		"the `NAME` of a secret that holds USER:PASSWORD for the image's registry")
	set.BoolVar(&f.returns, "return", false, "with --detach, write its output to NAME.out here, and bring its files back")
	set.BoolVarP(&f.interactive, "interactive", "i", false, "pass on what you type; piped input is passed on anyway")
	set.BoolVarP(&f.tty, "tty", "t", false, "give it a terminal, as -it does for a shell or a debugger")
	set.Func("forward", "reach this `PORT` of it from here, as for a notebook; may be repeated", func(text string) error {
		port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
		if r.Forward = append(r.Forward, uint32(port)); err != nil {
			return errors.New("it is not a port; give the one number that it listens on, such as 8888")
		}
		return nil
	})
	cli.ParsedFlag(set, &f.step.Array, "array", given,
		"run it once for each index in a `RANGE` such as 1-200, with %8 at most eight at once")
	cli.ParsedFlag(set, &f.each, "each", given, "run it once for each line of a `FILE`, which it finds in SUBLET_ITEM")
	set.Func("grid", "run it for each combination of such `KEY=V1,V2`, with {KEY} replaced; may be repeated",
		func(text string) error {
			axis, err := spec.GridAxis(text)
			f.step.Grid = append(f.step.Grid, axis)
			return err
		})
	cli.ParsedFlag(set, &work.Replicas, "members", cli.Optional(spec.Whole),
		"run it in lockstep on this `NUMBER` of members, each with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT")
	cli.ParsedFlag(set, &work.Reforms, "reform", spec.Reform,
		"with --members, the `CHOICE` of auto or manual: whether it goes to better members without being asked")
	cli.ParsedFlag(set, &s.Needs.CpuMillis, "cpu", spec.Cores,
		"the `CORES` to book for each subtask (default: what it is seen to use)")
	cli.ParsedFlag(set, &s.Needs.MemoryBytes, "memory", units.ParseSize,
		"the memory to book, which is also its limit, as a `SIZE`")
	cli.ParsedFlag(set, &s.Needs.Gpus, "gpus", spec.Whole, "the `NUMBER` of GPUs, which it finds in CUDA_VISIBLE_DEVICES")
	cli.ParsedFlag(set, &s.Needs.GpuMemoryBytes, "gpu-memory", units.ParseSize,
		"take only this `SIZE` of each GPU, and share the rest")
	cli.ParsedFlag(set, &s.Needs.GpuModel, "gpu-model", word, "part of the `NAME` that its GPUs must have, such as H100")
	cli.ParsedFlag(set, &s.IdleTimeout, "idle-timeout", spec.Duration,
		"stop it once it has left its GPUs unused for this `DURATION`")
	cli.ParsedFlag(set, &s.Needs.DiskBytes, "disk", units.ParseSize, "the disk to book, as a `SIZE`")
	cli.ParsedFlag(set, &s.Needs.Ports, "ports", spec.Whole,
		"the `NUMBER` of ports that it needs; the first is in SUBLET_PORT")
	cli.ParsedFlag(set, &s.Needs.OpenFiles, "open-files", spec.Whole,
		"the `NUMBER` of file descriptors that a process of it needs")
	set.BoolVar(&s.Needs.Revocable, "revocable", false,
		"run on CPU that others have booked and do not use, and stop when they want it")
	set.StringArrayVar(&r.Paths, "needs-path", nil, "run only where it can read this `PATH`; may be repeated")
	cli.ParsedFlag(set, &work.Pin, "on", word, "run only on this `MEMBER`")
	cli.ParsedFlag(set, &work.ColocateWith, "colocate-with", given,
		"run beside a replica of this `PROGRAM`, in its network, and follow it when it moves")
	cli.ParsedFlag(set, &t.Scope, "scope", given, "run only on members whose label scope is this `NAME`")
	set.StringArrayVar(&work.Require, "require", nil,
		"run only on members that match a `TERM` such as room=lab2; may be repeated")
	set.StringArrayVar(&work.Avoid, "avoid", nil, "keep off a member, or those that match a `TERM`; may be repeated")
	set.StringArrayVar(&work.Prefer, "prefer", nil, "go first to a member, or those that match a `TERM`; may be repeated")
	set.StringArrayVar(&work.Labels, "label", nil, "a `KEY=VALUE` for constraints to count; may be repeated")
	set.StringVar(&work.Constraint, "constraint", "", "an `EXPRESSION` such as 'room=lab2 and work(job=db) < 1'")
	cli.ParsedFlag(set, &work.Strategy, "strategy", word,
		"the `NAME` of one of "+strings.Join(fleet.Strategies, ", ")+" (default: the fleet's)")
	cli.ParsedFlag(set, &work.RankHint, "rank-hint", word,
		"the `ORDER` among members that are otherwise equal: "+strings.Join(fleet.RankHints, ", "))
	cli.ParsedFlag(set, &r.Time, "time", spec.TimeLimit, "stop a subtask that has run for this `DURATION`, and fail it")
	cli.ParsedFlag(set, &work.Priority, "priority", spec.Priority,
		"a `NUMBER` from 1 to 1024; lower starts first (default 512)")
	set.StringSliceVar(&t.After, "after", nil,
		"start once the task of this `NAME` has succeeded; or start:NAME, any:NAME or failed:NAME; may be repeated")
	cli.ParsedFlag(set, &t.Begin, "begin", spec.Moment, "do not start before a `TIME` such as 19:00 or +2h")
	cli.ParsedFlag(set, &work.Account, "account", word, "the `ACCOUNT` to charge, if you are in several")
	set.StringSliceVar(&r.Notify, "notify", nil, "tell you of these `EVENTS`: end, fail, lost; see sublet notify")
	cli.ParsedFlag(set, &t.Retries, "retries", spec.Whole, "run a subtask that fails up to this `NUMBER` of times more")
	cli.ParsedFlag(set, &r.OnError, "on-error", spec.OnError,
		"the `CHOICE` of revert, continue or wait when a subtask fails (default for an array: continue)")
	set.BoolVar(&f.idempotent, "idempotent", true,
		"with =false, fail a subtask that is interrupted rather than run it again")
	cli.ParsedFlag(set, &s.Migrate, "migrate", spec.Migrate,
		"the `MODE`: state if it saves on its stop signal, so it may be moved for gain; process to move it only live; "+
			"fresh; or never (default: live where it can be, and otherwise by its stop signal)")
	cli.ParsedFlag(set, &s.Fallback, "fallback", spec.Fallback,
		"with --migrate process, the `CHOICE` of stay or restart for a process that cannot be moved live (default stay)")
	cli.ParsedFlag(set, &s.SnapshotEvery, "snapshot-every", spec.Duration,
		"the `DURATION` between snapshots of its directory (default 10m)")
	cli.ParsedFlag(set, &s.Stop.Signal, "stop-signal", spec.Signal,
		"the `SIGNAL` that asks it to save and stop (default TERM)")
	set.StringVar(&s.Stop.To, "stop-to", "",
		"`all` sends that signal to every process, and not first to those that catch it")
	cli.ParsedFlag(set, &s.Stop.Grace, "grace", spec.Duration, "the `DURATION` that it has for that (default 30s)")
	set.StringArrayVar(&f.env, "env", nil, "a variable as `KEY=VALUE`, or as KEY for its value here; may be repeated")
	set.StringSliceVar(&s.Secrets, "secret", nil, "give it the secret of this `NAME` as a variable; may be repeated")
	set.StringVar(&f.setup, "setup", "", "a shell `COMMAND` to run first, once on each member for the same code")
	set.StringArrayVar(&r.Outputs, "output", nil, "bring back only this `PATH` or pattern; may be repeated")
	set.BoolVar(&f.noShip, "no-ship", false, "start in an empty directory")
	set.BoolVar(&f.inPlace, "in-place", false, "ship nothing, and run in this directory of a shared file system")
	shipping.LimitFlag(set, &f.shipLimit)
	cli.ParsedFlag(set, &t.Key, "key", word,
		"refuse it if a task with this `KEY` exists, history included (default: its name)")
	set.BoolVarP(&f.quiet, "quiet", "q", false, "add nothing to the command's stderr unless something goes wrong")
}

// finish needs no fleet, so a slip shows before anything is shipped.
func (f *runFlags) finish(command []string) (err error) {
	if len(command) == 0 && f.layers.Image == "" {
		return cli.Usage("COMMAND is missing; write one such as `sublet run -- python train.py`")
	}
	if f.returns && !f.detach {
		return cli.Usage("--return is for --detach; a run that stays attached brings its files back anyway")
	}
	s, work := f.def.GetSpec(), f.def.GetProgram()
	// An image's entry point may well be a shell.
	if len(command) == 1 && strings.ContainsAny(command[0], " |;&<>") && f.layers.Image == "" {
		if _, err := os.Stat(command[0]); err != nil {
			return cli.Usage("%.60q is one word, and no shell reads it; drop the quotes, or write `sublet run -- sh -c %s`",
				command[0], words.Quoted(command[0]))
		}
	}
	if s.Command, f.def.Recipe.Idempotent = command, &f.idempotent; f.setup != "" {
		s.Setup = []string{"sh", "-c", f.setup}
	}
	for _, pair := range f.env {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			if value, ok = os.LookupEnv(name); !ok {
				return cli.Usage("--env: %.80s is not set here; write KEY=VALUE", name)
			}
		}
		s.Env[name] = value
	}
	recipe := f.def.GetRecipe()
	for _, list := range [][]string{
		work.GetRequire(), work.GetAvoid(), work.GetPrefer(), work.GetLabels(), s.GetSecrets(),
		recipe.GetPaths(), recipe.GetOutputs(), f.def.GetTask().GetAfter(),
	} {
		copy(list, cli.Map(list, strings.TrimSpace))
	}
	for _, terms := range [][]string{work.GetAvoid(), work.GetPrefer()} {
		for i, term := range terms {
			if !strings.Contains(term, "=") {
				terms[i] = "member=" + term
			}
		}
	}
	work.Lockstep = work.Replicas != nil
	if f.each != "" {
		if f.lines, err = client.ReadItems(cmp.Or(map[string]string{"-": "/dev/stdin"}[f.each], f.each)); err != nil {
			return cli.Usage("--each: %v", err)
		}
		if f.step.Each = (&pb.Items{}); strings.TrimSpace(f.lines) == "" {
			return cli.Usage("--each: %s has no lines, so there is nothing to run", f.each)
		}
	}
	f.chooseInput()
	work.Keyspace = fleet.Admin
	_, err = definition.Complete(spec.WithSomeCommand(f.def))
	if work.Keyspace = ""; err != nil {
		return cli.Usage("%v", flagProblem(err))
	}
	return nil
}

var flagOf = map[string]string{
	"needs.cpu": "--cpu", "needs.memory": "--memory", "needs.ports": "--ports", "needs.paths": "--needs-path",
	"pin": "--on", "secrets": "--secret",
	"needs.gpus": "--gpus", "needs.gpu_memory": "--gpu-memory", "needs.gpu_model": "--gpu-model",
	"idle_timeout": "--idle-timeout",
	"stop.to":      "--stop-to",
	"stop.signal":  "--stop-signal", "stop.grace": "--grace", "snapshot_every": "--snapshot-every",
	"on_error": "--on-error", "labels": "--label", "rank_hint": "--rank-hint", "lockstep": "--members",
	"colocate_with": "--colocate-with",
}

// flagProblem rewords a complaint about a definition's key for someone who typed a flag.
func flagProblem(err error) error {
	var key string
	if field, ok := errors.AsType[*definition.FieldError](err); ok {
		key = field.Key
	} else if problem, ok := errors.AsType[*fleet.Problem](err); ok {
		key = problem.GetKey()
	}
	if key == "" {
		return err
	}
	text := strings.TrimPrefix(err.Error(), key+": ")
	for _, name := range []string{"needs.cpu", "needs.memory", "needs.ports", "needs.gpus", "needs.gpu_memory"} {
		text = strings.ReplaceAll(text, name, flagOf[name])
	}
	if key == "needs" || key == "command" {
		return errors.New(strings.Replace(text, "is missing", "the command is missing", 1))
	}
	return errors.New(cmp.Or(flagOf[key], "--"+key) + ": " + text)
}
