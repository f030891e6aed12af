package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/submit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/slurm/job"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ownWords has the fleet's complaints name options, and not the keys of a file.
var ownWords = strings.NewReplacer("needs.memory", "--mem", "needs.cpu", "--cpus-per-task", "needs.gpus", "--gpus",
	"needs: ", "", "pin: ", "--nodelist: ", "after: ", "--dependency: ")

func sbatch(ctx context.Context, s *session, args []string) error {
	j, err := s.readJob(args)
	if err != nil {
		return err
	}
	task, folder, err := s.prepare(ctx, j)
	if err != nil {
		return err
	}
	if j.TestOnly {
		if err = task.Check(ctx, &s.Session); err == nil {
			s.note("the fleet would take this job")
		}
		return err
	}
	if err := j.Logs(false).Check(); err != nil {
		return err
	}
	name, shipment, err := task.Submit(ctx, &s.Session)
	if err != nil {
		//nolint:staticcheck // Clients look for Slurm's words.
		return fmt.Errorf("Batch job submission failed: %s", ownWords.Replace(err.Error()))
	}
	if !j.InPlace {
		if err := s.orderReturn(context.WithoutCancel(ctx), j, name, folder); err != nil {
			_, errDelete := s.Delete(context.WithoutCancel(ctx), name)
			return errors.Join(err, errDelete)
		}
		if skipped := noteworthy(shipment.Skipped, folder); len(skipped) > 0 && !j.Quiet {
			s.note("the job will not see %s; a line !PATH in .subletignore ships what git ignores", cli.Some(skipped))
		}
	}
	switch {
	case j.Parsable:
		err = s.print(fmt.Sprint(job.ID(name)))
	case !j.Quiet:
		err = s.print(fmt.Sprint("Submitted batch job ", job.ID(name)))
	}
	if err != nil || !j.Wait {
		return err
	}
	ended, err := s.Watch(ctx, name, client.WatchOptions{})
	if err != nil {
		return err
	}
	return cmp.Or[error](s.spool.Await(ctx, s.Keyspace(), name), cli.ExitCode(ended.GetSummary().GetError().GetExitCode()))
}

// noteworthy leaves out what no job would miss, such as the rest of a client's own folder.
func noteworthy(skipped []string, folder string) []string {
	clients, _, _ := strings.Cut(folder, "/")
	return slices.DeleteFunc(skipped, func(name string) bool {
		return slices.Contains([]string{".git", "sublet-out", "__pycache__"}, filepath.Base(name)) ||
			strings.HasPrefix(clients, ".") && strings.HasPrefix(name, clients+"/")
	})
}

// readJob lets the command line overrule the script.
func (s *session) readJob(args []string) (*job.Job, error) {
	j := &job.Job{Logged: true}
	rest, err := s.parse(j.Table(), args, true)
	if err != nil {
		return nil, err
	}
	if j.Wrap != "" {
		if len(rest) > 0 {
			return nil, errors.New("script arguments are not permitted with --wrap; put the whole command in quotes")
		}
		j.Name, j.Script = cmp.Or(j.Name, "wrap"), "#!/bin/sh\n"+j.Wrap+"\n"
		return j, nil
	}
	name, from := "sbatch", os.Stdin
	if len(rest) > 0 {
		if from, err = os.Open(rest[0]); err != nil {
			return nil, fmt.Errorf("unable to open file %s: %w", rest[0], errors.Unwrap(err))
		}
		defer from.Close()
		name, j.Args = rest[0], rest[1:]
		j.Source, _ = filepath.Abs(name) // It is only for show.
	}
	script, err := io.ReadAll(io.LimitReader(from, job.MaxScriptBytes+1))
	switch j.Script, j.Options = string(script), (job.Options{Name: filepath.Base(name)}); {
	case err != nil:
		return nil, err
	case !strings.HasPrefix(j.Script, "#!") || strings.ContainsRune(j.Script, 0):
		return nil, errors.New("this does not look like a batch script; its first line must be one such as #!/bin/sh")
	case strings.Contains(j.Script, "\r\n"):
		return nil, fmt.Errorf("the batch script has DOS line breaks; run dos2unix on %s", name)
	case len(script) > job.MaxScriptBytes:
		return nil, fmt.Errorf("the batch script is over %s; have it call a file in this directory",
			units.Size(job.MaxScriptBytes))
	}
	if _, err = j.ReadDirectives(name, j.Script); err == nil {
		_, err = job.Parse(j.Table(), args, true)
	}
	return j, err
}

// prepare connects, and goes to the job's directory. folder is the one inside that which holds the script, where
// clients keep what else the job needs.
func (s *session) prepare(ctx context.Context, j *job.Job) (task submit.Job, folder string, err error) {
	if err := s.connect(); err != nil {
		return task, "", err
	}
	if j.SubmitDir, err = submit.Here(); err != nil {
		return task, "", err
	}
	if err := os.Chdir(cmp.Or(j.Dir, ".")); err != nil {
		return task, "", fmt.Errorf("--chdir: %w", err)
	}
	if j.WorkDir, err = submit.Here(); err != nil {
		return task, "", err
	}
	if j.InPlace, err = s.isShared(ctx, j.WorkDir); err != nil {
		return task, "", err
	}
	if j.User = s.Name(); j.Singleton {
		rows, err := s.rows(ctx, filter{names: []string{j.Name}}, false)
		if err != nil {
			return task, "", err
		}
		for _, r := range rows {
			j.After = append(j.After, fleet.AfterAny+":"+r.work.GetName())
		}
	}
	inside, err := filepath.Rel(j.WorkDir, home.Resolve(filepath.Dir(j.Source)))
	if j.Source != "" && err == nil && filepath.IsLocal(inside) && inside != "." {
		folder = inside
	}
	task, notes, err := submit.NewJob(j, append(s.spool.Made(j.WorkDir), folder))
	for _, note := range notes {
		if !j.Quiet {
			s.note("%s", note)
		}
	}
	return task, folder, err
}

// isShared reports whether an admin and some owner have set things up for this user to run in a directory itself.
func (s *session) isShared(ctx context.Context, dir string) (bool, error) {
	me, err := s.WhoAmI(ctx)
	if err != nil || me.GetUnixAccount() == "" {
		return false, err
	}
	members, err := s.Members(ctx, client.MemberOptions{})
	// The spec names no user, since owning a member does not show that it has this directory.
	wanted := &pb.Spec{InPlace: dir, UnixAccount: me.GetUnixAccount(), User: "?"}
	return slices.ContainsFunc(members, func(m *pb.MemberView) bool {
		return !m.GetRemoved() && fleet.RunsInPlace(m.GetFacts(), wanted)
	}), err
}

func (s *session) orderReturn(ctx context.Context, j *job.Job, name, folder string) error {
	order := returns.Order{Name: name, Dir: j.WorkDir, Logs: j.Logs(j.Array != ""), Folder: folder}
	if order.Logs.Job = job.ID(name); !j.Wait {
		order.Submitter = os.Getpid()
	}
	for _, entry := range j.After {
		if condition, other := fleet.SplitAfter(entry); condition != fleet.AfterStart {
			order.After = append(order.After, other)
		}
	}
	return s.spool.Add(ctx, s.Client, order)
}

// srun is the one outside a job, which makes a job of one step and stays with it.
func srun(ctx context.Context, s *session, args []string) (err error) {
	j := &job.Job{Step: true}
	if j.Args, err = s.parse(j.Table(), args, true); err != nil {
		return err
	}
	switch {
	case len(j.Args) == 0:
		return errors.New("no command is given; write one such as `srun hostname`")
	case j.Array != "" || j.Wrap != "" || j.Output != "" || j.Error != "" || j.TestOnly:
		return errors.New("outside a job, srun takes no --array, --wrap, --output, --error or --test-only; use sbatch")
	}
	j.Name = cmp.Or(j.Name, filepath.Base(j.Args[0]))
	task, _, err := s.prepare(ctx, j)
	if err != nil {
		return err
	}
	return task.Run(ctx, &s.Session)
}
