package warmpool

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/forecast"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// connectWithin is how long a running runner may be offline before it is taken for broken.
	connectWithin = 5 * time.Minute
	// provedAfter is how long one must have run to show that earlier failures are over.
	provedAfter = 30 * time.Second
	// exitWithin is how long one that has done its job may take to clean up.
	exitWithin = time.Minute
	// ownerWaits is the longest that an owner waits for GitHub.
	ownerWaits                   = 2 * time.Second
	removeAgain, removeAgainMost = time.Second, 30 * time.Second
	// The latest failed runners are kept for their logs.
	keptFailures, keptFor = 3, time.Hour
)

type runner struct {
	*pb.RunnerView
	source       *source
	registration string
	job          *job
	// waiters wait for its configuration.
	waiters []func(*pb.JitConfig, error)

	// As GitHub last said. Nothing from before changedAt counts.
	online, hasJob        bool
	changedAt             time.Time
	unlistedAt, offlineAt time.Time

	// leaving is true from the attempt to deregister it until that fails.
	leaving, removing bool
	// unused means that GitHub still had the registration, which it drops by itself after a job.
	deregistered, unused bool
	removals             int
	removeAt, oustedAt   time.Time
	removeErr            error

	endSeenAt          time.Time
	classified, failed bool
	// awaitsSave is the change to the history that must be stored before it is forgotten.
	awaitsSave uint64
	ordered    pb.RunnerAction
	warner     bus.Warner
}

func (r *runner) id() int64   { return r.GetRunner().GetId() }
func (r *runner) ended() bool { return r.GetState() == pb.RunnerState_RUNNER_STATE_ENDED }

// busy is whether it has had its one job. It is false again if it is still there well after that.
func (r *runner) busy() bool {
	if r.job != nil && r.job.State == actions.Completed && !r.unlistedAt.IsZero() &&
		time.Since(r.unlistedAt) > exitWithin {
		return false
	}
	return r.hasJob || r.job != nil || r.GetRunner().GetJobId() != 0
}

func (r *runner) state() forecast.State {
	switch {
	case r.busy():
		return forecast.Busy
	case r.GetState() == pb.RunnerState_RUNNER_STATE_WAITING:
		return forecast.WaitingForRoom
	case r.GetState() == pb.RunnerState_RUNNER_STATE_RUNNING:
		return forecast.Idle
	}
	return forecast.Starting
}

func (r *runner) compare(registration actions.Registration, listed bool) {
	now := time.Now()
	if r.online = listed && registration.Online; r.online || r.GetState() != pb.RunnerState_RUNNER_STATE_RUNNING {
		r.offlineAt = time.Time{}
	} else if r.offlineAt.IsZero() {
		r.offlineAt = now
	}
	if !listed {
		r.unlistedAt = cmp.Or(r.unlistedAt, now)
		r.hasJob = r.hasJob && now.Sub(r.unlistedAt) <= exitWithin
		return
	}
	// After a restore, it has the name that the earlier incarnation gave it.
	r.registration, r.hasJob, r.unlistedAt = registration.Name, registration.Busy, time.Time{}
}

func (r *runner) stuckOffline() bool {
	return !r.offlineAt.IsZero() && r.source.polls.from.Sub(r.offlineAt) > connectWithin
}

// unwanted reports a runner that should go, whatever the demand.
func (p *pool) unwanted(r *runner) bool {
	// One that has just done a job is unlisted too, and the poll after shows that job.
	dropped := !r.unlistedAt.IsZero() && p.source.polls.from.After(r.unlistedAt)
	return p.deleting() || p.refused() || r.GetRunner().GetYield() != "" || r.GetRunner().GetOusted() || dropped ||
		r.stuckOffline()
}

// noteJob finds the job that a runner has taken, and whether the runner shows that the pool works.
func (p *pool) noteJob(r *runner, now time.Time) {
	if r.job == nil {
		r.job = r.source.jobs.taken[r.registration]
	}
	started := r.GetStartedAt().AsTime()
	if j := r.job; j != nil && j.pool == "" {
		j.pool, j.foundRunner = p.id.name, r.GetStartedAt() != nil && started.Before(j.queuedAt)
		r.source.history.changes++
	}
	if started.After(p.failedAt) &&
		(r.job != nil && r.GetSucceeded() || r.online && !r.ended() && now.Sub(started) > provedAfter) {
		p.failures = 0
	}
}

// withdraw stops a runner once no job can reach it. Its member has no configuration until it has an id.
func (s *service) withdraw(ctx context.Context, p *pool, r *runner, now time.Time) {
	if r.GetRunner().GetOusted() {
		r.oustedAt = cmp.Or(r.oustedAt, now)
	}
	ownerHasWaited := !r.oustedAt.IsZero() && (r.removeErr != nil || now.Sub(r.oustedAt) >= ownerWaits)
	switch {
	case r.deregistered || ownerHasWaited || r.id() == 0 && len(r.waiters) == 0:
		r.leaving = true
		s.order(ctx, p, r, pb.RunnerAction_RUNNER_ACTION_STOP)
	case len(r.waiters) == 0:
		s.deregister(ctx, r, now)
	}
}

func (s *service) deregister(ctx context.Context, r *runner, now time.Time) {
	client, id, name := r.source.client, r.id(), r.registration
	if client == nil {
		r.removeErr = r.source.err
		return
	}
	if r.removing || now.Before(r.removeAt) {
		return
	}
	r.removing, r.leaving = true, r.leaving || !r.ended()
	s.async(ctx, func() func() {
		found, err := client.Deregister(ctx, id, name)
		return func() {
			r.removals++
			r.removing, r.removeErr, r.changedAt = false, err, time.Now()
			if r.deregistered, r.unused = err == nil, found; err != nil {
				r.leaving, r.removeAt = false, time.Now().Add(backoff(r.removals, removeAgain, removeAgainMost))
				r.hasJob = r.hasJob || errors.Is(err, actions.ErrBusy)
			}
		}
	})
}
