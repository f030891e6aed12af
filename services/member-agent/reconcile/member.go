package reconcile

import (
	"cmp"
	"context"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// metaPerBeat keeps a beat within one message. Further plans wait their turn.
const metaPerBeat = 4 * definition.MaxMetaBytes

// Member holds the newest assignment and the lease, and keeps a reconciler going for each directory.
type Member struct {
	host     Host
	applyNow wake.Signal
	// waking is held from the look at a parked guest's room until its stop has begun.
	waking sync.Mutex

	mu      sync.Mutex
	offered *pb.Assignment
	// newest outlasts the agent, and applied is nil until this one has obeyed a leader.
	newest, applied *pb.Mark
	// heard is the incarnation of the last leader that answered, and sparing says that it has guests left alone.
	heard       string
	sparing     bool
	lease       Lease
	reconcilers map[string]*Reconciler
}

// NewMember takes the position of the newest assignment that an earlier agent has recorded.
func NewMember(host Host, newest *pb.Mark) *Member {
	return &Member{host: host, applyNow: wake.New(), newest: newest, reconcilers: map[string]*Reconciler{}}
}

// Run applies assignments until ctx ends. That waits for the disk, which no beat may do.
func (m *Member) Run(ctx context.Context) {
	for m.host.Scheduler.Wait(ctx, m.applyNow, math.MaxInt64) {
		m.apply(ctx)
	}
}

// Push takes an assignment that answers no beat. An agent that has just started knows only the epoch that it last
// obeyed, and could take a straggler for news. Until a leader has accepted it, its name may even be another machine's.
func (m *Member) Push(assignment *pb.Assignment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.applied != nil {
		m.offer(assignment)
	}
}

func (m *Member) offer(assignment *pb.Assignment) {
	if !Older(assignment.GetMark(), m.offered.GetMark()) {
		m.offered = assignment
	}
	m.applyNow.Raise()
}

// admits turns down what is no news. A new incarnation comes from a backup and knows nothing of what has happened
// since, so it is obeyed only once it has been told what runs here.
func admits(assignment *pb.Assignment, newest, applied *pb.Mark) bool {
	position, obeyed := assignment.GetMark(), newest.GetIncarnation()
	return position != nil && !Older(position, newest) && !proto.Equal(position, applied) &&
		(obeyed == "" || obeyed == position.GetIncarnation() || obeyed == assignment.GetAdopted())
}

func (m *Member) apply(ctx context.Context) {
	m.mu.Lock()
	assignment, newest, applied := m.offered, m.newest, m.applied
	m.mu.Unlock()
	// Until the supervisor has said what runs, an order could start a second copy. The next beat brings it again.
	runs, current := m.host.Supervisor.Runs(Living)
	if !current || !admits(assignment, newest, applied) {
		return
	}
	// One leader never sends an older version after a newer, so only a new epoch is worth the wait for the disk.
	if position := assignment.GetMark(); !sameTerm(position, newest) {
		// A full disk is no reason to ignore an order, least of all one to stop.
		if err := m.host.Disk.RecordNewest(position); err != nil {
			m.host.Log.Error("cannot record the newest assignment", "error", err)
		}
	}
	if rest := assignment.GetGpuRest(); rest != nil {
		m.host.Owner.SetRest(rest.AsDuration())
	}
	var names []string
	if applied == nil {
		names = m.leftBehind(runs)
	}
	m.distribute(ctx, assignment, names)
}

// leftBehind lists what an earlier agent has left: directories on disk, and guests under the supervisor.
func (m *Member) leftBehind(runs []*pb.Run) []string {
	names, err := m.host.Disk.Directories()
	if err != nil {
		m.host.Log.Error("cannot list the working directories", "error", err)
	}
	for _, run := range runs {
		names = append(names, run.GetLaunch().GetDirectory())
	}
	return names
}

// distribute gives each directory its order, or the word that it has none.
func (m *Member) distribute(ctx context.Context, assignment *pb.Assignment, names []string) {
	orders := map[string]*pb.Order{}
	for _, order := range assignment.GetOrders() {
		name := order.GetDirectory().GetName()
		names, orders[name] = append(names, name), order
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, name := range names {
		if m.reconcilers[name] == nil && filepath.IsLocal(name) && filepath.Base(name) == name {
			r := newReconciler(m, name)
			m.reconcilers[name] = r
			defer m.host.Scheduler.Go(func() { r.run(ctx) })
		}
	}
	for name, r := range m.reconcilers {
		r.give(orders[name], slices.Contains(assignment.GetReleased(), name), slices.Contains(assignment.GetSpared(), name))
	}
	m.newest, m.applied, m.sparing = assignment.GetMark(), assignment.GetMark(), len(assignment.GetSpared()) > 0
	// Reconcilers tell the leader of what they do. That the assignment has been applied is urgent only for a lease.
	if m.lease.Good(m.host.Scheduler.Now()) {
		m.host.Fleet.Tell(Soon)
	} else {
		m.host.Fleet.Tell(AtOnce)
	}
}

// Applied returns the position of the assignment that is being obeyed, or nil before the first.
func (m *Member) Applied() *pb.Mark {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.applied
}

// Get returns nil for a directory that the member does not have.
func (m *Member) Get(directory string) *Reconciler {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.reconcilers[directory]
}

// All returns every directory's reconciler, by name.
func (m *Member) All() []*Reconciler {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.reconcilers), func(a, b *Reconciler) int { return cmp.Compare(a.Name, b.Name) })
}

// WakeBlocked has those look again that are waiting for something outside their own directory.
func (m *Member) WakeBlocked() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.reconcilers {
		if r.blocked.Load() {
			r.wake.Raise()
		}
	}
}

// RunsChanged takes the supervisor's news: runs of these directories have started or ended, or it has come or gone.
func (m *Member) RunsChanged(directories []string, connection bool) {
	urgent := connection
	m.mu.Lock()
	for name, r := range m.reconcilers {
		if connection || slices.Contains(directories, name) {
			r.wake.Raise()
			// A subtask's reconciler has more to do before it tells the leader.
			urgent = urgent || !r.Order().GetSubtask()
		}
	}
	m.mu.Unlock()
	m.WakeBlocked()
	if urgent {
		m.host.Fleet.Tell(AtOnce)
	}
}

// Describe adds to a beat what the member has obeyed, and a report on each directory that has an order.
func (m *Member) Describe(beat *pb.Beat) {
	m.mu.Lock()
	beat.Applied, beat.Incarnation, beat.Lease = m.applied, m.newest.GetIncarnation(), durationpb.New(m.lease.Length)
	wantsHoldings := m.sparing || m.hearsAnother()
	for _, name := range m.offered.GetReleased() {
		if m.reconcilers[name] != nil {
			beat.Deleting = append(beat.Deleting, name)
		}
	}
	m.mu.Unlock()
	if wantsHoldings {
		beat.Holdings = m.holdings()
	}
	metas := 0
	for _, r := range m.All() {
		report := r.report()
		meta := report.GetOutcome().GetMeta()
		if metas += len(meta); metas > metaPerBeat && meta != "" {
			report.Phase, report.Outcome = pb.Phase_PHASE_PREPARING, nil
		}
		if report != nil {
			beat.Reports = append(beat.Reports, report)
		}
	}
}

// hearsAnother reports whether the leader is of an incarnation that has yet to be obeyed.
func (m *Member) hearsAnother() bool {
	obeyed := m.newest.GetIncarnation()
	return obeyed != "" && m.heard != "" && m.heard != obeyed
}

// holdings lists the latest guest of each directory, for a leader that has been restored from a backup.
func (m *Member) holdings() *pb.Holdings {
	runs, current := m.host.Supervisor.Runs(isGuest)
	if !current {
		return nil
	}
	latest := map[string]*pb.Holding{}
	for _, run := range runs {
		if l := run.GetLaunch(); l.GetAttempt() > latest[l.GetDirectory()].GetAttempt() {
			latest[l.GetDirectory()] = &pb.Holding{
				Directory: l.GetDirectory(), Placement: l.GetPlacement(), Serial: l.GetSerial(), Spec: l.GetSpec(),
				Attempt: l.GetAttempt(), Gpus: l.GetAllowance().GetGpus(), Alive: Living(run),
			}
		}
	}
	byName := func(a, b *pb.Holding) int { return cmp.Compare(a.GetDirectory(), b.GetDirectory()) }
	return &pb.Holdings{Directories: slices.SortedFunc(maps.Values(latest), byName)}
}

// Hear takes the answer to a beat. If that renews the lease, it extends those of the guests that the leader still
// knows to be here, and reports true.
func (m *Member) Hear(reply *pb.BeatReply, sentAt time.Duration) bool {
	m.mu.Lock()
	before := m.heard
	if m.heard = cmp.Or(reply.GetMark().GetIncarnation(), before); m.heard != before && m.hearsAnother() {
		m.host.Fleet.Tell(AtOnce)
	}
	if reply.GetAssignment() != nil {
		m.offer(reply.GetAssignment())
	}
	lapsed := !m.lease.Good(m.host.Scheduler.Now())
	if !m.lease.Renew(reply, m.applied, sentAt) {
		m.mu.Unlock()
		return false
	}
	var keys []string
	runs, _ := m.host.Supervisor.Runs(func(run *pb.Run) bool {
		return Living(run) && run.GetLaunch().GetLeaseUntil() != 0
	})
	for _, run := range runs {
		if l := run.GetLaunch(); m.reconcilers[l.GetDirectory()].goalFor(l.GetAttempt()) != pb.Goal_GOAL_UNSPECIFIED {
			keys = append(keys, l.GetKey())
		}
	}
	until := m.lease.Until
	m.mu.Unlock()
	if len(keys) > 0 {
		// The next beat renews it, and a supervisor that is gone has taken the guest with it.
		_ = m.host.Supervisor.Renew(keys, until)
	}
	if lapsed {
		m.WakeBlocked()
	}
	return true
}

// leaseFor returns the lease on which an attempt may start, or 0. The order is checked under the same
// lock as the lease is read, so a lease that came with a newer assignment cannot cover an order that it withdrew.
func (m *Member) leaseFor(r *Reconciler, attempt uint32) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.lease.Good(m.host.Scheduler.Now()) || r.goalFor(attempt) != pb.Goal_GOAL_RUN {
		return 0
	}
	return m.lease.Until
}

// parkFor is how long a guest that cannot wake to save is waited for.
func (m *Member) parkFor() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	return cmp.Or(m.offered.GetParkFor(), durationpb.New(fleet.DefaultSettings().ParkFor)).AsDuration()
}

// Needs reports whether the supervisor's record of a run that has ended is still of use.
func (m *Member) Needs(run *pb.Run) bool {
	l := run.GetLaunch()
	r := m.Get(l.GetDirectory())
	if r == nil {
		return m.Applied() == nil
	}
	v := r.View()
	return v.Record == nil || l.GetKind() == pb.RunKind_RUN_KIND_EXEC || l.GetAttempt() >= v.Order.GetAttempt() ||
		l.GetKey() == KeyOf(v.LastGuest)
}

// DumpAll is for an agent that is about to stop all its guests, and whose reconcilers have ended.
func (m *Member) DumpAll(ctx context.Context, why string) {
	for _, r := range m.All() {
		if v := r.View(); v.mustBeDumped() {
			_ = dumpAndStop(ctx, r, v, why) // Then it is stopped like any other.
		} else if v.Kept != nil {
			_ = r.dumps.Persist()
		}
	}
}

// Unfed picks from living runs those that no other of them feeds, so that producers can be stopped first.
func (m *Member) Unfed(runs []*pb.Run) []*pb.Run {
	var fed []string
	for _, run := range runs {
		if order := m.Get(run.GetLaunch().GetDirectory()).Order(); order.GetGoal() == pb.Goal_GOAL_RUN {
			fed = append(fed, order.GetAfter()...)
		}
	}
	return slices.DeleteFunc(runs, func(run *pb.Run) bool { return slices.Contains(fed, run.GetLaunch().GetDirectory()) })
}
