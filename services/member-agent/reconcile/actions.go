package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	retrySnapshotAfter = 30 * time.Second
	// runPerPause keeps snapshots to 2 % of a live process's time.
	runPerPause = 49
)

// nextSnapshot is how long after a snapshot the next is due, where a dump has held the guest for pause. A user who has
// asked for them more often than the default gets that, whatever it costs.
func nextSnapshot(every, pause time.Duration, incomplete bool) time.Duration {
	next := every
	if incomplete {
		next = min(every, retrySnapshotAfter)
	}
	if every < definition.DefaultSnapshotEvery {
		return min(every, max(next, runPerPause*pause))
	}
	return max(next, runPerPause*pause)
}

// effect carries out an action, and notes in the state or the record what has come of it.
type effect func(context.Context, *Reconciler, View) error

var actions = map[Action]effect{
	Copy:     copyAhead,
	Follow:   followDump,
	Fill:     fill,
	Persist:  traced("make durable", persist),
	Stage:    stage,
	Apply:    apply,
	Setup:    setUp,
	Start:    start,
	Prove:    prove,
	Snapshot: snapshot,
	Stop:     stop,
	Expire:   expire,
	Rewind:   traced("rewind", rewind),
	Flush:    flush,
	Collect:  collect,
	Remove:   remove,

	DumpAhead: dumpAhead,
	Freeze:    freeze,
	Thaw:      thaw,
	Evict:     evict,
	Discard:   discard,
}

// traced gives an effect a span in its move's trace.
func traced(name string, do effect) effect {
	return func(ctx context.Context, r *Reconciler, v View) error {
		ctx, end := r.host.Span(ctx, name, v.Order)
		err := do(ctx, r, v)
		end(err)
		return err
	}
}

func copyAhead(ctx context.Context, r *Reconciler, v View) error {
	err := r.store.CopyAhead(ctx, v, func() error {
		// One that is damaged may only be half copied.
		if dump, _ := r.dumps.Describe(); v.Facts.Live && dump != nil && dump.GetWork() == Digest(v.Spec) {
			if err := checkFit(r, v, dump); err != nil {
				return fmt.Errorf("could not start: %w", err)
			}
		}
		return nil
	})
	r.update(func(s *state) { s.attempt.copied = err == nil })
	return err
}

func followDump(ctx context.Context, r *Reconciler, v View) error {
	r.store.FollowDump(ctx, v)
	return nil
}

func fill(ctx context.Context, r *Reconciler, v View) error {
	err := r.store.Fill(ctx, v)
	// A copy has replaced whatever our own setup wrote, so that stands only if the source had finished the same one.
	if err == nil && carried(v.Order) && v.Order.GetDirectory().GetSetUpFor() != v.Order.GetSpec() {
		err = forgetSetup(r, v)
		// An agent that has restarted copies again after this attempt's setup, whose run must not then pass for done.
		if v.Setup != nil && !v.Facts.Subtask {
			r.host.Fleet.AwaitOutput(ctx, r.Name)
			err = errors.Join(err, r.host.Supervisor.Forget(KeyOf(v.Setup)))
		}
	}
	r.update(func(s *state) { s.filled = err == nil })
	return err
}

func persist(_ context.Context, r *Reconciler, v View) error {
	if err := r.store.Persist(); err != nil {
		return fmt.Errorf("could not make its directory durable: %w", err)
	}
	return r.amend(func(record *pb.DirectoryRecord) { record.Whole, record.Shipped = true, v.Shipped() })
}

// Newly shipped code goes into a directory that holds the only copy of some state, so it is done in two parts.
// Once stage has ended, apply is finished before anything else happens, whatever the orders have become.
func stage(ctx context.Context, r *Reconciler, v View) error {
	if err := r.store.Stage(ctx, v); err != nil {
		return err
	}
	return r.amend(func(record *pb.DirectoryRecord) {
		record.Laying, record.Shipped, record.SetUpFor, record.KeptFiles = true, v.Spec.GetShip(), "", nil
	})
}

func apply(ctx context.Context, r *Reconciler, _ View) error {
	kept, err := r.store.Apply(ctx)
	if err == nil {
		err = r.amend(func(record *pb.DirectoryRecord) { record.Laying, record.KeptFiles = false, kept })
	}
	if err != nil {
		return err
	}
	return r.store.Unstage()
}

func rewind(ctx context.Context, r *Reconciler, v View) error {
	interruption, err := r.store.Rewind(ctx, v)
	if err == nil && interruption != nil {
		err = r.amend(func(record *pb.DirectoryRecord) { record.Interruption = interruption })
	}
	if ctx.Err() != nil || errors.Is(err, ErrAgain) {
		return cmp.Or(ctx.Err(), err)
	}
	if err != nil {
		// The directory is still the only copy of its state, and must not be held back for this.
		r.host.Log.Warn("cannot put back the files that a guest left unfinished", "directory", r.Name, "error", err)
	}
	r.update(func(s *state) { s.rewound = KeyOf(v.LastGuest) })
	return nil
}

// snapshot stores the directory. A failure costs the guest nothing yet, so it is reported and tried again.
func snapshot(ctx context.Context, r *Reconciler, v View) error {
	var pause time.Duration
	taken, err := takeSnapshot(ctx, r, v, &pause)
	next, after := nextSnapshot(v.snapshotEvery(), pause, err != nil || len(taken.GetOpenFiles()) > 0), r.View()
	// It is no fault that the guest has been parked, has ended or is out of time, or that its order is out of date.
	failed := err != nil && ctx.Err() == nil && !after.Facts.Overdue && (!v.Facts.Alive || after.Facts.SnapshotDue) &&
		fleet.CodeOf(err) != fleet.Forbidden
	if failed {
		r.host.Log.Warn("cannot take a snapshot", "directory", r.Name, "error", err)
	}
	r.update(func(s *state) {
		s.snapshotAt, s.attempt.snapshot = after.now+next, cmp.Or(taken, s.attempt.snapshot)
		s.attempt.rested = !v.Facts.Alive && (err == nil || !v.Facts.CheckpointDue)
		if err == nil {
			s.snapshotError = ""
		} else if failed {
			s.snapshotError = err.Error()
		}
	})
	if err != nil && v.Facts.CheckpointDue {
		r.Say("has stopped, and waits for the store to take its files for the other ranks: %v", err)
		r.sleep(ctx, LookEvery)
	}
	return nil
}

// holdTimed is holdDumped, and sets pause to how long the guest has stood still, even for a dump that failed.
func holdTimed(ctx context.Context, r *Reconciler, v View, pause *time.Duration) (end func() error, err error) {
	began := r.now()
	note := func() {
		// Going back on its cards is part of the pause.
		if len(v.Order.GetGpus()) > 0 && v.process() != nil && ctx.Err() == nil {
			awaitWaking(ctx, r)
		}
		*pause = r.now() - began
	}
	release, err := holdDumped(ctx, r, v)
	if err != nil {
		note()
		return nil, err
	}
	return func() error {
		defer note()
		return release()
	}, nil
}

func takeSnapshot(ctx context.Context, r *Reconciler, v View, pause *time.Duration) (*pb.Snapshot, error) {
	if v.can.Insists || v.Facts.Live && (v.process() != nil || r.dumps.Current()) {
		hold := func() (func() error, error) { return holdTimed(ctx, r, v, pause) }
		taken, err := r.store.Snapshot(ctx, v, true, hold)
		// The store may have room for the files of work that names no mode, and none for its memory.
		_, noDump := errors.AsType[undumped](err)
		if filesWillDo := noDump && v.can.FallsBack || err != nil && v.can.Tries(); !filesWillDo || ctx.Err() != nil {
			return taken, err
		}
	}
	return r.store.Snapshot(ctx, v, false, func() (func() error, error) {
		if !v.Facts.Alive {
			return func() error { return nil }, nil
		}
		awaitWaking(ctx, r)
		return r.Runtime.Pause(v.Guest)
	})
}

func flush(ctx context.Context, r *Reconciler, v View) error {
	r.Say("has stopped, and waits for the bus to take the last of its output")
	defer showProgress(ctx, r)()
	if r.host.Fleet.AwaitOutput(ctx, r.Name); ctx.Err() == nil {
		r.update(func(s *state) { s.flushed = outputOf(v.LastGuest) })
	}
	return ctx.Err()
}

// collect stores what a subtask has left, and waits for its output to be stored. Only then is its end reported.
func collect(ctx context.Context, r *Reconciler, v View) error {
	guest, f := v.Guest, v.Facts
	end := &ending{&pb.Outcome{ExitCode: 1}, cmp.Or(guest.GetDetail(), "was stopped")}
	switch {
	case guest == nil && f.Started:
		end.Detail = "may have been started, but its member has lost track of it"
	case guest == nil:
		end.Unstarted = !f.Begun
	case !v.Interrupted:
		end.Succeeded, end.ExitCode = guest.GetSucceeded(), guest.GetExitCode()
		end.Exited, end.Unstarted = guest.GetExited(), guest.GetUnstarted()
	}
	if f.Filled && v.Spec.GetPool() == "" && (!end.GetUnstarted() || f.Whole) {
		note, err := r.store.Collect(ctx, v, end.Outcome)
		if end.Detail += note; err != nil {
			end.Detail += ", but " + err.Error()
			end.Succeeded, end.Exited = false, end.GetExitCode() != 0 && end.GetExited()
			end.ExitCode = max(end.GetExitCode(), 1)
		}
	}
	if r.host.Fleet.AwaitOutput(ctx, r.Name); ctx.Err() == nil {
		r.update(func(s *state) { s.attempt.ending = end })
	}
	return ctx.Err()
}

// remove forgets the record first, so that a directory which is half gone can never pass for whole.
func remove(ctx context.Context, r *Reconciler, _ View) error {
	r.update(func(s *state) { s.Record, s.filled = &pb.DirectoryRecord{OrphanedAt: s.Record.GetOrphanedAt()}, false })
	if err := r.store.Remove(ctx); err != nil {
		r.host.Log.Error("cannot remove a directory", "directory", r.Name, "error", err)
		r.sleep(ctx, time.Minute)
		return nil
	}
	r.member.mu.Lock()
	delete(r.member.reconcilers, r.Name)
	r.member.mu.Unlock()
	r.host.Removed()
	return nil
}
