package sim

import (
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/forecast"
)

// warmTally sums in seconds, since a thousand runners idle for a year would overflow a Duration.
type warmTally struct {
	from         time.Time // Nothing before this counts.
	waitS, idleS float64
	jobs, noWait int
}

func (t *warmTally) took(job forecast.Job, now time.Time) {
	if job.At.Before(t.from) {
		return
	}
	if t.jobs, t.waitS = t.jobs+1, t.waitS+now.Sub(job.At).Seconds(); now.Equal(job.At) {
		t.noWait++
	}
}

func (t *warmTally) outcome() WarmOutcome {
	jobs := float64(t.jobs)
	return WarmOutcome{thousandths(t.waitS / jobs), thousandths(float64(t.noWait) / jobs), thousandths(t.idleS / 3600)}
}

// warmPool models a pool that always has room. A runner serves one job, so once it has one it no longer matters.
type warmPool struct {
	coldStart time.Duration
	tally     *warmTally
	queue     []forecast.Job
	runners   []forecast.Runner // Oldest first. While one is starting, IdleSince is when it will be ready.
	started   int
}

// take gives the oldest jobs to the runners that have been idle longest, and returns those jobs.
func (p *warmPool) take(now time.Time) []forecast.Job {
	ready := 0
	for ; ready < len(p.runners) && !p.runners[ready].IdleSince.After(now); ready++ {
		p.runners[ready].State = forecast.Idle
	}
	taken := p.queue[:min(ready, len(p.queue))]
	for i, job := range taken {
		p.tally.took(job, now)
		p.release(p.runners[i], now)
	}
	p.queue, p.runners = p.queue[len(taken):], p.runners[len(taken):]
	return taken
}

// decide carries out the real decision, and returns when a runner is next ready or times out, or zero.
func (p *warmPool) decide(target int, now time.Time) time.Time {
	decision := forecast.Decide(forecast.Demand{
		Queued: len(p.queue), Runners: p.runners, Target: target, Max: math.MaxInt,
	}, now)
	p.runners = slices.DeleteFunc(p.runners, func(r forecast.Runner) bool {
		stop := slices.Contains(decision.Stop, r.Name)
		if stop {
			p.release(r, now)
		}
		return stop
	})
	for range decision.Start {
		p.started++
		p.runners = append(p.runners,
			forecast.Runner{Name: strconv.Itoa(p.started), State: forecast.Starting, IdleSince: now.Add(p.coldStart)})
	}
	if i := slices.IndexFunc(p.runners, func(r forecast.Runner) bool { return r.State == forecast.Starting }); i >= 0 {
		return sooner(decision.Next, p.runners[i].IdleSince)
	}
	return decision.Next
}

func (p *warmPool) finish(end time.Time) {
	for _, r := range p.runners {
		p.release(r, end)
	}
}

func (p *warmPool) release(r forecast.Runner, now time.Time) {
	p.tally.idleS += max(min(now.Sub(r.IdleSince), now.Sub(p.tally.from)), 0).Seconds()
}
