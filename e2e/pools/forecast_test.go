//go:build linux

package pools

import (
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/github"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// fourthRun returns how many of the fourth run's four second-stage jobs found a runner waiting.
func fourthRun(t *testing.T, forecast string) (l *lab, found int) {
	l = newLab(t, github.Options{Disorder: true})
	l.apply("ci", "warm: 1", "forecast: "+forecast)
	l.awaitCalm("ci", 0, 0)
	l.hub.Hook(l.webhook, hookSecret)
	for range 3 {
		l.awaitSuccess(l.hub.Run(repository, "CI", jobs(1), jobs(4)))
	}
	// Spare runners stay for five minutes, and would be found with or without a forecast.
	settled := l.await("ci", "to settle", func(p *pb.PoolView) bool {
		return p.GetJobs() == 15 && p.GetQueued() == 0 && p.GetTarget() == 1 && p.GetIdle() > 0 &&
			int(p.GetIdle()) == len(p.GetRunners())
	})
	l.hub.RemoveIdle()
	t.Logf("%d runners were left from the first three runs", settled.GetIdle())
	l.awaitCalm("ci", 1, 0)

	run := l.hub.Run(repository, "CI", held(1), jobs(4))
	l.awaitBegun(run, 1)
	l.awaitPolls("ci")
	l.await("ci", "to reach its target",
		func(p *pb.PoolView) bool { return p.GetBusy() == 1 && l.hub.Idle() >= int(p.GetTarget()) })
	if forecast == "true" {
		contains(t, l.Run("pools"), "1 while active, and 4 more that a run of CI is expected to bring")
	}
	l.hub.Release(run)
	l.awaitSuccess(run)
	for _, job := range l.hub.Jobs(run)[1:] {
		if job.FoundRunner {
			found++
		}
	}
	return l, found
}

func TestFourthRunFindsItsRunnersWaiting(t *testing.T) {
	l, found := fourthRun(t, "true")
	if found != 4 {
		t.Errorf("%d of 4 jobs found a runner", found)
	}
	pool := l.await("ci", "to count every job", func(p *pb.PoolView) bool { return p.GetJobs() == 20 })
	if pool.GetWarmJobs() < 5 || pool.GetWarmJobs() == 20 || pool.GetWarmShare() != float64(pool.GetWarmJobs())/20 ||
		pool.GetWebhookAt() == nil {
		t.Errorf("the first job found no runner and the last five did, but the pool is %v", pool)
	}
	l.deleteAll()
}

func TestFourthRunWaitsWithoutTheForecast(t *testing.T) {
	if _, found := fourthRun(t, "false"); found != 1 {
		t.Errorf("%d of 4 jobs found a runner, want only the one that warm keeps", found)
	}
}

func TestHistoryIsReadFromGitHubAndThenKept(t *testing.T) {
	l := newLab(t, github.Options{PageSize: 2})
	for day := range 3 {
		l.hub.RanAt(time.Now().Add(time.Duration(day-4)*24*time.Hour), repository, "CI", jobs(1), jobs(2))
	}
	l.apply("ci", "warm: 1", "max: 1")
	expectTwo := func() int64 {
		run := l.hub.Run(repository, "CI", held(1), jobs(2))
		l.await("ci", "to expect the second stage", func(p *pb.PoolView) bool { return p.GetTarget() == 3 })
		return run
	}
	run := expectTwo()
	l.hub.Release(run)
	l.awaitSuccess(run)
	l.await("ci", "to count its jobs", func(p *pb.PoolView) bool { return p.GetJobs() == 3 })
	if counts := l.hub.Counts(); counts.LaterPages == 0 || counts.NotModified == 0 {
		t.Errorf("it read no later page, or sent no ETag: %+v", counts)
	}

	if code := l.service.End(syscall.SIGTERM); code != 0 {
		t.Errorf("the service exited with %d", code)
	}
	l.hub.DeleteRuns()
	l.serve()
	l.await("ci", "to remember its jobs", func(p *pb.PoolView) bool { return p.GetJobs() == 3 })
	expectTwo()
}

func TestHoursReplaceWarm(t *testing.T) {
	l := newLab(t, github.Options{})
	l.hub.RanAt(time.Now().Add(-10*time.Minute), repository, "CI", jobs(1))
	l.apply("ci", "warm: 1", `hours: {"00:00-24:00": 2}`)
	if pool := l.awaitCalm("ci", 2, 0); pool.GetWarm() != 2 || pool.GetReason() != "2 while active (hours 00:00-24:00)" {
		t.Errorf("the pool is %v", pool)
	}
}
