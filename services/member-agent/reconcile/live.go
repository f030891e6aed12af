package reconcile

import (
	"cmp"
	"context"

	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/blake3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A live process is never asked to stop. It is frozen and dumped, and then kept for as long as a move might be
// reverted. To the leader that is a guest which has stopped, and thawing or restoring it is the next attempt's start.
// Where an order says no dump, or the dump fails and the work falls back, it is stopped like any other guest.

const (
	settleEvery = 2 * time.Millisecond
	wakesWithin = 30 * time.Second
	// What is in a dump's way is often gone a moment later, such as a connection that is just being made.
	dumpTries, dumpAgainAfter = 3, 200 * time.Millisecond
)

// Digest covers what a process was started with, and leaves out what may change under one that carries on.
func Digest(spec *pb.Spec) string {
	fixed := proto.CloneOf(spec)
	fixed.Id, fixed.Ship, fixed.ShipDigest = "", "", cmp.Or(spec.GetShipDigest(), spec.GetShip())
	fixed.Batch, fixed.Fallback, fixed.SnapshotEvery, fixed.Demoted = nil, pb.Fallback_FALLBACK_UNSPECIFIED, nil, false
	fixed.Migrate, fixed.ModeUnnamed = pb.Migrate_MIGRATE_PROCESS, false
	fixed.Needs = &pb.Needs{Ports: spec.GetNeeds().GetPorts(), Gpus: spec.GetNeeds().GetGpus()}
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(fixed) // It came to us encoded.
	return fmt.Sprintf("%x", blake3.Sum256(encoded))[:24]
}

// demotes reports whether the owner's own work has to be confined here, lest its process get more than it has had on
// another member. That is the leader's word, and never the dump's.
func (h *Host) demotes(spec *pb.Spec, order *pb.Order) bool {
	most, can := order.GetPrivilege(), fleet.MobilityOf(spec)
	return can.Live && spec.GetUser() == h.OwnerName && most != pb.Privilege_PRIVILEGE_UNSPECIFIED &&
		most < h.OwnerPrivilege && (can.Insists || h.Restores())
}

// carries reports whether this member could dump and restore a spec's guest without its asking. The owner's unconfined
// work would have to give up the machine's process ids and shared memory for that, and would start more slowly.
func (h *Host) carries(spec *pb.Spec) bool {
	confined := spec.GetUser() != h.OwnerName || spec.GetDemoted() || h.OwnerPrivilege == pb.Privilege_PRIVILEGE_CONFINED
	return confined && h.Restores()
}

// Live reports whether the guest is launched so that it can be dumped.
func (v *View) Live() bool { return v.can.Live }

// FirstAttempt is the one in which a run's command was started, or a later one that it was thawed as.
func FirstAttempt(run *pb.Run) uint32 {
	return cmp.Or(run.GetLaunch().GetPortable().GetImage().GetFirstAttempt(), run.GetLaunch().GetAttempt())
}

// Age is how long a run's process has been going, under any attempt and on any member.
func Age(run *pb.Run, now time.Duration) time.Duration {
	return Ran(run, now) + time.Duration(run.GetRanBefore()+run.GetLaunch().GetPortable().GetImage().GetAge())
}

func (v *View) observeProcess() {
	f, order, goal := &v.Facts, v.Order, v.Order.GetGoal()
	sameWork := func(run *pb.Run) bool {
		// Any change restarts a program, unless it has asked to be kept alive.
		return Digest(v.Spec) == run.GetLaunch().GetPortable().GetDigest() &&
			(v.can.Insists || f.Subtask || run.GetLaunch().GetSpec() == order.GetSpec())
	}
	sameCards := func(run *pb.Run) bool { return slices.Equal(order.GetGpus(), run.GetLaunch().GetAllowance().GetGpus()) }
	if kept := v.Kept; kept != nil {
		dumped := kept.GetHold().GetTrouble() == ""
		outdated := v.Spec != nil && (!sameWork(kept) || dumped && goal == pb.Goal_GOAL_RUN && !sameCards(kept))
		f.Superfluous = unwanted(order) || outdated || dumped && goal == pb.Goal_GOAL_STOP && order.GetMove() == ""
	}
	alive := !unwanted(order) && v.process() != nil
	f.Live, f.Dumpable = v.can.Live && !order.GetNoDump(), alive && !order.GetNoDump()
	if goal == pb.Goal_GOAL_STOP && order.GetNoDump() && !unwanted(order) {
		// The move that it was frozen for has failed, and it is to get its stop signal after all.
		f.Frozen = v.Kept != nil && v.Kept.GetStopAt() == 0
	}
	if goal == pb.Goal_GOAL_RUN {
		// A move can be reverted before its order to stop has been seen.
		overtaken := alive && !f.Started && v.Spec != nil && sameWork(v.LastGuest) && sameCards(v.LastGuest)
		f.Frozen = overtaken || v.Guest.GetHold() != nil && Living(v.Guest) && v.Guest.GetStopAt() == 0
	}
	f.DumpDue = alive && (v.dumpSpent || v.dumpedFor != v.dumpWanted())
}

// process returns the guest that is running, if it is a live process.
func (v *View) process() *pb.Run {
	if run := v.LastGuest; run.GetUpAt() != 0 && Living(run) && run.GetStopAt() == 0 && run != v.Kept {
		return run
	}
	return nil
}

// dumpWanted names the move whose target is to copy a first dump while the guest runs on.
func (v *View) dumpWanted() string {
	if v.Order.GetReader() == "" || v.Order.GetNoDump() {
		return ""
	}
	return v.Order.GetMove()
}

func processReport(r *Reconciler, v View) *pb.ProcessReport {
	launched := v.LastGuest.GetLaunch().GetPortable()
	if launched == nil && !v.can.Live {
		return nil
	}
	report := &pb.ProcessReport{Imaged: r.dumps.Current(), Misfit: v.attempt.misfit}
	report.Signalled = v.LastGuest.GetSignalledUnix() != 0 && !v.LastGuest.GetHold().GetKept()
	if v.LastGuest.GetUpAt() != 0 {
		report.Platform, report.Privilege = launched.GetPlatform(), launched.GetPrivilege()
	}
	if trouble := v.Kept.GetHold().GetTrouble(); trouble != "" {
		report.Trouble, report.Stays = trouble, true
	} else if v.trouble != nil {
		report.Trouble = Brief(v.trouble.Error())
	}
	return report
}

// undumped is why a process has no dump.
type undumped struct{ error }

func (u undumped) Unwrap() error { return u.error }

// dump leaves a guest held and still, with a dump unless it fails.
func dump(ctx context.Context, r *Reconciler, v View, spanName string) (err error) {
	// A guest that is half way off its cards, or half dumped, is of no use to whatever order comes next.
	ctx, end := r.host.Span(context.WithoutCancel(ctx), spanName, v.Order)
	defer func() { end(err) }()
	r.Say("is being dumped")
	defer showProgress(ctx, r)()
	if err = r.Runtime.Park(ctx, v.process()); errors.Is(err, ErrUnreachable) {
		return err
	}
	if err == nil {
		err = r.Runtime.Dump(ctx, r.View())
	}
	if err != nil {
		err = undumped{fmt.Errorf("its process could not be dumped, as %w", err)}
	}
	r.update(func(s *state) { s.trouble = err })
	return err
}

// showProgress keeps work that has no measure of its own from passing for stuck.
func showProgress(ctx context.Context, r *Reconciler) (done func()) {
	ctx, done = context.WithCancel(ctx)
	r.host.Scheduler.Go(func() {
		for r.sleep(ctx, LookEvery/2) {
			r.Progress()
		}
	})
	return done
}

// preDump stops the guest for a whole dump only if its memory cannot be copied as it runs.
func preDump(ctx context.Context, r *Reconciler, v View) error {
	traced, end := r.host.Span(ctx, "pre-dump", v.Order)
	done := showProgress(ctx, r)
	declined := r.Runtime.PreDump(traced, v)
	done()
	if end(ctx.Err()); declined == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	_ = dump(ctx, r, v, "dump ahead")
	return resume(r, v.process())
}

// release lets a process that is held carry on as an attempt.
func release(r *Reconciler, run *pb.Run, attempt uint32, lease time.Duration) error {
	err := r.Runtime.Hold(&pb.HoldRun{Key: KeyOf(run), Attempt: attempt, LeaseUntil: int64(lease)})
	if errors.Is(err, ErrUnreachable) {
		return err
	}
	return nil // Any other means that it is ending.
}

// resume is release for one that was held only to be dumped.
func resume(r *Reconciler, run *pb.Run) error {
	return release(r, run, run.GetLaunch().GetAttempt(), 0)
}

// dumpAhead gives a move's target a first dump, so that only what differs from it is left for the gap. With no such
// move it removes the last one. A failure is left for the stop to meet again, as a connection may have closed by then.
func dumpAhead(ctx context.Context, r *Reconciler, v View) (err error) {
	wanted := v.dumpWanted()
	if wanted != "" {
		if err = preDump(ctx, r, v); ctx.Err() != nil {
			// The next order decides whether it is made again or removed.
			r.update(func(s *state) { s.dumpSpent = true })
			return err
		}
	} else if err := r.dumps.Clear(); err != nil {
		r.host.Log.Warn("cannot remove a dump", "directory", r.Name, "error", err)
	}
	r.update(func(s *state) { s.dumpedFor, s.dumpSpent = wanted, false })
	return err
}

// holdDumped holds a process, with a dump that goes with its directory, for as long as a snapshot needs.
func holdDumped(ctx context.Context, r *Reconciler, v View) (end func() error, err error) {
	run := v.process()
	if run == nil && r.dumps.Current() {
		return func() error { return nil }, nil
	} else if run == nil {
		return nil, undumped{errors.New("its process has no dump")}
	}
	end = func() error {
		if now := r.View(); now.process() == nil {
			return errors.New("its guest is not running") // It has been let run, to stop.
		}
		r.Say("")
		return resume(r, run)
	}
	r.update(func(s *state) { s.dumpSpent = true })
	if err := dump(ctx, r, v, "dump"); err != nil {
		return nil, cmp.Or(end(), err)
	}
	return end, nil
}

// freeze is the stop of a live process.
func freeze(ctx context.Context, r *Reconciler, v View) error {
	run := v.process()
	if v.Order.GetReader() == "" && run.GetLaunch().GetRewinds() {
		// It may never be restored, so a checkpoint that it is writing is to be finished first.
		r.store.BeforeStop(ctx, v)
	}
	err := dumpAlone(ctx, r, v)
	// Leaving its cards and coming back takes too long to be done on the off chance.
	for try := 1; try < dumpTries && len(v.Order.GetGpus()) == 0; try++ {
		if _, failed := errors.AsType[undumped](err); !failed || errors.Is(err, ErrUnreachable) {
			break
		}
		if err := resume(r, run); err != nil || !r.sleep(ctx, dumpAgainAfter) {
			return cmp.Or(err, ctx.Err())
		}
		err = dumpAlone(ctx, r, v)
	}
	switch {
	case errors.Is(err, ErrUnreachable):
		return err
	case err == nil:
		return keep(r, run, "")
	case v.can.FallsBack || v.Order.GetFallsBack():
		return cmp.Or(resume(r, run), stopUnheld(ctx, r))
	default:
		return keep(r, run, Brief(err.Error()))
	}
}

// stopUnheld stops a guest that has just been let go, once it has had the time to wake.
func stopUnheld(ctx context.Context, r *Reconciler) error {
	awaitWaking(ctx, r)
	return stop(ctx, r, r.View())
}

// awaitWaking waits for a guest whose dump has failed, unless it is parked for the owner too.
func awaitWaking(ctx context.Context, r *Reconciler) {
	for began := r.now(); r.now()-began < wakesWithin; r.sleep(context.WithoutCancel(ctx), settleEvery) {
		if parking := r.View().LastGuest.GetParking(); parking == nil || parking.GetWhy() != "" {
			return
		}
	}
}

// dumpAlone takes the dump that goes with the directory as it is. Nothing else may write there, so the commands beside
// the guest are ended.
func dumpAlone(ctx context.Context, r *Reconciler, v View) error {
	err := dump(ctx, r, v, "dump")
	for _, other := range r.View().Alive {
		if KeyOf(other) == KeyOf(v.process()) {
			continue
		}
		if err := r.Runtime.Stop(&pb.StopRun{Key: KeyOf(other), Why: "was stopped, as its guest was frozen"}); err != nil {
			return err
		}
		// A command's record is forgotten as soon as it has ended.
		for run := other; run != nil && Living(run); run, _ = r.find(KeyOf(other)) {
			r.sleep(context.WithoutCancel(ctx), settleEvery)
		}
	}
	if err != nil {
		return errors.Join(err, r.dumps.Clear())
	}
	return r.dumps.MarkCurrent()
}

// keep leaves a process frozen until it is thawed or discarded. trouble is why it has no dump.
func keep(r *Reconciler, run *pb.Run, trouble string) error {
	err := r.Runtime.Hold(&pb.HoldRun{Key: KeyOf(run), Hold: &pb.Hold{Kept: true, Trouble: trouble}})
	if err == nil || errors.Is(err, ErrUnreachable) {
		return err
	}
	// Something has asked it to stop meanwhile, and it has run since its dump was taken.
	return r.dumps.Clear()
}

// thaw lets a guest that is held carry on, as the order's attempt.
func thaw(_ context.Context, r *Reconciler, v View) error {
	var lease time.Duration
	if v.LastGuest.GetLaunch().GetLeaseUntil() != 0 {
		lease = r.member.leaseFor(r, v.Order.GetAttempt())
	}
	if err := r.dumps.Settle(); err != nil {
		return fmt.Errorf("could not be thawed: %w", err)
	}
	r.update(func(s *state) { s.dumpSpent = true })
	return release(r, v.LastGuest, v.Order.GetAttempt(), lease)
}

func discard(ctx context.Context, r *Reconciler, v View) error {
	return killKept(ctx, r, v, v.Kept, "was stopped")
}

// killKept waits until the process's dump and directory would outlast a power cut.
func killKept(ctx context.Context, r *Reconciler, v View, run *pb.Run, why string) error {
	if !unwanted(v.Order) {
		if err := r.dumps.Persist(); err != nil {
			r.host.Log.Warn("cannot make a dump durable", "directory", r.Name, "error", err)
		}
	}
	if err := r.Runtime.Stop(&pb.StopRun{Key: KeyOf(run), Why: why}); err != nil {
		return err
	}
	r.awaitEnd(ctx, KeyOf(run), forever)
	return ctx.Err()
}

func evict(ctx context.Context, r *Reconciler, v View) error {
	return dumpAndStop(ctx, r, v, "was stopped, as "+r.host.Owner.Hold(r.Name, nil).Why)
}

// mustBeDumped is false of work that names no mode, which gets its stop signal where no leader has chosen: a dump would
// add to a shortage, and a machine that shuts down may come back with other libraries.
func (v *View) mustBeDumped() bool {
	return v.Facts.Dumpable && (v.can.Insists || !v.Order.GetFallsBack())
}

// dumpAndStop ends a process that has to go although no order says so. Its next attempt starts from its dump, if any.
func dumpAndStop(ctx context.Context, r *Reconciler, v View, why string) error {
	run := v.process()
	if !v.mustBeDumped() || dumpAlone(ctx, r, v) != nil {
		return r.Runtime.Stop(&pb.StopRun{Key: KeyOf(run), Why: why})
	}
	if err := keep(r, run, ""); err != nil {
		return err
	}
	return killKept(ctx, r, v, run, why)
}

// carryOn starts the guest from its dump. It reports false if the command is to be started instead.
func carryOn(ctx context.Context, r *Reconciler, v View) (done bool, err error) {
	if !fleet.MobilityOf(v.Spec).Live && v.LastGuest.GetLaunch().GetPortable() == nil {
		return false, nil
	}
	if !r.dumps.Current() {
		return false, r.dumps.Clear()
	}
	dump, err := r.dumps.Describe()
	if err == nil && dump.GetWork() != Digest(v.Spec) {
		return false, r.dumps.Clear()
	}
	// A dump outlasts a change of mode.
	if err == nil && !v.can.Insists && !r.host.carries(v.Spec) {
		err = errors.New("its process could not be restored on this member")
	} else if err == nil {
		err = restore(ctx, r, v, dump)
		if _, failed := errors.AsType[Unrestorable](err); !failed {
			return true, err
		}
	}
	r.update(func(s *state) { s.trouble = err })
	// In a move the source still has the process, which is better than any fallback.
	if v.can.Insists && !v.can.FallsBack || v.Order.GetMove() != "" && carried(v.Order) {
		return true, fmt.Errorf("could not start: %w", err)
	}
	return true, giveUpDump(r, v, dump)
}

// giveUpDump has the next look start the command, among the files that went with the dump.
func giveUpDump(r *Reconciler, v View, dump *pb.Image) error {
	lost := &pb.Interruption{
		Attempt: v.Order.GetAttempt() - 1, Member: r.host.Name, How: pb.How_HOW_STATE,
		Cause: pb.Interruption_CAUSE_NOT_RESTORED, Lost: durationpb.New(time.Duration(dump.GetAge())),
	}
	if err := r.amend(func(record *pb.DirectoryRecord) { record.Interruption = lost }); err != nil {
		return err
	}
	return r.dumps.Clear()
}

func restore(ctx context.Context, r *Reconciler, v View, dump *pb.Image) (err error) {
	ctx, end := r.host.Span(ctx, "restore", v.Order)
	defer func() { end(err) }()
	r.Say("is being restored")
	if err := checkFit(r, v, dump); err != nil {
		return Unrestorable{err}
	}
	key, err := r.Runtime.Restore(ctx, v, dump, permit(r, v))
	if err != nil {
		return err
	}
	// Whatever becomes of the launch, it is waited for: only then is it known whether the dump has been used.
	run, err := awaitRestore(ctx, r, key)
	if err != nil || run.GetUpAt() != 0 {
		r.update(func(s *state) { s.dumpSpent = true })
		return err
	}
	if err := errors.Join(r.dumps.MarkCurrent(), r.host.Supervisor.Forget(key), ctx.Err()); err != nil {
		return err
	}
	if run.GetInterrupted() {
		return ErrAgain
	}
	return Unrestorable{errors.New(strings.TrimPrefix(run.GetDetail(), "could not start: "))}
}

func awaitRestore(ctx context.Context, r *Reconciler, key string) (*pb.Run, error) {
	for {
		switch run, current := r.find(key); {
		case !current || run == nil:
			return nil, ErrUnreachable
		case run.GetEnded() || run.GetUpAt() != 0:
			return run, nil
		case ctx.Err() != nil:
			_ = r.Runtime.Stop(&pb.StopRun{Key: key, Why: "was stopped"}) // The next look shows whether it is in reach.
			r.sleep(context.WithoutCancel(ctx), settleEvery)
		default:
			r.await(ctx, LookEvery)
		}
	}
}

func checkFit(r *Reconciler, v View, dump *pb.Image) error {
	misfit, err := r.Runtime.Misfit(v, dump)
	if misfit == nil {
		return err
	}
	r.update(func(s *state) { s.attempt.misfit = misfit })
	return errors.New("its process could not be restored: this member " + misfit.GetWhy())
}
