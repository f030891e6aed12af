//go:build linux

package layers

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// Guests read a whole layer's files with nothing in between, so those are checked before each use: every name is
// looked at, and a file that anything has touched since the layer was whole is hashed again. All that there is of a
// layer which never became whole is hashed, since a power cut may have kept the marks and lost the chunks.

// mostKin bounds the layers that are opened in order to share their files.
const mostKin = 4

// wholeSince is when the layer's files were last known to be right, or zero.
func (l *layer) wholeSince() int64 {
	if info, err := os.Stat(l.wholeFile()); err == nil {
		return info.ModTime().UnixNano()
	}
	return 0
}

// untouched reports whether a name is as finish left it. Some file systems keep only the seconds of a time.
func untouched(n *index.Node, stat *unix.Stat_t, since int64) bool {
	return stat.Mode == n.Mode && stat.Ctim.Nano() <= since && stat.Mtim.Sec == unix.NsecToTimespec(n.ModifiedNs).Sec &&
		(stat.Size == n.Size || n.Is(unix.S_IFDIR))
}

// check takes the marks off damaged chunks. It ends the round if the layer is whole and nothing has touched it.
func (a *arrival) check(ctx context.Context) (whole bool, err error) {
	began, since, owner := time.Now(), a.wholeSince(), a.want().Owner
	whole = since != 0 && a.c.Has(0, uint32(len(a.c.Chunks)))
	err = a.c.each(ctx, func(node uint32, dir int, name string) error {
		a.progress.Add(1)
		n, stat := a.c.Nodes[node], unix.Stat_t{}
		if n.Original != 0 {
			n = a.c.Nodes[n.Original]
			n.Chunks = 0
		}
		exists := unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil
		if exists && untouched(&n, &stat, since) && (owner == nil || stat.Uid == owner.UID) {
			return nil
		}
		if whole = false; exists && !a.c.isItself(node, &n, &stat, dir, name) {
			if err := content.RemoveAll(filepath.Join(index.Files(a.dir), a.c.Path(node))); err != nil {
				return err
			}
		}
		return a.rehash(ctx, n.FirstChunk, n.FirstChunk+n.Chunks)
	})
	if err != nil {
		return false, err
	}
	if a.change(func() { a.whole, a.checkedAt, a.checkTook = a.whole && whole, time.Now(), time.Since(began) }); whole {
		return a.end(), nil
	}
	if err := os.Remove(a.wholeFile()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	return false, nil
}

// isItself is false for what cannot be mended in place.
func (c *contents) isItself(node uint32, n *index.Node, stat *unix.Stat_t, dir int, name string) bool {
	if stat.Mode&unix.S_IFMT != n.Mode&unix.S_IFMT {
		return false
	}
	if n.Is(unix.S_IFLNK) {
		target := make([]byte, unix.PathMax)
		length, err := unix.Readlinkat(dir, name, target)
		return err == nil && slices.Equal(target[:length], c.Target(node))
	}
	if original := c.Nodes[node].Original; original != 0 {
		var other unix.Stat_t
		return c.inDirectory(original, func(dir int, name string) error {
			return unix.Fstatat(dir, name, &other, unix.AT_SYMLINK_NOFOLLOW)
		}) == nil && other.Ino == stat.Ino
	}
	return true
}

func (a *arrival) rehash(ctx context.Context, first, end uint32) error {
	for number := first; number < end && ctx.Err() == nil; number++ {
		if a.progress.Add(1); a.c.Has(number, number+1) && a.c.verified(number) == nil {
			if err := a.c.marks.Set(number, number+1, false); err != nil {
				return err
			}
		}
	}
	return nil
}

// share links the files that the tenant's other layers have alike, as an earlier version of this one does.
func (a *arrival) share(ctx context.Context) error {
	kin := a.kin()
	for _, other := range kin[:min(len(kin), mostKin)] {
		if a.c.Has(0, uint32(len(a.c.Chunks))) || other.load(ctx, nil) != nil {
			continue
		}
		linked, err := a.linkFrom(ctx, other)
		if linked {
			a.reweighKin()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// reweighKin follows a change in the number of names that shared files have. That changes each layer's part of their
// size, and stamps them as if they had been touched. A write would still show in their times of modification.
func (l *layer) reweighKin() {
	for _, other := range l.kin() {
		if other.wholeSince() != 0 {
			_ = other.recordWhole() // Its next check then hashes those files.
		}
	}
}

func (a *arrival) linkFrom(ctx context.Context, other *layer) (linked bool, err error) {
	other.using.RLock()
	defer other.using.RUnlock()
	theirs, since := other.contents.Load(), other.wholeSince()
	if theirs == nil {
		return false, nil
	}
	for i := range a.c.Nodes {
		node, n := uint32(i), &a.c.Nodes[i]
		if n.Chunks == 0 || a.c.Has(n.FirstChunk, n.FirstChunk+1) {
			continue
		}
		twin, found := theirs.Find(a.c.Path(node))
		if !found || !a.c.same(node, theirs, twin) {
			continue
		}
		// A file that cannot be linked is fetched like any other.
		err := theirs.inDirectory(twin, func(from int, name string) error {
			var stat unix.Stat_t
			if unix.Fstatat(from, name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil || !untouched(n, &stat, since) {
				return content.ErrGone
			}
			link := func(to int, name string) error { return unix.Linkat(from, name, to, name, 0) }
			return errors.Join(a.c.makeDirectory(n.Parent), a.c.inDirectory(node, link))
		})
		if a.progress.Add(1); err == nil {
			linked = true
			if err := errors.Join(a.c.marks.Set(n.FirstChunk, n.FirstChunk+n.Chunks, true), ctx.Err()); err != nil {
				return true, err
			}
		}
	}
	return linked, nil
}

func (c *contents) same(node uint32, theirs *contents, twin uint32) bool {
	n, t := &c.Nodes[node], &theirs.Nodes[twin]
	return n.Mode == t.Mode && n.Size == t.Size && n.ModifiedNs == t.ModifiedNs &&
		theirs.Has(t.FirstChunk, t.FirstChunk+t.Chunks) &&
		slices.EqualFunc(c.ChunksOf(node), theirs.ChunksOf(twin), func(a, b index.Chunk) bool {
			return a.Hash == b.Hash && a.Offset == b.Offset && a.Size == b.Size
		})
}
