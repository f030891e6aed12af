package forecast

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

const repo = "lab/app"

var (
	cpu  = Pool{Name: "cpu", Repository: repo, Labels: []string{"cpu"}, Warm: 1}
	gpu  = Pool{Name: "gpu", Repository: repo, Labels: []string{"gpu"}, Warm: 1}
	both = []Pool{cpu, gpu}
)

// at gives a time of the day on which every story plays.
func at(clock string) time.Time {
	t, err := time.Parse(time.DateTime, "2026-03-20 "+clock)
	if err != nil {
		panic(err)
	}
	return t
}

func job(run int64, attempt int, id int64, when time.Time) Job {
	return Job{Repository: repo, Labels: cpu.Labels, Workflow: "CI", Run: run, Attempt: attempt, ID: id, At: when}
}

// taken is a job as first noticed on a runner.
func taken(run, id int64, when time.Time) Job {
	return Job{Repository: repo, Labels: cpu.Labels, Run: run, ID: id, At: when}
}

// pastRuns start in one night, so that they make no hour usual. Spans are in seconds.
func pastRuns(counts, spans []int) (history []Job) {
	start := at("03:00:00").AddDate(0, 0, -1)
	for i, count := range counts {
		history = append(history, job(int64(-i-1), 1, 0, start))
		for range count - 1 {
			history = append(history, job(int64(-i-1), 1, 0, start.Add(time.Duration(spans[i])*time.Second)))
		}
	}
	return history
}

func fourIn200s() []Job { return pastRuns([]int{4, 4, 4}, []int{200, 200, 200}) }

func learned(pools []Pool, history []Job) *Model {
	m := &Model{}
	m.Learn(pools, history, at("08:00:00"))
	return m
}

func wantTarget(t *testing.T, m *Model, pool Pool, now time.Time, runners int) {
	t.Helper()
	if got := m.Target(pool, now); got.Runners != runners {
		t.Errorf("%s at %s: the target is %d (%s), want %d", pool.Name, now, got.Runners, got.Reason, runners)
	}
}

func wantBurst(t *testing.T, m *Model, pool string, want Burst) {
	t.Helper()
	if got, known := m.Burst(repo, "CI", pool); got != want || known != (want != Burst{}) {
		t.Errorf("the burst in %s is %+v (known: %t), want %+v", pool, got, known, want)
	}
}

func TestBurstIsTheLowerMedianAndTheNinetiethPercentile(t *testing.T) {
	wantBurst(t, learned(both, pastRuns([]int{9, 2, 6, 4}, []int{10, 200, 30, 20})), "cpu", Burst{4, 200 * time.Second})
	for n, index := range map[int]int{3: 2, 9: 8, 10: 8, 11: 9, 20: 17} {
		spans := make([]int, n)
		for i := range spans {
			spans[i] = i
		}
		wantBurst(t, learned(both, pastRuns(slices.Repeat([]int{2}, n), spans)), "cpu",
			Burst{2, time.Duration(index) * time.Second})
	}
}

func TestBurstTakesThreeAttemptsAndReRunsCount(t *testing.T) {
	history := []Job{job(1, 1, 0, at("01:00:00")), job(1, 2, 0, at("02:00:00"))}
	wantBurst(t, learned(both, history), "cpu", Burst{})
	wantBurst(t, learned(both, append(history, job(1, 3, 0, at("03:00:00")))), "cpu", Burst{Jobs: 1})
}

func TestSpanStartsAtTheFirstNamedJobInAnyPoolThatExists(t *testing.T) {
	var history []Job
	for run := range int64(3) {
		first, last, hosted, unnamed := job(run, 1, 0, at("01:10:00")), job(run, 1, 0, at("01:10:10")),
			job(run, 1, 0, at("00:30:00")), taken(run, 0, at("00:40:00"))
		first.Labels, last.Labels, hosted.Labels = gpu.Labels, gpu.Labels, []string{"ubuntu-latest"}
		history = append(history, last, first, hosted, unnamed, job(run, 1, 0, at("01:00:00")))
	}
	m := learned(both, history)
	wantBurst(t, m, "gpu", Burst{2, 610 * time.Second})
	wantBurst(t, m, "cpu", Burst{Jobs: 1})

	m.See(job(7, 1, 1, at("12:00:00")))
	wantTarget(t, m, gpu, at("12:15:09"), 1+2) // Though it has no job in this pool yet.
	wantTarget(t, m, gpu, at("12:15:10"), 1)

	m.Learn([]Pool{gpu}, history, at("13:00:00"))
	wantBurst(t, m, "gpu", Burst{2, 10 * time.Second})
	wantBurst(t, m, "cpu", Burst{})
}

func TestHistoryIsFourteenDaysWithItsBoundaryAndNoFuture(t *testing.T) {
	m, history := &Model{}, pastRuns([]int{1, 1, 1}, nil)
	for age, want := range map[time.Duration]Burst{
		0: {Jobs: 1}, 14 * 24 * time.Hour: {Jobs: 1}, 14*24*time.Hour + time.Millisecond: {}, -time.Millisecond: {},
	} {
		m.Learn(both, history, history[0].At.Add(age))
		wantBurst(t, m, "cpu", want)
	}
}

func TestUsualHourTakesThreeDatesInUTC(t *testing.T) {
	east := time.FixedZone("east", 5*3600+1800)
	var history []Job
	for _, daysAgo := range []int{1, 1, 1, 6} {
		history = append(history, Job{Repository: repo, At: at("14:59:59").AddDate(0, 0, -daysAgo).In(east)})
	}
	wantTarget(t, learned(both, history), cpu, at("14:00:00"), 0)
	m := learned(both, append(history, Job{Repository: "Lab/App", At: at("14:00:00").AddDate(0, 0, -9)}))
	for clock, want := range map[string]int{"13:59:59": 0, "14:00:00": 1, "14:59:59": 1, "15:00:00": 0} {
		wantTarget(t, m, cpu, at(clock).In(east), want)
	}
	m.Learn(both, history, at("09:00:00"))
	wantTarget(t, m, cpu, at("14:00:00"), 0)
}

func TestAnyJobMakesTheWholeRepositoryActiveForAnHour(t *testing.T) {
	m := learned(both, fourIn200s())
	m.See(Job{Repository: repo, Workflow: "CI", Labels: []string{"ubuntu-latest"}, At: at("12:00:00")})
	wantTarget(t, m, cpu, at("12:00:00"), 1)
	m.See(taken(1, 1, at("11:00:00")))
	m.Learn(both, nil, at("12:30:00"))
	wantTarget(t, m, gpu, at("12:59:59.999"), 1)
	wantTarget(t, m, gpu, at("13:00:00"), 0)
	wantTarget(t, learned(both, []Job{{Repository: repo, At: at("07:30:00")}}), gpu, at("08:29:59"), 1)
}

func TestTargetFollowsARun(t *testing.T) {
	m := learned(both, fourIn200s())
	want := func(now string, runners int, until, reason string) {
		t.Helper()
		if got := m.Target(cpu, at(now)); got.Runners != runners || !got.Until.Equal(at(until)) || got.Reason != reason {
			t.Errorf("at %s: got %+v, want %d until %s: %s", now, got, runners, until, reason)
		}
	}
	m.See(job(1, 1, 1, at("12:00:00")))
	m.See(job(1, 1, 1, at("12:00:00")))
	want("12:00:00", 4, "12:08:20", "1 while active, and 3 more that a run of CI is expected to bring")
	m.See(job(1, 1, 2, at("12:01:00")))
	m.See(job(1, 1, 3, at("12:02:00")))
	want("12:08:19.999", 2, "12:08:20", "1 while active, and 1 more that a run of CI is expected to bring")
	want("12:08:20", 1, "13:00:00", "1 while active")
	want("13:01:59", 1, "13:02:00", "1 while active")
	want("13:02:00", 0, "14:00:00", "none: no job in the last hour, and few at this hour on other days")
}

func TestRunsAddUpAndNoneGoesBelowZero(t *testing.T) {
	m, now := learned(both, fourIn200s()), at("12:00:00")
	for id := range int64(6) {
		m.See(job(1, 1, id, now))
	}
	m.See(job(2, 1, 10, now))
	m.See(job(3, 1, 11, now))
	if got := m.Target(cpu, now); got.Reason != "1 while active, and 6 more that 2 runs are expected to bring" {
		t.Errorf("got %+v", got)
	}
	cold, plain := cpu, cpu
	cold.Warm, plain.NoForecast = 0, true
	wantTarget(t, m, cold, now, 0)
	wantTarget(t, m, plain, now, 1)
}

func TestLongRunOutlastsActivityButNotADay(t *testing.T) {
	m := learned(both, pastRuns([]int{2, 2, 2}, []int{90_000, 90_000, 90_000}))
	m.See(job(1, 1, 1, at("12:00:00")))
	if got := m.Target(cpu, at("14:00:00")); got.Runners != 1 || got.Reason != "1 that a run of CI is expected to bring" {
		t.Errorf("got %+v", got)
	}
	wantTarget(t, m, cpu, at("12:00:00").Add(ForgetAfter), 0)
}

func TestAttemptStartsAtTheEarliestTimeSeen(t *testing.T) {
	m := learned(both, fourIn200s())
	m.See(taken(1, 1, at("12:01:00")))
	m.See(job(1, 1, 1, at("12:00:00")))
	wantTarget(t, m, cpu, at("12:08:19"), 4)
	wantTarget(t, m, cpu, at("12:08:20"), 1)
}

func TestLateNameFillsOnlyUnnamedAttemptsOfItsRun(t *testing.T) {
	m, now := learned(both, fourIn200s()), at("12:00:00")
	second := taken(1, 2, now)
	second.Attempt = 2
	m.See(taken(1, 1, now))
	m.See(second)
	m.See(taken(2, 3, now))
	wantTarget(t, m, cpu, now, 1)
	m.Name(repo, 1, "CI")
	m.Name(repo, 1, "Docs")
	wantTarget(t, m, cpu, now, 1+3+3)
}

func TestAttemptIsKeptForADay(t *testing.T) {
	for age, want := range map[time.Duration]int{24*time.Hour - time.Millisecond: 1, 24 * time.Hour: 4} {
		m, now := learned(both, fourIn200s()), at("12:00:00").Add(age)
		m.See(job(1, 1, 1, at("12:00:00")))
		m.Expire(now)
		m.See(job(1, 1, 1, now))
		wantTarget(t, m, cpu, now, want)
	}
}

func TestReRunIsCorrected(t *testing.T) {
	for name, correct := range map[string]func(*Model, Job){"Correct": (*Model).Correct, "See": (*Model).See} {
		t.Run(name+" beside the first attempt", func(t *testing.T) {
			m := learned(both, fourIn200s())
			m.See(job(1, 1, 'a', at("09:00:00")))
			m.See(job(1, 1, 'b', at("09:00:00")))
			m.See(taken(1, 'c', at("10:00:00")))
			wantTarget(t, m, cpu, at("10:00:00"), 1)
			news := taken(1, 'c', at("10:00:05"))
			news.Attempt = 2
			correct(m, news)
			wantTarget(t, m, cpu, at("10:08:24"), 1+3)
			wantTarget(t, m, cpu, at("10:08:25"), 1)

			m.See(taken(1, 'a', at("10:01:00"))) // It stays where it is,
			m.See(taken(1, 'd', at("10:01:00"))) // and this one joins the highest attempt.
			wantTarget(t, m, cpu, at("10:01:00"), 1+2)
		})
		t.Run(name+" in an untracked run", func(t *testing.T) {
			m := learned(both, fourIn200s())
			m.See(taken(1, 'c', at("10:00:00")))
			correct(m, job(1, 2, 'c', at("10:00:05")))
			wantTarget(t, m, cpu, at("10:08:19"), 1+3) // Attempt 1 would add 4 if it were left.
			wantTarget(t, m, cpu, at("10:08:20"), 1)
		})
	}
}

func TestCorrectionLeavesAForgottenRunForgotten(t *testing.T) {
	m := learned(both, fourIn200s())
	m.Correct(job(1, 2, 1, at("12:00:00")))
	wantTarget(t, m, cpu, at("12:00:00"), 0)
}

func TestCorrectionToTheSameAttemptChangesNothing(t *testing.T) {
	m := learned(both, fourIn200s())
	m.See(job(1, 1, 1, at("12:00:00")))
	m.Correct(job(1, 1, 1, at("11:00:00")))
	m.Correct(job(1, 2, 2, at("12:00:00")))
	wantTarget(t, m, cpu, at("12:08:19"), 1+3)
}

func TestCorrectedJobKeepsTheGivenTimeIfThatIsEarlier(t *testing.T) {
	m := learned(both, fourIn200s())
	m.See(taken(1, 'c', at("10:00:00")))
	m.Correct(job(1, 2, 'c', at("09:59:00")))
	wantTarget(t, m, cpu, at("10:07:19.999"), 1+3)
	wantTarget(t, m, cpu, at("10:07:20"), 1)
}

func TestRunWithoutAForecastAddsNothingUntilThereIsOne(t *testing.T) {
	m, now := learned(both, pastRuns([]int{4, 4}, []int{200, 200})), at("12:00:00")
	m.See(job(1, 1, 1, now))
	wantTarget(t, m, cpu, now, 1)
	m.Learn(both, fourIn200s(), now)
	wantTarget(t, m, cpu, now, 1+3)
	wantTarget(t, m, gpu, now, 1)
}

func TestUsualHourOutlastsTheHourAfterAJobUntilItsOldestDayLeaves(t *testing.T) {
	var history []Job
	for _, daysAgo := range []int{14, 2, 1} {
		history = append(history, Job{Repository: repo, At: at("13:30:00").AddDate(0, 0, -daysAgo)})
	}
	m := learned(both, history)
	m.See(job(1, 1, 1, at("12:00:00")))
	wantTarget(t, m, cpu, at("13:00:00"), 1)
	for clock, want := range map[string]int{"13:30:00": 1, "13:30:00.001": 0} {
		m.Learn(both, history, at(clock))
		wantTarget(t, m, cpu, at(clock), want)
	}
}

func TestOrganisationsPoolSumsItsRepositories(t *testing.T) {
	org := Pool{Name: "org", Repository: "LAB", Labels: cpu.Labels, Warm: 2}
	in := func(repository string, jobs ...Job) []Job {
		for i := range jobs {
			jobs[i].Repository = repository
		}
		return jobs
	}
	m, now := learned([]Pool{org}, append(fourIn200s(), in("lab/docs", pastRuns([]int{2, 2, 2}, []int{9, 9, 9})...)...)),
		at("12:00:00")
	for _, step := range []struct {
		repository string
		want       int
	}{{"laboratory/app", 0}, {"lab/new", 2}, {"lab/docs", 2 + 1}, {repo, 2 + 1 + 3}} {
		m.See(in(step.repository, job(1, 1, 1, now))[0])
		wantTarget(t, m, org, now, step.want)
	}
}

func TestFloodIsBoundedAndPasses(t *testing.T) {
	m, now := learned(both, nil), at("12:00:00")
	for i := range int64(maxLiveJobs + 10) {
		m.See(job(i/100, 1, i, now))
	}
	for i := range maxRepositories + 10 {
		m.See(Job{Repository: fmt.Sprint("other/", i), At: now})
	}
	if m.liveJobs != maxLiveJobs || len(m.repositories) != maxRepositories {
		t.Errorf("it holds %d jobs and %d repositories", m.liveJobs, len(m.repositories))
	}
	if m.Expire(now.Add(ForgetAfter)); m.liveJobs != 0 || len(m.repositories) != 0 {
		t.Errorf("a day later it holds %d jobs and %d repositories", m.liveJobs, len(m.repositories))
	}
}
