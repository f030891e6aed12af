package content

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// workers bounds how much of a member's CPU and disk one scan or sync takes.
	workers  = 4
	maxDepth = 256
)

// Writers says how each file that is open for writing is being written.
type Writers map[FileID]pb.WriteMode

// ScanOptions tunes a scan. The zero value suits a directory that nothing is writing to.
type ScanOptions struct {
	// Writing lists the files that are open or mapped for writing. Their stamps prove nothing:
	// a write in progress, or one to a page that is already dirty, leaves the stamp as it is.
	// If it cannot see them all it says so, and no stamp is trusted.
	Writing func() (files Writers, complete bool)
	// Skip leaves a name out, with all beneath it.
	Skip func(name string, info fs.FileInfo) bool

	// dropSockets is for a sync, after which the directory holds only what its manifest lists.
	dropSockets bool
}

// Scanned is what a scan found.
type Scanned struct {
	Manifest *pb.Manifest
	// Open holds the files that were open for writing, by name.
	Open map[string]pb.WriteMode
	// ReadBytes is how much had to be read.
	ReadBytes uint64
}

type scan struct {
	tree    *Tree
	opts    ScanOptions
	root    *os.Root
	started time.Time
	tell    bool
	writing Writers
	before  map[string]*file
	files   map[string]*file
	firsts  map[FileID]string
	entries listing
	open    map[string]pb.WriteMode
	stale   []*pb.Entry
}

// Scan lists the directory. It reads only files whose stamps have changed, or could hide a change.
// Sockets and devices are left out. The result is exact only if nothing wrote meanwhile.
func (t *Tree) Scan(ctx context.Context, opts ScanOptions) (*Scanned, error) {
	if err := t.acquire(ctx); err != nil {
		return nil, err
	}
	defer t.release()
	return t.scan(ctx, opts)
}

func (t *Tree) acquire(ctx context.Context) error {
	select {
	case t.busy <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *Tree) release() { <-t.busy }

func (t *Tree) scan(ctx context.Context, opts ScanOptions) (*Scanned, error) {
	root, err := os.OpenRoot(t.dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	s := &scan{
		tree: t, opts: opts, root: root, started: time.Now(), tell: stampsTell(t.dir),
		before: t.known(), files: map[string]*file{}, firsts: map[FileID]string{}, entries: listing{},
		open: map[string]pb.WriteMode{},
	}
	// Asked after the start, so that a file opened later is caught by its stamp instead.
	if opts.Writing != nil {
		var complete bool
		s.writing, complete = opts.Writing()
		s.tell = s.tell && complete
	}
	info, err := root.Stat(rootPath)
	if err != nil {
		return nil, err
	}
	s.entries[rootPath] = newEntry(rootPath, pb.EntryKind_ENTRY_KIND_DIRECTORY, info)
	if err := s.walk(ctx, root, rootPath, 0); err != nil {
		return nil, err
	}
	before := t.Progress()
	if err := s.readStale(ctx); err != nil {
		return nil, err
	}
	t.learn(s.files, nil)
	return &Scanned{s.entries.manifest(), s.open, t.Progress() - before}, nil
}

func newEntry(name string, kind pb.EntryKind, info fs.FileInfo) *pb.Entry {
	return &pb.Entry{Path: []byte(name), Kind: kind, Mode: unixMode(info.Mode()), ModifiedNs: info.ModTime().UnixNano()}
}

// vanished reports an error that a running guest causes by removing or replacing a name during the scan.
func vanished(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func (s *scan) walk(ctx context.Context, dir *os.Root, name string, depth int) error {
	if depth > maxDepth {
		return fmt.Errorf("%.80s… is nested more than %d deep", name, maxDepth)
	}
	f, err := dir.Open(rootPath)
	if err != nil {
		return err
	}
	children, err := f.Readdirnames(0)
	if err = errors.Join(err, f.Close(), ctx.Err()); err != nil {
		return err
	}
	slices.Sort(children)
	for _, child := range children {
		if len(s.entries) >= MaxEntries {
			return fmt.Errorf("it holds more than %d names; pack small files into an archive", MaxEntries)
		}
		s.tree.progress.Add(1)
		if err := s.visit(ctx, dir, child, path.Join(name, child), depth); err != nil && !vanished(err) {
			return err
		}
	}
	return nil
}

func (s *scan) visit(ctx context.Context, dir *os.Root, base, name string, depth int) error {
	info, err := dir.Lstat(base)
	if err != nil || s.opts.Skip != nil && s.opts.Skip(name, info) {
		return about(name, err)
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		sub, err := dir.OpenRoot(base)
		if err != nil {
			return about(name, err)
		}
		defer sub.Close()
		s.entries[name] = newEntry(name, pb.EntryKind_ENTRY_KIND_DIRECTORY, info)
		return s.walk(ctx, sub, name, depth+1)
	case fs.ModeSymlink:
		target, err := dir.Readlink(base)
		if err != nil {
			return about(name, err)
		}
		s.entries[name] = &pb.Entry{
			Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_SYMLINK, ModifiedNs: info.ModTime().UnixNano(),
			Target: []byte(target),
		}
	case fs.ModeNamedPipe:
		s.entries[name] = newEntry(name, pb.EntryKind_ENTRY_KIND_FIFO, info)
	// An overlay leaves a character device in place of a name that was deleted.
	case fs.ModeSocket, fs.ModeDevice | fs.ModeCharDevice:
		if s.opts.dropSockets {
			_ = dir.Remove(base) // Its directory is read-only, so nothing could be bound there anyway.
		}
	case 0:
		s.visitFile(name, info)
	}
	return nil
}

// about names the file by its whole path inside the directory.
func about(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("%s: %w", name, pathErr.Err)
	}
	return err
}

func (s *scan) visitFile(name string, info fs.FileInfo) {
	now := stampOf(info)
	if first, ok := s.firsts[now.id]; ok && now.links > 1 {
		s.entries[name] = &pb.Entry{Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_HARD_LINK, Target: []byte(first)}
		return
	}
	if now.links > 1 {
		s.firsts[now.id] = name
	}
	e := newEntry(name, pb.EntryKind_ENTRY_KIND_FILE, info)
	e.Size, s.entries[name] = now.size, e
	old := s.before[name]
	mode, open := s.writing[now.id]
	if open {
		s.open[name] = mode
	}
	if old != nil && old.trusted && old.stamp == now {
		e.Chunks, s.files[name] = old.chunks, old
		return
	}
	s.files[name] = &file{stamp: now, trusted: s.tell && now.settled(s.started) && !open}
	s.stale = append(s.stale, e)
}

func (s *scan) readStale(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	gone := make([]bool, len(s.stale))
	for i, e := range s.stale {
		group.Go(func() error {
			err := s.read(ctx, e)
			if gone[i] = vanished(err); gone[i] {
				return nil
			}
			return about(pathOf(e), err)
		})
	}
	err := group.Wait()
	for i, e := range s.stale {
		if gone[i] {
			delete(s.entries, pathOf(e))
			delete(s.files, pathOf(e))
		}
	}
	return err
}

func (s *scan) read(ctx context.Context, e *pb.Entry) error {
	if e.GetSize() == 0 {
		return nil
	}
	name := pathOf(e)
	f, err := OpenToRead(s.root, name)
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return fs.ErrNotExist
	}
	var hints []*pb.Chunk
	if old := s.before[name]; old != nil {
		// A last chunk was cut by the end of the file. Keeping it as the file grows would pile up slivers.
		if hints = old.chunks; len(hints) > 0 && old.stamp.size != e.GetSize() {
			hints = hints[:len(hints)-1]
		}
	}
	e.Chunks, err = chunkFile(ctx, f, 0, e.GetSize(), hints, &s.tree.progress)
	s.files[name].chunks = e.GetChunks()
	return err
}
