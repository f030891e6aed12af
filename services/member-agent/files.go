//go:build linux

package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/setups"
	"github.com/sublet/sublet/services/member-agent/upload"
	"github.com/sublet/sublet/services/member-agent/workdir"

	"cmp"
	"context"
	"errors"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"google.golang.org/protobuf/types/known/durationpb"
)

const (
	// firstSnapshotAfter comes early, or work that moves more often than it is snapshotted would never have one.
	firstSnapshotAfter = time.Minute
	retrySnapshotAfter = 30 * time.Second
	frozenAtMost       = 30 * time.Second
	voided             = "began again from the start"
)

// openFiles makes the meter of the disk, and the working directories that it measures.
func (a *agent) openFiles() {
	a.files = workdir.New(workdir.Config{
		Name: a.name, Dir: a.Dir, Control: a.control, Chunks: a.chunks, Tracer: a.tracer, Log: a.Log, Disk: &a.disk,
		Spec: a.spec, Admits: a.admits, TakeOver: a.takeOver, SeenAt: a.seenAt,
		DumpKey:  func(ctx context.Context, name string) (seal.Key, error) { return a.worker(name).dumpKey(ctx) },
		Restores: func() bool { return a.support.Facts().GetOwners() },
	})
	a.disk.Config = disk.Config{
		Dir: a.Dir, Keeper: a.keeper, Finder: &a.finder, Spare: a.warden.SpareDisk, Relieve: a.warden.RelieveDisk,
		Limit:       func() uint64 { return a.desk.Standing().DiskBytes },
		Directories: a.describeDirectories, Setups: a.files.Setups, Homes: &a.housing, Log: a.Log,
	}
}

func (a *agent) takeOver(spec *pb.Spec, dir string) (*content.Owner, error) {
	t, err := a.tenant(spec)
	if err != nil {
		return nil, err
	}
	if err := t.takeOver(dir); err != nil {
		return nil, fmt.Errorf("could not be given its directory: %w", err)
	}
	return t.owner, nil
}

func (a *agent) seenAt(spec *pb.Spec) string {
	if a.fixedPaths() {
		return sandbox.Workdir(spec.GetWorkdir())
	} else if portable(spec) {
		return sandbox.WorkPath
	}
	return ""
}

func (a *agent) describeDirectories() (all []disk.Directory, known bool) {
	known = a.appliedMark() != nil
	for _, w := range a.allWorkers() {
		v := w.ownView()
		d := disk.Directory{
			Name: w.name, Use: w.files.Use, User: cmp.Or(v.user, v.record.GetUser()), Needs: v.spec.GetNeeds(),
			Released: v.order == nil && v.facts.Released,
		}
		for _, run := range w.runs() {
			d.User = cmp.Or(d.User, run.GetLaunch().GetAllowance().GetUser())
		}
		waits := v.facts.Started || time.Since(v.attempt.starvedAt) < 2*lookEvery || w.hold(v).Why != ""
		d.UsesHome = !v.current || v.facts.Alive || v.Kept != nil ||
			v.order != nil && v.order.GetGoal() != pb.Goal_GOAL_STOP && !waits
		if v.order == nil && !v.facts.Alive && v.record.GetOrphanedAt() != 0 {
			d.Release = w.releaseOrphan
		}
		all = append(all, d)
	}
	return all, known
}

func (w *worker) releaseOrphan() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.latest == nil {
		w.agent.Log.Warn("deleting a directory before its day is up, as the member is past its cap on disk", "directory", w.files.Work)
		w.released = true
		w.wake.Raise()
	}
}

// dropTmp deletes the temporary files of a guest that has given way, which its next start would not find anyway.
func (w *worker) dropTmp(v view) {
	if v.hold.Evicted && v.current && len(v.Alive) == 0 && v.Kept == nil {
		_ = content.RemoveAll(filepath.Join(w.files.Path, "tmp."+runName(pb.RunKind_RUN_KIND_GUEST))) // The next look tries again.
	}
}

func (v view) attributes() []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("program", v.order.GetName())}
}

func (v view) job() workdir.Job {
	return workdir.Job{
		Order: v.order, Spec: v.spec, Record: v.record, Shipped: v.shipped(), Guest: v.Guest, LastGuest: v.LastGuest,
		HasRuns: v.LastGuest != nil || v.Setup != nil || len(v.Alive) > 0, Filled: v.facts.Filled, DumpDue: v.facts.ImageDue,
		Stopped: v.current && v.order.GetGoal() == pb.Goal_GOAL_STOP && !v.facts.Alive,
	}
}

// Job makes a worker a workdir.Guest, with Say and Writing.
func (w *worker) Job() workdir.Job { return w.ownView().job() }

func (w *worker) Say(format string, args ...any) { w.say(format, args...) }

// Writing lists the files that the directory's processes have open for Writing.
func (w *worker) Writing() (files content.Writers, complete bool) {
	v := w.ownView()
	alive := v.Alive
	if v.Kept != nil {
		alive = append(alive, v.Kept)
	}
	if len(alive) == 0 {
		return nil, true
	}
	found, err := w.agent.finder.Find()
	var pids []int
	for _, run := range alive {
		pids = append(pids, found[proc.Tag(run.GetTag())]...)
	}
	files, complete = proc.Writing(pids)
	return files, complete && err == nil
}

func (w *worker) copyAhead(ctx context.Context, v view) error {
	err := w.files.CopyAhead(ctx, v.job(), func() error {
		// One that is damaged may only be half copied.
		description, _ := w.files.Dump.Describe()
		if !portable(v.spec) || description == nil || description.GetWork() != digest(v.spec) {
			return nil
		}
		if err := w.checkFit(v, description); err != nil {
			return fmt.Errorf("could not start: %w", err)
		}
		return nil
	})
	w.update(func(s *state) { s.attempt.copied = err == nil })
	return err
}

func (w *worker) fill(ctx context.Context, v view) error {
	err := w.files.Fill(ctx, v.job())
	// A copy has replaced whatever our own setup wrote, so that stands only if the source had finished the same one.
	if dir := v.order.GetDirectory(); err == nil && dir.GetFromHolder() != nil && dir.GetSetUpFor() != v.order.GetSpec() {
		err = w.forgetSetup(v)
	}
	if err == nil {
		w.update(func(s *state) { s.filled = true })
	}
	return err
}

func (w *worker) overlay(ctx context.Context, v view) error {
	if err := w.files.Stage(ctx, v.job()); err != nil {
		return err
	}
	return w.amend(func(r *pb.DirectoryRecord) {
		r.Laying, r.Shipped, r.SetUpFor, r.KeptFiles = true, v.spec.GetShip(), "", nil
	})
}

func (w *worker) finishOverlay(ctx context.Context) error {
	kept, err := w.files.Apply(ctx)
	if err == nil {
		err = w.amend(func(r *pb.DirectoryRecord) { r.Laying, r.KeptFiles = false, kept })
	}
	if err != nil {
		return err
	}
	return w.files.Unstage()
}

func (w *worker) takeCheckpoint(ctx context.Context, v view) (err error) {
	if !v.attempt.mirrored {
		err = w.files.TakeCheckpoint(ctx, v.job())
		w.update(func(s *state) { s.attempt.mirrored = err == nil })
	}
	return err
}

// checkpointDue keeps a rank 0 from counting as stopped until the others can be given its files.
func (v view) checkpointDue() bool {
	return v.job().LeadsGroup() && v.order.GetGoal() == pb.Goal_GOAL_STOP && v.Guest != nil && !v.attempt.rested &&
		!v.order.GetCollect() && !v.order.GetDiscard() && fleet.MobilityOf(v.spec).KeepsFiles
}

func (w *worker) setUpOnce(ctx context.Context, v view) error {
	err := w.files.SetUp(ctx, v.job(), func(dir string, prepare func(context.Context) error) error {
		return w.runSetup(ctx, v, dir, prepare)
	})
	w.update(func(s *state) { s.setUp = err == nil })
	return err
}

func (w *worker) runSetup(ctx context.Context, v view, work string, prepare func(context.Context) error) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "setup", v.attributes()...)
	defer func() { end(err) }()
	// One that an earlier run of the agent launched may still be going.
	if v.Setup == nil {
		if !v.attempt.starvedAt.IsZero() && w.agent.disk.BelowFloor() {
			return disk.ErrNoRoom
		}
		earlier := func(run *pb.Run) bool { return living(run) && run.GetLaunch().GetPath() == work }
		for w.say("waits for an earlier setup to stop"); ctx.Err() == nil; w.await(ctx, lookEvery) {
			if runs, _ := w.agent.keeper.Runs(earlier); len(runs) == 0 {
				break
			}
		}
		if err := prepare(ctx); err != nil {
			return err
		}
	}
	w.say("is running its setup")
	l, err := w.launch(ctx, v, pb.RunKind_RUN_KIND_SETUP, work, nil)
	if err != nil {
		return err
	}
	if l.StdoutToStderr = true; v.Setup == nil {
		if err := w.agent.keeper.Launch(l); err != nil {
			return fmt.Errorf("could not start its setup: %w", err)
		}
	}
	run, err := w.outcome(ctx, l.GetKey())
	if err != nil {
		return err
	}
	switch w.agent.shipper.await(ctx, w); {
	case run.GetUnstarted():
		return errors.New(run.GetDetail())
	case run.GetInterrupted():
		return errors.Join(w.agent.keeper.Forget(l.GetKey()), errAgain)
	case !run.GetSucceeded() && w.agent.disk.BelowFloor():
		// It may well have met a full disk, and its failure would end the whole task.
		return errors.Join(w.agent.keeper.Forget(l.GetKey()), disk.ErrNoRoom)
	case !run.GetSucceeded():
		return fmt.Errorf("%w, which %s", setups.ErrFailed, run.GetDetail())
	}
	return nil
}

// fixedPaths reports whether guests here see their directories where they would on any other member.
func (a *agent) fixedPaths() bool { return a.confinement.GetNamespaces() && a.keeper.Mounts() }

// addView says where a launch sees its directories.
func (w *worker) addView(ctx context.Context, l *pb.Launch, v view, t tenant) error {
	if !w.agent.fixedPaths() {
		return nil
	}
	l.View = &pb.View{Workdir: sandbox.Workdir(v.spec.GetWorkdir()), Home: t.home, UserHome: t.userHome}
	// What a setup leaves must be whole wherever it is taken, so it may not build on, say, a local virtual environment.
	if l.GetKind() == pb.RunKind_RUN_KIND_SETUP {
		// It is shown the directories that the work needs, but a file beside its own is left to the command to ask for.
		l.Paths = slices.DeleteFunc(slices.Clone(l.GetPaths()), func(needed string) bool {
			info, err := os.Stat(needed)
			return err == nil && !info.IsDir() && filepath.Dir(needed) == l.GetView().GetWorkdir()
		})
		return nil
	}
	if t.confinement != nil || l.GetView().GetWorkdir() == sandbox.WorkPath {
		return nil
	}
	original, err := os.OpenRoot(l.GetView().GetWorkdir())
	if err != nil {
		return nil // It is on another machine.
	}
	defer original.Close()
	file := filepath.Join(filepath.Dir(l.GetPath()), "covered")
	if kind := l.GetKind(); kind == pb.RunKind_RUN_KIND_EXEC || kind == pb.RunKind_RUN_KIND_CHECK {
		// It joins its guest's overlay.
		l.View.CoveredFile = file
		return nil
	}
	covered, shows := w.agent.files.Cover(ctx, v.job(), original, w.agent.Private)
	if !shows {
		return nil
	}
	l.View.CoveredFile = file
	return os.WriteFile(file, []byte(strings.Join(covered, "\x00")), 0o600)
}

func (w *worker) watchWrites(ctx context.Context, v view) {
	w.writes.Watch(ctx, v.job(), func() time.Duration {
		for _, run := range w.runs() {
			if l := run.GetLaunch(); l.GetKind() == pb.RunKind_RUN_KIND_GUEST && l.GetAttempt() == v.order.GetAttempt() {
				return supervisor.Ran(run, proc.Now())
			}
		}
		return 0
	})
}

func (w *worker) atRisk(v view) *durationpb.Duration {
	if !v.facts.Alive {
		return nil
	}
	return w.writes.AtRisk(v.job())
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
	interruption, err := w.writes.Rewind(traced, v.job())
	if err == nil && interruption != nil {
		err = w.amend(func(r *pb.DirectoryRecord) { r.Interruption = interruption })
	}
	if end(err); ctx.Err() != nil || errors.Is(err, errAgain) {
		return cmp.Or(ctx.Err(), err)
	}
	if err != nil {
		// The directory is still the only copy of its state, and must not be held back for this.
		w.agent.Log.Warn("cannot put back the files that a guest left unfinished", "directory", w.name, "error", err)
	}
	w.writes.Close()
	w.update(func(s *state) { s.rewound = keyOf(v.LastGuest) })
	return nil
}

// dropCopies leaves a move's source alone, whose directory is about to go anyway.
func (w *worker) dropCopies(v view) {
	if v.current && v.order.GetMove() == "" && (!v.facts.Alive || v.Guest != nil && v.Guest.GetStopAt() == 0) {
		w.writes.DropCopies()
	}
}

// voidRepeat ends an attempt that has begun again among an earlier one's files. It reports whether it has.
func (w *worker) voidRepeat(v view) bool {
	if v.Guest == nil || v.Guest.GetSignalledUnix() != 0 || v.facts.Collected || !w.writes.Repeats() {
		return false
	}
	// It has shown that it can run here, so a move that has brought it is not to be reverted for this end.
	void := func(r *pb.DirectoryRecord) {
		r.VoidAttempt, r.ProvedAttempt = v.order.GetAttempt(), v.order.GetAttempt()
	}
	if w.amend(void) != nil {
		return false
	}
	_ = w.agent.keeper.End(&pb.StopRun{Key: keyOf(v.Guest), Why: voided, Kill: true}) // However it ends, it does not count.
	return true
}

// ending is how a subtask's attempt ended.
type ending struct {
	*pb.Outcome
	detail string
}

// collect stores what a subtask has left, and waits for its output to be stored. Only then is the leader told that it has ended.
func (w *worker) collect(ctx context.Context, v view) error {
	end := &ending{reconcile.Outcome(v.Runs, v.facts), cmp.Or(v.Guest.GetDetail(), "was stopped")}
	if v.Guest == nil && v.facts.Started {
		end.detail = "may have been started, but its member has lost track of it"
	}
	if v.facts.Filled && v.spec.GetPool() == "" && (!end.GetUnstarted() || v.facts.Whole) {
		note, err := upload.Collect(ctx, w.files, v.job(), end.Outcome)
		if end.detail += note; ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			end.detail += ", but " + err.Error()
			end.Succeeded, end.ExitCode, end.Exited = false, max(end.GetExitCode(), 1), end.GetExitCode() != 0 && end.GetExited()
		}
	}
	w.agent.shipper.await(ctx, w)
	if ctx.Err() == nil {
		w.update(func(s *state) { s.attempt.ending = end })
	}
	return ctx.Err()
}

func snapshotEvery(spec *pb.Spec) time.Duration {
	if !fleet.MobilityOf(spec).Carries {
		return 0
	}
	return spec.GetSnapshotEvery().AsDuration()
}

// snapshotDue is false for a guest that is stopping or parked, which the keeper would not freeze.
func (v view) snapshotDue() bool {
	every := snapshotEvery(v.spec)
	return every > 0 && v.Guest != nil && v.Guest.GetStopAt() == 0 && v.Guest.GetParking() == nil &&
		age(v.Guest, proc.Now()) >= min(every, firstSnapshotAfter) && time.Now().After(v.snapshotAt)
}

// snapshot stores the directory. A failure costs the guest nothing yet, so it is reported and tried again.
func (w *worker) snapshot(ctx context.Context, v view) {
	// The worker does nothing else meanwhile, and it alone ends a subtask that is out of time.
	ctx, cancel := context.WithTimeout(ctx, v.timeLeft())
	defer cancel()
	snapshot, err := w.takeSnapshot(ctx, v)
	next, after := snapshotEvery(v.spec), w.ownView()
	if err != nil || len(snapshot.GetOpenFiles()) > 0 {
		next = min(next, retrySnapshotAfter)
	}
	// It is no fault that the guest has been parked or has ended meanwhile, or that its order is out of date.
	failed := err != nil && ctx.Err() == nil && (!v.facts.Alive || after.snapshotDue()) && fleet.CodeOf(err) != fleet.Forbidden
	if failed {
		w.agent.Log.Warn("cannot take a snapshot", "directory", w.name, "error", err)
	}
	w.update(func(s *state) {
		s.snapshotAt, s.attempt.snapshot = time.Now().Add(next), cmp.Or(snapshot, s.attempt.snapshot)
		s.attempt.rested = !v.facts.Alive && (err == nil || !v.facts.CheckpointDue)
		if err == nil {
			s.snapshotError = ""
		} else if failed {
			s.snapshotError = err.Error()
		}
	})
	if err != nil && v.facts.CheckpointDue {
		w.say("has stopped, and waits for the store to take its files for the other ranks: %v", err)
		bus.Pause(ctx, lookEvery)
	}
}

var errNoDump = errors.New("it has no dump, and would rather have a snapshot of its directory alone")

func (w *worker) takeSnapshot(ctx context.Context, v view) (*pb.Snapshot, error) {
	if portable(v.spec) {
		snapshot, err := upload.ProcessSnapshot(ctx, w.files, v.job(), func() (func() error, error) { return w.holdDumped(ctx, v) })
		if !errors.Is(err, errNoDump) {
			return snapshot, err
		}
	}
	return upload.Snapshot(ctx, w.files, v.job(), func() (func() error, error) { return w.freeze(v) })
}

// holdDumped leaves a guest still, with a dump that goes with its directory.
func (w *worker) holdDumped(ctx context.Context, v view) (release func() error, err error) {
	run := v.process()
	release = func() (err error) {
		if w.say(""); run == nil {
			return nil
		}
		if w.ownView().process() == nil {
			err = supervisor.ErrNoGuest // It has been let run, to stop.
		}
		return errors.Join(err, w.letGo(&pb.HoldRun{Key: keyOf(run), Attempt: run.GetLaunch().GetAttempt()}))
	}
	if run != nil {
		w.update(func(s *state) { s.imagedFor = restored })
		err = w.dump(ctx, v, run, "dump")
	} else if !w.files.Dump.Current() {
		err = errors.New("its process has no image")
	}
	if err == nil {
		return release, nil
	}
	if errRelease := release(); errRelease != nil || !fleet.MobilityOf(v.spec).FallsBack {
		return nil, errors.Join(err, errRelease)
	}
	return nil, errNoDump
}

func (w *worker) freeze(v view) (thaw func() error, err error) {
	if !v.facts.Alive {
		return func() error { return nil }, nil
	}
	key := v.Guest.GetLaunch().GetKey()
	// A guest whose dump has just failed is still being woken.
	for deadline := time.Now().Add(stillWithin); portable(v.spec) && w.ownView().Guest.GetParking() != nil && time.Now().Before(deadline); {
		time.Sleep(settleEvery)
	}
	return func() error { return w.agent.keeper.Thaw(key) }, w.agent.keeper.Freeze(key, proc.Now()+frozenAtMost)
}
