package warmpool

import (
	"context"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// saveEvery decides how much is read from GitHub again after a crash.
	saveEvery  = 10 * time.Second
	storeAgain = time.Second
	readAgain  = time.Minute
	// A new source costs one request for each past run, of which it reads at most this many,
	// or an equal part from each repository.
	maxPastRuns, minPastRuns = 500, 5
	// overlap catches the later jobs of runs that had begun when the service stopped.
	overlap = 6 * time.Hour
)

// history is how far a source's past has been loaded, read from GitHub and saved.
type history struct {
	// storing is true while a load or a save is under way.
	loaded, storing bool
	storeAt         time.Time
	storeErr        error
	// changes counts what there is to save, and saved is the count that has been.
	changes, saved uint64

	reading, read bool
	readAt        time.Time
	readErr       error
	readThrough   time.Time
	// readRuns spares a read that is tried again the runs that it had.
	readRuns map[int64]bool
}

func (s *service) keepHistory(ctx context.Context, src *source) {
	h, now := &src.history, time.Now()
	switch {
	case h.storing || now.Before(h.storeAt):
	case !h.loaded:
		s.load(ctx, src)
	default:
		s.save(ctx, src)
	}
	if h.loaded && !h.read && !h.reading && src.client != nil && src.err == nil && !src.polls.from.IsZero() &&
		now.After(h.readAt) {
		s.readPast(ctx, src)
	}
}

func (s *service) load(ctx context.Context, src *source) {
	h := &src.history
	h.storing = true
	s.async(ctx, func() func() {
		record, err := s.store.load(ctx, src.key)
		return func() {
			if h.storing, h.storeErr, h.loaded = false, err, err == nil; err != nil {
				h.storeAt = time.Now().Add(storeAgain)
				return
			}
			src.restore(record)
		}
	})
}

func (h *history) unsaved() bool { return h.loaded && h.saved != h.changes }

func (s *service) save(ctx context.Context, src *source) {
	h := &src.history
	if !h.unsaved() || h.storing {
		return
	}
	record, changes := src.record(), h.changes
	h.storing, h.storeAt = true, time.Now().Add(saveEvery)
	s.async(ctx, func() func() {
		err := s.store.save(ctx, src.key, record)
		return func() {
			if h.storing, h.storeErr = false, err; err == nil {
				h.saved = changes
			}
		}
	})
}

func (s *service) saveAll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	for key, src := range s.sources {
		if !src.history.unsaved() {
			continue
		}
		if err := s.store.save(ctx, key, src.record()); err != nil && !bus.Transient(err) {
			s.Log.Warn("cannot save a repository's jobs", "repository", key.name, "error", err)
		}
	}
}

// readPast asks GitHub for the runs from before the source was new, or while the service was away.
func (s *service) readPast(ctx context.Context, src *source) {
	h := &src.history
	since := time.Now().Add(-forecast.HistorySpan)
	if from := h.readThrough.Add(-overlap); from.After(since) {
		since = from
	}
	if h.reading = true; h.readRuns == nil {
		h.readRuns = map[int64]bool{}
	}
	repositories, had := src.access.Repositories[:min(len(src.access.Repositories), maxPolled)], h.readRuns
	s.asyncFor(ctx, src, func(ctx context.Context, client *actions.Client) func() {
		var failure error
		for _, repository := range repositories {
			err := readRuns(actions.Once(ctx), client, repository, since, max(maxPastRuns/len(repositories), minPastRuns), had,
				func(jobs []actions.Job) {
					s.post(ctx, func() { src.see(jobs...) })
				})
			// The poll tells of a repository that may not be read.
			if err != nil && !actions.Denied(err) {
				failure = err
				break
			}
		}
		return func() {
			if h.reading, h.read, h.readErr, h.readAt = false, failure == nil, failure, time.Now().Add(readAgain); h.read {
				h.readRuns = nil
				h.changes++
			}
		}
	})
}

func readRuns(
	ctx context.Context, client *actions.Client, repository string, since time.Time, most int, had map[int64]bool,
	tell func([]actions.Job),
) error {
	runs, err := client.RunsSince(ctx, repository, since)
	if err != nil {
		return err
	}
	for _, run := range runs[:min(len(runs), most)] {
		if had[run.ID] {
			continue
		}
		if !awaitQuota(ctx, client) {
			return ctx.Err()
		}
		jobs, err := client.Jobs(ctx, repository, run.ID)
		if err != nil {
			return err
		}
		had[run.ID] = true
		tell(named(jobs, run.Workflow))
	}
	return nil
}
