//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/writes"
)

// A file that is written in place is torn from when it is opened until it is closed. Its last whole version comes
// from the latest snapshot, or from a copy that is made just before a stop.

const (
	maxCopies = 256
	// Under this many bytes, copying is quicker than asking the store what it has anyway.
	smallCopy = 64 << 20
	// A file that has not grown for this long is not about to be finished.
	growsWithin, growthEvery = time.Second, 20 * time.Millisecond
)

func (w *worker) copies() string { return filepath.Join(w.dir, "copies") }

// halfWritten lists the open files that are of no use as they are. Logs and databases are, at any instant.
func (w *worker) halfWritten(ctx context.Context, run *pb.Run, open map[string]pb.WriteMode, earlier *pb.Manifest) (names []string) {
	versions := content.Files(earlier)
	for _, name := range slices.Sorted(maps.Keys(open)) {
		var torn bool
		switch old := versions[name]; open[name] {
		case pb.WriteMode_WRITE_MODE_RANDOM:
			torn = writes.CheckpointType(name)
		case pb.WriteMode_WRITE_MODE_SEQUENTIAL:
			// Each attempt may begin its log anew, over one that was shipped or that an earlier attempt left.
			_, errCopy := os.Lstat(filepath.Join(w.copies(), name))
			newLog := writes.Log(name) && old.GetModifiedNs() < run.GetStartedUnix() && errCopy != nil
			torn = writes.Checkpoint(name) || old != nil && !newLog && !w.tree.Extends(ctx, old)
		default:
		}
		if torn {
			names = append(names, name)
		}
	}
	return names
}

// storedVersion is the latest version of the directory that the store has, and its id. It is nil if there is none.
func (w *worker) storedVersion(ctx context.Context, v view, patience time.Duration) (*pb.Manifest, string, error) {
	store := w.holder(fleet.Store, "")
	store.Patience = patience
	id := cmp.Or(v.order.GetSnapshot(), v.shipped())
	manifest, err := fetchManifest(ctx, store, id)
	if errors.Is(err, content.ErrGone) {
		err = nil
	}
	return manifest, id, err
}

// beforeStop lets a guest finish the file that it is writing, and copies those that it may write again as it saves.
// Whatever it cannot do within a grace is left to the latest snapshot.
func (w *worker) beforeStop(ctx context.Context, v view) {
	run, mode := v.LastGuest, v.spec.GetMigrate()
	if v.order == nil || v.order.GetDiscard() || run == nil || run.GetStopAt() != 0 || run.GetEnded() ||
		mode == pb.Migrate_MIGRATE_FRESH || v.spec.GetPool() != "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, min(run.GetLaunch().GetStop().GetGrace().AsDuration(), supervisor.SaveWithin))
	defer cancel()
	files := w.closedFiles(ctx, run.GetParking() == nil)
	slices.SortFunc(files, func(a, b namedFile) int { return b.ModTime().Compare(a.ModTime()) })
	if err := w.copyFiles(ctx, v, files[:min(len(files), maxCopies)]); err != nil {
		w.agent.Log.Warn("cannot copy a guest's files before its stop", "directory", w.name, "error", err)
	}
}

type namedFile struct {
	fs.FileInfo
	name string
}

// listFiles leaves out what it cannot read, and what sublet or an interpreter has put there.
func (w *worker) listFiles(ctx context.Context) (files []namedFile) {
	_ = fs.WalkDir(os.DirFS(w.work), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && !guestsOwn(name) {
			return fs.SkipDir
		}
		if err == nil && entry.Type().IsRegular() && guestsOwn(name) {
			if info, err := entry.Info(); err == nil {
				files = append(files, namedFile{info, name})
			}
		}
		return ctx.Err()
	})
	return files
}

func guestsOwn(name string) bool { return fleet.IsOutput(nil, name) && !writes.Cache(name) }

// closedFiles lists those that are not being written. With wait, it first lets checkpoints that are growing be finished.
func (w *worker) closedFiles(ctx context.Context, wait bool) []namedFile {
	for size, grewAt := int64(-1), time.Now(); ; {
		files := w.listFiles(ctx)
		open, _ := w.writing() // A copy of what turns out to be open is no worse than none.
		before, saving := size, false
		size = 0
		files = slices.DeleteFunc(files, func(f namedFile) bool {
			mode, isOpen := open[content.IDOf(f)]
			if mode == pb.WriteMode_WRITE_MODE_SEQUENTIAL && (writes.Checkpoint(f.name) || w.history.Load().Rewritten(f.name)) {
				size, saving = size+f.Size(), true
			}
			return isOpen
		})
		if size != before {
			grewAt = time.Now()
		}
		if !wait || !saving || time.Since(grewAt) > growsWithin || !bus.Pause(ctx, growthEvery) {
			return files
		}
	}
}

func (w *worker) copyFiles(ctx context.Context, v view, files []namedFile) error {
	if err := content.RemoveAll(w.copies()); err != nil || len(files) == 0 {
		return err
	}
	w.copied = true
	var total int64
	for _, f := range files {
		total += f.Size()
	}
	var stored map[string]*pb.Entry
	if total > smallCopy {
		manifest, _, _ := w.storedVersion(ctx, v, time.Second) // Then all are copied.
		stored = content.Files(manifest)
	}
	root, err := os.OpenRoot(w.work)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, f := range files {
		if e := stored[f.name]; e != nil && e.GetSize() == f.Size() && e.GetModifiedNs() == f.ModTime().UnixNano() {
			continue
		}
		if w.otherWork.Add(1); ctx.Err() == nil && w.room(uint64(f.Size())) == nil {
			err = cmp.Or(err, copyWhole(ctx, root, f, filepath.Join(w.copies(), f.name)))
		}
	}
	return err
}

// dropCopies leaves a move's source alone, whose directory is about to go anyway.
func (w *worker) dropCopies(v view) {
	if w.copied && v.current && v.order.GetMove() == "" && (!v.facts.Alive || v.Guest != nil && v.Guest.GetStopAt() == 0) {
		w.copied = content.RemoveAll(w.copies()) != nil
	}
}

// copyWhole leaves no copy of a file that changes meanwhile. The kernel shares the blocks where the file system can.
func copyWhole(ctx context.Context, root *os.Root, f namedFile, to string) error {
	from, err := content.OpenToRead(root, f.name)
	if err != nil {
		return nil // The guest has removed it.
	}
	defer from.Close()
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	for left := f.Size(); left > 0 && err == nil; left -= smallCopy {
		_, err = io.CopyN(out, from, min(left, smallCopy))
		err = cmp.Or(err, ctx.Err())
	}
	after, errAfter := from.Stat()
	err = errors.Join(err, errAfter, out.Chmod(f.Mode().Perm()), out.Close(), os.Chtimes(to, f.ModTime(), f.ModTime()))
	if err != nil || !after.ModTime().Equal(f.ModTime()) || after.Size() != f.Size() {
		return os.Remove(to)
	}
	return nil
}

// restoreTorn gives the files that a stop has torn their last whole version, or removes those that never had one.
func (w *worker) restoreTorn(ctx context.Context, v view, now *content.Scanned) (*pb.Manifest, []string, error) {
	candidates := maps.Clone(now.Open)
	maps.DeleteFunc(candidates, func(_ string, mode pb.WriteMode) bool { return mode == pb.WriteMode_WRITE_MODE_APPEND })
	if len(candidates) == 0 {
		return now.Manifest, nil, nil
	}
	earlier, id, _ := w.storedVersion(ctx, v, cancelledPatience) // A store that is away must not hold up a move.
	copies := content.NewTree(w.copies())
	copied, err := copies.Scan(ctx, content.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		return !info.IsDir() && candidates[name] == pb.WriteMode_WRITE_MODE_UNSPECIFIED
	}})
	if err == nil {
		earlier = content.Graft(earlier, map[string]*pb.Manifest{".": copied.Manifest}, 0)
	}
	torn := w.halfWritten(ctx, v.LastGuest, candidates, earlier)
	if len(torn) == 0 {
		return now.Manifest, nil, ctx.Err()
	}
	want := content.KeepPrevious(now.Manifest, earlier, torn)
	if _, err := w.sync(ctx, v, want, w.holder(fleet.Store, id), content.SyncOptions{Local: copies.Read}); err != nil {
		return nil, nil, err
	}
	return want, torn, nil
}
