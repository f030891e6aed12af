//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// In most groups only rank 0 writes the checkpoint, and all read it. So what rank 0 has made is stored when it stops,
// and laid into the other ranks' directories before they start, except where they have written that name themselves.

const maxMirroredBytes = 64 << 20

func (v view) leadsGroup() bool { return v.order.GetRendezvous() != nil && v.order.GetIndex() == 0 }

func (v view) followsRankZero() bool { return v.order.GetRendezvous() != nil && !v.leadsGroup() }

// checkpointDue keeps a rank 0 from counting as stopped until the others can be given its files.
func (v view) checkpointDue() bool {
	return v.leadsGroup() && v.order.GetGoal() == pb.Goal_GOAL_STOP && v.Guest != nil && !v.attempt.rested &&
		!v.order.GetCollect() && !v.order.GetDiscard() && v.spec.GetMigrate() != pb.Migrate_MIGRATE_FRESH
}

// shippedBase is what a rank's own files are told from.
func (w *worker) shippedBase(ctx context.Context, v view) (*pb.Manifest, error) {
	if !v.order.GetSubtask() {
		return w.stored(ctx, v.shipped())
	}
	spec, err := w.agent.spec(ctx, v.order)
	if err != nil {
		return nil, err
	}
	base, _, err := w.base(ctx, spec)
	return base, err
}

// storeCheckpoint is given a snapshot, whose chunks the store has.
func (w *worker) storeCheckpoint(ctx context.Context, v view, store remote.Client, snapshot *pb.Manifest) (string, error) {
	base, err := w.shippedBase(ctx, v)
	if err != nil {
		return "", err
	}
	id, _, err := store.Store(ctx, cmp.Or(content.Changes(base, snapshot, guestsOwn), content.Empty(0)), content.FirstOf())
	return id, err
}

// mirrored lists the files that came from rank 0. It is kept among them, so that it travels and is snapshotted with them.
func (w *worker) mirrored() *pb.Manifest {
	laid := &pb.Manifest{}
	if raw, err := readAtMost(w.work, fleet.MirroredFile, maxMirroredBytes); err != nil || proto.Unmarshal(raw, laid) != nil {
		return nil
	}
	return laid
}

// ownChanges passes the names that may be a subtask's output.
func (w *worker) ownChanges(now *pb.Manifest) func(name string) bool {
	var own map[string]*pb.Entry
	laid := content.Files(w.mirrored())
	if len(laid) > 0 {
		own = content.Files(content.Changes(w.mirrored(), now, func(name string) bool { return laid[name] != nil }))
	}
	return func(name string) bool { return fleet.IsOutput(nil, name) && (laid[name] == nil || own[name] != nil) }
}

func (w *worker) takeCheckpoint(ctx context.Context, v view) error {
	id := v.order.GetRendezvous().GetCheckpoint()
	// With no checkpoint, rank 0 starts afresh, and what came from it earlier has to go.
	if !v.followsRankZero() || v.attempt.mirrored || id == "" && len(w.mirrored().GetEntries()) == 0 {
		return nil
	}
	w.say("is fetching rank 0's files from the store")
	base, errBase := w.shippedBase(ctx, v)
	changes, errChanges := w.lastTry(ctx, id, cmp.Or(v.order.GetRendezvous(), &pb.Rendezvous{}).CheckpointFrom, base)
	working, errScan := w.tree.Scan(ctx, content.ScanOptions{})
	err := errors.Join(errChanges, errBase, errScan)
	if err == nil {
		before := w.mirrored()
		want, laid := content.Mirror(working.Manifest, base, before, changes)
		// A file that is half laid in when this is broken off must not pass for the rank's own.
		pending := &pb.Manifest{Entries: before.GetEntries()}
		for name := range content.Files(laid) {
			pending.Entries = append(pending.Entries, &pb.Entry{Path: []byte(name)})
		}
		source := layered{w, v.shipped(), []layers{newLayers()}}
		source.layers[0].add(".", id, changes)
		for _, step := range [][2]*pb.Manifest{{working.Manifest, pending}, {want, pending}, {want, laid}} {
			if err == nil {
				err = w.syncMirrored(ctx, v, step[0], step[1], source)
			}
		}
	}
	if err != nil {
		return fmt.Errorf("could not be given rank 0's files: %w", err)
	}
	w.update(func(s *state) { s.attempt.mirrored = true })
	return nil
}

func (w *worker) syncMirrored(ctx context.Context, v view, want, laid *pb.Manifest, source content.Source) error {
	raw, err := proto.Marshal(laid)
	if err != nil {
		return err
	}
	record, read, err := content.WrapAs(fleet.MirroredFile, raw)
	if err != nil {
		return err
	}
	want = content.Graft(want, map[string]*pb.Manifest{".": record}, time.Now().UnixNano())
	if _, err := w.sync(ctx, v, want, source, content.SyncOptions{Local: read}); err != nil {
		return err
	}
	return w.tree.Flush()
}
