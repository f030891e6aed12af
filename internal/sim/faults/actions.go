package faults

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const diskFull = "could not write: no space left on device"

// takes is drawn, so that faults fall between any two actions.
func (w *worker) takes() time.Duration {
	if w.doing == reconcile.Stop || w.doing == reconcile.Start {
		return 0
	}
	return oneOf(w.world, 0, 0, tick, w.upTo(2*time.Second))
}

// do reports whether the action is over, be it by a failure.
func (w *worker) do(v view) bool {
	switch w.doing {
	case reconcile.Stop:
		for _, record := range v.Alive {
			w.stop(w.runOf(record), "was stopped", w.clock())
		}
		return len(v.Alive) == 0
	case reconcile.Copy, reconcile.Fill:
		return w.pull(w.doing == reconcile.Fill)
	case reconcile.Persist:
		w.amend(func(r *pb.DirectoryRecord) { r.Whole = true })
	case reconcile.Start:
		w.start(v)
	case reconcile.Prove:
		return w.prove(v)
	case reconcile.Snapshot:
		w.snapshot(v)
	case reconcile.Collect:
		// After a restart, an agent that was told to stop has had no need of the spec until now.
		spec := w.spec(w.order.GetSpec())
		if spec == nil || !w.connected() {
			return false
		}
		w.attempt.outcome = reconcile.Outcome(v.Runs, v.facts)
		addLines(w.attempt.outcome, spec)
		// Only a retry has a use for a subtask's files.
		outcome := w.attempt.outcome
		if spec.GetBatch().GetStage() == fleet.WorkStage && outcome.GetExited() && !outcome.GetSucceeded() {
			outcome.Output = w.keep()
		}
	case reconcile.Remove:
		w.checkRemoval(w.dir)
		w.dir.removed = true
		w.directories = slices.DeleteFunc(w.directories, func(d *directory) bool { return d == w.dir })
		w.runs = slices.DeleteFunc(w.runs, func(r *run) bool { return r.dir == w.dir })
	default:
		w.violate("%s is to take action %d, which no simulated work needs", w.dir.name, w.doing)
	}
	return true
}

func (w *worker) writable() bool {
	if w.attempt.starved = w.full > 0 && reconcile.OutwaitsFullDisk(w.order); w.full > 0 && !w.attempt.starved {
		w.attempt.failure = diskFull
	}
	return w.full == 0
}

func (w *worker) amend(change func(*pb.DirectoryRecord)) bool {
	if !w.writable() {
		return false
	}
	w.dir.record = proto.CloneOf(w.dir.record)
	change(w.dir.record)
	return true
}

func (w *worker) pull(final bool) bool {
	from, found := w.order.GetDirectory(), state{}
	var source *directory
	if holder := from.GetFromHolder(); holder != nil {
		if source = w.byName[holder.GetMember()].serve(holder.GetDirectory(), w.name, final); source == nil || !w.connected() {
			return false
		}
		found = source.state
	} else if id := cmp.Or(from.GetCarriedOver(), from.GetFromManifest()); id != "" {
		if !w.connected() {
			return false
		}
		found = w.snapshots[id]
	}
	if w.writable() {
		w.dir.state, w.dir.source, w.dir.torn = found, source, !final || source != nil && source.torn
		w.filled, w.attempt.copied = final, w.attempt.copied || !final
	}
	return true
}

// serve returns a directory that this reader may copy now, or nil.
func (m *member) serve(name, reader string, final bool) *directory {
	if !m.connected() {
		return nil
	}
	w := m.agent.worker(name)
	if w == nil || w.order.GetReader() != reader {
		return nil
	}
	if f := w.view().facts; !f.Filled || final && (f.Alive || w.order.GetGoal() != pb.Goal_GOAL_STOP) {
		return nil
	}
	return w.dir
}

func (w *worker) start(v view) {
	attempt := w.order.GetAttempt()
	if v.spec.GetBatch().GetOnce() && !w.amend(func(r *pb.DirectoryRecord) { r.BegunAttempt = attempt }) || !w.writable() {
		return
	}
	d := dutyOf(fleet.Qualify(w.order.GetKeyspace(), w.order.GetName()), w.order.GetIndex(), v.spec)
	r := &run{duty: d, dir: w.dir, spec: v.spec, saves: math.MaxInt, Run: &pb.Run{
		BootId: w.bootID(), StartedAt: int64(w.clock()),
		Launch: &pb.Launch{Kind: pb.RunKind_RUN_KIND_GUEST, Directory: w.dir.name, Placement: placementOf(w.order), Attempt: attempt},
	}}
	if w.order.GetSubtask() {
		r.saves, _ = strconv.Atoi(v.spec.GetCommand()[0]) // The users write it.
	}
	if v.spec.GetExclusive() {
		r.leaseUntil = w.lease.Until
	}
	w.say("%s: attempt %d in %s starts, at save %d", w.name, attempt, w.dir.name, w.dir.state.saves)
	w.checkStart(r, w.order, w.applied)
	w.dir.state.line, w.runs = &line{from: w.dir.state}, append(w.runs, r)
	w.Placements++
}

func (w *worker) prove(v view) bool {
	if !v.facts.Alive {
		return true
	}
	if v.Guest.GetStopAt() != 0 || w.reclaimed > 0 {
		return false
	}
	if w.attempt.upAt = w.clock(); w.order.GetMove() != "" {
		w.amend(func(r *pb.DirectoryRecord) { r.ProvedAttempt = w.order.GetAttempt() })
	}
	return true
}

func (w *worker) snapshot(v view) {
	w.snapshotAt, w.attempt.rested = w.now+v.spec.GetSnapshotEvery().AsDuration(), !v.facts.Alive
	if w.connected() && fleet.Carries(v.spec.GetMigrate()) {
		w.attempt.snapshot = &pb.Snapshot{Manifest: w.keep(), Attempt: w.order.GetAttempt()}
	}
}

// keep puts the directory into the store.
func (w *worker) keep() string {
	id := manifest(len(w.snapshots))
	w.snapshots[id] = w.dir.state
	return id
}
