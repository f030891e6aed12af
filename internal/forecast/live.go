package forecast

import (
	"cmp"
	"strings"
	"time"
)

// run holds a run's attempts by their numbers.
type run map[int]*attempt

type attempt struct {
	workflow string
	start    time.Time
	pools    map[int64]string // By job.
}

// See notes that a job was queued or taken; seeing it again adds nothing. With no attempt it is filed under the run's
// highest, and once seen with its true attempt it moves there. A job with no pool makes its repository active but
// opens no attempt, since spans are learned from the first job that has one.
func (m *Model) See(job Job) {
	r := m.repository(job.Repository)
	if r == nil {
		return
	}
	r.hadJob(job.At)
	m.Correct(job)
	if pool, found := Match(m.pools, job.Repository, job.Labels); found {
		m.hadJob(pool.Name, job.At)
		m.add(r, job, pool.Name)
	}
	m.Name(job.Repository, job.Run, job.Workflow)
}

func (m *Model) add(r *repository, job Job, pool string) {
	attempts := r.runs[job.Run]
	if number := attempts.holding(job.ID); number != 0 {
		attempts[number].began(job.At)
		return
	}
	if m.liveJobs >= maxLiveJobs {
		return
	}
	if attempts == nil {
		attempts = run{}
		r.runs[job.Run] = attempts
	}
	if job.Attempt < 1 {
		job.Attempt = attempts.highest()
	}
	attempts.file(job, pool)
	m.liveJobs++
}

// Correct moves a job to its true attempt, as of job.At, if it was filed under another. Otherwise it changes nothing,
// so unlike See it cannot revive a forgotten run. It does not read the labels.
func (m *Model) Correct(job Job) {
	attempts := m.run(job.Repository, job.Run)
	number := attempts.holding(job.ID)
	if number == 0 || number == job.Attempt || job.Attempt < 1 {
		return
	}
	wrong := attempts[number]
	pool := wrong.pools[job.ID]
	job.Workflow = cmp.Or(job.Workflow, wrong.workflow)
	if delete(wrong.pools, job.ID); len(wrong.pools) == 0 {
		// The job alone made that attempt, so its start is when the job was first seen.
		delete(attempts, number)
		if wrong.start.Before(job.At) {
			job.At = wrong.start
		}
	}
	attempts.file(job, pool)
	m.Name(job.Repository, job.Run, job.Workflow)
}

// Name gives a workflow's name to every attempt of a run that has none yet.
func (m *Model) Name(repository string, runID int64, workflow string) {
	for _, a := range m.run(repository, runID) {
		a.workflow = cmp.Or(a.workflow, workflow)
	}
}

func (m *Model) run(repository string, id int64) run {
	if r := m.repositories[strings.ToLower(repository)]; r != nil {
		return r.runs[id]
	}
	return nil
}

// holding returns the number of the attempt that a job is filed under, or 0.
func (r run) holding(job int64) int {
	for number, a := range r {
		if _, held := a.pools[job]; held {
			return number
		}
	}
	return 0
}

func (r run) highest() int {
	highest := 1
	for number := range r {
		highest = max(highest, number)
	}
	return highest
}

func (r run) file(job Job, pool string) {
	a := r[job.Attempt]
	if a == nil {
		a = &attempt{workflow: job.Workflow, start: job.At, pools: map[int64]string{}}
		// A re-run is of the same workflow, even if its news does not say which.
		if before := r[r.highest()]; before != nil {
			a.workflow = cmp.Or(a.workflow, before.workflow)
		}
		r[job.Attempt] = a
	}
	a.began(job.At)
	a.pools[job.ID] = pool
}

func (a *attempt) began(at time.Time) {
	if at.Before(a.start) {
		a.start = at
	}
}

func (a *attempt) jobsIn(pool string) (n int) {
	for _, name := range a.pools {
		if name == pool {
			n++
		}
	}
	return n
}
