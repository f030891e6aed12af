//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// firstSnapshotAfter comes early, or work that moves more often than it is snapshotted would never have one.
	firstSnapshotAfter = time.Minute
	retrySnapshotAfter = 30 * time.Second
	snapshotRounds     = 3
	frozenAtMost       = 30 * time.Second
	storePatience      = time.Minute
)

func snapshotEvery(spec *pb.Spec) time.Duration {
	if !fleet.Carries(spec.GetMigrate()) {
		return 0
	}
	return spec.GetSnapshotEvery().AsDuration()
}

// snapshotDue is false for a guest that is stopping or parked, which the keeper would not freeze.
func (v view) snapshotDue() bool {
	every := snapshotEvery(v.spec)
	return every > 0 && v.Guest != nil && v.Guest.GetStopAt() == 0 && v.Guest.GetParking() == nil &&
		age(v.Guest, proc.Now()) >= min(every, firstSnapshotAfter) && time.Now().After(v.snapshotAt)
}

// snapshot stores the directory. A failure costs the guest nothing yet, so it is reported and tried again.
func (w *worker) snapshot(ctx context.Context, v view) {
	// The worker does nothing else meanwhile, and it alone ends a subtask that is out of time.
	ctx, cancel := context.WithTimeout(ctx, v.timeLeft())
	defer cancel()
	snapshot, err := w.takeSnapshot(ctx, v)
	next, after := snapshotEvery(v.spec), w.ownView()
	if err != nil || len(snapshot.GetOpenFiles()) > 0 {
		next = min(next, retrySnapshotAfter)
	}
	// It is no fault that the guest has been parked or has ended meanwhile, or that its order is out of date.
	failed := err != nil && ctx.Err() == nil && (!v.facts.Alive || after.snapshotDue()) && fleet.CodeOf(err) != fleet.Forbidden
	if failed {
		w.agent.Log.Warn("cannot take a snapshot", "directory", w.name, "error", err)
	}
	w.update(func(s *state) {
		s.snapshotAt, s.attempt.snapshot = time.Now().Add(next), cmp.Or(snapshot, s.attempt.snapshot)
		s.attempt.rested = !v.facts.Alive && (err == nil || !v.facts.CheckpointDue)
		if err == nil {
			s.snapshotError = ""
		} else if failed {
			s.snapshotError = err.Error()
		}
	})
	if err != nil && v.facts.CheckpointDue {
		w.say("has stopped, and waits for the store to take its files for the other ranks: %v", err)
		bus.Pause(ctx, lookEvery)
	}
}

// takeSnapshot uploads in rounds while the guest runs, then freezes it for a last look. What that finds
// new is only copied aside, so the guest never stands still for the network.
func (w *worker) takeSnapshot(ctx context.Context, v view) (*pb.Snapshot, error) {
	store := w.holder(fleet.Store, "")
	store.Patience = storePatience
	if portable(v.spec) {
		if snapshot, err := w.takeProcessSnapshot(ctx, v, store); snapshot != nil || err != nil {
			return snapshot, err
		}
	}
	previous, _, err := w.storedVersion(ctx, v, storePatience)
	if err != nil {
		return nil, err
	}
	stored, err := w.uploadAhead(ctx, store)
	if err != nil {
		return nil, err
	}
	aside, err := newAside(w.dir)
	if err != nil {
		return nil, err
	}
	defer aside.file.Close()

	thaw, err := w.freeze(v)
	if err != nil {
		return nil, err
	}
	takenAt := timestamppb.Now()
	manifest, torn, err := w.wholeFiles(ctx, v, previous)
	if err == nil {
		for _, chunk := range content.Chunks(previous) {
			stored[content.HashOf(chunk.GetHash())] = true
		}
		err = w.setAside(ctx, aside, unstored(manifest, stored))
	}
	if err = errors.Join(err, thaw()); err != nil {
		return nil, err
	}
	id, _, err := store.Store(ctx, manifest, content.FirstOf(aside.read, w.tree.Read))
	if err != nil {
		return nil, err
	}
	snapshot := &pb.Snapshot{Manifest: id, Attempt: v.order.GetAttempt(), Bytes: content.Bytes(manifest), Shipped: v.shipped(), TakenAt: takenAt}
	if snapshot.OpenFiles = someNames(torn); v.leadsGroup() {
		if snapshot.Changes, err = w.storeCheckpoint(ctx, v, store, manifest); err != nil {
			return nil, err
		}
	}
	return snapshot, nil
}

// wholeFiles is the directory as a power cut would leave it, but that a half-written file keeps its previous version.
func (w *worker) wholeFiles(ctx context.Context, v view, previous *pb.Manifest) (*pb.Manifest, []string, error) {
	scanned, err := w.tree.Scan(ctx, content.ScanOptions{Writing: w.writing})
	if err != nil {
		return nil, nil, err
	}
	torn := w.halfWritten(ctx, v.Guest, scanned.Open, previous)
	return content.KeepPrevious(scanned.Manifest, previous, torn), torn, nil
}

func unstored(manifest *pb.Manifest, stored map[content.Hash]bool) []*pb.Chunk {
	return slices.DeleteFunc(content.Chunks(manifest), func(c *pb.Chunk) bool { return stored[content.HashOf(c.GetHash())] })
}

func (w *worker) freeze(v view) (thaw func() error, err error) {
	if !v.facts.Alive {
		return func() error { return nil }, nil
	}
	key := v.Guest.GetLaunch().GetKey()
	// A guest whose dump has just failed is still being woken.
	for deadline := time.Now().Add(stillWithin); portable(v.spec) && w.ownView().Guest.GetParking() != nil && time.Now().Before(deadline); {
		time.Sleep(settleEvery)
	}
	return func() error { return w.agent.keeper.Thaw(key) }, w.agent.keeper.Freeze(key, proc.Now()+frozenAtMost)
}

// uploadAhead returns the chunks that the store is then known to have.
func (w *worker) uploadAhead(ctx context.Context, store remote.Client) (map[content.Hash]bool, error) {
	for round := 1; ; round++ {
		scanned, err := w.tree.Scan(ctx, content.ScanOptions{Writing: w.writing})
		if err != nil {
			return nil, err
		}
		chunks := content.Chunks(scanned.Manifest)
		sent, err := store.Upload(ctx, chunks, w.tree.Read)
		if err != nil {
			return nil, err
		}
		if sent >= littleLeft && round < snapshotRounds {
			continue
		}
		missing, err := store.Missing(ctx, chunks)
		stored := map[content.Hash]bool{}
		for _, chunk := range chunks {
			stored[content.HashOf(chunk.GetHash())] = true
		}
		for _, chunk := range missing {
			delete(stored, content.HashOf(chunk.GetHash()))
		}
		return stored, err
	}
}

func (w *worker) setAside(ctx context.Context, aside *aside, chunks []*pb.Chunk) error {
	if err := w.room(content.Size(chunks)); err != nil {
		return err
	}
	for _, chunk := range chunks {
		hash := content.HashOf(chunk.GetHash())
		data := w.tree.Read(hash)
		if data == nil {
			return errors.New("a file changed while the guest was frozen")
		}
		if err := cmp.Or(aside.add(hash, data), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
