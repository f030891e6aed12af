package warmpool

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// maxJobs are kept of each source. Between two trims there may be as many again.
	maxJobs = 20_000
	// maxLabelBytes is far more than any pool offers, so a job with more is nobody's.
	maxLabelBytes = 4096
)

type job struct {
	actions.Job
	// queuedAt is by this machine's clock where it can be: GitHub's times are in whole seconds.
	queuedAt, seenAt time.Time
	// pool is the one whose runner took it, and foundRunner whether that was running before the job came.
	pool        string
	foundRunner bool
}

func (j *job) row() forecast.Job {
	return forecast.Job{
		Repository: j.Repository, Labels: j.Labels, Workflow: j.Workflow, Run: j.Run, Attempt: int(j.Attempt), ID: j.ID,
		At: j.queuedAt,
	}
}

// ledger holds each job's state by its id. States only move forward, so late and repeated news changes nothing.
type ledger struct {
	// open are those that are queued or in progress.
	all, open map[int64]*job
	// taken are those that sublet's runners took, by the name of the registration.
	taken map[string]*job
}

func newLedger() ledger {
	return ledger{all: map[int64]*job{}, open: map[int64]*job{}, taken: map[string]*job{}}
}

// see reports news if the history has changed: the job is new, or its workflow has got a name.
func (l *ledger) see(sighting actions.Job, now time.Time) (j *job, news bool) {
	if j = l.all[sighting.ID]; j == nil {
		if sighting.State == actions.Held || len(l.all) >= 2*maxJobs ||
			len(strings.Join(sighting.Labels, ",")) > maxLabelBytes {
			return nil, false
		}
		j, news = &job{Job: sighting, seenAt: now, queuedAt: now}, true
		if latest := sighting.CreatedAt.Add(time.Second); latest.Before(now) && !sighting.CreatedAt.IsZero() {
			j.queuedAt = latest
		}
		j.Workflow, j.Runner, l.all[j.ID] = "", "", j
	}
	if j.Workflow == "" && sighting.Workflow != "" {
		j.Workflow, news = clip(sighting.Workflow), true
	}
	if sighting.State >= j.State {
		j.State, j.Conclusion, j.Name = sighting.State, clip(sighting.Conclusion), clip(sighting.Name)
	}
	if j.Runner == "" && !j.Unneeded && strings.HasPrefix(sighting.Runner, registrationPrefix) {
		j.Runner, j.Waited = clip(sighting.Runner), sighting.Waited
		l.taken[j.Runner] = j
	}
	if delete(l.open, j.ID); j.State == actions.Queued || j.State == actions.InProgress {
		l.open[j.ID] = j
	}
	return j, news
}

func clip(text string) string { return strings.ToValidUTF8(fmt.Sprintf("%.200s", text), "?") }

// closeMissing ends the open jobs of a run that GitHub no longer lists, as when it was deleted. Those seen after
// the cutoff are spared, since a webhook can be ahead of the API.
func (l *ledger) closeMissing(run int64, listed []actions.Job, cutoff time.Time) {
	for id, j := range l.open {
		if j.Run == run && j.seenAt.Before(cutoff) &&
			!slices.ContainsFunc(listed, func(other actions.Job) bool { return other.ID == id }) {
			j.State = actions.Completed
			delete(l.open, id)
		}
	}
}

// trim forgets what is too old or too much, and returns the rest, newest first.
func (l *ledger) trim(now time.Time) (kept []*job) {
	for _, j := range slices.SortedFunc(maps.Values(l.all),
		func(a, b *job) int { return cmp.Or(b.queuedAt.Compare(a.queuedAt), cmp.Compare(b.ID, a.ID)) }) {
		if l.open[j.ID] != nil || len(kept) < maxJobs && now.Sub(j.queuedAt) <= forecast.HistorySpan {
			kept = append(kept, j)
			continue
		}
		delete(l.all, j.ID)
		delete(l.taken, j.Runner)
	}
	return kept
}
