package job

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	//go:embed start.sh
	startScript string
	//go:embed names.sh
	namesScript string
	//go:embed inside.sh
	insideScript string
)

const (
	// StartVariable holds start.sh, so that `sublet show` has a command that can be read.
	StartVariable = "SLURM_JOB_START"
	// Clients take their signal in a short job for the end of its time, and such a job has little to lose by a move.
	savesFrom = time.Hour
	// Partition is the name of the only one.
	Partition = "sublet"
)

// notifications are those that stand for a --mail-type. The other types have none.
var notifications = map[string][]string{"END": {"end"}, "FAIL": {"fail"}, "ALL": {"end", "fail", "lost"}}

// Job is what is run, and from where.
type Job struct {
	Options
	// Script is run with Args. Without one, Args are a command, which with Step is run by srun.
	Script string
	Args   []string
	Step   bool
	// Source is the script's path, if it has one.
	Source string
	// SubmitDir is where it was submitted, and WorkDir where it runs. Both are absolute.
	SubmitDir, WorkDir, User string
	// InPlace has it run in WorkDir itself, and write its own logs.
	InPlace bool
	// Logged says that its output goes to files, and not to a terminal.
	Logged bool
}

// Meta is what a job's task keeps for the commands that describe it.
type Meta struct {
	Command, WorkDir string
	Tasks            uint32
	Logs             returns.Logs
}

// MetaOf reads a task's.
func MetaOf(work *pb.WorkDetail) (meta Meta) {
	_ = json.Unmarshal([]byte(work.GetRecipe().GetMeta()), &meta) // It has been modified, and so says less.
	meta.Logs.Job = ID(work.GetName())
	return meta
}

func (o *Options) tasks() uint32 { return cmp.Or(o.Tasks, o.TasksPerNode, 1) }

// Define fills in what a definition of one step leaves open, and gives it its command. It returns things to be told.
func (j *Job) Define(def *pb.Definition) (notes []string, err error) {
	work, s, t, r := def.GetProgram(), def.GetSpec(), def.GetTask(), def.GetRecipe()
	if len(j.Nodes) > 1 {
		return nil, UsageError{errors.New("--nodelist: a job has one node; name one, or use --exclude")}
	} else if len(j.Nodes) == 1 {
		work.Pin = cmp.Or(work.GetPin(), j.Nodes[0])
	}
	for _, name := range j.Exclude {
		work.Avoid = append(work.Avoid, "member="+name)
	}
	j.fillNeeds(s.GetNeeds())
	work.Priority = cmp.Or(work.GetPriority(), min(fleet.DefaultPriority+j.Nice, fleet.MaxPriority))
	r.Steps[0].Array = cmp.Or(r.GetSteps()[0].GetArray(), j.Array)
	if r.Time == nil && j.Time > 0 {
		r.Time = durationpb.New(j.Time)
	}
	t.Type, t.After, t.Begin = fleet.SlurmType, append(t.After, j.After...), cmp.Or(t.GetBegin(), j.Begin)
	for _, kind := range j.Mail {
		r.Notify = append(r.Notify, notifications[strings.ToUpper(kind)]...)
	}
	if j.NoRequeue {
		r.Idempotent = new(false)
	} else if t.GetRetries() == 0 {
		t.Retries, t.RetryOn = definition.MaxRetries, definition.RequeueCode
	}
	// A job that saves before its time is up is asked to do so before a move, too.
	limit, stop := r.GetTime().AsDuration(), s.GetStop()
	if w := j.Warning; strings.HasPrefix(w.Signal, "USR") && (limit == 0 || limit >= savesFrom) && stop.GetSignal() == "" {
		stop.Signal, stop.Grace = w.Signal, cmp.Or(stop.GetGrace(), durationpb.New(max(w.Lead, time.Minute)))
	}

	vars, withheld, err := exports(j.Export, j.Script+" "+strings.Join(j.Args, " "), os.Environ())
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(vars, func(name, _ string) bool { _, given := s.GetEnv()[name]; return given })
	logs := j.Logs(r.GetSteps()[0].GetArray() != "")
	meta, err := json.Marshal(Meta{cmp.Or(j.Source, "(null)"), j.WorkDir, j.tasks(), logs})
	r.Meta, s.Env[StartVariable] = string(meta), j.start(def, vars, logs)
	if s.Command = []string{"sh", "-c", `eval "$` + StartVariable + `"`, "slurm"}; j.Script == "" {
		s.Command = append(s.Command, j.Args...)
	}
	if len(j.Ignored) > 0 {
		notes = append(notes, "ignored, as only a Slurm site has a use for them: "+strings.Join(j.Ignored, " "))
	}
	if len(withheld) > 0 {
		notes = append(notes, "not exported, as it looks like a credential: "+cli.Some(withheld)+
			"; name it in --export if the members may see it")
	}
	return notes, err
}

func (o *Options) fillNeeds(needs *pb.Needs) {
	if needs.GetGpus() == 0 && o.GPUs.count > 0 {
		needs.Gpus = o.GPUs.count * map[per]uint32{perJob: 1, perTask: o.tasks()}[o.GPUs.per]
		needs.GpuModel = cmp.Or(needs.GetGpuModel(), o.GPUs.model)
	}
	cores := cmp.Or(o.CPUsPerTask*o.tasks(), o.CPUsPerGPU*min(needs.GetGpus(), 100), o.tasks())
	// A job that names no cores is booked by what it uses, as other work is.
	if needs.GetCpuMillis() == 0 && (cores > 1 || o.CPUsPerTask > 0) {
		needs.CpuMillis = min(cores, 10_000) * 1000
	}
	times := map[per]uint32{perJob: 1, perCPU: max(needs.GetCpuMillis()/1000, 1), perGPU: max(needs.GetGpus(), 1)}
	needs.MemoryBytes = cmp.Or(needs.GetMemoryBytes(), o.Memory.bytes*uint64(min(times[o.Memory.per], 4096)))
	needs.DiskBytes = cmp.Or(needs.GetDiskBytes(), o.Disk)
}

// Logs says where its output goes, but for its id.
func (j *Job) Logs(array bool) returns.Logs {
	logs := returns.Logs{Append: j.Append, Array: array, JobName: j.Name, User: j.User}
	absolute := func(pattern string) string {
		if filepath.IsAbs(pattern) {
			return filepath.Clean(pattern)
		}
		return filepath.Join(strings.ReplaceAll(j.WorkDir, "%", "%%"), pattern)
	}
	standard := "slurm-%j.out"
	if array {
		standard = "slurm-%A_%a.out"
	}
	if j.Logged {
		logs.Stdout, logs.Stderr = absolute(cmp.Or(j.Output, standard)), absolute(cmp.Or(j.Error, j.Output, standard))
	}
	return logs
}

// start returns start.sh, after the values that it needs.
func (j *Job) start(def *pb.Definition, exported map[string]string, logs returns.Logs) string {
	var script strings.Builder
	assign := func(prefix string, vars map[string]string) {
		for _, name := range slices.Sorted(maps.Keys(vars)) {
			script.WriteString(prefix + name + "=" + quote(vars[name]) + "\n")
		}
	}
	on := func(truth bool) string { return map[bool]string{true: "1"}[truth] }
	assign("export ", exported)
	assign("export ", j.variables(def))
	assign("export SUBLET_JOB_", map[string]string{
		"STDOUT": logs.Stdout, "STDERR": logs.Stderr, "APPEND": on(j.Append), "REQUEUES": on(def.GetTask().GetRetryOn() != 0),
	})
	// The prefix keeps these from replacing a variable of the user's.
	assign("sublet_", map[string]string{
		"script": j.Script, "inside": bare(namesScript + insideScript), "input": j.Input, "step": on(j.Step),
		"label": on(j.Label), "signal": j.Warning.Signal, "signal_number": strconv.Itoa(signals[j.Warning.Signal]),
		"signal_batch": on(j.Warning.Batch), "lead": fmt.Sprint(int(j.Warning.Lead.Seconds())),
		"requeue_code": strconv.Itoa(definition.RequeueCode), "requeue_file": definition.RequeueFile,
		"writes_logs": on(j.InPlace && j.Logged),
		"keeps_logs":  on(j.Append || logs.Shared(logs.Stdout) || logs.Shared(logs.Stderr)),
	})
	if j.Script != "" {
		script.WriteString("set -- " + strings.Join(cli.Map(j.Args, quote), " ") + "\n")
	}
	return script.String() + bare(namesScript+startScript)
}

// variables are those that are known before the job starts.
func (j *Job) variables(def *pb.Definition) map[string]string {
	host, _ := os.Hostname() // It is only for show.
	vars, needs := map[string]string{
		"SLURM_JOB_NAME": j.Name, "SLURM_SUBMIT_DIR": j.SubmitDir, "SLURM_SUBMIT_HOST": host, "SLURM_JOB_USER": j.User,
		"SLURM_JOB_PARTITION": Partition, "SLURM_CLUSTER_NAME": Partition, "SLURM_TASKS_PER_NODE": fmt.Sprint(j.tasks()),
	}, def.GetSpec().GetNeeds()
	numbers := map[string]uint64{
		"SLURM_NTASKS": uint64(cmp.Or(j.Tasks, j.TasksPerNode)), "SLURM_NPROCS": uint64(cmp.Or(j.Tasks, j.TasksPerNode)),
		"SLURM_NTASKS_PER_NODE": uint64(j.TasksPerNode), "SLURM_GPUS_ON_NODE": uint64(needs.GetGpus()),
		"SLURM_MEM_PER_NODE": needs.GetMemoryBytes() / units.MiB,
	}
	if j.CPUsPerTask > 0 {
		numbers["SLURM_CPUS_PER_TASK"] = uint64(max(needs.GetCpuMillis()/1000/j.tasks(), 1))
	}
	if j.Memory.per == perCPU {
		numbers["SLURM_MEM_PER_CPU"] = j.Memory.bytes / units.MiB
	}
	for name, n := range numbers {
		if n > 0 {
			vars[name] = fmt.Sprint(n)
		}
	}
	array, _, _ := strings.Cut(def.GetRecipe().GetSteps()[0].GetArray(), "%")
	if indexes, _, err := fleet.ParseArray(array); err == nil {
		vars["SLURM_ARRAY_TASK_MIN"] = fmt.Sprint(indexes[0])
		vars["SLURM_ARRAY_TASK_MAX"] = fmt.Sprint(indexes[len(indexes)-1] - 1)
		_, step, _ := strings.Cut(array, ":")
		vars["SLURM_ARRAY_TASK_COUNT"], vars["SLURM_ARRAY_TASK_STEP"] = fmt.Sprint(indexes.Len()), cmp.Or(step, "1")
	}
	return vars
}

var comments = regexp.MustCompile(`(?m)^\t*(#.*\n)?`)

// bare leaves out comments and indentation, since the fleet keeps a copy for every job.
func bare(script string) string { return comments.ReplaceAllString(script, "") }

// quote writes text so that a shell reads it back, and so that a spec can hold it without replacing anything in it.
func quote(text string) string {
	var quoted strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&quoted, `'"$(printf '\%o')"'`, text[0])
		case r == '\'':
			quoted.WriteString(`'\''`)
		case strings.HasPrefix(text, "${SUBLET_"):
			quoted.WriteString("$''")
		default:
			quoted.WriteRune(r)
		}
		text = text[size:]
	}
	return "'" + quoted.String() + "'"
}

// RequestScript is a command for Exec, which passes its arguments on to a running job: requeue, or a signal and then
// whom it is for, which is steps, batch or full.
const RequestScript = `cd /run/sublet-guest/work 2>/dev/null; echo "$@" >>.sublet-request`
