//go:build linux

// Package upload puts a directory in the store: whole as a snapshot, or as what a subtask has left when it ends.
package upload

import (
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	"cmp"
	"context"
	"errors"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const (
	snapshotRounds = 3
	storePatience  = time.Minute
	leastRoom      = 64 * units.MiB
)

// Snapshot stores a directory as a power cut would leave it, but that a half-written file keeps its previous version.
func Snapshot(
	ctx context.Context, d *workdir.Dir, t *rewind.Tracker, j workdir.Job, hold reconcile.HoldStill,
) (*pb.Snapshot, error) {
	previous, err := d.Member.Latest(ctx, j, storePatience)
	if err != nil {
		return nil, err
	}
	var torn []string
	snapshot, files, err := take(ctx, d, j, hold, previous.Manifest, func(now *content.Scanned) *pb.Manifest {
		torn = rewind.HalfWritten(ctx, d, j.Guest, now.Open, previous.Manifest)
		t.MarkLogs(ctx, now, torn)
		return content.KeepPrevious(now.Manifest, previous.Manifest, torn)
	})
	if err != nil {
		return nil, err
	}
	if snapshot.OpenFiles = rewind.SomeNames(torn); !j.LeadsGroup() {
		return snapshot, nil
	}
	// The other ranks are given what rank 0 has made, whose chunks the store now has.
	base, err := d.Member.Base(ctx, j)
	if err == nil {
		made := cmp.Or(content.Changes(base, files, writes.Own), content.Empty(0))
		snapshot.Changes, _, err = d.Member.Store(j, "", storePatience).Store(ctx, made, content.FirstOf())
	}
	if err != nil {
		return nil, err
	}
	return snapshot, nil
}

// ProcessSnapshot stores a directory and the dump that hold leaves with it. Open files are taken as they are, since
// the process knows how far it had got.
func ProcessSnapshot(
	ctx context.Context, d *workdir.Dir, t *rewind.Tracker, j workdir.Job, hold reconcile.HoldStill,
) (*pb.Snapshot, error) {
	asking, cancel := context.WithTimeout(ctx, storePatience)
	defer cancel()
	key, err := d.Member.DumpKey(asking, d.Name)
	if err != nil {
		return nil, err
	}
	snapshot, _, err := take(ctx, d, j, hold, nil, func(now *content.Scanned) *pb.Manifest {
		// The next member may be one that cannot restore it.
		t.MarkLogs(ctx, now, rewind.HalfWritten(ctx, d, j.Guest, now.Open, nil))
		return now.Manifest
	})
	if err != nil {
		return nil, err
	}
	dump, err := d.Dump.Tree.Scan(ctx, content.ScanOptions{})
	if err != nil {
		return nil, err
	}
	// A process's memory holds its secrets.
	sealed, read, err := criu.Seal(ctx, key, dump.Manifest, d.Dump.Tree.Read)
	store := d.Member.Store(j, "", storePatience)
	// Results may be as large as the directory is now. Earlier dumps stay in the store for a while after the next has
	// replaced them, and would otherwise fill it.
	store.ForResults = snapshot.GetBytes() + leastRoom
	if err == nil {
		snapshot.Image, _, err = store.Store(ctx, sealed, read)
	}
	if err != nil {
		return nil, err
	}
	snapshot.Bytes += content.Bytes(dump.Manifest)
	return snapshot, nil
}

// take uploads in rounds while the guest runs, then holds it for a last look, of which choose picks what to store. What
// is new then is only copied aside, so the guest never stands still for the network. The store has all of previous.
func take(
	ctx context.Context, d *workdir.Dir, j workdir.Job, hold reconcile.HoldStill, previous *pb.Manifest,
	choose func(*content.Scanned) *pb.Manifest,
) (*pb.Snapshot, *pb.Manifest, error) {
	store := d.Member.Store(j, "", storePatience)
	stored, err := uploadAhead(ctx, d, j, store)
	if err != nil {
		return nil, nil, err
	}
	for _, chunk := range content.Chunks(previous) {
		stored[content.HashOf(chunk.GetHash())] = true
	}
	scratch, err := content.NewScratch(d.Path)
	if err != nil {
		return nil, nil, err
	}
	defer scratch.Close()
	snapshot := &pb.Snapshot{Attempt: j.Order.GetAttempt(), Shipped: j.Shipped(), TakenAt: timestamppb.Now()}
	release, err := hold()
	if err != nil {
		return nil, nil, err
	}
	var files *pb.Manifest
	scanned, err := d.Scan(ctx, j, content.ScanOptions{Writing: d.Writing})
	if err == nil {
		files = choose(scanned)
		err = setAside(ctx, d, scratch, content.Except(content.Chunks(files), func(h content.Hash) bool { return stored[h] }))
	}
	if err = errors.Join(err, release()); err == nil {
		snapshot.Manifest, _, err = store.Store(ctx, files, content.FirstOf(scratch.Read, d.Tree.Read))
	}
	snapshot.Bytes = content.Bytes(files)
	return snapshot, files, err
}

// uploadAhead returns the chunks that the store is then known to have.
func uploadAhead(
	ctx context.Context, d *workdir.Dir, j workdir.Job, store remote.Client,
) (map[content.Hash]bool, error) {
	for round := 1; ; round++ {
		scanned, err := d.Scan(ctx, j, content.ScanOptions{Writing: d.Writing})
		if err != nil {
			return nil, err
		}
		chunks := content.Chunks(scanned.Manifest)
		sent, err := store.Upload(ctx, chunks, d.Tree.Read)
		if err != nil {
			return nil, err
		}
		if sent >= workdir.LittleLeft && round < snapshotRounds {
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

func setAside(ctx context.Context, d *workdir.Dir, scratch *content.Scratch, chunks []*pb.Chunk) error {
	err := d.Member.Disk.Room(content.Size(chunks))
	if err == nil {
		err = scratch.Fill(ctx, content.Reader(d.Tree.Read), chunks)
	}
	if err == nil && len(content.Except(chunks, scratch.Has)) > 0 {
		err = errors.New("a file changed while the guest was frozen")
	}
	return err
}
