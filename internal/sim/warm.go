package sim

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/internal/units"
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
	Curve    WarmCurve   `json:"curve"`
}

// WarmOutcome is what one way costs the jobs, and what it costs the fleet.
type WarmOutcome struct {
	MeanWaitS       float64 `json:"mean_wait_s"`
	NoWait          float64 `json:"no_wait"` // The share of jobs that found a runner waiting.
	IdleRunnerHours float64 `json:"idle_runner_hours"`
}

// WarmCurve has a point for each of some sizes of pool, from small to large.
type WarmCurve struct {
	Fixed    []WarmPoint `json:"fixed"`
	Forecast []WarmPoint `json:"forecast"`
}

// WarmPoint is the outcome at one setting of warm.
type WarmPoint struct {
	Warm int `json:"warm"`
	WarmOutcome
}

// FixedIdleAt gives the idle hours of a fixed pool with this mean wait, between the points on either side.
// ok is false if the curve does not reach it.
func (r WarmResult) FixedIdleAt(waitS float64) (hours float64, ok bool) {
	before := r.None
	for _, p := range r.Curve.Fixed {
		if p.MeanWaitS <= waitS && waitS < before.MeanWaitS {
			part := (before.MeanWaitS - waitS) / (before.MeanWaitS - p.MeanWaitS)
			return before.IdleRunnerHours + part*(p.IdleRunnerHours-before.IdleRunnerHours), true
		}
		before = p.WarmOutcome
	}
	return 0, false
}

// WarmConfig says what to replay.
type WarmConfig struct {
	ColdStart time.Duration
	Warm      int
	// Skip is how much of the history is played, and learned from, before anything is counted.
	Skip time.Duration
}

// curveSizes are the settings of warm on a curve, besides the one that is asked for.
var curveSizes = []int{1, 2, 3, 4, 6, 8, 12, 16, 20, 32}

// Warm replays a history with no warm runners, with some of them in each pool at all times, and with the forecast.
// All cover the same time: from one cold start before the first job, so that fixed runners are ready for it,
// to one after the last, when every job has been taken.
func Warm(ctx context.Context, h *CIHistory, cfg WarmConfig) (WarmResult, error) {
	begin, end := h.first.Add(-cfg.ColdStart), h.last.Add(cfg.ColdStart)
	counted := begin.Add(cfg.Skip)
	if counted.After(h.last) {
		return WarmResult{}, fmt.Errorf("the history lasts only %s, so --skip %s leaves no job to count; skip less",
			units.Duration(h.last.Sub(begin)), units.Duration(cfg.Skip))
	}
	sizes := slices.Compact(slices.Sorted(slices.Values(append([]int{0, cfg.Warm}, curveSizes...))))
	fixed, forecasts := make([]warmTally, len(sizes)), make([]warmTally, len(sizes))
	for _, repository := range h.repositories {
		var replays []*warmReplay
		for i, warm := range sizes {
			fixed[i].from, forecasts[i].from = counted, counted
			replays = append(replays, repository.replay(warm, cfg.ColdStart, nil, &fixed[i]),
				repository.replay(warm, cfg.ColdStart, &forecast.Model{}, &forecasts[i]))
		}
		if err := repository.play(ctx, replays, begin, end); err != nil {
			return WarmResult{}, err
		}
	}
	result := WarmResult{
		Jobs: fixed[0].jobs, Dropped: h.dropped, Repeats: h.repeats, Pools: h.pools,
		Hours: thousandths(end.Sub(counted).Hours()), None: fixed[0].outcome(),
	}
	for i, warm := range sizes {
		if warm == cfg.Warm {
			result.Fixed, result.Forecast = fixed[i].outcome(), forecasts[i].outcome()
		}
		if warm > 0 {
			result.Curve.Fixed = append(result.Curve.Fixed, WarmPoint{warm, fixed[i].outcome()})
			result.Curve.Forecast = append(result.Curve.Forecast, WarmPoint{warm, forecasts[i].outcome()})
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
}

func (c *ciRepository) replay(warm int, coldStart time.Duration, model *forecast.Model, tally *warmTally) *warmReplay {
	r := &warmReplay{ciRepository: c, warm: warm, model: model, byName: map[string]*warmPool{}}
	for _, pool := range c.pools {
		r.byName[pool.Name] = &warmPool{coldStart: coldStart, tally: tally}
	}
	return r
}

// play runs replays side by side, so that what they all learn on the hour is worked out once.
func (c *ciRepository) play(ctx context.Context, replays []*warmReplay, now, end time.Time) error {
	from := func(t time.Time) int {
		i, _ := slices.BinarySearchFunc(c.jobs, t, func(j forecast.Job, t time.Time) int { return j.At.Compare(t) })
		return i
	}
	for !now.After(end) {
		if err := ctx.Err(); err != nil {
			return err
		}
		var learned forecast.Model
		learned.Learn(c.pools, c.jobs[from(now.Add(-forecast.HistorySpan)):from(now)], now)
		until := sooner(now.Truncate(time.Hour).Add(time.Hour), end.Add(time.Nanosecond))
		for _, r := range replays {
			if r.model != nil {
				r.model.LearnFrom(&learned, now)
			}
			r.run(now, until)
		}
		now = until
	}
	for _, r := range replays {
		for _, pool := range c.pools {
			r.byName[pool.Name].finish(end)
		}
	}
	return nil
}

func (r *warmReplay) run(now, until time.Time) {
	for ; now.Before(until); now = r.decide(now, until) {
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
	}
}

func (r *warmReplay) see(job forecast.Job) {
	if r.model != nil {
		r.model.See(job)
	}
}

// decide starts and stops runners, and returns when something next happens, or until if nothing does.
func (r *warmReplay) decide(now, until time.Time) time.Time {
	next := until
	if r.arrived < len(r.jobs) {
		next = sooner(next, r.jobs[r.arrived].At)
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
