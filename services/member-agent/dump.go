//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const (
	settleEvery = 2 * time.Millisecond
	// stillWithin allows for a process that is waiting for a slow disk.
	stillWithin = 30 * time.Second
	firstNudge  = 200 * time.Millisecond
)

// dump leaves a guest held and still, with an image unless it fails.
func (w *worker) dump(ctx context.Context, v view, run *pb.Run, spanName string) (err error) {
	// A guest that is half way off its cards, or half dumped, is of no use to whatever order comes next.
	ctx, end := tracing.Start(context.WithoutCancel(ctx), w.agent.tracer, spanName, v.attributes()...)
	defer func() { end(err) }()
	w.say("is being dumped")
	ticking, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		for bus.Pause(ticking, lookEvery/2) {
			w.files.Tick()
		}
	}()
	if err := w.agent.warden.Still(ctx, keyOf(run)); errors.Is(err, supervisor.ErrUnreachable) {
		return err
	} else if err != nil {
		return w.undumped(fmt.Errorf("it could not be held still: %w", err))
	}
	pids, err := w.awaitStill(ctx, run)
	if err == nil {
		if err = w.agent.disk.Room(proc.Memory(pids, 0)); err != nil {
			err = fmt.Errorf("its image would not fit: %w", err)
		}
	}
	if err == nil {
		err = w.writeImage(ctx, v, pids)
	}
	return w.undumped(err)
}

// writeImage lets a move's target follow the last dump, whose time is part of the gap.
func (w *worker) writeImage(ctx context.Context, v view, pids []int) error {
	var follow func(written <-chan struct{})
	if v.order.GetGoal() == pb.Goal_GOAL_STOP && v.order.GetReader() != "" {
		follow = func(written <-chan struct{}) { w.files.PublishDump(ctx, written) }
	}
	return w.files.Dump.Dump(w.ownView().LastGuest, pids, follow)
}

func (w *worker) undumped(err error) error {
	if err != nil {
		err = fmt.Errorf("its process could not be dumped, as %w", err)
	}
	w.noteTrouble(err)
	return err
}

func (w *worker) awaitStill(ctx context.Context, run *pb.Run) ([]int, error) {
	for began, nudgeAfter := time.Now(), firstNudge; time.Since(began) < stillWithin; bus.Pause(ctx, settleEvery) {
		found, err := w.agent.finder.Find()
		pids := found[proc.Tag(run.GetTag())]
		frozen := !slices.ContainsFunc(pids, func(pid int) bool { return !proc.Frozen(pid) })
		// CRIU drops whichever signal comes first in place of a waiting SIGSTOP, and then fails. Continuing the process takes that SIGSTOP away.
		if err != nil || frozen && !slices.ContainsFunc(pids, proc.StoppedTwice) {
			return pids, err
		}
		// One that has called vfork cannot stop until its child has got on a little.
		if frozen || time.Since(began) > nudgeAfter {
			nudgeAfter *= 2
			still := w.ownView().LastGuest.GetParking()
			moving := proto.CloneOf(cmp.Or(still, &pb.Parking{}))
			moving.Still = false
			err := w.agent.keeper.Park(keyOf(run), moving)
			time.Sleep(settleEvery)
			if err := errors.Join(err, w.agent.keeper.Park(keyOf(run), still)); err != nil {
				return nil, err
			}
		}
	}
	return nil, errors.New("it would not stand still")
}

// imageAhead gives a move's target a first image, so that only what differs from it is left for the gap. With no such move it removes the last one.
// A failure is left for the stop step to meet again, since a connection may have closed by then.
func (w *worker) imageAhead(ctx context.Context, v view) (err error) {
	wanted := v.imageWanted()
	if wanted == "" {
		if err := w.files.Dump.Clear(); err != nil {
			w.agent.Log.Warn("cannot remove an image", "directory", w.name, "error", err)
		}
	} else {
		_ = w.dump(ctx, v, v.process(), "dump ahead")
		err = w.letGo(&pb.HoldRun{Key: keyOf(v.process()), Attempt: v.process().GetLaunch().GetAttempt()})
	}
	w.update(func(s *state) { s.imagedFor = wanted })
	return err
}

// freezeForGood is the stop of a portable guest.
func (w *worker) freezeForGood(ctx context.Context, v view) error {
	run := v.process()
	fallback := run.GetLaunch().GetPortable().GetFallback()
	if v.spec != nil {
		fallback = v.spec.GetFallback()
	}
	switch err := w.dumpAlone(ctx, v); {
	case errors.Is(err, supervisor.ErrUnreachable):
		return err
	case err == nil:
		return w.keepFrozen(run, "")
	case fallback == pb.Fallback_FALLBACK_RESTART:
		return errors.Join(w.letGo(&pb.HoldRun{Key: keyOf(run), Attempt: run.GetLaunch().GetAttempt()}), w.stop(ctx, v))
	default:
		return w.keepFrozen(run, brief(err.Error()))
	}
}

// dumpAlone takes the image that goes with the directory as it is. Nothing else may write there, so the commands beside the guest are ended.
func (w *worker) dumpAlone(ctx context.Context, v view) error {
	run := v.process()
	err := w.dump(ctx, v, run, "dump")
	beside := func() []*pb.Run {
		return slices.DeleteFunc(w.ownView().Alive, func(other *pb.Run) bool { return keyOf(other) == keyOf(run) })
	}
	for others := beside(); len(others) > 0; others = beside() {
		if err := w.agent.keeper.Stop(keyOf(others[0]), "was stopped, as its guest was frozen"); err != nil {
			return err
		}
		time.Sleep(settleEvery)
	}
	if err != nil {
		return errors.Join(err, w.files.Dump.Clear())
	}
	return w.files.Dump.MarkCurrent()
}

func (w *worker) keepFrozen(run *pb.Run, trouble string) error {
	err := w.agent.keeper.Hold(&pb.HoldRun{Key: keyOf(run), Hold: &pb.Hold{Kept: true, Trouble: trouble}})
	if err == nil || errors.Is(err, supervisor.ErrUnreachable) {
		return err
	}
	// Something has asked it to stop meanwhile, and it has run since its image was taken.
	return w.files.Dump.Clear()
}

// discard kills a process that was kept, once its image and its directory would outlast a power cut.
func (w *worker) discard(ctx context.Context, v view, run *pb.Run, why string) error {
	if v.order != nil && !v.order.GetDiscard() && !v.order.GetCollect() {
		if err := w.files.Dump.Persist(); err != nil {
			w.agent.Log.Warn("cannot make an image durable", "directory", w.name, "error", err)
		}
	}
	if err := w.agent.keeper.Stop(keyOf(run), why); err != nil {
		return err
	}
	_, err := w.outcome(ctx, keyOf(run))
	return err
}

// shelveGuests is for an agent that is about to stop all its guests, and whose workers have ended.
func (a *agent) shelveGuests(ctx context.Context) {
	for _, w := range a.allWorkers() {
		if v := w.ownView(); v.facts.Dumpable {
			_ = w.shelve(ctx, v, "was stopped, as its member was shut down") // Then it is stopped like any other.
		} else if v.Kept != nil {
			_ = w.files.Dump.Persist()
		}
	}
}

// shelve ends a portable guest that has to go although no order says so. Its next attempt starts from its image, if it could be given one.
func (w *worker) shelve(ctx context.Context, v view, why string) error {
	run := v.process()
	if w.dumpAlone(ctx, v) != nil {
		return w.agent.keeper.Stop(keyOf(run), why)
	}
	if err := w.keepFrozen(run, ""); err != nil {
		return err
	}
	return w.discard(ctx, v, run, why)
}
