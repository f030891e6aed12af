//go:build linux

// Package rewind takes back what a guest left unfinished when it was stopped.
//
// Work that names no mode and is stopped without saving goes back to when it last finished a file, or to its shipped
// code. Any work has a file that the stop has torn put back as it last was whole.
package rewind

import (
	"cmp"
	"context"
	"maps"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

// Tracker follows what the guests of one directory write. AtRisk may be called at any time, and the rest by one
// goroutine.
type Tracker struct {
	dir *workdir.Dir
	// history is what the running attempt has written, if its work names no mode.
	history   atomic.Pointer[writes.History]
	leftovers *leftovers
	// copied says that there may be copies from before a stop.
	copied bool
	// watched says that this agent has begun a history, though that may have failed or ended.
	watched bool
	// ownMarks says that the marks on disk come from this history. They were last seen to when it was at marked.
	ownMarks bool
	marked   *writes.Stage
	marksDue time.Time
}

// New returns a Tracker that watches nothing yet.
func New(dir *workdir.Dir) *Tracker { return &Tracker{dir: dir} }

// SomeNames returns as many names as a message gives.
func SomeNames(names []string) (some []string) {
	for _, name := range names[:min(len(names), 3)] {
		some = append(some, reconcile.Brief(name))
	}
	return some
}

// Watch comes before each start. ran is how long its process has run. One that is thawed keeps its history.
func (t *Tracker) Watch(ctx context.Context, j workdir.Job, ran func() time.Duration) {
	if j.Kept != nil {
		return
	}
	if t.Close(); !fleet.MobilityOf(j.Spec).Rewinds {
		return
	}
	last := j.Record.GetInterruption()
	gaveUpDump := last.GetCause() == pb.Interruption_CAUSE_NOT_RESTORED && last.GetAttempt()+1 == j.Order.GetAttempt()
	// A process that is restored has no need to read its files.
	if (j.Order.GetUnsaved() || gaveUpDump) && !t.dir.Dump.Current() {
		t.leftovers = t.findLeftovers(ctx, j)
	}
	t.watched = true
	t.resetMarks()
	t.history.Store(writes.Watch(t.dir.Work, ran))
}

// Adopt is Watch for a guest that an earlier agent has started. It does nothing for any other.
func (t *Tracker) Adopt(j workdir.Job, ran func() time.Duration) {
	run := j.LastGuest
	if !t.watched && run.GetLaunch().GetRewinds() && reconcile.Living(run) && run.GetStopAt() == 0 {
		t.watched = true
		t.history.Store(writes.WatchLate(t.dir.Work, ran))
	}
}

// MarkLogs notes in the scan of a guest that stands still how long its logs were when it last finished a file. The
// rest stays in the snapshot, for a user who fetches that. It marks none while a file is half rewritten or a database
// is open, since the guest would then resume from another moment.
func (t *Tracker) MarkLogs(ctx context.Context, now *content.Scanned, torn []string) {
	history := t.history.Load()
	if history == nil || len(torn) > 0 {
		return
	}
	history.CatchUp()
	finished, unfinished := splitFinished(now.Manifest, now.Open, history)
	if slices.ContainsFunc(unfinished, func(name string) bool {
		return history.Rewritten(name) || now.Open[name] == pb.WriteMode_WRITE_MODE_RANDOM
	}) {
		return
	}
	earlier := t.inheritedMarks()
	gone, sizes, hold := t.inheritedCuts(ctx, earlier, now.Open)
	if !hold || earlier.Start {
		last := history.LastFinished(finished.Has)
		if last == (writes.Moment{}) {
			return
		}
		gone, sizes = cuts(history, last, now.Manifest, now.Open, unfinished)
	}
	for _, name := range gone {
		sizes[name] = -1
	}
	files := content.Files(now.Manifest)
	for name, size := range sizes {
		if e := files[name]; e != nil {
			e.ResumeSize = &size
		}
	}
}

// Close stops watching.
func (t *Tracker) Close() {
	t.history.Swap(nil).Close()
	t.leftovers.close()
	t.leftovers = nil
}

// AtRisk is the run time that a running subtask would lose if it were stopped now, or nil for all of it.
func (t *Tracker) AtRisk(j workdir.Job) *durationpb.Duration {
	last := t.history.Load().LastFinished(writes.Own)
	if j.Guest == nil || last == (writes.Moment{}) && j.Order.GetRanFor().AsDuration() == 0 {
		return nil
	}
	// A figure that changed with every beat would keep each from being a repeat of the last.
	rounded := 5 * time.Second
	for rounded < reconcile.Age(j.Guest, proc.Now())-last.Ran {
		rounded += rounded / 4
	}
	return durationpb.New(rounded)
}

// Rewind sees to the files that the last guest has left unfinished, durably. It returns nil if nothing was lost.
func (t *Tracker) Rewind(ctx context.Context, j workdir.Job) (*pb.Interruption, error) {
	i, err := t.rewindFiles(ctx, j)
	if err != nil || i == nil {
		return nil, err
	}
	return i, t.dir.Tree.Flush()
}

func (t *Tracker) rewindFiles(ctx context.Context, j workdir.Job) (*pb.Interruption, error) {
	run := j.LastGuest
	void := j.Record.GetVoidAttempt() == run.GetLaunch().GetAttempt()
	sinceSignal := func(f namedFile) bool { return content.ChangedAt(f) >= run.GetSignalledUnix() }
	if !void && run.GetCaught() && (j.FollowsRankZero() || slices.ContainsFunc(t.listFiles(ctx), sinceSignal)) {
		return nil, nil
	}
	t.history.Load().Close()
	scanned, err := t.scanUnfinished(ctx, j)
	if err != nil {
		return nil, err
	}
	// It may have been given a mode since it started.
	rewinds := run.GetLaunch().GetRewinds()
	if rewinds {
		if j, err = t.dir.Member.WithSpec(ctx, j); err != nil {
			return nil, err
		}
		rewinds = fleet.MobilityOf(j.Spec).Rewinds
	}
	now, torn, err := t.restoreTorn(ctx, j, scanned)
	if err != nil || len(torn) == 0 && !rewinds {
		return nil, err
	}
	i := &pb.Interruption{
		Attempt: run.GetLaunch().GetAttempt(), Member: t.dir.Member.Name, How: pb.How_HOW_STATE,
		Cause: pb.Interruption_CAUSE_UNSAVED, Unfinished: SomeNames(torn),
		Lost: durationpb.New(ranSinceFiles(run, now, scanned.Open)),
	}
	if void {
		i.Cause = pb.Interruption_CAUSE_NOT_RESUMED
	} else if run.GetKilled() {
		i.Cause = pb.Interruption_CAUSE_KILLED
	}
	if !rewinds {
		return i, nil
	}
	for _, name := range torn {
		delete(scanned.Open, name)
	}
	return i, t.rewindUnsaved(ctx, j, i, now, scanned.Open, torn)
}

// scanUnfinished counts as open what a signal has cut off, and what was open at the stop and is a log or got no
// further.
func (t *Tracker) scanUnfinished(ctx context.Context, j workdir.Job) (*content.Scanned, error) {
	run := j.LastGuest
	open, atSignal := writersOf(run.GetOpenFiles()), writersOf(run.GetOpenAtSignal())
	for _, f := range t.listFiles(ctx) {
		mode, was := atSignal[content.IDOf(f)]
		if was && (mode == pb.WriteMode_WRITE_MODE_APPEND || content.ChangedAt(f) < run.GetSignalledUnix()) {
			open[content.IDOf(f)] = cmp.Or(open[content.IDOf(f)], mode)
		}
	}
	return t.dir.Scan(ctx, j, content.ScanOptions{Writing: func() (content.Writers, bool) { return open, true }})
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
	lost := reconcile.Age(run, proc.Now())
	for name, e := range content.Files(now) {
		if open[name] != pb.WriteMode_WRITE_MODE_APPEND && writes.Own(name) {
			lost = min(lost, max(time.Duration(run.GetSignalledUnix()-e.GetModifiedNs()), 0))
		}
	}
	return lost
}

// WrittenFile holds the manifest of what the last attempt that was rewound had written.
func WrittenFile(d *workdir.Dir) string { return filepath.Join(d.Path, "written") }

// rewindUnsaved stores what an attempt has written, and only then takes back the part that it had not finished.
func (t *Tracker) rewindUnsaved(
	ctx context.Context, j workdir.Job, i *pb.Interruption, now *pb.Manifest, open map[string]pb.WriteMode, torn []string,
) error {
	d, m := t.dir, t.dir.Member
	base, err := m.Base(ctx, j)
	written, errWritten := d.Output(ctx, j, now, nil)
	if err := cmp.Or(err, errWritten); err != nil {
		return err
	}
	history, ran := t.history.Load(), reconcile.Ran(j.LastGuest, proc.Now())
	finished, unfinished := splitFinished(written, open, history)
	if written != nil {
		d.Say("did not save, and is sending what it wrote to the store")
		if i.Output, _, err = m.Store(j, "", workdir.BriefPatience).Store(ctx, written, d.Tree.Read); err != nil {
			return ctx.Err() // Nothing goes back that could not be fetched afterwards.
		}
		if err := content.WriteManifest(WrittenFile(d), written); err != nil {
			return err
		}
	}
	last := history.LastFinished(finished.Has)
	restored := j.LastGuest.GetLaunch().GetPortable().GetImage() != nil
	switch {
	case restored && last == (writes.Moment{}):
		// It finished them on another member.
		i.Lost = durationpb.New(ranSinceFiles(j.LastGuest, content.Changes(nil, written, finished.Has), nil))
	case history.CompleteSince(last) && len(torn) == 0:
		i.Lost = durationpb.New(max(reconcile.Age(j.LastGuest, proc.Now())-last.Ran, 0))
	}
	// What a process has brought along in a move is its own, and no earlier attempt's.
	own := restored && reconcile.FirstAttempt(j.LastGuest) == 1
	want, sizes, earlier := now, map[string]int64{}, t.inheritedMarks()
	gone, markedSizes, hold := t.inheritedCuts(ctx, earlier, open)
	switch follower := j.FollowsRankZero(); {
	case i.GetCause() == pb.Interruption_CAUSE_NOT_RESUMED,
		!follower && len(finished) == 0 && (own || !inherited(history, i.GetAttempt(), unfinished, base)):
		inputs := content.Changes(nil, now, definition.IsInput)
		want = content.Over(base, inputs, time.Now().UnixNano())
		i.How, i.Lost = pb.How_HOW_FRESH, durationpb.New(ran+j.Order.GetRanFor().AsDuration())
		torn = append(torn, unfinished...)
	case follower && last == (writes.Moment{}) && (!hold || earlier.Start):
		// It resumes from rank 0's checkpoint, and nothing here tells which of its own rows came after that.
		i.Lost = nil
	default:
		if sizes = markedSizes; !hold {
			gone, sizes = cuts(history, last, now, open, unfinished)
		}
		want, torn = content.KeepPrevious(now, base, gone), slices.Concat(torn, gone, slices.Sorted(maps.Keys(sizes)))
	}
	i.Unfinished = SomeNames(torn)
	files := workdir.Files{Manifest: want, From: m.Store(j, j.Spec.GetShip(), 0)}
	if _, err := d.Materialize(ctx, j, files); err != nil {
		return err
	}
	return d.Shorten(sizes)
}

func splitFinished(
	written *pb.Manifest, open map[string]pb.WriteMode, history *writes.History,
) (finished fleet.Set, unfinished []string) {
	finished = fleet.Set{}
	for _, name := range slices.Sorted(maps.Keys(content.Files(written))) {
		if _, isOpen := open[name]; isOpen || history.Appended(name) {
			unfinished = append(unfinished, name)
		} else if writes.Own(name) {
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
func cuts(
	history *writes.History, at writes.Moment, now *pb.Manifest, open map[string]pb.WriteMode, names []string,
) (gone []string, sizes map[string]int64) {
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
