package reconcile

import (
	"math"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// consumersWithin keeps a consumer that never becomes ready from holding its producers back for ever.
	consumersWithin = 30 * time.Second
	// firstSnapshotAfter comes early, or work that moves more often than it is snapshotted would never have one.
	firstSnapshotAfter = time.Minute
	forever            = time.Duration(math.MaxInt64)
)

// View is a directory's state and its runs at one moment, and the facts that follow from them.
type View struct {
	state
	Runs
	Facts Facts
	// Current is false while the supervisor is out of reach.
	Current bool
	// TimeLeft is how long a running subtask has until its limit.
	TimeLeft time.Duration

	now       time.Duration
	can       fleet.Mobility
	blockedBy string
	hold      Hold
}

// View leaves out what depends on other directories, the lease and the owner.
func (r *Reconciler) View() View {
	v := View{state: r.current(), now: r.now()}
	runs, current := r.host.Supervisor.RunsOf(r.Name, PlacementOf(v.Order))
	v.Current, v.can = current, fleet.MobilityOf(v.Spec)
	v.can.Live = v.can.Insists || v.can.Live && r.host.carries(v.Spec)
	v.observe(r.Name, r.host.BootID, runs)
	v.observeDue()
	v.observeProcess()
	orphanedAt := v.Record.GetOrphanedAt()
	v.Facts.Expired = orphanedAt != 0 && r.host.Scheduler.Wall().Sub(time.Unix(orphanedAt, 0)) > keepOrphans
	return v
}

// fullView adds what View leaves out.
func (r *Reconciler) fullView() View {
	v := r.View()
	stopping := v.Order.GetGoal() == pb.Goal_GOAL_STOP
	if v.Rivalled && !stopping {
		v.blockedBy = "waits for an earlier copy on this member to stop"
	}
	for _, name := range v.Order.GetAfter() {
		other := r.member.Get(name)
		if other == nil {
			continue
		}
		switch o := other.View(); {
		case stopping && o.Facts.Alive:
			v.blockedBy = "waits for " + o.Order.GetName() + ", which feeds it, to stop"
		case !stopping && !o.serving() && v.now-v.attempt.since < consumersWithin:
			v.blockedBy = "waits for " + o.Order.GetName() + ", which it feeds, to be ready"
		}
	}
	if !stopping && v.Spec.GetExclusive() && r.member.leaseFor(r, v.Order.GetAttempt()) == 0 {
		v.blockedBy = "waits for a lease from the leader"
	}
	if v.hold = r.hold(v); v.hold.Kind != NotHeld && !stopping {
		v.Facts.Held, v.blockedBy = true, "waits, as "+v.hold.Why
	}
	v.Facts.Blocked = v.blockedBy != ""
	v.Facts.Evicted = v.process() != nil && !unwanted(v.Order) && r.host.Owner.Hold(r.Name, nil).Kind == Evicted
	return v
}

// hold says what keeps a guest that is not running from starting.
func (r *Reconciler) hold(v View) Hold {
	if v.Facts.Alive || v.Facts.Finished {
		return Hold{}
	}
	switch hold, goal := r.host.Owner.Hold(r.Name, v.Allowance()), v.Order.GetGoal(); {
	case hold.Kind == Evicted:
		// The leader can tell the rest from the member's facts. Only this keeps it from starting a stopped guest again.
		return hold
	case v.Spec == nil || v.Facts.Started || goal == pb.Goal_GOAL_STOP:
		return Hold{}
	case goal == pb.Goal_GOAL_RECEIVE && hold.Kind == Occupied:
		return Hold{}
	case hold.Kind == NotHeld && len(v.Order.GetGpus()) < int(v.Spec.GetNeeds().GetGpus()):
		return Hold{Withheld, r.host.Name + " has no GPU free for it"}
	default:
		return hold
	}
}

// Busy reports whether something runs in the directory, or is about to.
func (r *Reconciler) Busy() bool {
	v := r.View()
	waits := v.Facts.Started || v.starving() || r.hold(v).Kind != NotHeld
	return !v.Current || v.Facts.Alive || v.Kept != nil ||
		v.Order != nil && v.Order.GetGoal() != pb.Goal_GOAL_STOP && !waits
}

// observeDue adds what falls due with time, or with a guest's end.
func (v *View) observeDue() {
	f, guest, stopping := &v.Facts, v.Guest, v.Order.GetGoal() == pb.Goal_GOAL_STOP
	// A guest that is stopping or parked uses none of its time, and the supervisor would not pause it.
	running := guest != nil && guest.GetStopAt() == 0 && guest.GetParking() == nil
	v.TimeLeft = forever
	if limit := v.Spec.GetBatch().GetTime().AsDuration(); limit > 0 && running {
		v.TimeLeft = limit - v.Order.GetRanFor().AsDuration() - Ran(guest, v.now)
	}
	f.Overdue = v.TimeLeft <= 0
	unrested := stopping && guest != nil && !v.attempt.rested
	switch every := v.snapshotEvery(); {
	case every == 0:
	case f.Subtask && stopping:
		f.SnapshotDue = unrested && !f.Finished
	default:
		age := v.now - time.Duration(guest.GetStartedAt())
		f.SnapshotDue = running && age >= min(every, firstSnapshotAfter) && v.now > v.snapshotAt
	}
	// A rank 0 does not count as stopped until the others can be given its files.
	f.CheckpointDue = v.LeadsGroup() && unrested && !unwanted(v.Order) && v.can.KeepsFiles
	f.RewindDue = v.rewindDue()
	f.OutputDue = !f.Alive && (stopping || f.Started) && !f.Finished && !unwanted(v.Order) &&
		v.LastGuest.GetOutputBytes() > 0 && v.flushed != outputOf(v.LastGuest)
}

func (v *View) snapshotEvery() time.Duration {
	if !v.can.Carries {
		return 0
	}
	return v.Spec.GetSnapshotEvery().AsDuration()
}

// rewindDue reports whether the last guest may have left files unfinished that have yet to be seen to.
func (v *View) rewindDue() bool {
	run := v.LastGuest
	attempt := run.GetLaunch().GetAttempt()
	if v.Order == nil || v.Order.GetDiscard() || !v.Facts.Filled || !run.GetEnded() || v.rewound == KeyOf(run) ||
		v.Record.GetInterruption().GetAttempt() >= attempt {
		return false
	}
	if run.GetHold().GetKept() {
		return false // Its dump carries on among these very files.
	}
	tears := !run.GetCaught() && len(run.GetOpenFiles()) > 0
	return v.Record.GetVoidAttempt() == attempt || run.GetSignalledUnix() != 0 && (run.GetLaunch().GetRewinds() || tears)
}

// serving reports whether a consumer is ready to be fed: its ready check has passed or, with none, it has started.
func (v *View) serving() bool {
	return v.Order.GetGoal() == pb.Goal_GOAL_RUN && v.Facts.Started && v.Facts.Alive && v.Guest.GetStopAt() == 0 &&
		(v.Facts.Proved || v.Spec != nil && v.Spec.GetReady() == nil)
}

// starving reports whether it is waiting for room on the disk.
func (v *View) starving() bool {
	return v.attempt.starvedAt != 0 && v.now-v.attempt.starvedAt < 2*LookEvery
}

// Evicted reports whether the guest has given way to a shortage.
func (v *View) Evicted() bool { return v.hold.Kind == Evicted }

// Allowance is what the spec's commands may use.
func (v *View) Allowance() *pb.Allowance {
	needs := v.Spec.GetNeeds()
	return &pb.Allowance{
		User: v.Spec.GetUser(), MemoryBytes: needs.GetMemoryBytes(), Gpus: v.Order.GetGpus(),
		GpuMemoryBytes: needs.GetGpuMemoryBytes(), IdleTimeout: v.Spec.GetIdleTimeout(),
		ManyFiles: needs.GetOpenFiles() > 0, Revocable: needs.GetRevocable(),
	}
}

// LeadsGroup is true of a group's rank 0.
func (s state) LeadsGroup() bool { return s.Order.GetRendezvous() != nil && s.Order.GetIndex() == 0 }

// FollowsRankZero is true of its other ranks.
func (s state) FollowsRankZero() bool { return s.Order.GetRendezvous() != nil && !s.LeadsGroup() }

func (s state) failed() bool { return s.attempt.failure != nil }

// Shipped is the shipment that the directory holds.
func (s state) Shipped() string {
	if s.Record.GetWhole() {
		return s.Record.GetShipped()
	}
	return s.Order.GetDirectory().GetShipped()
}
