//go:build linux

package agent

import (
	"context"
	"errors"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// takeProcessSnapshot stores a directory and the image that goes with it. Open files are taken as they are, since the process knows how far it had got.
// It returns neither a snapshot nor an error for work that would rather have one of its directory alone.
func (w *worker) takeProcessSnapshot(ctx context.Context, v view, store remote.Client) (*pb.Snapshot, error) {
	asking, cancel := context.WithTimeout(ctx, storePatience)
	defer cancel()
	key, err := w.dumpKey(asking)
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

	run, takenAt := v.process(), timestamppb.Now()
	var errDump error
	if run != nil {
		w.update(func(s *state) { s.imagedFor = restored })
		errDump = w.dump(ctx, v, run, "dump")
	} else if !w.image.Current() {
		errDump = errors.New("its process has no image")
	}
	var scanned *content.Scanned
	if errDump == nil {
		if scanned, err = w.tree.Scan(ctx, content.ScanOptions{Writing: w.writing}); err == nil {
			err = w.setAside(ctx, aside, unstored(scanned.Manifest, stored))
		}
	}
	if run != nil {
		if w.ownView().process() == nil {
			err = supervisor.ErrNoGuest // It has been let run, to stop.
		}
		err = errors.Join(err, w.letGo(&pb.HoldRun{Key: keyOf(run), Attempt: run.GetLaunch().GetAttempt()}))
	}
	if errDump != nil && err == nil && v.spec.GetFallback() == pb.Fallback_FALLBACK_RESTART {
		return nil, nil
	}
	if err = errors.Join(errDump, err); err != nil {
		return nil, err
	}

	w.say("")
	snapshot := &pb.Snapshot{Attempt: v.order.GetAttempt(), Shipped: v.shipped(), TakenAt: takenAt}
	if snapshot.Manifest, _, err = store.Store(ctx, scanned.Manifest, content.FirstOf(aside.read, w.tree.Read)); err != nil {
		return nil, err
	}
	process, err := w.image.Tree.Scan(ctx, content.ScanOptions{})
	if err != nil {
		return nil, err
	}
	// A process's memory holds its secrets.
	sealed, read, err := criu.Seal(ctx, key, process.Manifest, w.image.Tree.Read)
	if err != nil {
		return nil, err
	}
	snapshot.Bytes = content.Bytes(scanned.Manifest) + content.Bytes(process.Manifest)
	if snapshot.Image, _, err = store.Store(ctx, sealed, read); err != nil {
		return nil, err
	}
	return snapshot, nil
}
