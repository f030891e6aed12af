//go:build linux

package layers

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// inDirectory gives a node's directory, opened by a path with no link in it, to calls that take a name in that.
func (c *contents) inDirectory(node uint32, do func(dir int, name string) error) error {
	dir, err := index.OpenFile(c.files, c.Path(c.Nodes[node].Parent), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dir) }()
	return do(dir, string(c.Name(node)))
}

// each is inDirectory for every node in order. A directory that cannot be opened is -1.
func (c *contents) each(ctx context.Context, do func(node uint32, dir int, name string) error) error {
	dir, of := -1, uint32(0)
	defer func() { _ = unix.Close(dir) }()
	for i := range c.Nodes {
		node := uint32(i)
		if parent := c.Nodes[node].Parent; dir < 0 || parent != of {
			_ = unix.Close(dir) // It was only a path.
			dir, _ = index.OpenFile(c.files, c.Path(parent), unix.O_PATH|unix.O_DIRECTORY)
			of = parent
		}
		if err := do(node, dir, string(c.Name(node))); err != nil {
			return fmt.Errorf("%s: %w", c.Path(node), err)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

func unlessExists(err error) error {
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

func (c *contents) makeDirectory(node uint32) error {
	mkdir := func(dir int, name string) error { return unlessExists(unix.Mkdirat(dir, name, 0o700)) }
	err := c.inDirectory(node, mkdir)
	if errors.Is(err, unix.ENOENT) && node != 0 {
		if err = c.makeDirectory(c.Nodes[node].Parent); err == nil {
			err = c.inDirectory(node, mkdir)
		}
	}
	return err
}

// finish makes the names that no chunk has made, and gives all their sizes, owner, modes and times.
func (c *contents) finish(ctx context.Context, owner *content.Owner, progress *atomic.Uint64) error {
	if err := c.each(ctx, c.makeName); err != nil {
		return err
	}
	// A directory's time is safe only once nothing more is made in it.
	return c.each(ctx, func(node uint32, dir int, name string) error {
		progress.Add(1)
		return c.setAttributes(node, dir, name, owner)
	})
}

func (c *contents) makeName(node uint32, dir int, name string) error {
	switch n := &c.Nodes[node]; {
	case n.Chunks > 0:
		return nil
	case n.Original != 0:
		return c.inDirectory(n.Original, func(from int, original string) error {
			return unlessExists(unix.Linkat(from, original, dir, name, 0))
		})
	case n.Is(unix.S_IFDIR):
		return unlessExists(unix.Mkdirat(dir, name, 0o700))
	case n.Is(unix.S_IFLNK):
		return unlessExists(unix.Symlinkat(string(c.Target(node)), dir, name))
	default:
		return unlessExists(unix.Mknodat(dir, name, n.Mode&unix.S_IFMT|0o600, 0))
	}
}

// setAttributes changes only what is wrong, since a file that another layer shares would look damaged to that.
func (c *contents) setAttributes(node uint32, dir int, name string, owner *content.Owner) (err error) {
	var stat unix.Stat_t
	n := &c.Nodes[node]
	if err := unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil || n.Original != 0 {
		return err
	}
	if stat.Mode&unix.S_IFMT != n.Mode&unix.S_IFMT {
		return errors.New("something else has its name")
	}
	resized := n.Is(unix.S_IFREG) && stat.Size != n.Size
	if resized {
		fd, errOpen := index.OpenFile(c.files, c.Path(node), unix.O_WRONLY)
		if errOpen != nil {
			return errOpen
		}
		err = errors.Join(unix.Ftruncate(fd, n.Size), unix.Close(fd))
	}
	if owner != nil && (stat.Uid != owner.UID || stat.Gid != owner.GID) {
		err = errors.Join(err, unix.Fchownat(dir, name, int(owner.UID), int(owner.GID), unix.AT_SYMLINK_NOFOLLOW))
	}
	if stat.Mode != n.Mode && !n.Is(unix.S_IFLNK) {
		err = errors.Join(err, unix.Fchmodat(dir, name, n.Mode&^unix.S_IFMT, 0))
	}
	if at := unix.NsecToTimespec(n.ModifiedNs); resized || stat.Mtim != at {
		err = errors.Join(err, unix.UtimesNanoAt(dir, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW))
	}
	return err
}
