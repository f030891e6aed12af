package reconcile

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// stayUpFor is the proof of a guest that has no ready check.
	stayUpFor   = time.Second
	checkWithin = 10 * time.Second
	// Checks come quickly at first, since they end the gap, and then at a tenth of the time waited so far.
	firstPortCheck, firstCommandCheck = 2 * time.Millisecond, 20 * time.Millisecond
	slowestCheck                      = 2 * time.Second

	// SetupHome names the HOME that lies beside the directory in which a setup runs.
	SetupHome = "home"
)

var (
	errNoLease = errors.New("it has no lease")
	errEnded   = errors.New("it ended before it proved ok")
)

// setUp runs a program's setup in its directory. That of a task runs apart, once for all its subtasks here.
func setUp(ctx context.Context, r *Reconciler, v View) error {
	if !v.Facts.Subtask {
		return traced("setup", setUpProgram)(ctx, r, v)
	}
	err := r.store.SetUpOnce(ctx, v, func(dir string, prepare func(context.Context) error) (err error) {
		ctx, end := r.host.Span(ctx, "setup", v.Order)
		defer func() { end(err) }()
		return setUpTask(ctx, r, v, dir, prepare)
	})
	r.update(func(s *state) { s.setUp = err == nil })
	return err
}

func setUpTask(ctx context.Context, r *Reconciler, v View, dir string, prepare func(context.Context) error) error {
	if v.Setup == nil {
		if v.attempt.starvedAt != 0 && r.host.Disk.BelowFloor() {
			return ErrNoRoom
		}
		earlier := func(run *pb.Run) bool { return Living(run) && run.GetLaunch().GetPath() == dir }
		for r.Say("waits for an earlier setup to stop"); ctx.Err() == nil; r.await(ctx, LookEvery) {
			if runs, _ := r.host.Supervisor.Runs(earlier); len(runs) == 0 {
				break
			}
		}
		if err := prepare(ctx); err != nil {
			return err
		}
	}
	run, err := runSetup(ctx, r, v, dir)
	if err != nil {
		return err
	}
	switch r.host.Fleet.AwaitOutput(ctx, r.Name); {
	case run.GetSucceeded():
		return nil
	case run.GetUnstarted():
		return errors.New(run.GetDetail())
	case run.GetInterrupted():
		return errors.Join(r.host.Supervisor.Forget(KeyOf(run)), ErrAgain)
	case r.host.Disk.BelowFloor():
		// It may well have met a full disk, and its failure would end the whole task.
		return errors.Join(r.host.Supervisor.Forget(KeyOf(run)), ErrNoRoom)
	}
	return fmt.Errorf("%w, which %s", ErrSetup, run.GetDetail())
}

func setUpProgram(ctx context.Context, r *Reconciler, v View) error {
	// Once this one has begun, an earlier one's work can no longer be counted on.
	if err := forgetSetup(r, v); err != nil {
		return err
	}
	run, err := runSetup(ctx, r, v, "")
	if err != nil {
		return err
	}
	if !run.GetSucceeded() {
		r.host.Fleet.AwaitOutput(ctx, r.Name)
		return fmt.Errorf("%w, which %s", ErrSetup, run.GetDetail())
	}
	// What the setup wrote in the directory is squared with the source's before the gap, not in it.
	r.update(func(s *state) { s.attempt.copied = false })
	return r.amend(func(record *pb.DirectoryRecord) { record.SetUpFor, record.SetupHome = v.Spec.GetId(), SetupHome })
}

// runSetup also takes up one that an earlier agent has launched.
func runSetup(ctx context.Context, r *Reconciler, v View, dir string) (*pb.Run, error) {
	r.Say("is running its setup")
	key, err := r.Runtime.Start(ctx, v, Command{Kind: pb.RunKind_RUN_KIND_SETUP, Dir: dir})
	if err != nil {
		return nil, err
	}
	if run := r.awaitEnd(ctx, key, forever); run != nil {
		return run, nil
	}
	return nil, ctx.Err()
}

func forgetSetup(r *Reconciler, v View) error {
	if v.Record.GetSetUpFor() == "" {
		return nil
	}
	return r.amend(func(record *pb.DirectoryRecord) { record.SetUpFor = "" })
}

func start(ctx context.Context, r *Reconciler, v View) error {
	if err := r.store.BeforeStart(ctx, v); err != nil {
		return err
	}
	return traced("start", launch)(ctx, r, v)
}

// launch thaws a process that was kept, or restores a dump, or starts the command.
func launch(ctx context.Context, r *Reconciler, v View) error {
	if err := r.Runtime.Prepare(ctx, v); err != nil || r.hold(v).Kind != NotHeld {
		return err
	}
	if v.Kept != nil {
		return thaw(ctx, r, v)
	}
	done, err := carryOn(ctx, r, v)
	if !done && err == nil {
		_, err = r.Runtime.Start(ctx, v, Command{Kind: pb.RunKind_RUN_KIND_GUEST, Permit: permit(r, v)})
	}
	if errors.Is(err, errNoLease) {
		return nil // The next look waits for one.
	}
	return err
}

func permit(r *Reconciler, v View) Permit {
	return func() (lease time.Duration, err error) {
		if v.Spec.GetExclusive() {
			if lease = r.member.leaseFor(r, v.Order.GetAttempt()); lease == 0 {
				return 0, errNoLease
			}
		}
		// The supervisor's own record does not outlast a power cut.
		if v.can.Once {
			err = r.amend(func(record *pb.DirectoryRecord) { record.BegunAttempt = v.Order.GetAttempt() })
		}
		return lease, err
	}
}

// prove returns once the guest has proved ok or has ended.
func prove(ctx context.Context, r *Reconciler, v View) error {
	ctx, end := r.host.Span(ctx, "prove", v.Order)
	upAt, err := awaitProof(ctx, r, v)
	if end(err); errors.Is(err, errEnded) {
		return nil
	} else if err != nil {
		return err
	}
	r.update(func(s *state) { s.attempt.upAt = upAt })
	if v.Order.GetMove() == "" {
		return nil
	}
	// From now on it belongs here, even if this machine restarts before a leader has heard so.
	return r.amend(func(record *pb.DirectoryRecord) { record.ProvedAttempt = v.Order.GetAttempt() })
}

func awaitProof(ctx context.Context, r *Reconciler, v View) (upAt time.Duration, err error) {
	ready := v.Spec.GetReady()
	// back is when it was last seen on its way to its cards.
	var back time.Duration
	for now := r.View(); now.Facts.Alive; now = r.View() {
		// A live process is launched some time before it runs.
		guest := now.Guest
		since := time.Duration(max(guest.GetStartedAt(), guest.GetUpAt()))
		waited := r.now() - since
		ok, pause := waited >= stayUpFor, stayUpFor-waited
		switch {
		case guest.GetParking().GetWhy() != "":
			ok, pause = false, LookEvery
		case guest.GetParking() != nil || guest.GetLaunch().GetPortable() != nil && guest.GetUpAt() == 0:
			ok, pause, back = false, firstCommandCheck, r.now()
		case ready == nil:
			upAt = max(since, back)
		case ready.Port != nil:
			port := guest.GetLaunch().GetPorts()[ready.GetPort()]
			r.Say("does not yet accept connections on port %d", port)
			ok = r.Runtime.Accepts(ctx, guest, port)
			pause, upAt = min(max(firstPortCheck, waited/10), slowestCheck), r.now()
		default:
			// A move can be taken back. Otherwise the guest runs on, and would never be known to if the checks ended.
			if ok, err = check(ctx, r, v); err != nil && v.Order.GetMove() != "" {
				return 0, err
			} else if err != nil {
				r.Say("is not yet ready: its check cannot be run: %v", err)
			}
			pause, upAt = min(max(firstCommandCheck, waited/10), slowestCheck), r.now()
		}
		// A guest whose first process has gone proves nothing, however long the rest take to stop.
		if r.View().Guest.GetStopAt() != 0 {
			pause = LookEvery
		} else if ok {
			return upAt, nil
		}
		if r.awaitEnd(ctx, KeyOf(guest), pause); ctx.Err() != nil {
			return 0, ctx.Err()
		}
	}
	return 0, errEnded
}

// check runs the ready command once, as a guest like any other.
func check(ctx context.Context, r *Reconciler, v View) (ok bool, err error) {
	key, err := r.Runtime.Start(ctx, v, Command{Kind: pb.RunKind_RUN_KIND_CHECK})
	if err != nil {
		return false, err
	}
	run := r.awaitEnd(ctx, key, checkWithin)
	if run == nil {
		if err := r.Runtime.Stop(&pb.StopRun{Key: key, Why: "took too long"}); err != nil {
			return false, err
		}
		if run = r.awaitEnd(ctx, key, forever); run == nil {
			return false, ctx.Err()
		}
	}
	r.Say("is not yet ready: its check %s", run.GetDetail())
	return run.GetSucceeded(), r.host.Supervisor.Forget(key)
}
