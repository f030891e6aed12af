package forecast

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// Target is how many runners a pool should keep waiting, beyond those for jobs already queued.
type Target struct {
	Runners   int
	Active    bool      // A repository of the pool had a job within the hour, or usually has one at this hour.
	Remaining int       // The jobs that runs in progress are still expected to bring.
	Reason    string    // In plain words, starting with a number or "none".
	Until     time.Time // Unless the model is told more, nothing above changes before then.
}

// Target gives a pool's target. Its Warm may differ from what Learn was given, as when it varies by the hour.
func (m *Model) Target(pool Pool, now time.Time) Target {
	t := Target{Until: now.Truncate(time.Hour).Add(time.Hour)}
	var from expectation
	for name, r := range m.repositories {
		if !pool.Covers(name) {
			continue
		}
		recent := t.lasts(r.latest.Add(ActiveFor), now)
		t.Active = t.Active || recent || r.usual[now.UTC().Hour()]
		if !pool.NoForecast {
			m.expect(&t, &from, name, pool.Name, now)
		}
	}
	if a := m.arrivals[pool.Name]; a != nil && pool.Warm > 0 && !pool.Exact && !pool.NoForecast {
		at, until := momentAt(now, m.lastJobs[pool.Name])
		t.lasts(until, now)
		standing := a.runners(at, pool.Warm, cmp.Or(pool.Max, math.MaxInt))
		// The rate already allows for the later jobs of a run, so the two do not add up.
		if t.Runners, t.Reason = standing, rateReason(standing, a.perHour[at.hour][at.silence]); t.Remaining > standing {
			t.Runners, t.Reason = t.Remaining, fmt.Sprintf("%d that %s", t.Remaining, from)
		}
		return t
	}
	if pool.Warm > 0 {
		if t.Runners = t.Remaining; t.Active {
			t.Runners += pool.Warm
		}
	}
	t.Reason = t.reason(pool.Warm, from)
	return t
}

// expectation says where the remaining jobs come from. The workflow is only of use if there is one run.
type expectation struct {
	runs     int
	workflow string
}

func (m *Model) expect(t *Target, from *expectation, repository, pool string, now time.Time) {
	for _, attempts := range m.repositories[repository].runs {
		for _, a := range attempts {
			burst, known := m.bursts[burstKey{repository, a.workflow, pool}]
			if !known || !t.lasts(a.start.Add(min(burst.Span+IdleTimeout, ForgetAfter)), now) {
				continue
			}
			if left := burst.Jobs - a.jobsIn(pool); left > 0 {
				t.Remaining += left
				*from = expectation{from.runs + 1, a.workflow}
			}
		}
	}
}

// lasts reports whether end is still to come, and if so keeps Until from passing it.
func (t *Target) lasts(end, now time.Time) bool {
	if now.Before(end) && end.Before(t.Until) {
		t.Until = end
	}
	return now.Before(end)
}

func (t *Target) reason(warm int, from expectation) string {
	switch {
	case warm <= 0:
		return "none, since warm is 0"
	case t.Runners == 0:
		return "none: no job in the last hour, and few at this hour on other days"
	case t.Remaining == 0:
		return fmt.Sprintf("%d while active", warm)
	}
	if t.Active {
		return fmt.Sprintf("%d while active, and %d more that %s", warm, t.Remaining, from)
	}
	return fmt.Sprintf("%d that %s", t.Remaining, from)
}

func rateReason(standing int, perHour float64) string {
	pace := fmt.Sprintf("at times like this jobs come every %.0f min", 60/perHour)
	if perHour < 0.5 {
		pace = fmt.Sprintf("at times like this jobs come every %.0f h", 1/perHour)
	}
	if standing == 0 {
		return "none: " + pace + ", and runners are kept for likelier times"
	}
	return fmt.Sprintf("%d, since %s", standing, pace)
}

func (e expectation) String() string {
	if e.runs == 1 {
		return fmt.Sprintf("a run of %.80s is expected to bring", e.workflow)
	}
	return fmt.Sprintf("%d runs are expected to bring", e.runs)
}
