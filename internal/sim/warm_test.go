package sim

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

const ciHeader = "repository,run_id,run_created\n"

func replayWarm(t *testing.T, csv string, coldStart time.Duration, warm int) WarmResult {
	t.Helper()
	history, err := ReadCIHistory(file(t, gzipped([]byte(csv))))
	if err != nil {
		t.Fatal(err)
	}
	result, err := Warm(t.Context(), history, coldStart, warm)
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
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestWarmLearnsABurstOnlyFromRunsThatHavePassed(t *testing.T) {
	// In the first three runs, the first job and two of the later ones wait. From the fourth on, only the first does.
	for runs, waited := range map[int]float64{3: 9, 4: 10, 10: 16} {
		if got, want := replayWarm(t, stagedRuns(runs), time.Minute, 1).Forecast.MeanWaitS, waited*60/float64(4*runs); got != want {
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
	got := replayWarm(t, "repository,run_id,run_created,labels\na/b,1,0,x|gpu\nA/B,1,0,\"GPU, x\"\na/b,1,0,x\nc/d,2,0,x\n", time.Minute, 1)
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

func TestWarmStopsWhenCancelled(t *testing.T) {
	history, err := ReadCIHistory(file(t, []byte(stagedRuns(1))))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Warm(ctx, history, time.Minute, 1); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestBadCIHistory(t *testing.T) {
	crowd := ciHeader
	for i := range maxCIPools + 1 {
		crowd += fmt.Sprintf("a/%d,1,0\n", i)
	}
	for csv, want := range map[string]string{
		"repository,run_id\na/b,1\n":             `:1: there is no column "run_created"`,
		ciHeader:                                 "has no job that ran",
		ciHeader + ",1,0\n":                      `:2: column "repository": it is empty`,
		ciHeader + "a/b,x,0\n":                   `:2: column "run_id": "x" is not a number`,
		ciHeader + "a/b,1,1757006747000\n":       `:2: column "run_created"`,
		ciHeader + "a/b,1,0\na/b,2,1757006747\n": "from 1970-01-01 to 2025-09-04",
		crowd:                                    "500 pools",
	} {
		if _, err := ReadCIHistory(file(t, []byte(csv))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", csv, err, want)
		}
	}
}
