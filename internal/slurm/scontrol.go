package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/slurm/job"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func scontrol(ctx context.Context, s *session, args []string) error {
	var oneLine bool
	args, err := s.parse([]job.Option{job.Flag("oneliner o", &oneLine), job.Harmless("details d")}, args, false)
	if err != nil {
		return err
	}
	words := append(slices.Clone(args), "", "", "")
	verb, object := strings.ToLower(words[0]), strings.ToLower(words[1])
	if verb == "show" && strings.HasPrefix(object, "hostname") {
		names, err := job.Hostnames(cmp.Or(words[2], os.Getenv("SLURM_JOB_NODELIST")))
		return cmp.Or(err, s.print(names...))
	}
	steer := map[string]func(context.Context, row) error{"requeue": s.requeue, "hold": s.hold, "release": s.release}[verb]
	showsJobs := verb == "show" && (object == "job" || object == "jobs" || object == "jobid")
	if steer == nil && !showsJobs && verb != "update" || len(args) < 2 {
		return fmt.Errorf("%.80q is not supported; there are show job [ID], show hostnames LIST, requeue ID, hold ID, "+
			"release ID, and update JobId=ID TimeLimit=TIME", strings.Join(args, " "))
	}
	if err := s.connect(); err != nil {
		return err
	}
	switch {
	case showsJobs:
		return s.showJobs(ctx, words[2], oneLine)
	case verb == "update":
		return s.update(ctx, args[1:])
	}
	for _, id := range idInList.FindAllString(strings.Join(args[1:], ","), -1) {
		rows, errFind := s.named(ctx, id)
		err = errors.Join(err, errFind)
		for _, r := range rows {
			err = errors.Join(err, steer(ctx, r))
		}
	}
	return err
}

func (s *session) requeue(ctx context.Context, r row) error {
	switch {
	case r.work.GetTask().GetRetryOn() == 0 || r.state == completed:
		return fmt.Errorf("job %s has completed or has --no-requeue; submit it again", r.id())
	case r.state == pending:
		return nil
	case r.state == running:
		return s.request(ctx, r, "requeue")
	case r.work.GetTask().GetHeld():
		return fmt.Errorf("job %s was never given its files; submit it again", r.id())
	}
	if _, err := s.Retry(ctx, r.selection()); err != nil || r.Logs.Stdout == "" || r.work.GetSpec().GetInPlace() != "" {
		return err
	}
	if s.spool.Get(s.Keyspace(), r.work.GetName()) != nil {
		return nil
	}
	back := fleet.Indexes(r.work.GetTask().GetSubtasks()).Without(r.indexes)
	return s.spool.Add(ctx, s.Client, returns.Order{Name: r.work.GetName(), Dir: r.WorkDir, Logs: r.Logs, Back: back})
}

// hold leaves alone what has started, as Slurm does.
func (s *session) hold(ctx context.Context, r row) (err error) {
	if r.state == pending && r.reason != "JobHeldUser" {
		_, err = s.Pause(ctx, r.selection())
	}
	return err
}

func (s *session) release(ctx context.Context, r row) (err error) {
	if r.reason == "JobHeldUser" {
		_, err = s.Resume(ctx, r.selection())
	}
	return err
}

func (s *session) update(ctx context.Context, args []string) error {
	values := map[string]string{}
	for _, arg := range args {
		key, value, _ := strings.Cut(arg, "=")
		values[strings.ToLower(key)] = value
	}
	w, err := parseID(cmp.Or(values["jobid"], values["job"]))
	if err != nil || w.indexes != nil || len(values) != 2 || values["timelimit"] == "" {
		return errors.New("update takes only a whole job's JobId and its TimeLimit; `sublet modify` can change more")
	}
	limit, err := job.ParseTime(values["timelimit"])
	if err == nil {
		_, err = s.Modify(ctx, job.TaskName(w.id), &pb.Modification{Time: durationpb.New(limit)})
	}
	return err
}

func (s *session) showJobs(ctx context.Context, id string, oneLine bool) (err error) {
	var rows []row
	if id != "" {
		rows, err = s.named(ctx, id)
	} else if rows, err = s.rows(ctx, filter{}, false); err == nil && len(rows) == 0 {
		return s.print("No jobs in the system")
	}
	for _, r := range rows {
		lines := r.details()
		if oneLine {
			lines = []string{strings.Join(lines, " ")}
		} else {
			lines = slices.Concat(lines[:1], cli.Map(lines[1:], func(line string) string { return "   " + line }), []string{""})
		}
		err = cmp.Or(err, s.print(lines...))
	}
	return err
}

// details has those of Slurm's fields that mean something here, in Slurm's order.
func (r row) details() []string {
	array := ""
	if r.Logs.Array {
		array = fmt.Sprintf("ArrayJobId=%d ArrayTaskId=%s ", r.Logs.Job, r.element())
	}
	return []string{
		fmt.Sprintf("JobId=%s %sJobName=%s", r.rawID(), array, r.Logs.JobName),
		"UserId=" + r.Logs.User,
		fmt.Sprintf("JobState=%s Reason=%s", r.state, r.reason),
		fmt.Sprintf("Requeue=%d Restarts=%d ExitCode=%s",
			min(r.work.GetTask().GetRetryOn(), 1), max(r.attempt, 1)-1, r.exitCode()),
		fmt.Sprintf("RunTime=%s TimeLimit=%s", longTime(r.elapsed()), limitText(r.limit(), longTime)),
		"SubmitTime=" + date(r.work.GetProgram().GetCreatedAt(), "Unknown"),
		fmt.Sprintf("StartTime=%s EndTime=%s", date(r.start(), "Unknown"), date(r.end(), "Unknown")),
		"Partition=" + job.Partition,
		"NodeList=" + r.node,
		fmt.Sprintf("NumNodes=1 NumCPUs=%s NumTasks=%d", r.cpus(), r.Tasks),
		"MinMemoryNode=" + memory(r.needs().GetMemoryBytes()),
		"Command=" + r.Command,
		"WorkDir=" + r.WorkDir,
		"StdErr=" + r.Logs.Path(r.Logs.Stderr, r.indexes[0], r.node),
		"StdOut=" + r.Logs.Path(r.Logs.Stdout, r.indexes[0], r.node),
	}
}
