//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const (
	keepOrphans = 24 * time.Hour
	// lookEvery bounds a wait that no event ends, such as for a snapshot to fall due.
	lookEvery = time.Second
	// tryAgainAfter is the pause after the keeper or a service was out of reach.
	tryAgainAfter = 100 * time.Millisecond
)

// errAgain marks a failure that passes, after which the action is tried again.
var errAgain = errors.New("it is to be tried again")

// worker looks after one directory. Its goroutine alone acts; others read its state to report and to serve chunks.
type worker struct {
	agent  *agent
	name   string
	files  *workdir.Dir
	writes *rewind.Tracker
	wake   wake.Signal
	// blocked is set while it may be waiting for another directory, a lease or the owner.
	blocked atomic.Bool

	mu sync.Mutex
	// latest is the leader's newest order. It becomes the state's only between actions, so that
	// no report answers an order while work on an earlier one is still going on.
	latest    *pb.Order
	released  bool
	interrupt context.CancelFunc
	state     state
}

// state is replaced field by field, and never changed through its pointers, so a copy can be read freely.
type state struct {
	order  *pb.Order
	spec   *pb.Spec
	record *pb.DirectoryRecord
	// user is that of its last spec.
	user string
	// filled is true of the directory from the end of its first complete copy.
	filled bool
	// setUp says that a subtask's setup has finished on this member.
	setUp      bool
	snapshotAt time.Time
	// imagedFor is the move that the image was made ahead of, and trouble why the last dump or restore failed.
	imagedFor, trouble string
	// rewound is the key of the last run whose unfinished files have been seen to.
	rewound       string
	snapshotError string
	attempt       attemptState
}

// attemptState starts afresh with each attempt.
type attemptState struct {
	since  time.Time
	copied bool
	// upAt is when the guest came up, on the boot clock, and is set once it has proved ok.
	upAt    time.Duration
	failure error
	waiting string
	ending  *ending
	// rested says that the snapshot of a stopped subtask has been tried.
	rested   bool
	snapshot *pb.Snapshot
	// mirrored says that a rank has been given rank 0's files.
	mirrored bool
	secrets  map[string][]byte
	// unsaved is set if it was killed while parked.
	unsaved *durationpb.Duration
	misfit  *pb.Misfit
	// starvedAt is when it last found the disk full.
	starvedAt time.Time
}

func newWorker(a *agent, name string) *worker {
	w := &worker{agent: a, name: name, wake: wake.New(), interrupt: func() {}}
	w.files = a.files.Open(name, w)
	w.writes = rewind.New(w.files)
	return w
}

// give passes on the leader's word. Work in hand is broken off only if the order asks for something else.
func (w *worker) give(order *pb.Order, released bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if reconcile.Supersedes(order, w.latest) {
		w.interrupt()
	}
	if released && !w.released || !proto.Equal(order, w.latest) {
		w.wake.Raise()
	}
	w.latest, w.released = order, w.released || released
}

// goalFor returns what the leader's newest order asks of this attempt, if it knows of it. w may be nil.
func (w *worker) goalFor(attempt uint32) pb.Goal {
	if w == nil {
		return pb.Goal_GOAL_UNSPECIFIED
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.latest.GetAttempt() != attempt {
		return pb.Goal_GOAL_UNSPECIFIED
	}
	return w.latest.GetGoal()
}

// currentOrder allows a nil w.
func (w *worker) currentOrder() *pb.Order {
	if w == nil {
		return nil
	}
	return w.currentState().order
}

func (w *worker) currentState() state {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.state
}

func (w *worker) update(change func(*state)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(&w.state)
}

func (w *worker) say(format string, args ...any) {
	w.update(func(s *state) { s.attempt.waiting = fmt.Sprintf(format, args...) })
}

func (w *worker) runs() []*pb.Run {
	runs, _ := w.agent.keeper.RunsOf(w.name, "")
	return runs
}

func (w *worker) run(ctx context.Context) {
	record := &pb.DirectoryRecord{}
	if err := w.agent.readRecord(w.recordFile(), record); err != nil {
		w.agent.Log.Error("leaving a directory alone", "directory", w.name, "error", err)
		return
	}
	w.update(func(s *state) { s.record = record })
	defer w.writes.Close()
	for ctx.Err() == nil {
		if gone := w.step(ctx); gone {
			return
		}
	}
}

// step takes up the latest order and does one thing about it.
func (w *worker) step(ctx context.Context) (gone bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if w.adopt(cancel) {
		w.changed(reconcile.Wait)
	}
	err, action := w.prepare(ctx), reconcile.Wait
	if err == nil {
		// Set before the look, so that a change which comes in between still wakes it.
		w.blocked.Store(true)
		v := w.view()
		w.blocked.Store(v.facts.Blocked)
		if w.passOnLimit(v); w.voidRepeat(v) {
			return false
		}
		if action = reconcile.Next(v.order, v.facts); action == reconcile.Wait || !v.current {
			w.dropCopies(v)
			w.dropTmp(v)
			w.await(ctx, min(lookEvery, max(v.timeLeft(), time.Millisecond)))
			return false
		}
		if action == reconcile.Remove {
			return w.remove(ctx)
		}
		err = w.do(tracing.Within(ctx, v.order.GetTraceparent()), action, v)
	}
	switch {
	case err == nil || ctx.Err() != nil:
	case errors.Is(err, supervisor.ErrUnreachable) || errors.Is(err, errAgain) || bus.Transient(err):
		bus.Pause(ctx, tryAgainAfter)
	case diskIsFull(err) && reconcile.OutwaitsFullDisk(w.currentOrder()):
		w.update(func(s *state) { s.attempt.starvedAt = time.Now() })
		w.say("waits for room on the disk of %s", w.agent.name)
		bus.Pause(ctx, lookEvery)
	case w.currentState().failed():
		// Some actions, such as a thaw, are tried whatever has failed, and a read-only disk would fail them without a pause.
		w.fail(err)
		bus.Pause(ctx, lookEvery)
	default:
		w.fail(err)
	}
	w.say("")
	w.changed(action)
	return false
}

// changed tells the leader and other workers what has happened. Most subtasks are brief, so only their ends and what takes long are news.
func (w *worker) changed(done reconcile.Action) {
	w.agent.rouse()
	s := w.currentState()
	routine := s.order.GetSubtask() && s.order.GetGoal() == pb.Goal_GOAL_RUN && s.order.GetMove() == "" && !s.failed()
	switch {
	case s.order == nil:
	case !routine:
		w.agent.beatNow.Raise()
	case done == reconcile.Collect || done == reconcile.Persist:
		w.agent.beatInTurn.Raise()
	case done == reconcile.Start:
		w.agent.beatSoon()
	}
}

// diskIsFull covers the owner's floor and cap too. The text is all that is left of a keeper's error.
func diskIsFull(err error) bool {
	return errors.Is(err, disk.ErrNoRoom) ||
		strings.Contains(err.Error(), syscall.ENOSPC.Error()) || strings.Contains(err.Error(), syscall.EDQUOT.Error())
}

func (w *worker) fail(err error) {
	move := tracing.Within(context.Background(), w.currentOrder().GetTraceparent())
	w.agent.Log.WarnContext(move, "cannot carry out an order", "directory", w.name, "error", err)
	w.update(func(s *state) { s.attempt.failure = err })
}

// adopt reports whether the order has changed in a way that the leader is waiting to hear of.
func (w *worker) adopt(interrupt context.CancelFunc) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, old := &w.state, w.state.order
	if s.order, w.interrupt = w.latest, interrupt; s.spec.GetId() != s.order.GetSpec() || s.spec.GetDemoted() != w.agent.demotes(s.spec, s.order) {
		s.spec = nil
	}
	switch {
	case s.order.GetAttempt() != old.GetAttempt() || old == nil && s.order != nil:
		s.attempt = attemptState{since: time.Now()}
	case s.order.GetGoal() != old.GetGoal():
		s.attempt.failure = nil
	default:
		return false
	}
	return true
}

// await reports whether ctx is still alive.
func (w *worker) await(ctx context.Context, most time.Duration) bool {
	select {
	case <-w.wake:
	case <-time.After(most):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (w *worker) do(ctx context.Context, action reconcile.Action, v view) error {
	switch action {
	case reconcile.Stop:
		w.writes.BeforeStop(ctx, v.job())
		return w.stop(ctx, v)
	case reconcile.Copy:
		return w.copyAhead(ctx, v)
	case reconcile.Fill:
		return w.fill(ctx, v)
	case reconcile.Persist:
		return w.persist(ctx, v)
	case reconcile.Overlay:
		return w.overlay(ctx, v)
	case reconcile.FinishOverlay:
		return w.finishOverlay(ctx)
	case reconcile.Collect:
		return w.collect(ctx, v)
	case reconcile.Rewind:
		return w.rewind(ctx, v)
	case reconcile.Expire:
		w.writes.BeforeStop(ctx, v.job())
		return w.expire(v)
	case reconcile.Setup:
		if v.facts.Subtask {
			return w.setUpOnce(ctx, v)
		}
		return w.setUp(ctx, v)
	case reconcile.Start:
		if err := w.takeCheckpoint(ctx, v); err != nil {
			return err
		}
		w.watchWrites(ctx, v)
		return w.start(ctx, v)
	case reconcile.Prove:
		return w.prove(ctx, v)
	case reconcile.Snapshot:
		w.snapshot(ctx, v)
	case reconcile.Freeze:
		return w.freezeForGood(ctx, v)
	case reconcile.Thaw:
		return w.thaw(v)
	case reconcile.Image:
		return w.imageAhead(ctx, v)
	case reconcile.Follow:
		w.files.FollowDump(ctx, v.job())
	case reconcile.Discard:
		return w.discard(ctx, v, v.Kept, "was stopped")
	case reconcile.Shelve:
		return w.shelve(ctx, v, "was stopped, as "+w.agent.warden.Evicts(w.name))
	case reconcile.Wait, reconcile.Remove:
	}
	return nil
}

// remove deletes the record first, so that a directory which is half gone can never pass for whole.
func (w *worker) remove(ctx context.Context) (gone bool) {
	w.writes.Close()
	w.update(func(s *state) { s.record, s.filled = &pb.DirectoryRecord{OrphanedAt: s.record.GetOrphanedAt()}, false })
	err := os.RemoveAll(w.recordFile())
	if err == nil {
		err = w.files.Remove(ctx)
	}
	if err != nil {
		w.agent.Log.Error("cannot remove a directory", "directory", w.name, "error", err)
		bus.Pause(ctx, time.Minute)
		return false
	}
	w.agent.mu.Lock()
	defer w.agent.mu.Unlock()
	delete(w.agent.workers, w.name)
	w.agent.shipper.wake.Raise()
	return true
}
