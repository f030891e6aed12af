package forecast

import (
	"maps"
	"strings"
	"time"
)

const (
	// HistorySpan is how far back Learn reads, the boundary included.
	HistorySpan = 14 * 24 * time.Hour
	// ActiveFor is how long a repository stays active after a job.
	ActiveFor = time.Hour
	// IdleTimeout is how long a spare runner waits, and how long a run may be later than usual with its jobs.
	IdleTimeout = 300 * time.Second
	// ForgetAfter is how long an attempt is kept after its first job, so that a job seen again cannot open it afresh.
	ForgetAfter = 24 * time.Hour

	usualDays  = 3
	minSamples = 3
)

// What exceeds these is not followed. That costs at most a cold start, since a queued job gets a runner regardless.
const (
	maxRepositories = 10_000
	maxLiveJobs     = 100_000
)

// Job is a row of history, or news of a job.
type Job struct {
	Repository string // OWNER/REPOSITORY.
	Labels     []string
	Workflow   string // Empty if unknown.
	Run        int64
	Attempt    int       // From 1. Zero if unknown, as for a job first noticed on a runner.
	ID         int64     // Learn does not read it, and takes each row for another job.
	At         time.Time // When it was queued, or taken.
}

// Model holds what was learned and the runs in progress. The zero value knows no pools until Learn is called.
// It is not safe for concurrent use.
type Model struct {
	pools        []Pool
	bursts       map[burstKey]Burst
	arrivals     map[string]*arrivals   // By pool.
	lastJobs     map[string]time.Time   // By pool.
	repositories map[string]*repository // By name in lower case.
	liveJobs     int
}

type repository struct {
	latest time.Time
	usual  [24]bool
	runs   map[int64]run
}

// repository returns nil if there is no room for another.
func (m *Model) repository(name string) *repository {
	name = strings.ToLower(name)
	if m.repositories[name] == nil && len(m.repositories) < maxRepositories {
		if m.repositories == nil {
			m.repositories = map[string]*repository{}
		}
		m.repositories[name] = &repository{runs: map[int64]run{}}
	}
	return m.repositories[name]
}

func (r *repository) hadJob(at time.Time) {
	if at.After(r.latest) {
		r.latest = at
	}
}

func (m *Model) hadJob(pool string, at time.Time) {
	if m.lastJobs == nil {
		m.lastJobs = map[string]time.Time{}
	}
	if at.After(m.lastJobs[pool]) {
		m.lastJobs[pool] = at
	}
}

// Expire drops the attempts that are a day old, and the repositories of which nothing still matters. Learn calls it.
func (m *Model) Expire(now time.Time) {
	maps.DeleteFunc(m.lastJobs, func(_ string, at time.Time) bool { return now.Sub(at) > HistorySpan })
	for name, r := range m.repositories {
		for id, attempts := range r.runs {
			for number, a := range attempts {
				if now.Sub(a.start) >= ForgetAfter {
					m.liveJobs -= len(a.pools)
					delete(attempts, number)
				}
			}
			if len(attempts) == 0 {
				delete(r.runs, id)
			}
		}
		if len(r.runs) == 0 && r.usual == [24]bool{} && now.Sub(r.latest) >= ActiveFor {
			delete(m.repositories, name)
		}
	}
}
