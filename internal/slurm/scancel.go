package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/slurm/job"
)

func scancel(ctx context.Context, s *session, args []string) error {
	var f filter
	var signal string
	var batch, full, me bool
	ids, err := s.parse([]job.Option{
		job.List("name n", &f.names), job.List("jobname", &f.names), job.List("state t", &f.states),
		job.List("user u", &f.users), job.Parsed("nodelist w", &f.nodes, job.Hostnames), job.Flag("me", &me),
		job.Parsed("signal s", &signal, job.ParseSignal), job.Flag("batch b", &batch), job.Flag("full f", &full),
		job.Harmless("quiet Q"), job.Harmless("verbose v"),
	}, args, false)
	if err != nil {
		return err
	}
	f.jobs = idInList.FindAllString(strings.Join(ids, ","), -1)
	if !me && len(slices.Concat(f.jobs, f.names, f.states, f.users, f.nodes)) == 0 {
		return errors.New("no job is named; give an id, --name, --state or --me")
	}
	if i := slices.IndexFunc(f.jobs, func(id string) bool { return strings.Contains(id, ".") }); i >= 0 {
		return fmt.Errorf("%.80q is a step, which cannot be cancelled by itself; name its job", f.jobs[i])
	}
	if err := s.connect(); err != nil {
		return err
	}
	rows, err := s.rows(ctx, f, false)
	if err != nil || signal == "" || signal == "KILL" {
		return cmp.Or(err, s.cancel(ctx, rows))
	}
	whom := "steps"
	if full {
		whom = "full"
	} else if batch {
		whom = "batch"
	}
	for _, r := range rows {
		if r.state == running {
			err = errors.Join(err, s.request(ctx, r, signal, whom))
		}
	}
	return err
}

// cancel asks once for each job. As in Slurm, one that has ended meanwhile is no error.
func (s *session) cancel(ctx context.Context, rows []row) (errs error) {
	jobs := map[string]row{}
	for _, r := range rows {
		r.indexes = r.indexes.With(jobs[r.work.GetName()].indexes)
		jobs[r.work.GetName()] = r
	}
	for name, r := range jobs {
		// It would otherwise read as running for as long as its files cannot be written.
		if order := s.spool.Get(s.Keyspace(), name); order != nil && order.Trouble != "" && fleet.Ended(r.work.GetTask()) {
			errs = errors.Join(errs, s.spool.Drop(order))
		}
		subtasks := r.work.GetTask().GetSubtasks()
		unended := fleet.In(subtasks, fleet.SubPending).With(subtasks.GetRunning()).With(subtasks.GetPaused())
		if len(unended.Without(r.indexes)) > 0 {
			name = r.selection()
		}
		if _, err := s.Cancel(ctx, name); client.Code(err) != client.Conflict {
			errs = errors.Join(errs, err)
		}
	}
	return errs
}

// request passes something on to a running job, which acts on it within a second.
func (s *session) request(ctx context.Context, r row, words ...string) error {
	command := append([]string{"sh", "-c", job.RequestScript, s.command}, words...)
	result, err := s.Exec(ctx, fmt.Sprint(r.work.GetName(), "/", r.indexes[0]),
		client.ExecOptions{Command: command, Stderr: s.Stderr})
	if err == nil && result.GetExitCode() != 0 {
		err = fmt.Errorf("job %s could not be told", r.id())
	}
	return err
}
