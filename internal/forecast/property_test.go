package forecast

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func secondsAfter(t *rapid.T, from time.Time, most int) time.Time {
	return from.Add(time.Duration(rapid.IntRange(0, most).Draw(t, "seconds")) * time.Second)
}

// anyJobs are of few runs and close in time, so that they share attempts and make bursts.
func anyJobs(t *rapid.T, from time.Time) []Job {
	jobs := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Job {
		j := job(rapid.Int64Range(1, 3).Draw(t, "run"), rapid.IntRange(1, 2).Draw(t, "attempt"), 0,
			secondsAfter(t, from, 900))
		j.Labels = rapid.SampledFrom([][]string{cpu.Labels, gpu.Labels, {"hosted"}}).Draw(t, "labels")
		return j
	}), 1, 40).Draw(t, "jobs")
	for i := range jobs {
		jobs[i].ID = int64(i + 1)
	}
	return jobs
}

func TestOrderAndRepeatsChangeNoTarget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		history, news := anyJobs(t, at("07:00:00")), anyJobs(t, at("12:00:00"))
		tidy, messy := learned(both, history), learned([]Pool{gpu, cpu}, rapid.Permutation(history).Draw(t, "history"))
		for _, j := range news {
			tidy.See(j)
		}
		for _, j := range rapid.Permutation(slices.Repeat(news, 2)).Draw(t, "news") {
			messy.See(j)
		}
		now := secondsAfter(t, at("12:15:00"), 900)
		for _, pool := range both {
			if got, want := messy.Target(pool, now), tidy.Target(pool, now); got != want {
				t.Fatalf("%s: got %+v, want %+v", pool.Name, got, want)
			}
		}
	})
}

// The service and the simulator both sleep until then.
func TestTargetHoldsUntilItSays(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		history := fourIn200s()
		for day := range 3 {
			history = append(history, Job{Repository: repo, At: at("14:00:00").AddDate(0, 0, -day-1)})
		}
		m := learned(both, history)
		for _, j := range anyJobs(t, at("12:00:00")) {
			m.See(j)
		}
		for now := at("12:15:00"); now.Before(at("16:00:00")); {
			target := m.Target(cpu, now)
			if last := m.Target(cpu, target.Until.Add(-time.Millisecond)); !target.Until.After(now) || last != target {
				t.Fatalf("it is %+v at %s, but %+v just before that ends", target, now, last)
			}
			now = target.Until
		}
	})
}

func TestEveryJobEndsUpUnderItsTrueAttemptAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, jobs, want := learned(both, nil), anyJobs(t, at("12:00:00")), map[string]bool{}
		var news []Job
		for _, j := range jobs {
			j.Labels = cpu.Labels
			news, want[fmt.Sprint(j.Run, j.Attempt, j.ID)] = append(news, j, taken(j.Run, j.ID, j.At)), true
		}
		for _, j := range rapid.Permutation(news).Draw(t, "news") {
			m.See(j)
		}
		got := map[string]bool{}
		for id, attempts := range m.repositories[repo].runs {
			for number, a := range attempts {
				if len(a.pools) == 0 || a.workflow != "CI" {
					t.Fatalf("attempt %d of run %d is %+v", number, id, a)
				}
				for job := range a.pools {
					got[fmt.Sprint(id, number, job)] = true
				}
			}
		}
		if !maps.Equal(got, want) || m.liveJobs != len(jobs) {
			t.Fatalf("it counts %d jobs and holds %v, want %v", m.liveJobs, got, want)
		}
	})
}

func TestDecisionIsSafeAndSettles(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		now, count := at("12:00:00"), rapid.IntRange(0, 6)
		d := Demand{
			Queued: count.Draw(t, "queued"), Target: count.Draw(t, "target"), Max: rapid.IntRange(0, 16).Draw(t, "max"),
			Held: rapid.Bool().Draw(t, "held"),
		}
		for i, state := range rapid.SliceOfN(rapid.SampledFrom([]State{WaitingForRoom, Starting, Idle, Busy}), 0,
			10).Draw(t, "states") {
			d.Runners = append(d.Runners,
				Runner{fmt.Sprint(i), state, now.Add(-time.Duration(count.Draw(t, "idle")) * 100 * time.Second)})
		}
		got, shuffled := Decide(d, now), d
		if shuffled.Runners = rapid.Permutation(d.Runners).Draw(t, "runners"); !reflect.DeepEqual(got,
			Decide(shuffled, now)) {
			t.Fatalf("%+v depends on the order of the runners", got)
		}

		after, free := d, got.Start
		after.Runners = nil
		for _, r := range d.Runners {
			if !slices.Contains(got.Stop, r.Name) {
				if after.Runners = append(after.Runners, r); r.State != Busy {
					free++
				}
			} else if r.State == Busy || slices.Contains(got.Wanted, r.Name) ||
				r.State == Idle && now.Sub(r.IdleSince) < IdleTimeout {
				t.Fatalf("%+v stops %+v", got, r)
			}
		}
		for i := range got.Start {
			after.Runners = append(after.Runners, Runner{Name: fmt.Sprint("new", i)})
		}
		if got.Start > 0 && (d.Held || len(after.Runners) > d.Max || free > d.Queued+d.Target) {
			t.Fatalf("%+v starts too many", got)
		}
		if !d.Held && free < d.Queued+d.Target && len(after.Runners) < d.Max {
			t.Fatalf("%+v leaves too few", got)
		}
		if again := Decide(after, now); again.Start > 0 || len(again.Stop) > 0 {
			t.Fatalf("%+v is followed by %+v", got, again)
		}
	})
}
