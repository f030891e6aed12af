//go:build linux

package rewind

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/workdir"

	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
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

func copies(d *workdir.Dir) string { return filepath.Join(d.Path, "copies") }

// BeforeStop lets a guest finish the file that it is writing, and copies those that it may write again as it saves.
// Whatever it cannot do within a grace is left to the latest snapshot.
func (t *Tracker) BeforeStop(ctx context.Context, j workdir.Job) {
	run := j.LastGuest
	if j.Order == nil || j.Order.GetDiscard() || run == nil || run.GetStopAt() != 0 || run.GetEnded() ||
		!fleet.MobilityOf(j.Spec).KeepsFiles || j.Spec.GetPool() != "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, min(run.GetLaunch().GetStop().GetGrace().AsDuration(), supervisor.SaveWithin))
	defer cancel()
	files := t.closedFiles(ctx, run.GetParking() == nil)
	slices.SortFunc(files, func(a, b namedFile) int { return b.ModTime().Compare(a.ModTime()) })
	if err := t.copyFiles(ctx, j, files[:min(len(files), maxCopies)]); err != nil {
		t.dir.Member.Log.Warn("cannot copy a guest's files before its stop", "directory", t.dir.Name, "error", err)
	}
}

// DropCopies is for when the stop that they were made for is over.
func (t *Tracker) DropCopies() { t.copied = t.copied && content.RemoveAll(copies(t.dir)) != nil }

// Torn lists the files that a guest which stands still is halfway through rewriting, as far as can be told.
func Torn(ctx context.Context, d *workdir.Dir, j workdir.Job) []string {
	scanned, err := d.Scan(ctx, j, content.ScanOptions{Writing: d.Writing})
	if err != nil || len(scanned.Open) == 0 {
		return nil
	}
	latest, _ := d.Member.Latest(ctx, j, time.Second) // Then only their names tell.
	return HalfWritten(ctx, d, j.LastGuest, scanned.Open, latest.Manifest)
}

// HalfWritten lists the open files that are of no use as they are. Logs and databases are, at any instant.
func HalfWritten(
	ctx context.Context, d *workdir.Dir, run *pb.Run, open map[string]pb.WriteMode, earlier *pb.Manifest,
) (names []string) {
	versions := content.Files(earlier)
	for _, name := range slices.Sorted(maps.Keys(open)) {
		var torn bool
		switch old := versions[name]; open[name] {
		case pb.WriteMode_WRITE_MODE_RANDOM:
			torn = writes.CheckpointType(name)
		case pb.WriteMode_WRITE_MODE_SEQUENTIAL:
			// Each attempt may begin its log anew, over one that was shipped or that an earlier attempt left.
			_, errCopy := os.Lstat(filepath.Join(copies(d), name))
			newLog := writes.Log(name) && old.GetModifiedNs() < run.GetStartedUnix() && errCopy != nil
			torn = writes.Checkpoint(name) || old != nil && !newLog && !d.Tree.Extends(ctx, old)
		default:
		}
		if torn {
			names = append(names, name)
		}
	}
	return names
}

type namedFile struct {
	fs.FileInfo
	name string
}

// listFiles leaves out what it cannot read, and what sublet or an interpreter has put there.
func (t *Tracker) listFiles(ctx context.Context) (files []namedFile) {
	_ = fs.WalkDir(os.DirFS(t.dir.Work), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && !writes.Own(name) {
			return fs.SkipDir
		}
		if err == nil && entry.Type().IsRegular() && writes.Own(name) {
			if info, err := entry.Info(); err == nil {
				files = append(files, namedFile{info, name})
			}
		}
		return ctx.Err()
	})
	return files
}

// closedFiles lists those that are not being written. With wait, it first lets checkpoints that are growing be
// finished.
func (t *Tracker) closedFiles(ctx context.Context, wait bool) []namedFile {
	for size, grewAt := int64(-1), time.Now(); ; {
		files := t.listFiles(ctx)
		open, _ := t.dir.Writing() // A copy of what turns out to be open is no worse than none.
		before, saving := size, false
		size = 0
		files = slices.DeleteFunc(files, func(f namedFile) bool {
			mode, isOpen := open[content.IDOf(f)]
			if mode == pb.WriteMode_WRITE_MODE_SEQUENTIAL && (writes.Checkpoint(f.name) || t.history.Load().Rewritten(f.name)) {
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

func (t *Tracker) copyFiles(ctx context.Context, j workdir.Job, files []namedFile) error {
	if err := content.RemoveAll(copies(t.dir)); err != nil || len(files) == 0 {
		return err
	}
	t.copied = true
	var total int64
	for _, f := range files {
		total += f.Size()
	}
	var stored map[string]*pb.Entry
	if total > smallCopy {
		latest, _ := t.dir.Member.Latest(ctx, j, time.Second) // Then all are copied.
		stored = content.Files(latest.Manifest)
	}
	root, err := os.OpenRoot(t.dir.Work)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, f := range files {
		if e := stored[f.name]; e != nil && e.GetSize() == f.Size() && e.GetModifiedNs() == f.ModTime().UnixNano() {
			continue
		}
		if t.dir.Tick(); ctx.Err() == nil && t.dir.Member.Disk.Room(uint64(f.Size())) == nil {
			err = cmp.Or(err, copyWhole(ctx, root, f, filepath.Join(copies(t.dir), f.name)))
		}
	}
	return err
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
func (t *Tracker) restoreTorn(
	ctx context.Context, j workdir.Job, now *content.Scanned,
) (*pb.Manifest, []string, error) {
	candidates := maps.Clone(now.Open)
	maps.DeleteFunc(candidates, func(_ string, mode pb.WriteMode) bool { return mode == pb.WriteMode_WRITE_MODE_APPEND })
	if len(candidates) == 0 {
		return now.Manifest, nil, nil
	}
	files, _ := t.dir.Member.Latest(ctx, j, workdir.BriefPatience) // A store that is away must not hold up a move.
	earlier, tree := files.Manifest, content.NewTree(copies(t.dir))
	copied, err := tree.Scan(ctx, content.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		return !info.IsDir() && candidates[name] == pb.WriteMode_WRITE_MODE_UNSPECIFIED
	}})
	if err == nil {
		earlier = content.Over(earlier, copied.Manifest, 0)
	}
	torn := HalfWritten(ctx, t.dir, j.LastGuest, candidates, earlier)
	if len(torn) == 0 {
		return now.Manifest, nil, ctx.Err()
	}
	files.Manifest, files.Local = content.KeepPrevious(now.Manifest, earlier, torn), tree.Read
	_, err = t.dir.Materialize(ctx, j, files)
	return files.Manifest, torn, err
}
