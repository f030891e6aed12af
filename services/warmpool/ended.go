package warmpool

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// reap learns what it can from a runner that has ended, removes its registration, and has the leader forget it.
func (s *service) reap(ctx context.Context, p *pool, r *runner, now time.Time) {
	r.endSeenAt = cmp.Or(r.endSeenAt, now)
	// GitHub drops a registration that has done its job, and one that never connects after a day.
	neverPlaced, hopeless := r.id() == 0 && r.GetMember() == "", r.removeErr != nil &&
		!errors.Is(r.removeErr, actions.ErrBusy) && !actions.Transient(r.removeErr)
	gone := r.deregistered || neverPlaced || hopeless || r.GetSucceeded() && r.job != nil
	if !gone && len(r.waiters) == 0 {
		s.deregister(ctx, r, now)
	}
	if !r.classified {
		p.classify(r)
	}
	if r.classified && gone && r.source.history.saved >= r.awaitsSave && len(r.waiters) == 0 {
		if r.deregistered = true; !r.failed || p.deleting() {
			s.order(ctx, p, r, pb.RunnerAction_RUNNER_ACTION_FORGET)
		}
	}
}

// classify decides, once enough is known, whether a runner failed and whether its job is to be re-run.
func (p *pool) classify(r *runner) {
	src, cutShort := r.source, r.GetInterrupted() || r.GetRunner().GetOusted()
	crashed := !r.GetSucceeded() && !r.GetStopped() && !cutShort && !r.leaving
	mayHaveJob := r.job == nil && r.id() != 0 && (!r.deregistered || !r.unused || !r.leaving)
	if mayHaveJob && !crashed && !src.broken() && src.polls.from.Before(r.endSeenAt) {
		src.polls.expedited = true
		return
	}
	switch {
	case crashed:
		p.fail(r, cmp.Or(r.GetDetail(), "it failed"))
	case cutShort && r.job != nil && r.job.Conclusion != "success":
		if !src.history.loaded {
			return
		}
		src.noteInterrupted(r.job, p.id.name)
		r.awaitsSave, src.history.storeAt = src.history.changes, time.Time{}
	case r.leaving && r.stuckOffline():
		p.fail(r, "it did not connect to GitHub for "+units.Duration(connectWithin))
	case r.GetSucceeded() && !r.leaving && !r.busy():
		if r.removals == 0 && src.client != nil {
			return
		}
		if r.deregistered && r.unused {
			p.fail(r, "it exited without taking a job")
		}
	}
	r.classified = true
}

func (p *pool) fail(r *runner, why string) {
	p.failures++
	if r.failed = true; !r.GetEndedAt().AsTime().Before(p.failedAt) {
		p.failure, p.failedAt = r.GetName()+": "+why, r.GetEndedAt().AsTime()
	}
}

func (s *service) forgetFailed(ctx context.Context, p *pool, runners []*runner, now time.Time) {
	failed := slices.DeleteFunc(slices.Clone(runners),
		func(r *runner) bool { return !r.failed || !r.deregistered || p.deleting() })
	slices.SortFunc(failed, func(a, b *runner) int { return b.GetEndedAt().AsTime().Compare(a.GetEndedAt().AsTime()) })
	for i, r := range failed {
		if i >= keptFailures || now.Sub(r.GetEndedAt().AsTime()) > keptFor {
			s.order(ctx, p, r, pb.RunnerAction_RUNNER_ACTION_FORGET)
		}
	}
}
