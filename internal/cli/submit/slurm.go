package submit

import (
	"cmp"
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/slurm/job"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// findScript looks for #SBATCH lines in the program, and in the first word after it that is no flag, as in
// `bash -e job.sh`. It returns that word's place in the command, or -1.
func findScript(dir string, command []string) (at int, script string) {
	for i, name := range command {
		if strings.HasPrefix(name, "-") {
			continue
		}
		if !filepath.IsAbs(name) {
			name = filepath.Join(dir, name)
		}
		script := head(name)
		if found, _ := new(job.Options).ReadDirectives(name, script); found {
			return i, script
		}
		if i > 0 {
			break
		}
	}
	return -1, ""
}

// head returns "" for what is no file that can be read. Shipping says what is wrong with that.
func head(file string) string {
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	f, err := os.Open(file)
	if err != nil {
		return ""
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, job.MaxScriptBytes))
	return string(text)
}

func warnOfDirectives(p cli.Printer, dir string, command []string) {
	if at, _ := findScript(dir, command); at >= 0 {
		p.Remark("sublet: warning: apply does not read the #SBATCH lines of %s; ask for what it needs with the file's keys, "+
			"or use `sublet run` or sbatch", command[at])
	}
}

// readDirectives has a script's #SBATCH lines fill in what the flags leave open.
func (f *runFlags) readDirectives(s *cli.Session) error {
	command := slices.Clone(f.def.GetSpec().GetCommand())
	at, script := findScript(".", command)
	if at < 0 {
		return nil
	}
	j := &job.Job{Source: command[at], User: s.Name(), Logged: f.returns}
	j.Name = filepath.Base(j.Source)
	if _, err := j.ReadDirectives(j.Source, script); err != nil {
		return cli.Usage("%v", err)
	}
	if j.Dir != "" || j.Wrap != "" || f.def.GetProgram().GetLockstep() {
		return cli.Usage("run does not take --chdir or --wrap from the #SBATCH lines of %s, nor such lines with --members; "+
			"use sbatch, or take them out", j.Source)
	}
	// Scripts for sbatch are seldom executable.
	line, _, _ := strings.Cut(script, "\n")
	if interpreter, ok := strings.CutPrefix(line, "#!"); at == 0 && ok {
		command = append(strings.Fields(interpreter), command...)
	}
	here, err := Here()
	if err != nil {
		return err
	}
	j.Args, j.SubmitDir, j.WorkDir = command, here, here
	notes, err := j.Define(f.def)
	for _, note := range notes {
		s.Tell("%s: %s", j.Source, note)
	}
	// The lines may have made it an array, which takes no input.
	f.job, f.def.Spec.Input = j, pb.Input_INPUT_UNSPECIFIED
	f.chooseInput()
	return err
}

// Here is the current directory as a program in it would find it.
func Here() (string, error) {
	dir, err := os.Getwd()
	return home.Resolve(dir), err
}

// runInPlace has the task use this directory itself, where the members have it too.
func (f *runFlags) runInPlace() (err error) {
	if f.inPlace {
		f.noShip = true
		f.def.Spec.InPlace, err = Here()
	}
	return err
}

// orderReturn has a detached task's output and files brought back.
func (f *runFlags) orderReturn(ctx context.Context, s *cli.Session, name string) error {
	here, err := Here()
	spool, errSpool := returns.Open()
	task, errTask := s.Progress(ctx, name)
	if err := cmp.Or(err, errSpool, errTask); err != nil {
		return err
	}
	order := returns.Order{Name: name, Dir: here, Apart: !task.GetSummary().GetSingle()}
	log := filepath.Join(strings.ReplaceAll(here, "%", "%%"), name+".out")
	if order.Apart {
		log = strings.TrimSuffix(log, ".out") + "_%a.out"
	}
	if order.Logs = (returns.Logs{Stdout: log, Stderr: log, Array: order.Apart}); f.job != nil && job.ID(name) != 0 {
		order.Logs = f.job.Logs(order.Apart)
		order.Logs.Job = job.ID(name)
	}
	return spool.Add(ctx, s.Client, order)
}

// Job is a task of Slurm's commands, which go through run so that it takes along the same things.
type Job struct{ flags *runFlags }

// NewJob returns one that is to run in the current directory. also is shipped even if git ignores it.
func NewJob(j *job.Job, also []string) (_ Job, notes []string, err error) {
	f := newRunFlags()
	f.inPlace, f.also, f.job = j.InPlace, also, j
	if notes, err = j.Define(f.def); err == nil {
		err = f.runInPlace()
	}
	return Job{f}, notes, err
}

// Run runs it attached.
func (j Job) Run(ctx context.Context, s *cli.Session) error {
	j.flags.chooseInput()
	return run(ctx, s, j.flags)
}

// Check asks whether the fleet would take it.
func (j Job) Check(ctx context.Context, s *cli.Session) error {
	_, err := s.Apply(ctx, []*pb.Definition{j.flags.def}, client.ApplyOptions{DryRun: true})
	return err
}

// Submit returns the task's name, and what was shipped if anything was. Unless it runs in place, the task is held.
func (j Job) Submit(ctx context.Context, s *cli.Session) (name string, shipment *client.Shipment, err error) {
	def := j.flags.def
	def.Task.Held = !j.flags.inPlace
	if shipment, _, err = upload(ctx, s, j.flags); err != nil {
		return "", nil, err
	}
	reply, err := s.Apply(context.WithoutCancel(ctx), []*pb.Definition{def}, client.ApplyOptions{})
	if err != nil {
		return "", nil, err
	}
	effect := reply.GetEffects()[0]
	if shipment != nil {
		shipping.Warn(s.Printer, shipment)
	}
	if tellOfServing(s.Printer, effect.GetName(), def.GetSpec(), false); effect.GetNote() != "" {
		s.Remark("sublet: warning: %s", effect.GetNote())
	}
	return effect.GetName(), shipment, nil
}
