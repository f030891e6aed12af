package forecast

import (
	"slices"
	"strings"
	"time"
)

// Burst is what a run of one workflow usually brings to one pool.
type Burst struct {
	Jobs int           // The median, and the lower of two.
	Span time.Duration // From the run's first job in any pool to its last in this one, at the 90th percentile.
}

// burstKey has the repository because the "CI" of one says nothing about the "CI" of the next in its organisation.
type burstKey struct{ repository, workflow, pool string }

// Learn replaces the pools, usual hours, bursts and rates with those of a history, which may be in any order. Rows
// older than HistorySpan or later than now are left out. Runs in progress and the times of the latest jobs are
// kept. Call it when the pools change, and every few minutes besides.
func (m *Model) Learn(pools []Pool, history []Job, now time.Time) {
	history = slices.DeleteFunc(slices.Clone(history),
		func(j Job) bool { return j.At.After(now) || now.Sub(j.At) > HistorySpan })
	m.pools = slices.Clone(pools)
	m.learnHours(history)
	m.learnBursts(history)
	times := map[string][]time.Time{}
	for _, job := range history {
		if pool, found := Match(pools, job.Repository, job.Labels); found {
			times[pool.Name] = append(times[pool.Name], job.At)
		}
	}
	m.arrivals = map[string]*arrivals{}
	for pool, jobs := range times {
		m.hadJob(pool, slices.MaxFunc(jobs, time.Time.Compare))
		m.arrivals[pool] = learnArrivals(jobs, now)
	}
	m.Expire(now)
}

// LearnFrom takes over what another model has just learned, which spares one that has seen the same jobs the work.
func (m *Model) LearnFrom(other *Model, now time.Time) {
	m.pools, m.bursts, m.arrivals = other.pools, other.bursts, other.arrivals
	for name, r := range m.repositories {
		if r.usual = [24]bool{}; other.repositories[name] != nil {
			r.usual = other.repositories[name].usual
		}
	}
	m.Expire(now)
}

// Burst returns what has been learned of a workflow in a pool, which takes three attempts.
func (m *Model) Burst(repository, workflow, pool string) (Burst, bool) {
	burst, known := m.bursts[burstKey{strings.ToLower(repository), workflow, pool}]
	return burst, known
}

func (m *Model) learnHours(history []Job) {
	type datedHour struct {
		repository *repository
		unix       int64
	}
	seen := map[datedHour]bool{}
	days := map[*repository][24]int{}
	for _, job := range history {
		r := m.repository(job.Repository)
		if r == nil {
			continue
		}
		r.hadJob(job.At)
		if hour := (datedHour{r, job.At.Truncate(time.Hour).Unix()}); !seen[hour] {
			seen[hour] = true
			counts := days[r]
			counts[job.At.UTC().Hour()]++
			days[r] = counts
		}
	}
	for _, r := range m.repositories {
		for hour, n := range days[r] {
			r.usual[hour] = n >= usualDays
		}
	}
}

func (m *Model) learnBursts(history []Job) {
	type attemptKey struct {
		repository string
		run        int64
		attempt    int
	}
	type sampleKey struct {
		attempt attemptKey
		burst   burstKey
	}
	type sample struct {
		jobs int
		last time.Time
	}
	firsts, samples := map[attemptKey]time.Time{}, map[sampleKey]sample{}
	for _, job := range history {
		pool, found := Match(m.pools, job.Repository, job.Labels)
		if !found || job.Workflow == "" {
			continue
		}
		attempt := attemptKey{strings.ToLower(job.Repository), job.Run, max(job.Attempt, 1)}
		if first, known := firsts[attempt]; !known || job.At.Before(first) {
			firsts[attempt] = job.At
		}
		key := sampleKey{attempt, burstKey{attempt.repository, job.Workflow, pool.Name}}
		s := samples[key]
		if s.jobs++; job.At.After(s.last) {
			s.last = job.At
		}
		samples[key] = s
	}

	counts, spans := map[burstKey][]int{}, map[burstKey][]time.Duration{}
	for key, s := range samples {
		counts[key.burst] = append(counts[key.burst], s.jobs)
		spans[key.burst] = append(spans[key.burst], s.last.Sub(firsts[key.attempt]))
	}
	m.bursts = map[burstKey]Burst{}
	for key := range counts {
		if n := len(counts[key]); n >= minSamples {
			slices.Sort(counts[key])
			slices.Sort(spans[key])
			m.bursts[key] = Burst{Jobs: counts[key][(n-1)/2], Span: spans[key][(90*n+99)/100-1]}
		}
	}
}
