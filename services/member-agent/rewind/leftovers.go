//go:build linux

package rewind

import (
	"bytes"
	"io/fs"
	"os"
	"syscall"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/workdir"

	"context"
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// Many programs write checkpoints and never read them. Given the files of an attempt that did not save, such a one
// begins at its first step and appends to the old rows. That shows once it has written to every one of those files
// without having read any. It is then started again from its shipped code.

const maxLeftovers = 64

// leftovers are the newest files that an attempt was given by an earlier one. Its methods allow a nil receiver.
type leftovers struct {
	root  *os.Root
	files []*leftover
}

type leftover struct {
	name string
	// file keeps the access time within reach after the name has gone to a newer version. It is nil from then on.
	file   *os.File
	before fs.FileInfo
	tail   []byte
}

// findLeftovers returns nil if there are none, or the file system would not show that they have been read.
func (t *Tracker) findLeftovers(ctx context.Context, j workdir.Job) *leftovers {
	var disk unix.Statfs_t
	base, errBase := t.dir.Member.Base(ctx, j)
	scanned, errScan := t.dir.Scan(ctx, j, content.ScanOptions{})
	if errBase != nil || errScan != nil || unix.Statfs(t.dir.Work, &disk) != nil || disk.Flags&unix.ST_NOATIME != 0 {
		return nil
	}
	entries := slices.SortedFunc(maps.Values(content.Files(content.Changes(base, scanned.Manifest, writes.Own))),
		func(a, b *pb.Entry) int {
			return int(b.GetModifiedNs() - a.GetModifiedNs())
		})
	root, err := os.OpenRoot(t.dir.Work)
	if err != nil {
		return nil
	}
	l := &leftovers{root: root}
	for _, e := range entries[:min(len(entries), maxLeftovers)] {
		if l.add(string(e.GetPath()), e.GetSize()) != nil {
			l.close()
			return nil
		}
	}
	return l
}

func (l *leftovers) add(name string, size int64) (err error) {
	f := &leftover{name: name, tail: writes.Tail(l.root, name, size)}
	if f.file, err = content.OpenToRead(l.root, name); err != nil {
		return err
	}
	l.files = append(l.files, f)
	if f.before, err = f.file.Stat(); err != nil || accessedAt(f.before) <= f.before.ModTime().UnixNano() {
		return err
	}
	// Linux records a read only if none has been recorded since the last write.
	if err := l.root.Chtimes(name, f.before.ModTime(), f.before.ModTime()); err != nil {
		return err
	}
	f.before, err = f.file.Stat()
	return err
}

func accessedAt(info fs.FileInfo) int64 {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return stat.Atim.Nano()
}

// check reports whether any has been read, and whether all have been written unread and one of them appended to.
func (l *leftovers) check() (read, ignored bool) {
	all, appended := true, false
	for _, f := range l.files {
		if f.file == nil {
			continue
		}
		now, err := f.file.Stat()
		if err != nil || accessedAt(now) != accessedAt(f.before) {
			return true, false
		}
		switch stat, _ := now.Sys().(*syscall.Stat_t); {
		case stat.Nlink == 0:
			_ = f.file.Close() // It was only read.
			f.file = nil
		case now.ModTime().Equal(f.before.ModTime()):
			all = false
		case now.Size() > f.before.Size() && len(f.tail) > 0 && !writes.Checkpoint(f.name):
			appended = appended || bytes.Equal(writes.Tail(l.root, f.name, f.before.Size()), f.tail)
		}
	}
	return false, all && appended
}

func (l *leftovers) close() {
	if l == nil {
		return
	}
	for _, f := range l.files {
		_ = f.file.Close() // It was only read, or is closed already.
	}
	_ = l.root.Close()
}

// Repeats reports, once, that the running attempt has begun again among an earlier one's files.
func (t *Tracker) Repeats() bool {
	if t.leftovers == nil {
		return false
	}
	read, ignored := t.leftovers.check()
	if read || ignored {
		t.leftovers.close()
		t.leftovers = nil
	}
	return ignored
}
