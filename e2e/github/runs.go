//go:build linux

package github

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// Stage is a set of jobs that is queued once the stage before has succeeded.
type Stage struct {
	Jobs   int
	Labels []string
	// Held jobs go on until Release.
	Held bool
}

// Job is a job as it stands.
type Job struct {
	ID                       int64
	Name, Status, Conclusion string
	Stage, Attempt           int
	Runner                   string
	// FoundRunner is whether a runner was waiting at the moment when it was queued.
	FoundRunner bool
	// BegunAt is when the runner's process answered.
	QueuedAt, BegunAt time.Time

	run                *run
	runnerID           int64
	startedAt, endedAt time.Time
}

type run struct {
	id                   int64
	repository, workflow string
	stages               []Stage
	attempt              int
	jobs                 []*Job
	createdAt, updatedAt time.Time
	released             chan struct{}
}

func (r *run) latest() []*Job {
	return slices.DeleteFunc(slices.Clone(r.jobs), func(j *Job) bool { return j.Attempt != r.attempt })
}

func (r *run) status() string {
	switch jobs := r.latest(); {
	case !slices.ContainsFunc(jobs, func(j *Job) bool { return j.Status != "queued" }):
		return "queued"
	case slices.ContainsFunc(jobs, func(j *Job) bool { return j.Status != "completed" }):
		return "in_progress"
	}
	return "completed"
}

// Run starts a workflow.
func (s *Server) Run(repository, workflow string, stages ...Stage) (id int64) {
	s.locked(func() {
		r := s.newRun(repository, workflow, stages, time.Now())
		id = r.id
		s.queueStage(r, 0)
	})
	return id
}

// RanAt adds a run that succeeded in the past, on somebody else's runners.
func (s *Server) RanAt(at time.Time, repository, workflow string, stages ...Stage) {
	s.locked(func() {
		r := s.newRun(repository, workflow, stages, at)
		for stage := range stages {
			for _, j := range s.newJobs(r, stage, at.Add(time.Duration(stage)*time.Minute)) {
				j.Status, j.Conclusion, j.Runner, j.endedAt = "completed", "success", "elsewhere", j.QueuedAt.Add(time.Minute)
			}
		}
	})
}

func (s *Server) newRun(repository, workflow string, stages []Stage, at time.Time) *run {
	r := &run{
		id: s.newID(), repository: repository, workflow: workflow, stages: stages, attempt: 1, createdAt: at, updatedAt: at,
		released: make(chan struct{}),
	}
	s.runs = append(s.runs, r)
	return r
}

func (s *Server) newJobs(r *run, stage int, at time.Time) (jobs []*Job) {
	for i := range r.stages[stage].Jobs {
		jobs = append(jobs, &Job{
			ID: s.newID(), Name: fmt.Sprintf("stage %d (%d)", stage+1, i), Status: "queued", Stage: stage, Attempt: r.attempt,
			QueuedAt: at, run: r,
		})
	}
	r.jobs = append(r.jobs, jobs...)
	return jobs
}

func (s *Server) queueStage(r *run, stage int) { s.queue(s.newJobs(r, stage, time.Now())...) }

func (s *Server) queue(jobs ...*Job) {
	for _, j := range jobs {
		s.announce(j)
	}
	s.route()
	for _, j := range jobs {
		j.FoundRunner = j.Runner != ""
	}
}

func (s *Server) complete(j *Job, conclusion string) {
	j.Status, j.Conclusion, j.endedAt = "completed", conclusion, time.Now()
	s.announce(j)
	r := j.run
	if j.Stage+1 < len(r.stages) &&
		!slices.ContainsFunc(r.latest(), func(j *Job) bool { return j.Conclusion != "success" }) {
		s.queueStage(r, j.Stage+1)
	}
}

func (s *Server) findRun(id int64) *run {
	if i := slices.IndexFunc(s.runs, func(r *run) bool { return r.id == id }); i >= 0 {
		return s.runs[i]
	}
	return nil
}

// Release lets a run's held jobs finish, now and in later attempts.
func (s *Server) Release(run int64) { s.locked(func() { close(s.findRun(run).released) }) }

// DeleteRuns leaves no history.
func (s *Server) DeleteRuns() { s.locked(func() { s.runs = nil }) }

// Jobs returns those of all a run's attempts, oldest first.
func (s *Server) Jobs(run int64) (jobs []Job) {
	s.locked(func() {
		for _, j := range s.findRun(run).jobs {
			jobs = append(jobs, *j)
		}
	})
	return jobs
}

// Succeeded reports whether a run's latest attempt has.
func (s *Server) Succeeded(run int64) (ok bool) {
	s.locked(func() {
		ok = !slices.ContainsFunc(s.findRun(run).latest(), func(j *Job) bool { return j.Conclusion != "success" })
	})
	return ok
}

func orNull[T comparable](value T) any {
	if value == *new(T) {
		return nil
	}
	return value
}

func (j *Job) json() object {
	return object{
		"id": j.ID, "run_id": j.run.id, "run_attempt": j.Attempt, "workflow_name": j.run.workflow, "name": j.Name,
		"labels": j.run.stages[j.Stage].Labels,
		"status": j.Status, "conclusion": orNull(j.Conclusion), "runner_id": orNull(j.runnerID),
		"runner_name": orNull(j.Runner),
		"created_at":  stamp(j.QueuedAt), "started_at": stamp(cmp.Or(j.startedAt, j.QueuedAt)),
		"completed_at": stamp(j.endedAt),
	}
}

func (r *run) json() object {
	return object{
		"id": r.id, "name": r.workflow, "run_attempt": r.attempt, "status": r.status(), "created_at": stamp(r.createdAt),
		"updated_at": stamp(r.updatedAt),
	}
}

func (s restAPI) listRuns(c call) (int, any) {
	status := c.URL.Query().Get("status")
	// With none, every run is later.
	since, _ := time.Parse(time.RFC3339, strings.TrimPrefix(c.URL.Query().Get("created"), ">="))
	var all []object
	for _, r := range slices.Backward(s.runs) {
		if r.repository == c.scope && (status == "" || status == r.status()) && !r.createdAt.Before(since) {
			all = append(all, r.json())
		}
	}
	return s.list(c, "workflow_runs", all)
}

func (s restAPI) getRun(c call) (int, any) {
	if r := s.findRun(c.id()); r != nil && r.repository == c.scope {
		return http.StatusOK, r.json()
	}
	return notFound()
}

func (s restAPI) listJobs(c call) (int, any) {
	r := s.findRun(c.id())
	if r == nil || r.repository != c.scope {
		return notFound()
	}
	var all []object
	for _, j := range r.jobs {
		if j.Attempt == r.attempt || c.URL.Query().Get("filter") == "all" {
			all = append(all, j.json())
		}
	}
	return s.list(c, "jobs", all)
}

// rerunJob begins an attempt, into which the other jobs are carried under new ids.
func (s restAPI) rerunJob(c call) (int, any) {
	for _, r := range s.runs {
		old := r.latest()
		if r.repository != c.scope || !slices.ContainsFunc(old, func(j *Job) bool { return j.ID == c.id() }) {
			continue
		}
		if r.status() != "completed" {
			return refuse(http.StatusForbidden, "The workflow run containing this job is already running")
		}
		r.attempt++
		s.counts.Reruns++
		var again *Job
		for _, j := range old {
			next := new(*j)
			if j.ID == c.id() {
				next = &Job{Name: j.Name, Status: "queued", Stage: j.Stage, run: r}
				again = next
			}
			next.ID, next.Attempt, next.QueuedAt = s.newID(), r.attempt, time.Now()
			r.jobs = append(r.jobs, next)
		}
		s.queue(again)
		return http.StatusCreated, object{}
	}
	return notFound()
}
