package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	keepOrphans = 24 * time.Hour
	// LookEvery bounds a wait that no event ends, such as for a snapshot to fall due.
	LookEvery = time.Second
	// tryAgainAfter is the pause after the supervisor or a service was out of reach.
	tryAgainAfter = 100 * time.Millisecond
)

// Reconciler brings one directory into line with its order. Its goroutine alone acts, and any other may look.
type Reconciler struct {
	Name    string
	Runtime Runtime

	member *Member
	host   *Host
	store  Store
	dumps  Dumps
	wake   wake.Signal
	// blocked is set while it may be waiting for another directory, a lease or the owner.
	blocked atomic.Bool
	// progress counts work that the store does not see.
	progress atomic.Uint64

	mu sync.Mutex
	// latest is the leader's newest order. It becomes the state's only between actions, so that
	// no report answers an order while work on an earlier one is still going on.
	latest    *pb.Order
	interrupt context.CancelFunc
	state     state
}

// state is replaced field by field, and never changed through its pointers, so a copy can be read freely.
type state struct {
	Order *pb.Order
	// Spec is nil until it has been fetched, which for an order to stop it never is. User is that of the last one.
	Spec *pb.Spec
	User string
	// Record is nil until it has been read.
	Record *pb.DirectoryRecord

	released, spared bool
	// filled is true from the end of the first complete copy, and setUp once a subtask's setup has finished here.
	filled, setUp bool
	snapshotAt    time.Duration
	snapshotError string
	// dumpedFor is the move that the dump was made ahead of. dumpSpent says that it has served its purpose.
	dumpedFor string
	dumpSpent bool
	// trouble is why the last dump or restore failed.
	trouble error
	// rewound is the key of the last run whose unfinished files have been seen to.
	rewound string
	// flushed is the last output that has been waited for.
	flushed output
	attempt attempt
}

// output is how much a run has printed.
type output struct {
	key   string
	bytes uint64
}

func outputOf(run *pb.Run) output { return output{KeyOf(run), run.GetOutputBytes()} }

// attempt is the state that starts afresh with each.
type attempt struct {
	// upAt is when the guest came up, and is set once it has proved ok. starvedAt is when it last found the disk full.
	since, upAt, starvedAt time.Duration
	copied                 bool
	failure                error
	waiting                string
	ending                 *ending
	// rested says that the snapshot of a stopped subtask has been tried.
	rested   bool
	snapshot *pb.Snapshot
	// unsaved is set if it was killed while parked.
	unsaved *durationpb.Duration
	misfit  *pb.Misfit
	sampled sampled
}

func newReconciler(m *Member, name string) *Reconciler {
	r := &Reconciler{Name: name, member: m, host: &m.host, wake: wake.New(), interrupt: func() {}}
	r.Runtime, r.store, r.dumps = m.host.Open(r)
	return r
}

func (r *Reconciler) run(ctx context.Context) {
	defer r.store.Close()
	record, err := r.store.ReadRecord()
	if err != nil {
		r.host.Log.Error("leaving a directory alone", "directory", r.Name, "error", err)
		return
	}
	r.update(func(s *state) { s.Record = record })
	for ctx.Err() == nil && r.member.Get(r.Name) == r {
		r.step(ctx)
	}
}

// step takes up the latest order, and does the one thing that the plan says.
func (r *Reconciler) step(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if r.adopt(cancel) {
		r.tell(Wait)
	}
	action, err := Wait, r.prepare(ctx)
	if err == nil {
		// It is set before the look, so that a change which comes in between still wakes it.
		r.blocked.Store(true)
		v := r.fullView()
		r.blocked.Store(v.Facts.Blocked)
		if passOnLimit(r, v); voidRepeat(r, v) {
			return
		}
		if action = Next(v.Order, v.Facts); action == Wait || !v.Current {
			r.store.Tidy(v)
			r.await(ctx, min(LookEvery, max(v.TimeLeft, time.Millisecond)))
			return
		}
		err = actions[action](r.host.Within(ctx, v.Order.GetTraceparent()), r, v)
	}
	if err != nil && ctx.Err() == nil {
		r.handle(ctx, err)
	}
	r.Say("")
	r.tell(action)
}

// handle waits out a failure that passes, and fails the order for any other.
func (r *Reconciler) handle(ctx context.Context, err error) {
	switch s := r.current(); {
	case errors.Is(err, ErrUnreachable) || errors.Is(err, ErrAgain) || r.host.Passing(err):
		r.sleep(ctx, tryAgainAfter)
	case (errors.Is(err, ErrNoRoom) || r.host.DiskFull(err)) && outwaitsFullDisk(s.Order):
		r.update(func(s *state) { s.attempt.starvedAt = r.now() })
		r.Say("waits for room on the disk of %s", r.host.Name)
		r.sleep(ctx, LookEvery)
	default:
		traced := r.host.Within(ctx, s.Order.GetTraceparent())
		r.host.Log.WarnContext(traced, "cannot carry out an order", "directory", r.Name, "error", err)
		r.update(func(s *state) { s.attempt.failure = err })
		// Some actions, such as a thaw, are tried whatever has failed, and a read-only disk would fail them for ever.
		if s.failed() {
			r.sleep(ctx, LookEvery)
		}
	}
}

// tell lets the leader and other reconcilers know. Most subtasks are brief, so only their starts and ends are news.
func (r *Reconciler) tell(done Action) {
	r.member.WakeBlocked()
	s := r.current()
	routine := s.Order.GetSubtask() && s.Order.GetGoal() == pb.Goal_GOAL_RUN && s.Order.GetMove() == "" && !s.failed()
	switch {
	case s.Order == nil:
	case !routine:
		r.host.Fleet.Tell(AtOnce)
	case done == Collect || done == Persist:
		r.host.Fleet.Tell(InTurn)
	case done == Start:
		r.host.Fleet.Tell(Soon)
	}
}

// give passes on the leader's word. Work in hand is broken off only if the order asks for something else.
func (r *Reconciler) give(order *pb.Order, released, spared bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if supersedes(order, r.latest) {
		r.interrupt()
	}
	if released && !r.state.released || !proto.Equal(order, r.latest) {
		r.wake.Raise()
	}
	r.latest, r.state.released, r.state.spared = order, r.state.released || released, spared
}

// ReleaseOrphan has a directory that has no order deleted before its day is up.
func (r *Reconciler) ReleaseOrphan() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest == nil {
		r.host.Log.Warn("deleting a directory before its day is up, as the member is past its cap on disk",
			"directory", r.Name)
		r.state.released = true
		r.wake.Raise()
	}
}

// adopt reports whether the order has changed in a way that the leader is waiting to hear of.
func (r *Reconciler) adopt(interrupt context.CancelFunc) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, old := &r.state, r.state.Order
	s.Order, r.interrupt = r.latest, interrupt
	if s.Spec.GetId() != s.Order.GetSpec() || s.Spec.GetDemoted() != r.host.demotes(s.Spec, s.Order) {
		s.Spec = nil
	}
	switch {
	case s.Order.GetAttempt() != old.GetAttempt() || old == nil && s.Order != nil:
		s.attempt = attempt{since: r.now()}
	case s.Order.GetGoal() != old.GetGoal():
		s.attempt.failure = nil
	default:
		return false
	}
	return true
}

// prepare squares the record with the order, and fetches the order's spec.
func (r *Reconciler) prepare(ctx context.Context) error {
	s := r.current()
	if s.failed() || s.Order == nil && s.released {
		return nil
	}
	if orphan := s.Order == nil && !s.spared; orphan != (s.Record.GetOrphanedAt() != 0) {
		var since int64
		if orphan {
			r.host.Log.Warn("the leader no longer mentions a directory; it is kept for a day", "directory", r.Name)
			since = r.host.Scheduler.Wall().Unix()
		}
		if err := r.amend(func(record *pb.DirectoryRecord) { record.OrphanedAt = since }); err != nil {
			return err
		}
	}
	if s.Order == nil {
		return nil
	}
	// A stop needs no spec, and must not wait for a leader to supply one.
	if err := r.checkEstablished(s); err != nil || s.Spec != nil || s.Order.GetGoal() == pb.Goal_GOAL_STOP {
		return err
	}
	spec, err := r.host.Fleet.Spec(ctx, s.Order)
	if err != nil {
		return err
	}
	if demoted := r.host.demotes(spec, s.Order); demoted != spec.GetDemoted() {
		spec = proto.CloneOf(spec)
		spec.Demoted = demoted
	}
	r.update(func(s *state) { s.Spec, s.User = spec, spec.GetUser() })
	r.tell(Wait)
	return nil
}

// checkEstablished keeps a guest from starting afresh, unnoticed, in place of state that has gone.
func (r *Reconciler) checkEstablished(s state) error {
	switch dir := s.Order.GetDirectory(); {
	case !dir.GetEstablished() && !s.Record.GetWhole():
	case r.store.Missing():
		r.update(func(s *state) { s.Record, s.filled = &pb.DirectoryRecord{}, false })
		return ErrLost
	case !s.Record.GetWhole():
		// Only the record was lost, and the leader remembers what it said.
		return r.amend(func(record *pb.DirectoryRecord) { record.Whole, record.Shipped = true, dir.GetShipped() })
	}
	return nil
}

// amend changes the directory's record, on disk first.
func (r *Reconciler) amend(change func(*pb.DirectoryRecord)) error {
	s := r.current()
	record := proto.CloneOf(s.Record)
	record.User = cmp.Or(s.User, record.GetUser())
	change(record)
	if err := r.store.WriteRecord(record); err != nil {
		return fmt.Errorf("could not write its record: %w", err)
	}
	r.update(func(s *state) { s.Record = record })
	return nil
}

// goalFor returns what the leader's newest order asks of this attempt, if it knows of it. r may be nil.
func (r *Reconciler) goalFor(attempt uint32) pb.Goal {
	if order := r.newest(); order.GetAttempt() == attempt {
		return order.GetGoal()
	}
	return pb.Goal_GOAL_UNSPECIFIED
}

func (r *Reconciler) newest() *pb.Order {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.latest
}

// Order returns the one that is being worked on. r may be nil.
func (r *Reconciler) Order() *pb.Order {
	if r == nil {
		return nil
	}
	return r.current().Order
}

func (r *Reconciler) current() state {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state
}

func (r *Reconciler) update(change func(*state)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.state)
}

// Say tells users what the action in hand is waiting for. The words follow the guest's name.
func (r *Reconciler) Say(format string, args ...any) {
	r.update(func(s *state) { s.attempt.waiting = fmt.Sprintf(format, args...) })
}

// Progress shows the leader that work is going on, so that a move does not time out.
func (r *Reconciler) Progress() { r.progress.Add(1) }

func (r *Reconciler) now() time.Duration { return r.host.Scheduler.Now() }

// await ends early if the directory's order or runs change, and sleep does not. Both report whether ctx is alive.
func (r *Reconciler) await(ctx context.Context, most time.Duration) bool {
	return r.host.Scheduler.Wait(ctx, r.wake, most)
}

func (r *Reconciler) sleep(ctx context.Context, d time.Duration) bool {
	return r.host.Scheduler.Wait(ctx, nil, d)
}

// awaitEnd waits for a run to end. It returns nil if that takes longer than most, or ctx ends.
func (r *Reconciler) awaitEnd(ctx context.Context, key string, most time.Duration) *pb.Run {
	for began := r.now(); ; {
		if run, _ := r.find(key); run.GetEnded() {
			return run
		}
		if left := most - (r.now() - began); left <= 0 || !r.await(ctx, min(left, LookEvery)) {
			return nil
		}
	}
}

func (r *Reconciler) find(key string) (run *pb.Run, current bool) {
	runs, current := r.host.Supervisor.RunsOf(r.Name, "")
	if i := slices.IndexFunc(runs, func(run *pb.Run) bool { return KeyOf(run) == key }); i >= 0 {
		return runs[i], current
	}
	return nil, current
}
