//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/writes"
)

// Work that names no mode and is stopped without saving goes back to when it last finished a file, or to its shipped code.

// namedFiles is how many files a message names.
const namedFiles = 3

func someNames(names []string) (some []string) {
	for _, name := range names[:min(len(names), namedFiles)] {
		some = append(some, brief(name))
	}
	return some
}

// watchWrites comes before each start.
func (w *worker) watchWrites(ctx context.Context, v view) {
	if w.stopWatching(); !fleet.Rewinds(v.spec) {
		return
	}
	if v.order.GetUnsaved() {
		w.leftovers = w.findLeftovers(ctx, v)
	}
	w.history.Store(writes.Watch(w.work, func() time.Duration {
		for _, run := range w.runs() {
			if run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST && run.GetLaunch().GetAttempt() == v.order.GetAttempt() {
				return supervisor.Ran(run, proc.Now())
			}
		}
		return 0
	}))
}

func (w *worker) stopWatching() {
	w.history.Swap(nil).Close()
	w.leftovers.close()
	w.leftovers = nil
}

// atRisk is the run time that a subtask would lose if it were stopped now, or nil for all of it.
func (w *worker) atRisk(v view) *durationpb.Duration {
	last := w.history.Load().LastFinished(guestsOwn)
	if !v.facts.Alive || v.Guest == nil || last == (writes.Moment{}) && v.order.GetRanFor().AsDuration() == 0 {
		return nil
	}
	// A figure that changed with every beat would keep each from being a repeat of the last.
	rounded := 5 * time.Second
	for rounded < supervisor.Ran(v.Guest, proc.Now())-last.Ran {
		rounded += rounded / 4
	}
	return durationpb.New(rounded)
}

// rewindDue reports whether the last guest may have left files unfinished that have yet to be seen to.
func (v view) rewindDue() bool {
	run := v.LastGuest
	attempt := run.GetLaunch().GetAttempt()
	if v.order == nil || v.order.GetDiscard() || !v.facts.Filled || !run.GetEnded() || v.rewound == keyOf(run) ||
		v.record.GetInterruption().GetAttempt() >= attempt {
		return false
	}
	tears := !run.GetCaught() && len(run.GetOpenFiles()) > 0
	return v.record.GetVoidAttempt() == attempt || run.GetSignalledUnix() != 0 && (run.GetLaunch().GetRewinds() || tears)
}

func (w *worker) rewind(ctx context.Context, v view) error {
	traced, end := tracing.Start(ctx, w.agent.tracer, "rewind", v.attributes()...)
	interruption, err := w.rewindFiles(traced, v)
	if err == nil && interruption != nil {
		if err = w.tree.Flush(); err == nil {
			err = w.amend(func(r *pb.DirectoryRecord) { r.Interruption = interruption })
		}
	}
	if end(err); ctx.Err() != nil || errors.Is(err, errAgain) {
		return cmp.Or(ctx.Err(), err)
	}
	if err != nil {
		// The directory is still the only copy of its state, and must not be held back for this.
		w.agent.Log.Warn("cannot put back the files that a guest left unfinished", "directory", w.name, "error", err)
	}
	w.stopWatching()
	w.update(func(s *state) { s.rewound = keyOf(v.LastGuest) })
	return nil
}

// rewindFiles returns nil if nothing was lost.
func (w *worker) rewindFiles(ctx context.Context, v view) (*pb.Interruption, error) {
	run := v.LastGuest
	void := v.record.GetVoidAttempt() == run.GetLaunch().GetAttempt()
	sinceSignal := func(f namedFile) bool { return content.ChangedAt(f) >= run.GetSignalledUnix() }
	if !void && run.GetCaught() && (v.followsRankZero() || slices.ContainsFunc(w.listFiles(ctx), sinceSignal)) {
		return nil, nil
	}
	w.history.Load().Close()
	scanned, err := w.scanUnfinished(ctx, run)
	if err != nil {
		return nil, err
	}
	now, torn, err := w.restoreTorn(ctx, v, scanned)
	if err != nil || len(torn) == 0 && !run.GetLaunch().GetRewinds() {
		return nil, err
	}
	i := &pb.Interruption{
		Attempt: run.GetLaunch().GetAttempt(), Member: w.agent.name, How: pb.How_HOW_STATE,
		Cause: pb.Interruption_CAUSE_UNSAVED, Unfinished: someNames(torn), Lost: durationpb.New(ranSinceFiles(run, now, scanned.Open)),
	}
	if void {
		i.Cause = pb.Interruption_CAUSE_NOT_RESUMED
	} else if run.GetKilled() {
		i.Cause = pb.Interruption_CAUSE_KILLED
	}
	if !run.GetLaunch().GetRewinds() {
		return i, nil
	}
	for _, name := range torn {
		delete(scanned.Open, name)
	}
	return i, w.rewindUnsaved(ctx, v, i, now, scanned.Open, torn)
}

// scanUnfinished counts as open what a signal has cut off, and what was open at the stop and is a log or got no further.
func (w *worker) scanUnfinished(ctx context.Context, run *pb.Run) (*content.Scanned, error) {
	open, atSignal := writersOf(run.GetOpenFiles()), writersOf(run.GetOpenAtSignal())
	for _, f := range w.listFiles(ctx) {
		mode, was := atSignal[content.IDOf(f)]
		if was && (mode == pb.WriteMode_WRITE_MODE_APPEND || content.ChangedAt(f) < run.GetSignalledUnix()) {
			open[content.IDOf(f)] = cmp.Or(open[content.IDOf(f)], mode)
		}
	}
	return w.tree.Scan(ctx, content.ScanOptions{Writing: func() (content.Writers, bool) { return open, true }})
}

func writersOf(files []*pb.OpenFile) content.Writers {
	writers := content.Writers{}
	for _, f := range files {
		writers[content.FileID{Device: f.GetDevice(), Inode: f.GetInode()}] = f.GetMode()
	}
	return writers
}

// ranSinceFiles is how long a guest had run since it wrote a file that is whole, as far as the files' times tell.
func ranSinceFiles(run *pb.Run, now *pb.Manifest, open map[string]pb.WriteMode) time.Duration {
	lost := supervisor.Ran(run, proc.Now())
	for name, e := range content.Files(now) {
		if open[name] != pb.WriteMode_WRITE_MODE_APPEND && guestsOwn(name) {
			lost = min(lost, max(time.Duration(run.GetSignalledUnix()-e.GetModifiedNs()), 0))
		}
	}
	return lost
}

// writtenFile holds the manifest of what the last attempt that was rewound had written.
func (w *worker) writtenFile() string { return filepath.Join(w.dir, "written") }

// rewindUnsaved stores what an attempt has written, and only then takes back the part that it had not finished.
func (w *worker) rewindUnsaved(ctx context.Context, v view, i *pb.Interruption, now *pb.Manifest, open map[string]pb.WriteMode, torn []string) error {
	spec, err := w.agent.spec(ctx, v.order)
	if err != nil {
		return err
	}
	base, local, err := w.base(ctx, spec)
	if err != nil {
		return err
	}
	history, ran := w.history.Load(), supervisor.Ran(v.LastGuest, proc.Now())
	written := content.Changes(base, now, w.ownChanges(now))
	finished, unfinished := splitFinished(written, open, history)
	if written != nil {
		w.say("did not save, and is sending what it wrote to the store")
		store := w.holder(fleet.Store, "")
		store.Patience = cancelledPatience
		if i.Output, _, err = store.Store(ctx, written, w.tree.Read); err != nil {
			return ctx.Err() // Nothing goes back that could not be fetched afterwards.
		}
		if err := writeManifest(w.writtenFile(), written); err != nil {
			return err
		}
	}
	last := history.LastFinished(finished.Has)
	if history.Complete() && len(torn) == 0 {
		i.Lost = durationpb.New(max(ran-last.Ran, 0))
	}
	want, sizes := now, map[string]int64{}
	switch follower := v.followsRankZero(); {
	case i.GetCause() == pb.Interruption_CAUSE_NOT_RESUMED,
		!follower && len(finished) == 0 && !inherited(history, i.GetAttempt(), unfinished, base):
		inputs := content.Changes(nil, now, fleet.IsInput)
		want = content.Graft(base, map[string]*pb.Manifest{".": inputs}, time.Now().UnixNano())
		i.How, i.Lost = pb.How_HOW_FRESH, durationpb.New(ran+v.order.GetRanFor().AsDuration())
		torn = append(torn, unfinished...)
	case follower && last == (writes.Moment{}):
		// It resumes from rank 0's checkpoint, and nothing here tells which of its own rows came after that.
		i.Lost = nil
	default:
		var gone []string
		gone, sizes = cuts(history, last, now, open, unfinished)
		want, torn = content.KeepPrevious(now, base, gone), slices.Concat(torn, gone, slices.Sorted(maps.Keys(sizes)))
	}
	i.Unfinished = someNames(torn)
	if _, err := w.sync(ctx, v, want, w.holder(fleet.Store, spec.GetShip()), content.SyncOptions{Local: local}); err != nil {
		return err
	}
	return w.truncate(sizes)
}

func splitFinished(written *pb.Manifest, open map[string]pb.WriteMode, history *writes.History) (finished fleet.Set, unfinished []string) {
	finished = fleet.Set{}
	for _, name := range slices.Sorted(maps.Keys(content.Files(written))) {
		if _, isOpen := open[name]; isOpen || history.Appended(name) {
			unfinished = append(unfinished, name)
		} else if guestsOwn(name) {
			finished.Add(name)
		}
	}
	return finished, unfinished
}

// inherited reports whether any of these files held an earlier attempt's work when this one began.
func inherited(history *writes.History, attempt uint32, names []string, base *pb.Manifest) bool {
	shipped := content.Files(base)
	return slices.ContainsFunc(names, func(name string) bool {
		size, known := history.SizeAt(name, writes.Moment{})
		return !known && attempt > 1 || known && size > 0 && size != shipped[name].GetSize()
	})
}

// cuts says which files did not exist at a moment, and how long the others were. A database is left to its own journal.
func cuts(history *writes.History, at writes.Moment, now *pb.Manifest, open map[string]pb.WriteMode, names []string) (gone []string, sizes map[string]int64) {
	files, sizes := content.Files(now), map[string]int64{}
	for _, name := range names {
		switch size, known := history.SizeAt(name, at); {
		case !known || open[name] == pb.WriteMode_WRITE_MODE_RANDOM:
		case size < 0 || history.Rewritten(name):
			gone = append(gone, name)
		case size < files[name].GetSize():
			sizes[name] = size
		}
	}
	return gone, sizes
}

func (w *worker) truncate(sizes map[string]int64) error {
	root, err := os.OpenRoot(w.work)
	if err != nil {
		return err
	}
	defer root.Close()
	w.tree.Lend()
	for name, size := range sizes {
		f, err := root.OpenFile(name, os.O_WRONLY|unix.O_NONBLOCK, 0)
		if err == nil {
			err = errors.Join(f.Truncate(size), f.Sync(), f.Close())
		}
		if err != nil {
			return fmt.Errorf("shortening %s: %w", name, err)
		}
	}
	return nil
}
