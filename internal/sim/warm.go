package sim

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/forecast"
)

// WarmResult compares three ways of keeping CI runners waiting.
type WarmResult struct {
	Jobs     int         `json:"jobs"`
	Dropped  int         `json:"dropped"` // Rows of jobs that never ran.
	Repeats  int         `json:"repeats"` // Rows of jobs that an earlier row gave.
	Pools    int         `json:"pools"`
	Hours    float64     `json:"hours"`
	None     WarmOutcome `json:"none"`
	Fixed    WarmOutcome `json:"fixed"`
	Forecast WarmOutcome `json:"forecast"`
}

// WarmOutcome is what one way costs the jobs, and what it costs the fleet.
type WarmOutcome struct {
	MeanWaitS       float64 `json:"mean_wait_s"`
	NoWait          float64 `json:"no_wait"` // The share of jobs that found a runner waiting.
	IdleRunnerHours float64 `json:"idle_runner_hours"`
}

// Warm replays a history with no warm runners, with warm of them in each pool at all times, and with the forecast.
// All three cover the same time: from one cold start before the first job, so that fixed runners are ready for it,
// to one after the last, when every job has been taken.
func Warm(ctx context.Context, h *CIHistory, coldStart time.Duration, warm int) (WarmResult, error) {
	begin, end := h.first.Add(-coldStart), h.last.Add(coldStart)
	result := WarmResult{
		Jobs: h.jobs, Dropped: h.dropped, Repeats: h.repeats, Pools: h.pools, Hours: thousandths(end.Sub(begin).Hours()),
	}
	for _, way := range []struct {
		outcome  *WarmOutcome
		warm     int
		forecast bool
	}{{&result.None, 0, false}, {&result.Fixed, warm, false}, {&result.Forecast, warm, true}} {
		var tally warmTally
		for _, repository := range h.repositories {
			replay := warmReplay{ciRepository: repository, warm: way.warm, byName: map[string]*warmPool{}}
			for _, pool := range repository.pools {
				replay.byName[pool.Name] = &warmPool{coldStart: coldStart, tally: &tally}
			}
			if way.forecast {
				replay.model = &forecast.Model{}
			}
			if err := replay.run(ctx, begin, end); err != nil {
				return WarmResult{}, err
			}
		}
		jobs := float64(h.jobs)
		*way.outcome = WarmOutcome{
			thousandths(tally.waitS / jobs), thousandths(float64(tally.noWait) / jobs), thousandths(tally.idleS / 3600),
		}
	}
	return result, nil
}

func thousandths(n float64) float64 { return math.Round(n*1000) / 1000 }

// warmReplay plays one repository, since with room for every runner no repository affects another.
type warmReplay struct {
	*ciRepository
	warm    int
	byName  map[string]*warmPool
	model   *forecast.Model // Without one, the target is always warm.
	arrived int             // The model is only ever shown jobs[:arrived].
	relearn time.Time
}

func (r *warmReplay) run(ctx context.Context, now, end time.Time) error {
	for !now.After(end) {
		if err := ctx.Err(); err != nil {
			return err
		}
		r.learn(now)
		for ; r.arrived < len(r.jobs) && !r.jobs[r.arrived].At.After(now); r.arrived++ {
			job := r.jobs[r.arrived]
			pool, _ := forecast.Match(r.pools, job.Repository, job.Labels) // There is one with exactly its labels.
			r.byName[pool.Name].queue = append(r.byName[pool.Name].queue, job)
			r.see(job)
		}
		for _, pool := range r.pools {
			for _, job := range r.byName[pool.Name].take(now) {
				job.At = now
				r.see(job)
			}
		}
		now = r.decide(now, end.Add(time.Second))
	}
	for _, pool := range r.pools {
		r.byName[pool.Name].finish(end)
	}
	return nil
}

func (r *warmReplay) see(job forecast.Job) {
	if r.model != nil {
		r.model.See(job)
	}
}

// learn works on the hour, which is when a usual hour can begin to matter.
func (r *warmReplay) learn(now time.Time) {
	if r.model == nil || now.Before(r.relearn) {
		return
	}
	past := r.jobs[:r.arrived]
	oldest, _ := slices.BinarySearchFunc(past, now.Add(-forecast.HistorySpan),
		func(j forecast.Job, t time.Time) int { return j.At.Compare(t) })
	r.model.Learn(r.pools, past[oldest:], now)
	r.relearn = now.Truncate(time.Hour).Add(time.Hour)
}

// decide starts and stops runners, and returns when something next happens, or afterEnd if nothing does.
func (r *warmReplay) decide(now, afterEnd time.Time) time.Time {
	next := afterEnd
	if r.arrived < len(r.jobs) {
		next = r.jobs[r.arrived].At
	}
	for _, pool := range r.pools {
		target := forecast.Target{Runners: r.warm}
		if pool.Warm = r.warm; r.model != nil {
			target = r.model.Target(pool, now)
		}
		next = sooner(sooner(next, target.Until), r.byName[pool.Name].decide(target.Runners, now))
	}
	return next
}

// sooner takes the zero time for never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
