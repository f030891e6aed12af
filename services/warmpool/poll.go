package warmpool

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// slowEvery is for what seldom changes: access, other people's runners, and an organisation's older runs.
	slowEvery     = time.Minute
	longestOutage = 30 * time.Second
	expediteAfter = 250 * time.Millisecond
	// apiLag is how far GitHub's API may be behind its webhooks.
	apiLag = time.Minute
	// maxPolled of an organisation's repositories are polled. The webhook brings the others' jobs.
	maxPolled = 100
)

// polls is how the polling of a source stands.
type polls struct {
	running bool
	// next is the time of the next routine poll, and earliest that of one that is expedited.
	next, earliest time.Time
	expedited      bool
	failures       int
	// from is when the last poll that succeeded began, so all that happened before is known.
	from, slowAt time.Time
	// skipped is why one of an organisation's repositories could not be read.
	skipped error
	// settled are the ended runs whose jobs have been read, by repository.
	settled map[string][]actions.Run
}

// round is one poll. It shares nothing with the loop while it runs.
type round struct {
	client            *actions.Client
	began             time.Time
	slow, listRunners bool
	open              map[string][]int64
	settled           map[string][]actions.Run
	access            actions.Access
	registrations     []actions.Registration
	skipped           error
	tellAccess        func(actions.Access)
	tellJobs          func(run int64, jobs []actions.Job)
}

func (s *service) poll(ctx context.Context, src *source) {
	ps, now := &src.polls, time.Now()
	if ps.running || now.Before(ps.earliest) || !ps.expedited && now.Before(ps.next) {
		return
	}
	r := &round{
		client: src.client, began: now, slow: src.err != nil || slices.ContainsFunc(src.pools, (*pool).refused) ||
			now.Sub(ps.slowAt) >= slowEvery, open: map[string][]int64{}, settled: maps.Clone(ps.settled), access: src.access,
	}
	r.listRunners = r.slow || slices.ContainsFunc(src.pools, (*pool).hasRegistrations)
	for _, j := range src.jobs.open {
		r.open[j.Repository] = append(r.open[j.Repository], j.Run)
	}
	r.tellAccess = func(access actions.Access) { s.post(ctx, func() { src.access = access }) }
	r.tellJobs = func(run int64, jobs []actions.Job) {
		s.post(ctx, func() {
			src.see(jobs...)
			src.jobs.closeMissing(run, jobs, now.Add(-apiLag))
		})
	}
	ps.running, ps.expedited = true, false
	s.asyncFor(ctx, src, func(reading context.Context, client *actions.Client) func() {
		before := client.Spent()
		err := r.run(reading)
		rest := client.Backoff(client.Spent() - before)
		return func() {
			if client == src.client && src.alive.Err() == nil {
				s.polled(ctx, src, r, rest, err)
			}
		}
	})
}

func (s *service) polled(ctx context.Context, src *source, r *round, rest time.Duration, err error) {
	ps, now := &src.polls, time.Now()
	if err != nil && (src.err == nil || src.err.Error() != err.Error()) {
		s.Log.Warn("cannot follow a repository", "repository", src.key.name, "keyspace", src.key.keyspace, "error", err)
	}
	if ps.running, src.err = false, err; err != nil {
		ps.failures++
		ps.next = now.Add(backoff(ps.failures, s.PollEvery, max(s.PollEvery, longestOutage)))
		ps.earliest = ps.next
		return
	}
	ps.failures, ps.from, ps.settled, ps.skipped = 0, r.began, r.settled, r.skipped
	ps.next, ps.earliest = now.Add(s.PollEvery), now.Add(max(rest, min(expediteAfter, s.PollEvery)))
	if r.slow {
		ps.slowAt = r.began
	}
	if r.listRunners {
		for _, p := range src.pools {
			s.compare(ctx, p, r.registrations, r.began)
		}
	}
}

func (r *round) run(ctx context.Context) (err error) {
	if r.slow {
		if r.access, err = r.client.Access(ctx); err != nil {
			return err
		}
		r.tellAccess(r.access)
	}
	// Runners go first. Otherwise one could be seen busy with a job that still seems queued,
	// and that job would get a second.
	if r.listRunners {
		if r.registrations, err = r.client.Registrations(ctx, ""); err != nil {
			return err
		}
	}
	settled := map[string][]actions.Run{}
	for i, repository := range r.access.Repositories {
		if i >= maxPolled && len(r.open[repository]) == 0 {
			continue
		}
		settled[repository], err = r.read(ctx, repository)
		if r.client.Organisation() && actions.Denied(err) {
			r.skipped = err
		} else if err != nil {
			return err
		}
	}
	r.settled = settled
	return nil
}

// read tells of the jobs of every run that may have changed, and returns the runs that will not change again.
func (r *round) read(ctx context.Context, repository string) (settled []actions.Run, err error) {
	runs, err := r.client.LatestRuns(ctx, repository)
	if err == nil && (r.slow || !r.client.Organisation()) {
		var open []actions.Run
		open, err = r.client.OpenRuns(ctx, repository)
		runs = append(runs, open...)
	}
	if err != nil {
		return nil, err
	}
	// Ended runs go last, since nothing waits for them.
	due, ended, workflows := slices.Clone(r.open[repository]), []int64{}, map[int64]string{}
	for _, run := range runs {
		if workflows[run.ID] = run.Workflow; !run.Completed {
			due = append(due, run.ID)
		} else if settled = append(settled, run); !slices.Contains(r.settled[repository], run) {
			ended = append(ended, run.ID)
		}
	}
	slices.Sort(due)
	done := map[int64]bool{}
	for _, run := range append(due, ended...) {
		if done[run] {
			continue
		}
		jobs, err := r.client.Jobs(ctx, repository, run)
		if err != nil {
			return nil, err
		}
		done[run] = true
		r.tellJobs(run, named(jobs, workflows[run]))
	}
	return settled, nil
}

// named fills in the workflow, which a job may be listed without.
func named(jobs []actions.Job, workflow string) []actions.Job {
	for i := range jobs {
		if jobs[i].Workflow == "" {
			jobs[i].Workflow = workflow
		}
	}
	return jobs
}

// awaitQuota waits until the hourly quota can spare another request.
func awaitQuota(ctx context.Context, client *actions.Client) bool {
	// Polls are paced as if they were alone, so other reads take only a small part.
	const part = 10
	return bus.Pause(ctx, client.Backoff(part))
}
