package forecast

import (
	"cmp"
	"math"
	"slices"
	"sort"
	"time"
)

const (
	// Jobs that come within together of the first are one arrival, since no runner can be replaced between them.
	together = time.Minute
	// With fewer arrivals than this, or a shorter history, nothing is concluded.
	minArrivals, minWatched = 30, 3 * 24 * time.Hour
	// servedPart keeps one stray job from having runners wait through every night.
	servedPart = 0.99
	fitRounds  = 4
)

// silences divide the time since a pool's last job. One push is often followed by another.
var silences = [...]time.Duration{
	5 * time.Minute, 15 * time.Minute, 30 * time.Minute, time.Hour, 2 * time.Hour, 6 * time.Hour, 24 * time.Hour,
	72 * time.Hour,
}

// moment is all that the rate of arrivals depends on: the hour of the week, from Sunday in UTC, and how many of the
// silences have passed.
type moment struct{ hour, silence int }

const hoursInWeek = 7 * 24

// momentAt also returns when that ends, unless a job comes.
func momentAt(now, lastJob time.Time) (moment, time.Time) {
	at, until := moment{hour: int(now.UTC().Weekday())*24 + now.UTC().Hour()}, now.Truncate(time.Hour).Add(time.Hour)
	for _, silence := range silences {
		if end := lastJob.Add(silence); !now.Before(end) {
			at.silence++
		} else if end.Before(until) {
			until = end
		}
	}
	return at, until
}

// The rate is a product of these. Two weeks say little about any one hour of the week, so each factor starts as if so
// many arrivals had shown it to be 1, and the coarse ones carry what the fine ones have no evidence for.
var factors = [...]struct {
	class func(moment) int
	prior float64
}{
	{func(m moment) int { return m.silence }, 2},
	{func(m moment) int { return m.hour % 24 / 4 }, 2},
	{func(m moment) int { return (m.hour + 2) % 24 / 4 }, 2},
	{func(m moment) int { return min(m.hour/24%6, 1) }, 2}, // The weekend, or not.
	{func(m moment) int { return m.hour % 24 }, 30},
	{func(m moment) int { return m.hour }, 60},
}

type arrival struct {
	moment
	jobs int
}

// arrivals is when a pool's jobs have come, and how many at once.
type arrivals struct {
	past    []arrival
	perHour [hoursInWeek][len(silences) + 1]float64
	// needed[k] is the share of arrivals that had a job for more than k runners.
	needed []float64
	// bars is filled in as they are needed, by warm and max.
	bars map[[2]int]float64
}

// learnArrivals takes the times of a pool's jobs, and returns nil if they are too few.
func learnArrivals(jobs []time.Time, now time.Time) *arrivals {
	slices.SortFunc(jobs, time.Time.Compare)
	if len(jobs) < minArrivals || now.Sub(jobs[0]) < minWatched {
		return nil
	}
	a := &arrivals{bars: map[[2]int]float64{}}
	var watched [hoursInWeek][len(silences) + 1]time.Duration
	watch := func(lastJob, end time.Time) (at moment) {
		for t := lastJob; t.Before(end); {
			var until time.Time
			if at, until = momentAt(t, lastJob); until.After(end) {
				until = end
			}
			watched[at.hour][at.silence], t = watched[at.hour][at.silence]+until.Sub(t), until
		}
		return at
	}
	// What came before the first arrival is unknown, so it only starts the clock.
	opened := jobs[0]
	for i, job := range jobs[1:] {
		if at := watch(jobs[i], job); job.Sub(opened) >= together {
			a.past, opened = append(a.past, arrival{at, 1}), job
		} else if len(a.past) > 0 {
			a.past[len(a.past)-1].jobs++
		}
	}
	if len(a.past) < minArrivals {
		return nil
	}
	watch(jobs[len(jobs)-1], now)
	for _, past := range a.past {
		a.needed = append(a.needed, make([]float64, max(past.jobs-len(a.needed), 0))...)
		for k := range past.jobs {
			a.needed[k] += 1 / float64(len(a.past))
		}
	}
	a.fit(&watched, float64(len(a.past))/now.Sub(jobs[0]).Hours())
	return a
}

// fit sets each factor in turn so that it expects as many arrivals as came: iterative proportional fitting.
func (a *arrivals) fit(watched *[hoursInWeek][len(silences) + 1]time.Duration, mean float64) {
	each := func(visit func(at moment, rate *float64)) {
		for hour := range a.perHour {
			for silence := range a.perHour[hour] {
				visit(moment{hour, silence}, &a.perHour[hour][silence])
			}
		}
	}
	each(func(_ moment, rate *float64) { *rate = mean })
	var values [len(factors)][hoursInWeek]float64
	for range fitRounds {
		for i, factor := range factors {
			var came, expected, change [hoursInWeek]float64
			for _, past := range a.past {
				came[factor.class(past.moment)]++
			}
			each(func(at moment, rate *float64) {
				expected[factor.class(at)] += *rate * float64(watched[at.hour][at.silence]) / float64(time.Hour)
			})
			for class := range change {
				before := cmp.Or(values[i][class], 1)
				values[i][class] = (came[class] + factor.prior) / (expected[class]/before + factor.prior)
				change[class] = values[i][class] / before
			}
			each(func(at moment, rate *float64) { *rate *= change[factor.class(at)] })
		}
	}
}

// worth counts the runners that would each get at least bar jobs an hour.
func (a *arrivals) worth(at moment, bar float64, most int) int {
	rate := a.perHour[at.hour][at.silence]
	return sort.Search(min(len(a.needed), most), func(k int) bool { return rate*a.needed[k] < bar })
}

// runners says how many to keep waiting. It spends idle time where it serves most, and only as much as it would have
// taken to serve as many past jobs at once as warm runners would have by waiting at all times.
func (a *arrivals) runners(at moment, warm, most int) int {
	key := [2]int{warm, most}
	if _, known := a.bars[key]; !known {
		served := func(waiting func(moment) int) (jobs float64) {
			for _, past := range a.past {
				jobs += float64(min(past.jobs, waiting(past.moment)))
			}
			return jobs
		}
		goal := servedPart * served(func(moment) int { return min(warm, most) })
		// The bars that are tried lie 2 % apart, from 100 jobs an hour down.
		const steps = 1024
		bar := func(step int) float64 { return 100 * math.Pow(0.98, float64(step)) }
		a.bars[key] = bar(sort.Search(steps, func(step int) bool {
			tried := bar(step)
			return served(func(at moment) int { return a.worth(at, tried, most) }) >= goal
		}))
	}
	return a.worth(at, a.bars[key], most)
}
