package warmpool

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/services/warmpool/actions"
)

func TestAJobIsInTheFurthestStateSeenWhateverTheOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l, furthest := newLedger(), actions.Held
		for _, state := range rapid.SliceOf(rapid.IntRange(int(actions.Held), int(actions.Completed))).Draw(t, "states") {
			l.see(actions.Job{ID: 1, State: actions.State(state)}, time.Now())
			furthest = max(furthest, actions.State(state))
			j, open := l.all[1], furthest == actions.Queued || furthest == actions.InProgress
			if (j == nil) != (furthest == actions.Held) || j != nil && j.State != furthest || (l.open[1] != nil) != open {
				t.Fatalf("after state %d the job is %+v, and %d are open", furthest, j, len(l.open))
			}
		}
	})
}

func TestAJobThatGitHubNoLongerListsIsClosed(t *testing.T) {
	l, now := newLedger(), time.Now()
	for id, seen := range map[int64]time.Time{1: now.Add(-time.Hour), 2: now.Add(-time.Hour), 3: now} {
		l.see(actions.Job{ID: id, Run: 7, State: actions.Queued}, seen)
	}
	if l.closeMissing(7, []actions.Job{{ID: 2}}, now.Add(-apiLag)); l.open[1] != nil || len(l.open) != 2 {
		t.Errorf("open are %v, want the one listed and the one just heard of", l.open)
	}
}

func TestHistoryKeepsTheNewestThatFit(t *testing.T) {
	src, now := &source{jobs: newLedger()}, time.Now()
	src.jobs.see(actions.Job{
		ID: -1, State: actions.Completed, CreatedAt: now.Add(-forecast.HistorySpan - time.Minute),
	}, now)
	if record := src.record(); len(record.GetJobs()) > 0 {
		t.Errorf("a job of over 14 days is kept: %v", record)
	}
	for i := range int64(3 * maxJobs) {
		src.jobs.see(actions.Job{
			ID: i, Repository: "lab/code", Workflow: fmt.Sprint(i, strings.Repeat("w", 500)),
			State: actions.Queued + actions.State(min(i, 2)), CreatedAt: now.Add(-time.Duration(i+2) * time.Second),
		}, now)
	}
	record := src.record()
	if size := proto.Size(record); size > maxRecordBytes || size < maxRecordBytes*9/10 || len(src.jobs.all) != maxJobs {
		t.Errorf("the record has %d bytes, and memory %d jobs", size, len(src.jobs.all))
	}
	restored := &source{jobs: newLedger()}
	if restored.restore(record); len(restored.jobs.all) != len(record.GetJobs()) ||
		restored.jobs.all[0].Workflow != src.jobs.all[0].Workflow || len(restored.jobs.open) > 0 {
		t.Errorf("of %d jobs, %d are restored and %d are open",
			len(record.GetJobs()), len(restored.jobs.all), len(restored.jobs.open))
	}
}

func TestEachInterruptedJobIsRerunOnce(t *testing.T) {
	src := &source{}
	for _, c := range []struct {
		name, runner string
		attempt      int64
		want         int
	}{{"test", "a", 1, 1}, {"test", "a", 1, 1}, {"test", "b", 1, 2}, {"test", "c", 2, 2}, {"deploy", "d", 2, 3}} {
		if src.noteInterrupted(&job{Job: actions.Job{Run: 7, Name: c.name, Runner: c.runner, Attempt: c.attempt}},
			"ci"); len(src.reruns.all) != c.want {
			t.Errorf("after %+v there are %d", c, len(src.reruns.all))
		}
	}
}
