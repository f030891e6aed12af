package actions

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/google/go-github/v93/github"
)

// State is how far a job has come. Later states are greater.
type State int

// A job that is Held, by an environment's rule or in a way that GitHub adds later, needs no runner yet.
const (
	Held State = iota
	Queued
	InProgress
	Completed
)

// latestRuns is how many runs can come and go between two polls and still be seen.
const latestRuns = 30

// Job is one sighting of a job.
type Job struct {
	ID, Run, Attempt int64
	// Repository is in lower case. Workflow may be unknown.
	Repository, Workflow, Name string
	Labels                     []string
	State                      State
	Conclusion                 string
	CreatedAt                  time.Time
	// Runner is the name of the registration that took it, and Waited how long after it was made.
	Runner string
	Waited time.Duration
	// Unneeded means that it never asked for a runner: it was skipped,
	// or its result was carried over from an earlier attempt.
	Unneeded bool
}

func jobOf(repository string, j *github.WorkflowJob) Job {
	job := Job{
		ID: j.GetID(), Run: j.GetRunID(), Attempt: max(j.GetRunAttempt(), 1), Repository: strings.ToLower(repository),
		Workflow: j.GetWorkflowName(), Name: j.GetName(),
		Labels: j.Labels, Conclusion: j.GetConclusion(), CreatedAt: j.GetCreatedAt().Time, Runner: j.GetRunnerName(),
		State: map[string]State{"queued": Queued, "in_progress": InProgress, "completed": Completed}[j.GetStatus()],
	}
	if job.Runner != "" && j.CreatedAt != nil {
		job.Waited = max(j.GetStartedAt().Sub(job.CreatedAt), 0)
	}
	carried := job.Attempt > 1 && j.CompletedAt != nil && j.GetCompletedAt().Before(job.CreatedAt)
	job.Unneeded = job.State == Completed && (job.Conclusion == "skipped" || carried)
	return job
}

// Run is one sighting of a workflow run.
type Run struct {
	ID, Attempt int64
	Workflow    string
	Completed   bool
	UpdatedUnix int64
}

func runOf(r *github.WorkflowRun) Run {
	return Run{
		ID: r.GetID(), Attempt: int64(r.GetRunAttempt()), Workflow: r.GetName(), Completed: r.GetStatus() == "completed",
		UpdatedUnix: r.GetUpdatedAt().Unix(),
	}
}

func (c *Client) runs(
	ctx context.Context, repository string, filter github.ListWorkflowRunsOptions, onePage bool,
) (runs []Run, err error) {
	owner, name, _ := strings.Cut(repository, "/")
	found, err := pages(func(page github.ListOptions) ([]*github.WorkflowRun, *github.Response, error) {
		if filter.ListOptions, filter.ExcludePullRequests = page, true; onePage {
			filter.PerPage = latestRuns
		}
		list, response, err := c.api.Actions.ListRepositoryWorkflowRuns(ctx, owner, name, &filter)
		if err == nil && onePage {
			response.NextPage = 0
		}
		return list.GetWorkflowRuns(), response, err
	})
	for _, r := range found {
		runs = append(runs, runOf(r))
	}
	return runs, c.explain(err, "list the workflow runs of "+repository)
}

// LatestRuns lists a repository's newest runs, in any state.
func (c *Client) LatestRuns(ctx context.Context, repository string) ([]Run, error) {
	return c.runs(ctx, repository, github.ListWorkflowRunsOptions{}, true)
}

// OpenRuns lists the runs that may have queued jobs, which those that have started may too.
func (c *Client) OpenRuns(ctx context.Context, repository string) ([]Run, error) {
	queued, err := c.runs(ctx, repository, github.ListWorkflowRunsOptions{Status: "queued"}, false)
	if err != nil {
		return nil, err
	}
	started, err := c.runs(ctx, repository, github.ListWorkflowRunsOptions{Status: "in_progress"}, false)
	return append(queued, started...), err
}

// RunsSince lists up to a thousand runs, newest first.
func (c *Client) RunsSince(ctx context.Context, repository string, since time.Time) ([]Run, error) {
	return c.runs(ctx, repository, github.ListWorkflowRunsOptions{Created: ">=" + since.UTC().Format(time.RFC3339)}, false)
}

// Jobs lists the jobs of all a run's attempts. A run that has been deleted has none.
func (c *Client) Jobs(ctx context.Context, repository string, run int64) ([]Job, error) {
	jobs, err := c.jobs(ctx, repository, run, "all")
	if status(err) == http.StatusNotFound {
		return nil, nil
	}
	return jobs, err
}

func (c *Client) jobs(ctx context.Context, repository string, run int64, attempts string) (jobs []Job, err error) {
	owner, name, _ := strings.Cut(repository, "/")
	found, err := pages(func(page github.ListOptions) ([]*github.WorkflowJob, *github.Response, error) {
		list, response, err := c.api.Actions.ListWorkflowJobs(ctx, owner, name, run,
			&github.ListWorkflowJobsOptions{Filter: attempts, ListOptions: page})
		return list.GetJobs(), response, err
	})
	for _, j := range found {
		jobs = append(jobs, jobOf(repository, j))
	}
	return jobs, c.explain(err, fmt.Sprintf("list the jobs of run %d of %s", run, repository))
}

// ErrRunGoesOn means that a job cannot be re-run yet, since GitHub allows that only once its whole run has ended.
var ErrRunGoesOn = errors.New("the run has not ended")

// Rerun runs again the job that a runner had, unless it succeeded or has been run again already.
// So calling it twice is harmless.
func (c *Client) Rerun(ctx context.Context, repository string, run int64, runner string) error {
	owner, name, _ := strings.Cut(repository, "/")
	what := fmt.Sprintf("re-run the interrupted job of run %d of %s", run, repository)
	state, _, err := c.api.Actions.GetWorkflowRunByID(ctx, owner, name, run)
	if err != nil {
		return c.explain(err, what)
	}
	if !runOf(state).Completed {
		return ErrRunGoesOn
	}
	// The job has a new id if another of the run's jobs has been re-run meanwhile.
	jobs, err := c.jobs(ctx, repository, run, "latest")
	for _, job := range jobs {
		if job.Runner == runner && job.Conclusion != "success" {
			_, err := c.api.Actions.RerunJobByID(ctx, owner, name, job.ID)
			return c.explain(err, what)
		}
	}
	return err
}
