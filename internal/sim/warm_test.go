package sim

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sublet/sublet/internal/forecast"
)

const ciHeader = "repository,run_id,run_created\n"

func replayWarm(t *testing.T, csv string, coldStart time.Duration, warm int) WarmResult {
	t.Helper()
	history, err := ReadCIHistory(file(t, gzipped([]byte(csv))), CIArrival)
	if err != nil {
		t.Fatal(err)
	}
	result, err := Warm(t.Context(), history, WarmConfig{ColdStart: coldStart, Warm: warm})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// stagedRuns come two hours apart. Each has one job, and three more 100 s later.
func stagedRuns(n int) string {
	csv := ciHeader
	for run := range n {
		csv += fmt.Sprintf("a/b,%d,%d\n", run, run*7200) + strings.Repeat(fmt.Sprintf("a/b,%d,%d\n", run, run*7200+100), 3)
	}
	return csv
}

func TestWarmOnThreeJobs(t *testing.T) {
	got := replayWarm(t, ciHeader+"a/b,2,36000\na/b,1,0\na/b,1,0\n", time.Minute, 1)
	want := WarmResult{
		Jobs: 3, Pools: 1, Hours: 10.033,
		None: WarmOutcome{MeanWaitS: 60},
		// Only the second job of run 1 waits. A runner stands idle from 60 s until run 2.
		Fixed: WarmOutcome{MeanWaitS: 20, NoWait: 0.667, IdleRunnerHours: 9.983},
		// Both runs come unannounced. A runner stands idle for the hour after the first is taken.
		Forecast: WarmOutcome{MeanWaitS: 60, IdleRunnerHours: 1},
	}
	if first := got.Curve.Forecast[0]; first != (WarmPoint{1, want.Forecast}) || got.Curve.Fixed[1].MeanWaitS != 0 {
		t.Errorf("the curve is %+v", got.Curve)
	}
	if got.Curve = (WarmCurve{}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// Pushes of ten jobs come on weekdays from 9 to 17, and now and then at night.
func TestTheForecastWaitsNoLongerThanAFixedPoolOnHalfItsIdleHours(t *testing.T) {
	csv, random := ciHeader, stream(1, 0)
	for minute := range 21 * 24 * 60 {
		at, perHour := time.Unix(int64(minute)*60, 0).UTC(), 0.02
		if at.Weekday()%6 != 0 && at.Hour() >= 9 && at.Hour() < 17 {
			perHour = 1.5
		}
		if random.Float64() < perHour/60 {
			csv += strings.Repeat(fmt.Sprintf("a/b,%d,%d\n", minute, at.Unix()), 10)
		}
	}
	history, err := ReadCIHistory(file(t, []byte(csv)), CIArrival)
	if err != nil {
		t.Fatal(err)
	}
	result, err := Warm(t.Context(), history, WarmConfig{ColdStart: time.Minute, Warm: 8, Skip: 14 * 24 * time.Hour})
	if err != nil {
		t.Fatal(err)
	}
	fixed, ok := result.FixedIdleAt(result.Forecast.MeanWaitS)
	if !ok || result.Forecast.IdleRunnerHours > fixed/2 || result.Forecast.MeanWaitS > result.None.MeanWaitS/2 ||
		result.Hours > 7*24 || result.Fixed.IdleRunnerHours > 8*result.Hours {
		t.Errorf("at that wait a fixed pool is idle for %g hours: %+v", fixed, result)
	}
}

func TestWarmLearnsABurstOnlyFromRunsThatHavePassed(t *testing.T) {
	// In the first three runs, the first job and two of the later ones wait. From the fourth on, only the first does.
	for runs, waited := range map[int]float64{3: 9, 4: 10, 10: 16} {
		if got, want := replayWarm(t, stagedRuns(runs), time.Minute, 1).Forecast.MeanWaitS,
			waited*60/float64(4*runs); got != want {
			t.Errorf("%d runs: the mean wait is %v s, want %v", runs, got, want)
		}
	}
}

func TestWarmIsReadyAtAUsualHourFromTheFourthDay(t *testing.T) {
	csv := ciHeader
	for day := range 5 {
		csv += fmt.Sprintf("a/b,%d,%d\n", day, day*86400+9*3600+1800)
	}
	if got := replayWarm(t, csv, time.Minute, 1).Forecast; got.NoWait != 0.4 {
		t.Errorf("got %+v, want two of five jobs without a wait", got)
	}
}

func TestWarmAtZero(t *testing.T) {
	if got := replayWarm(t, stagedRuns(5), time.Minute, 0); got.Fixed != got.None || got.Forecast != got.None {
		t.Errorf("with warm 0 the three differ: %+v", got)
	}
	if got := replayWarm(t, stagedRuns(5), 0, 1); got.None != (WarmOutcome{NoWait: 1}) || got.Forecast.MeanWaitS != 0 {
		t.Errorf("with no cold start: %+v", got)
	}
}

func TestWarmKeepsPoolsAndWorkflowsApart(t *testing.T) {
	got := replayWarm(t, "repository,run_id,run_created,labels\na/b,1,0,x|gpu\nA/B,1,0,\"GPU, x\"\na/b,1,0,x\nc/d,2,0,x\n",
		time.Minute, 1)
	if got.Pools != 3 || got.Fixed.NoWait != 0.75 {
		t.Errorf("got %+v, want three pools with a runner each", got)
	}
	// No workflow runs three times, so no burst is learned.
	csv := "workflow," + ciHeader
	for i, row := range strings.Fields(stagedRuns(4))[1:] {
		csv += fmt.Sprintf("w%d,%s\n", i/8, row)
	}
	if got := replayWarm(t, csv, time.Minute, 1).Forecast; got.MeanWaitS != 45 {
		t.Errorf("got %+v, want three jobs in four to wait", got)
	}
}

func TestWarmTakesAReRunForARunOfItsOwn(t *testing.T) {
	csv := "run_attempt," + ciHeader
	for i, row := range strings.Fields(stagedRuns(4))[1:] {
		csv += fmt.Sprintf("%d,a/b,7,%s\n", i/4+1, strings.Split(row, ",")[2])
	}
	got, want := replayWarm(t, csv, time.Minute, 1), replayWarm(t, stagedRuns(4), time.Minute, 1)
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestCIHistoryReadsAlikeHoweverItIsSaved(t *testing.T) {
	want := replayWarm(t, ciHeader+"a/b,1,1800000000\na/b,1,1800000000\na/b,2,1800036000\n", time.Minute, 1)
	for _, csv := range []string{
		"\ufeffRepository;Run ID;Run created\r\na/b;1;1800000000\r\n;;\r\na/b;1.0;1800000000.0\r\na/b;2;1800036000\r\n",
		ciHeader + "a/b,1,2027-01-15T08:00:00Z\na/b,1,2027-01-15T10:00:00+02:00\na/b,2,2027-01-15 18:00:00\n",
	} {
		if got := replayWarm(t, csv, time.Minute, 1); !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %+v, want %+v", csv, got, want)
		}
	}
}

func TestCIHistoryLeavesOutRepeatsAndJobsThatNeverRan(t *testing.T) {
	got := replayWarm(t, "job_id,started,completed,"+ciHeader+"1,5,9,a/b,1,0\n2,5,9,a/b,1,0\n1,5,9,a/b,1,0\n"+
		"3,,,a/b,1,0\n4,5,5,a/b,1,0\n", time.Minute, 1)
	if got.Jobs != 2 || got.Repeats != 1 || got.Dropped != 2 {
		t.Errorf("got %+v, want two jobs, one repeat and two dropped", got)
	}
}

// Jobs that are still to come must not change how earlier ones fare.
func TestWarmDoesNotLookAhead(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		pool := forecast.Pool{Repository: "a/b"}
		var jobs []forecast.Job
		begin := time.Unix(0, 0)
		for run := range rapid.Int64Range(2, 12).Draw(rt, "runs") {
			for stage, n := range rapid.SliceOfN(rapid.IntRange(1, 4), 1, 3).Draw(rt, "stages") {
				for range n {
					at := begin.Add(time.Duration(run)*8*time.Hour + time.Duration(stage)*100*time.Second)
					jobs = append(jobs, forecast.Job{
						Repository: "a/b", Workflow: "CI", Run: run, Attempt: 1, ID: int64(len(jobs)), At: at,
					})
				}
			}
		}
		end := jobs[rapid.IntRange(0, len(jobs)-1).Draw(rt, "last")].At.Add(99 * time.Second)
		play := func(jobs []forecast.Job) (tally warmTally) {
			repository := &ciRepository{[]forecast.Pool{pool}, jobs}
			replay := repository.replay(1, time.Minute, &forecast.Model{}, &tally)
			if err := repository.play(t.Context(), []*warmReplay{replay}, begin, end); err != nil {
				rt.Fatal(err)
			}
			return tally
		}
		past := slices.DeleteFunc(slices.Clone(jobs), func(j forecast.Job) bool { return j.At.After(end) })
		if got, want := play(jobs), play(past); got != want {
			rt.Fatalf("with later jobs in the file it is %+v, and without %+v", got, want)
		}
	})
}

func TestWarmStopsWhenCancelled(t *testing.T) {
	history, err := ReadCIHistory(file(t, []byte(stagedRuns(1))), CIArrival)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Warm(ctx, history, WarmConfig{Warm: 1}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestBadCIHistory(t *testing.T) {
	crowd := ciHeader
	for i := range maxCIPools + 1 {
		crowd += fmt.Sprintf("a/%d,1,0\n", i)
	}
	for csv, want := range map[string]string{
		"repository,run_id\na/b,1\n":                 `:1: there is no column "run_created"`,
		ciHeader:                                     "has no job that ran",
		ciHeader + ",1,0\n":                          `:2: column "repository": it is empty`,
		ciHeader + "a/b,x,0\n":                       `:2: column "run_id": "x" is not a whole number`,
		ciHeader + "a/b,1.74718E+10,0\n":             `:2: column "run_id": "1.74718E+10" may have been rounded`,
		ciHeader + "a/b,12.000,0\n":                  `:2: column "run_id": "12.000" is not`,
		ciHeader + "a/b,1,1.75701E+09\n":             `:2: column "run_created": "1.75701E+09" may have been rounded`,
		ciHeader + "a/b,1,45904.72\n":                `:2: column "run_created": "45904.72" is not a time`,
		"\n" + ciHeader + "a/b,1,04/09/2025 17:25\n": `:3: column "run_created": "04/09/2025 17:25" is not a time`,
		ciHeader +
			"a/b,1,1757006747000\n": `:2: column "run_created": "1757006747000" in Unix seconds is after 2096`,
		ciHeader + "a/b,1,0\na/b,2,1757006747\n": "from 1970-01-01 to 2025-09-04",
		crowd:                                    "500 pools",
	} {
		if _, err := ReadCIHistory(file(t, []byte(csv)), CIArrival); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", csv, err, want)
		}
	}
}
