package faults

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// worker looks after one directory, as the agent's does: package plan says what is true of it, and what comes next.
type worker struct {
	*agent
	dir *directory
	// ordered is the leader's newest order, which becomes order only between actions.
	ordered, order   *pb.Order
	released, filled bool
	snapshotAt       time.Duration
	attempt          attempt

	doing    reconcile.Action
	until    time.Duration
	progress uint64
	// told is what the last look found, so that a change brings a beat.
	told reconcile.Facts
}

// attempt starts afresh with each.
type attempt struct {
	since, upAt             time.Duration
	copied, rested, starved bool
	failure                 string
	outcome                 *pb.Outcome
	snapshot                *pb.Snapshot
}

type view struct {
	reconcile.Runs
	facts reconcile.Facts
	spec  *pb.Spec
}

func (w *worker) give(order *pb.Order, released bool) {
	if reconcile.Supersedes(order, w.ordered) {
		w.doing = reconcile.Wait
	}
	w.ordered, w.released = order, w.released || released
}

func (w *worker) wants(attempt uint32) bool {
	return w != nil && w.ordered != nil && w.ordered.GetAttempt() == attempt
}

func placementOf(order *pb.Order) string {
	return fleet.ReplicaID(fleet.Qualify(order.GetKeyspace(), order.GetName()), order.GetIndex())
}

func (w *worker) view() view {
	d := reconcile.Directory{Name: w.dir.name, BootID: w.bootID(), Order: w.order, Spec: w.specs[w.order.GetSpec()], Record: w.dir.record}
	for _, r := range w.runs {
		if r.dir == w.dir || !r.GetEnded() && r.GetLaunch().GetPlacement() == placementOf(w.order) {
			d.Runs = append(d.Runs, r.Run)
		}
	}
	a, v := w.attempt, view{spec: d.Spec}
	v.Runs, v.facts = reconcile.Observe(d, reconcile.Facts{Copied: a.copied, Filled: w.filled, Proved: a.upAt != 0, Failed: a.failure != "", Collected: a.outcome != nil})
	f, stopping := &v.facts, w.order.GetGoal() == pb.Goal_GOAL_STOP
	f.Released = w.released
	f.Held = w.reclaimed > 0 && !f.Alive && !f.Finished && !f.Started && !stopping && v.spec != nil
	f.Blocked = !stopping && (v.Rivalled || f.Held || v.spec.GetExclusive() && !w.lease.Good(w.clock()))
	if every := v.spec.GetSnapshotEvery().AsDuration(); every > 0 && fleet.Carries(v.spec.GetMigrate()) && v.Guest != nil {
		if f.SnapshotDue = w.now >= w.snapshotAt && w.reclaimed == 0; f.Subtask && stopping {
			f.SnapshotDue = !a.rested && !f.Finished
		}
	}
	return v
}

func (w *worker) tick() {
	if w.doing == reconcile.Wait {
		w.adopt()
	}
	// A stop needs no spec.
	if w.order != nil && w.order.GetGoal() != pb.Goal_GOAL_STOP && w.attempt.failure == "" && w.spec(w.order.GetSpec()) == nil {
		return
	}
	v := w.view()
	if v.facts != w.told {
		w.told, w.changed = v.facts, true
	}
	if w.doing == reconcile.Wait {
		if w.doing = reconcile.Next(w.order, v.facts); w.doing != reconcile.Wait {
			w.until = w.now + w.takes()
		}
	}
	if w.doing != reconcile.Wait && w.now >= w.until && w.do(v) {
		w.doing = reconcile.Wait
		w.progress++
	}
}

func (w *worker) adopt() {
	switch old := w.order; {
	case w.ordered.GetAttempt() != old.GetAttempt() || old == nil && w.ordered != nil:
		w.attempt, w.changed = attempt{since: w.now}, true
	case w.ordered.GetGoal() != old.GetGoal():
		w.attempt.failure, w.changed = "", true
	}
	w.order = w.ordered
}

func (w *worker) runOf(record *pb.Run) *run {
	for _, r := range w.runs {
		if r.Run == record {
			return r
		}
	}
	return nil
}

func (w *worker) report() *pb.Report {
	v, a := w.view(), w.attempt
	r := &pb.Report{
		Directory: w.dir.name, Attempt: w.order.GetAttempt(), Goal: w.order.GetGoal(), Phase: reconcile.Phase(w.order, v.facts),
		Filled: v.facts.Filled, Whole: v.facts.Whole, Proved: v.facts.Proved, Begun: v.facts.Begun, Progress: w.progress, Snapshot: a.snapshot,
	}
	if v.spec == nil && !v.facts.Failed && r.GetGoal() != pb.Goal_GOAL_STOP {
		r.Phase = pb.Phase_PHASE_PREPARING
	}
	if len(v.Alive) > 0 && w.runOf(v.Alive[0]).parkedAt != 0 {
		r.Yield = &pb.Yield{Why: reclaimed, Since: durationpb.New(w.clock() - w.runOf(v.Alive[0]).parkedAt)}
	} else if v.facts.Held || a.starved && !v.facts.Started && r.GetGoal() == pb.Goal_GOAL_RUN {
		r.Yield = &pb.Yield{Why: reclaimed, Since: durationpb.New(w.now - a.since)}
	}
	if r.GetPhase() != pb.Phase_PHASE_ENDED {
		return r
	}
	r.Detail, r.Interrupted = cmp.Or(a.failure, v.Guest.GetDetail(), "was stopped"), v.Guest.GetInterrupted() && !v.facts.Failed
	if v.Guest.GetBootId() == w.bootID() {
		r.RanFor = durationpb.New(time.Duration(v.Guest.GetEndedAt() - v.Guest.GetStartedAt()))
	}
	if v.facts.Subtask {
		reconcile.AddEnding(r, v.Runs, v.facts, a.outcome)
	}
	return r
}
