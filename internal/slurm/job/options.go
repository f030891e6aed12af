// Package job turns what sbatch and srun are asked for into a task. It needs no fleet.
//
// The task's command is a shell script, start.sh, which gives the job its variables and an srun and scontrol of its
// own. Those reach nothing outside the job: all that it can ask of the fleet is a requeue, by its exit code.
package job

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
)

// Options are those of sbatch and srun.
type Options struct {
	Name, Output, Error, Input, Dir, Wrap, Array, Export string

	Append, Parsable, Wait, Quiet, TestOnly, NoRequeue, Label bool

	Time  time.Duration
	Begin *timestamppb.Timestamp
	// After has entries as a task's. Singleton adds the user's other jobs of the same name.
	After     []string
	Singleton bool
	Nice      uint32
	Nodes     []string
	Exclude   []string
	Warning   Warning
	// Mail has the types of --mail-type.
	Mail []string

	Tasks, TasksPerNode, CPUsPerTask, CPUsPerGPU uint32
	// Only the last that was given counts of each of these.
	GPUs   GPUs
	Memory Memory
	Disk   uint64

	// Ignored lists the options that were given, and mean nothing in a fleet.
	Ignored []string
}

// siteOptions only name a site's things, or tune how its nodes are used.
var siteOptions = []string{
	"partition p=", "qos q=", "account A=", "constraint C=", "reservation=", "clusters M=", "licenses L=", "prefer=",
	"mail-user=", "exclusive?", "oversubscribe s", "overcommit O", "contiguous", "hint=", "cpu-bind=",
	"gpu-bind=", "mem-bind=", "distribution m=", "threads-per-core=", "ntasks-per-core=", "ntasks-per-socket=",
	"cores-per-socket=", "sockets-per-node=", "gres-flags=", "switches=", "time-min=", "priority=", "profile=",
}

// refused would change the result, and cannot be honoured.
var refused = map[string]string{
	"hold H":           "use --begin or --dependency",
	"deadline=":        "use --time",
	"ntasks-per-gpu=":  "give --ntasks",
	"gpus-per-socket=": "give --gpus",
	"export-file=":     "name the variables with --export",
	"get-user-env?":    "name the variables with --export",
	"container=":       "use `sublet run --image`",
	"mpi=":             "run mpirun in the job",
	"multi-prog":       "use one srun for each program",
	"pty":              "use `sublet run -it`",
	"x11?":             "use `sublet run --forward` with a program that serves a page",
	"uid=":             "a job runs as whoever submits it",
	"gid=":             "a job runs as whoever submits it",
}

// Table returns the options, which set o.
func (o *Options) Table() []Option {
	table := []Option{
		Text("job-name J", &o.Name), Text("output o", &o.Output), Text("error e", &o.Error), Text("input i", &o.Input),
		Text("chdir D", &o.Dir), Text("wrap", &o.Wrap), Text("export", &o.Export), Parsed("array a", &o.Array, parseArray),
		Parsed("open-mode", &o.Append, parseOpenMode), Flag("parsable", &o.Parsable), Flag("wait W", &o.Wait),
		Flag("quiet Q", &o.Quiet), Flag("test-only", &o.TestOnly), Flag("label l", &o.Label),
		Flag("no-requeue", &o.NoRequeue), {"requeue", func(string) error { o.NoRequeue = false; return nil }},
		Parsed("time t", &o.Time, ParseTime), Parsed("begin b", &o.Begin, parseBegin),
		{"dependency d=", o.setDependency}, {"nice?", o.setNice}, Parsed("signal", &o.Warning, parseWarning),
		Parsed("nodelist w", &o.Nodes, Hostnames), Parsed("exclude x", &o.Exclude, Hostnames),
		{"nodes N=", checkNodes}, Parsed("ntasks n", &o.Tasks, count), Parsed("ntasks-per-node", &o.TasksPerNode, count),
		Parsed("tasks-per-node", &o.TasksPerNode, count),
		Parsed("cpus-per-task c", &o.CPUsPerTask, count), Parsed("cpus-per-gpu", &o.CPUsPerGPU, count),
		Parsed("gres", &o.GPUs, parseGres), Parsed("gpus G", &o.GPUs, gpusPer(perJob)),
		Parsed("gpus-per-node", &o.GPUs, gpusPer(perJob)), Parsed("gpus-per-task", &o.GPUs, gpusPer(perTask)),
		Parsed("mem", &o.Memory, memoryPer(perJob)), Parsed("mem-per-cpu", &o.Memory, memoryPer(perCPU)),
		Parsed("mem-per-gpu", &o.Memory, memoryPer(perGPU)), Parsed("tmp", &o.Disk, parseSize),
		Harmless("comment="), Harmless("wckey="), Harmless("verbose v"), Harmless("unbuffered u"), Harmless("no-kill k?"),
		Harmless("kill-on-invalid-dep="), List("mail-type", &o.Mail),
	}
	for _, names := range siteOptions {
		option := Option{Names: names}
		option.Set = func(value string) error {
			if given := strings.TrimSuffix(option.Long()+"="+value, "="); !slices.Contains(o.Ignored, given) {
				o.Ignored = append(o.Ignored, given)
			}
			return nil
		}
		table = append(table, option)
	}
	for _, names := range slices.Sorted(maps.Keys(refused)) {
		table = append(table, Option{
			names, func(string) error { return errors.New("it is not supported; " + refused[names]) },
		})
	}
	return table
}

func (o *Options) setNice(text string) (err error) {
	nice, err := strconv.ParseUint(cmp.Or(text, "100"), 10, 31)
	if o.Nice = uint32(nice); err != nil {
		return fmt.Errorf("%.40q is not a number from 0 up", text)
	}
	return nil
}

var conditions = map[string]string{
	"after": fleet.AfterStart, "afterok": fleet.AfterOK, "afterany": fleet.AfterAny, "afternotok": fleet.AfterFailed,
}

// ErrDependency is for one that names no job.
var ErrDependency = errors.New("Job dependency problem") // Clients look for Slurm's words.

func (o *Options) setDependency(text string) error {
	o.After, o.Singleton = nil, false
	for _, part := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' }) {
		kind, ids, typed := strings.Cut(part, ":")
		switch {
		case part == "singleton":
			o.Singleton = true
			continue
		case !typed:
			kind, ids = "afterany", part
		}
		if conditions[kind] == "" || strings.ContainsAny(ids, "?+_") {
			return fmt.Errorf("%w: %.80q is not supported; use after, afterok, afterany or afternotok with whole jobs, "+
				"or singleton", ErrDependency, part)
		}
		for id := range strings.SplitSeq(ids, ":") {
			number, err := strconv.ParseUint(id, 10, 64)
			if err != nil {
				return fmt.Errorf("%w: %.40q is no job's id; `sbatch --parsable` prints one", ErrDependency, id)
			}
			o.After = append(o.After, conditions[kind]+":"+TaskName(number))
		}
	}
	return nil
}

// TaskName is the name by which sublet's own commands know a job.
func TaskName(id uint64) string { return fmt.Sprint(fleet.SlurmType, "-", id) }

// ID returns 0 for a name that is no job's.
func ID(taskName string) uint64 {
	id, _ := strconv.ParseUint(strings.TrimPrefix(taskName, fleet.SlurmType+"-"), 10, 64) // Then it is none.
	if TaskName(id) != taskName {
		return 0
	}
	return id
}
