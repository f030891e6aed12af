//go:build linux

package agent

import (
	"cmp"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const (
	// consumersWithin keeps a consumer that never becomes ready from holding its producers back for ever.
	consumersWithin = 30 * time.Second
)

// view is a worker's state and its keeper's runs at one moment, and the facts that follow from them.
type view struct {
	state
	// current is false while the keeper is out of reach.
	current bool
	reconcile.Runs
	blockedBy string
	hold      enforce.Hold
	facts     reconcile.Facts
}

func placementID(order *pb.Order) string {
	return fleet.ReplicaID(fleet.Qualify(order.GetKeyspace(), order.GetName()), order.GetIndex())
}

// ownView leaves out what depends on other workers.
func (w *worker) ownView() view {
	w.mu.Lock()
	v, released := view{state: w.state}, w.released
	w.mu.Unlock()
	runs, current := w.agent.keeper.RunsOf(w.name, placementID(v.order))
	v.Runs, v.facts = reconcile.Observe(
		reconcile.Directory{Name: w.name, BootID: w.agent.bootID, Order: v.order, Spec: v.spec, Record: v.record, Runs: runs},
		reconcile.Facts{Copied: v.attempt.copied, Filled: v.filled, SetUp: v.setUp, Proved: v.attempt.upAt != 0, Failed: v.failed(), Collected: v.attempt.ending != nil})
	if v.current = current; v.Rivalled {
		v.blockedBy = "waits for an earlier copy on this member to stop"
	}
	f := &v.facts
	if f.SnapshotDue = v.snapshotDue(); v.order.GetSubtask() {
		v.addTimes()
	}
	f.RewindDue, f.CheckpointDue = v.rewindDue(), v.checkpointDue()
	f.Spared = v.order == nil && w.agent.lineage.spares(w.name)
	v.addProcess()
	orphanedAt := v.record.GetOrphanedAt()
	f.Released, f.Expired = released, orphanedAt != 0 && time.Since(time.Unix(orphanedAt, 0)) > keepOrphans
	return v
}

func (s state) failed() bool { return s.attempt.failure != nil }

func (s state) shipped() string { return reconcile.Shipped(s.order, s.record) }

func (w *worker) view() view {
	v := w.ownView()
	stopping := v.order.GetGoal() == pb.Goal_GOAL_STOP
	if stopping {
		v.blockedBy = ""
	}
	for _, name := range v.order.GetAfter() {
		other := w.agent.worker(name)
		if other == nil {
			continue
		}
		switch o := other.ownView(); {
		case stopping && o.facts.Alive:
			v.blockedBy = "waits for " + o.order.GetName() + ", which feeds it, to stop"
		case !stopping && !o.serving() && time.Since(v.attempt.since) < consumersWithin:
			v.blockedBy = "waits for " + o.order.GetName() + ", which it feeds, to be ready"
		}
	}
	if !stopping && v.spec.GetExclusive() && w.agent.leaseFor(w, v.order.GetAttempt()) == 0 {
		v.blockedBy = "waits for a lease from the leader"
	}
	if v.hold = w.hold(v); v.hold.Why != "" && !stopping {
		v.facts.Held, v.blockedBy = true, "waits, as "+v.hold.Why
	}
	v.facts.Blocked = v.blockedBy != ""
	v.facts.Evicted = v.facts.Dumpable && w.agent.warden.Evicts(w.name) != ""
	return v
}

// serving reports whether a consumer is ready to be fed: its ready check has passed or, if it has none, it has started.
func (v view) serving() bool {
	return v.order.GetGoal() == pb.Goal_GOAL_RUN && v.facts.Started && v.facts.Alive && v.Guest.GetStopAt() == 0 &&
		(v.facts.Proved || v.spec != nil && v.spec.GetReady() == nil)
}

// report returns nil for a directory that has no order.
func (w *worker) report() *pb.Report {
	v := w.view()
	if v.order == nil {
		return nil
	}
	r := &pb.Report{
		Directory: w.name, Attempt: v.order.GetAttempt(), Goal: v.order.GetGoal(), Phase: reconcile.Phase(v.order, v.facts),
		Filled: v.facts.Filled, Whole: v.facts.Whole, Proved: v.facts.Proved, Lost: errors.Is(v.attempt.failure, workdir.ErrLost), Shipped: v.shipped(),
		SetUpFor: v.record.GetSetUpFor(), Begun: v.facts.Begun, KeptFiles: v.record.GetKeptFiles(),
		Progress: w.files.Progress() + v.Setup.GetOutputBytes(), ReceivedBytes: w.files.Received(),
		Ports: v.Guest.GetLaunch().GetPorts(), Snapshot: v.attempt.snapshot, Killed: v.Guest.GetKilled() && v.Guest.GetHold() == nil, Detail: v.attempt.waiting,
		Yield: w.yield(v), Unsaved: v.attempt.unsaved, Process: w.processReport(v),
		Interruption: v.record.GetInterruption(), AtRisk: w.atRisk(v), SnapshotError: brief(v.snapshotError),
	}
	if !v.current || v.spec == nil && !v.facts.Failed && v.order.GetGoal() != pb.Goal_GOAL_STOP {
		r.Phase = min(r.GetPhase(), pb.Phase_PHASE_PREPARING)
	}
	now := proc.Now()
	if r.GetPhase() == pb.Phase_PHASE_ENDED {
		if r.Detail, r.Interrupted = v.Guest.GetDetail(), v.Guest.GetInterrupted() && !v.facts.Failed; v.facts.Failed {
			r.Detail = v.attempt.failure.Error()
		}
		if v.Guest.GetBootId() == w.agent.bootID {
			r.RanFor = durationpb.New(supervisor.Ran(v.Guest, now))
		}
		if v.facts.Subtask {
			v.addEnding(r)
		}
	} else if !v.facts.Started {
		r.Detail = cmp.Or(r.GetDetail(), v.blockedBy)
	}
	if stopAt := cmp.Or(v.LastGuest.GetHold().GetSince(), v.LastGuest.GetStopAt()); stopAt != 0 && v.LastGuest.GetBootId() == w.agent.bootID && v.order.GetGoal() == pb.Goal_GOAL_STOP {
		r.SinceStop = durationpb.New(now - time.Duration(stopAt))
	}
	if v.attempt.upAt != 0 && v.order.GetMove() != "" {
		r.SinceUp = durationpb.New(now - v.attempt.upAt)
	}
	r.Detail = brief(r.GetDetail())
	return r
}

// needs reports whether an ended run's record is still of use. w may be nil.
func (w *worker) needs(run *pb.Run) bool {
	if w == nil {
		return false
	}
	v := w.ownView()
	return v.record == nil || isExec(run) || run.GetLaunch().GetAttempt() >= v.order.GetAttempt() ||
		run.GetLaunch().GetKey() == v.LastGuest.GetLaunch().GetKey()
}

func brief(text string) string { return workdir.Brief(text) }
