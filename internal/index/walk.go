package index

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// walkers is more than a laptop has cores, since a network file system keeps each of them waiting.
	walkers  = 16
	maxDepth = 256

	directory = pb.EntryKind_ENTRY_KIND_DIRECTORY
	regular   = pb.EntryKind_ENTRY_KIND_FILE
	symlink   = pb.EntryKind_ENTRY_KIND_SYMLINK
)

// stamp is what must differ once a file's content does.
type stamp struct {
	Inode                   uint64
	Size, Modified, Changed int64
}

func stampOf(st *unix.Stat_t) stamp { return stamp{st.Ino, st.Size, st.Mtim.Nano(), st.Ctim.Nano()} }

// node is a name as a walk found it.
type node struct {
	name       string
	kind       pb.EntryKind
	executable bool
	stamp      stamp
	// text is a link's target, or the content of a file that was made up.
	text string
	// from is where it is on this machine, unless that follows from its parent.
	from     string
	children []*node
	// leftOut marks a name that may not be read, and outward a link to something that is not listed.
	leftOut, outward bool
}

// graft puts a node at a path beneath n, in place of what was there.
func (n *node) graft(name string, other *node) {
	first, rest, deeper := strings.Cut(name, "/")
	i, found := slices.BinarySearchFunc(n.children, first, func(child *node, name string) int {
		return strings.Compare(child.name, name)
	})
	if !found {
		n.children = slices.Insert(n.children, i, &node{})
	}
	if !deeper {
		other.name, n.children[i] = first, other
		return
	}
	if n.children[i].kind != directory || n.children[i].leftOut {
		n.children[i] = &node{name: first, kind: directory}
	}
	n.children[i].graft(rest, other)
}

// walker lists one part, many directories at a time.
type walker struct {
	Part
	without []string
	group   *errgroup.Group
	names   *atomic.Int64
}

func (s Source) walk(ctx context.Context) (*node, error) {
	root, names := &node{kind: directory}, new(atomic.Int64)
	for _, part := range s.Parts {
		part.From = home.Resolve(part.From)
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(walkers)
		w, top := &walker{part, s.Without, group, names}, &node{from: part.From}
		var st unix.Stat_t
		if err := unix.Stat(part.From, &st); err != nil {
			return nil, &fs.PathError{Op: "reading", Path: part.From, Err: err}
		}
		if top.describe(&st); top.kind == directory {
			group.Go(func() error { return w.list(ctx, top, "", 0) })
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
		switch {
		case top.kind == 0:
			return nil, fmt.Errorf("%s is neither a file nor a directory", part.From)
		case top.leftOut:
			return nil, &fs.PathError{Op: "reading", Path: part.From, Err: fs.ErrPermission}
		case part.At == "":
			root = top
		default:
			root.graft(part.At, top)
		}
	}
	for name, text := range s.Files {
		root.graft(name, &node{kind: regular, text: text, stamp: stamp{Size: int64(len(text)), Modified: madeAt}})
	}
	for name, target := range s.Links {
		root.graft(name, &node{kind: symlink, text: target})
	}
	return root, nil
}

func (n *node) describe(st *unix.Stat_t) {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		n.kind = directory
	case unix.S_IFLNK:
		n.kind = symlink
	case unix.S_IFREG:
		n.kind, n.executable, n.stamp = regular, st.Mode&0o111 != 0, stampOf(st)
	}
}

// list fills in a directory, whose name in the part is prefix: "" or a path that ends with a slash.
func (w *walker) list(ctx context.Context, dir *node, prefix string, depth int) error {
	if depth > maxDepth {
		return fmt.Errorf("%.80s… is nested more than %d deep", prefix, maxDepth)
	}
	err := w.read(dir, prefix)
	switch {
	case errors.Is(err, fs.ErrPermission):
		// Its user's program could not read it here either.
		dir.leftOut, dir.children = true, nil
	case errors.Is(err, fs.ErrNotExist):
		return &ChangedError{filepath.Join(w.From, prefix)}
	case err != nil:
		return err
	case w.names.Add(int64(len(dir.children))) >= content.MaxEntries:
		return fmt.Errorf("it holds more than %d names; pack small files into archives", content.MaxEntries)
	}
	for _, child := range dir.children {
		if child.kind != directory {
			continue
		}
		descend := func() error { return w.list(ctx, child, prefix+child.name+"/", depth+1) }
		// Handing a directory over costs more than listing a small one, so that is done only near the top.
		if depth < 5 && w.group.TryGo(descend) {
			continue
		}
		if err := descend(); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (w *walker) read(dir *node, prefix string) error {
	here := w.From + "/" + prefix
	fd, err := unix.Open(here, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "reading", Path: here, Err: err}
	}
	f := os.NewFile(uintptr(fd), here)
	defer f.Close()
	names, err := f.Readdirnames(0)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, excluded := range w.without {
		if name, ok := strings.CutPrefix(excluded, here); ok {
			names = slices.DeleteFunc(names, func(other string) bool { return other == name })
		}
	}
	nodes := make([]node, len(names))
	dir.children = make([]*node, 0, len(names))
	for i, name := range names {
		var st unix.Stat_t
		if err := unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW); errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return &fs.PathError{Op: "reading", Path: here + name, Err: err}
		}
		n := &nodes[i]
		n.name = name
		if n.describe(&st); n.kind == 0 || w.Skip != nil && w.Skip(prefix+name, n.kind == directory) {
			continue
		}
		if n.kind == symlink {
			if err := w.link(n, prefix); err != nil {
				return err
			}
		} else if n.kind == regular && st.Mode&0o004 == 0 {
			n.leftOut = unix.Faccessat(fd, name, unix.R_OK, 0) != nil
		}
		dir.children = append(dir.children, n)
	}
	return nil
}

// link keeps a link that stays inside the part, in a form that holds wherever the part is seen.
func (w *walker) link(n *node, prefix string) (err error) {
	here := path.Join(w.From, prefix)
	if n.text, err = os.Readlink(here + "/" + n.name); err != nil {
		return err
	}
	target := n.text
	if !path.IsAbs(target) {
		target = path.Join(here, target)
	}
	if home.Within(w.From, target) {
		if path.IsAbs(n.text) {
			n.text, err = filepath.Rel(here, target)
		}
		return err
	}
	target = home.Resolve(here + "/" + n.name)
	hidden := slices.ContainsFunc(w.without, func(top string) bool { return home.Within(top, target) })
	var st unix.Stat_t
	if w.Follow != nil && !hidden && !OfTheSystem(target) && unix.Stat(target, &st) == nil &&
		st.Mode&unix.S_IFMT == unix.S_IFREG && unix.Access(target, unix.R_OK) == nil && w.Follow(target) {
		n.text, n.from = "", target
		n.describe(&st)
	} else {
		n.outward = true
	}
	return nil
}

// OfTheSystem reports whether a path is among those of which each member has its own.
func OfTheSystem(name string) bool {
	top, _, _ := strings.Cut(strings.TrimPrefix(name, "/"), "/")
	return slices.Contains([]string{
		"", "usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "sys", "proc", "dev",
	}, top) &&
		!home.Within("/usr/src", name) && !home.Within("/usr/local/src", name) && !home.Within("/dev/shm", name)
}
