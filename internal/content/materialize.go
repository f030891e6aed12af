package content

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Options tunes Materialize.
type Options struct {
	// Local looks for a chunk elsewhere on this machine, before the source is asked.
	Local Reader
	// Rough lets chunks be missing, as they will be while their guest is still writing. A later sync fills them in.
	Rough bool
	// Room is asked before anything is written, with how much more disk the sync needs.
	Room func(bytes uint64) error
	// Owner is given what is written, by a caller that is root. Without one, that goes to whoever has the directory.
	Owner *Owner
}

// Fetched is what a source supplied.
type Fetched struct {
	// Bytes came from the source, and MissedBytes could not be had.
	Bytes, MissedBytes uint64
}

type syncer struct {
	*plan
	tree *Tree
	opts Options
	root *os.Root
	// aside holds the files that made way until the end, since their chunks may be wanted elsewhere.
	aside   string
	moved   map[string]string
	touched map[string]bool
}

// Materialize makes the directory match a checked manifest, creating it if need be. Nothing else may be
// writing to it. It can be run again after any failure. The result is durable only after Flush.
//
// Everything goes through a root: the caller may be root itself, and the directory a guest's that has found a way to
// write to it all the same.
func (t *Tree) Materialize(ctx context.Context, want *pb.Manifest, source Source, opts Options) (Fetched, error) {
	if err := t.acquire(ctx); err != nil {
		return Fetched{}, err
	}
	defer t.release()
	have, err := t.present(ctx)
	if err != nil {
		return Fetched{}, err
	}
	s := &syncer{
		plan: makePlan(t, have, want), tree: t, opts: opts, aside: t.dir + ".aside", moved: map[string]string{},
		touched: map[string]bool{},
	}
	if opts.Room != nil {
		if err := opts.Room(s.growth); err != nil {
			return Fetched{}, err
		}
	}
	if s.root, err = os.OpenRoot(t.dir); err != nil {
		return Fetched{}, err
	}
	defer s.root.Close()
	if info, err := s.root.Lstat(rootPath); err == nil && opts.Owner == nil && os.Geteuid() == 0 {
		s.opts.Owner = new(OwnerOf(info))
	}
	fetched, err := s.run(ctx, have, want, source)
	if err != nil {
		// A file written within the tick of its last stamp would otherwise pass for unchanged.
		t.learn(nil, nil)
	}
	return fetched, errors.Join(err, RemoveAll(s.aside))
}

// present returns what the directory holds, after creating it if need be.
func (t *Tree) present(ctx context.Context) (*pb.Manifest, error) {
	err := os.Mkdir(t.dir, 0o700)
	t.mu.Lock()
	if err == nil {
		// No manifest has this mode, so the directory's attributes are sure to be set.
		t.unsynced, t.files, t.index, t.exact = map[string]bool{}, nil, nil, Empty(0)
		t.exact.Entries[0].Mode = math.MaxUint32
	}
	exact := t.exact
	t.mu.Unlock()
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	if exact != nil {
		return exact, nil
	}
	scanned, err := t.scan(ctx, ScanOptions{dropSockets: true})
	if err != nil {
		return nil, err
	}
	return scanned.Manifest, nil
}

// touch notes that a name's content or attributes have been changed.
func (s *syncer) touch(name string) {
	s.touched[name] = true
	s.tree.changed(name)
}

// beside gives a name's directory and base to a call that os.Root lacks.
func (s *syncer) beside(name string, call func(dir *os.File, base string) error) error {
	dir, err := s.root.OpenFile(filepath.Dir(name), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := call(dir, filepath.Base(name)); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// openToWrite does not block if the name has become a FIFO.
func (s *syncer) openToWrite(name string, flags int) (*os.File, error) {
	return s.root.OpenFile(name, os.O_WRONLY|unix.O_NONBLOCK|flags, 0o600)
}

func (s *syncer) run(ctx context.Context, have, want *pb.Manifest, source Source) (Fetched, error) {
	if err := s.makeWay(have); err != nil {
		return Fetched{}, err
	}
	for _, e := range want.GetEntries() {
		if err := s.createName(e); err != nil {
			return Fetched{}, err
		}
	}
	for _, job := range s.patches {
		if err := errors.Join(s.prepareFile(job), ctx.Err()); err != nil {
			return Fetched{}, err
		}
	}
	missed, fetched, err := s.fill(ctx, source)
	if err != nil {
		return fetched, err
	}
	return fetched, s.finish(want, missed)
}

// makeWay opens up the directories and takes out every name that is not kept.
func (s *syncer) makeWay(have *pb.Manifest) error {
	for _, e := range have.GetEntries() {
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY && e.GetMode()&0o700 != 0o700 {
			s.touched[pathOf(e)] = true
			if err := s.root.Chmod(pathOf(e), 0o700); err != nil {
				return err
			}
		}
	}
	for _, e := range slices.Backward(have.GetEntries()) {
		name := pathOf(e)
		if s.kept[name] {
			continue
		}
		s.touch(filepath.Dir(name))
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK {
			s.touched[string(e.GetTarget())] = true
		}
		if len(e.GetChunks()) == 0 {
			// RemoveAll, since a directory may hold sockets, which no manifest lists.
			if err := s.root.RemoveAll(name); err != nil {
				return err
			}
			continue
		}
		s.moved[name] = strconv.Itoa(len(s.moved))
		err := errors.Join(os.MkdirAll(s.aside, 0o700), s.beside(name, func(dir *os.File, base string) error {
			return unix.Renameat(int(dir.Fd()), base, unix.AT_FDCWD, filepath.Join(s.aside, s.moved[name]))
		}))
		if err != nil {
			return err
		}
	}
	return nil
}

// createName makes anything but a file or hard link.
func (s *syncer) createName(e *pb.Entry) error {
	name := pathOf(e)
	if s.kept[name] {
		return nil
	}
	s.tree.progress.Add(1)
	s.touch(filepath.Dir(name))
	switch e.GetKind() {
	case pb.EntryKind_ENTRY_KIND_DIRECTORY:
		return s.root.Mkdir(name, 0o700)
	case pb.EntryKind_ENTRY_KIND_SYMLINK:
		return s.root.Symlink(string(e.GetTarget()), name)
	case pb.EntryKind_ENTRY_KIND_FIFO:
		return s.beside(name, makeFIFO)
	default:
		return nil
	}
}

// prepareFile leaves a writable file of the right size.
func (s *syncer) prepareFile(job *patch) error {
	name := pathOf(job.entry)
	s.tree.progress.Add(1)
	s.touch(name)
	flags := 0
	if job.base == "" {
		flags = os.O_CREATE | os.O_EXCL
	} else {
		if job.base != name {
			err := s.beside(name, func(dir *os.File, base string) error {
				return unix.Renameat(unix.AT_FDCWD, filepath.Join(s.aside, s.moved[job.base]), int(dir.Fd()), base)
			})
			if err != nil {
				return err
			}
		}
		if err := s.root.Chmod(name, 0o600); err != nil {
			return err
		}
	}
	f, err := s.openToWrite(name, flags)
	if err != nil {
		return err
	}
	return errors.Join(f.Truncate(job.entry.GetSize()), f.Close())
}

// finish makes the hard links, sets modes and times, and records what the directory now holds.
func (s *syncer) finish(want *pb.Manifest, missed map[Hash]bool) error {
	for _, e := range want.GetEntries() {
		if name := pathOf(e); e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK && !s.kept[name] {
			s.touch(string(e.GetTarget()))
			if err := s.root.Link(string(e.GetTarget()), name); err != nil {
				return err
			}
		}
	}
	before, files := s.tree.known(), map[string]*file{}
	// Children first, while their directories still let us in.
	for _, e := range slices.Backward(want.GetEntries()) {
		name := pathOf(e)
		old := s.have[name]
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK {
			continue
		}
		if s.kept[name] && !s.touched[name] && old.GetMode() == e.GetMode() && old.GetModifiedNs() == e.GetModifiedNs() {
			if f := before[name]; f != nil {
				files[name] = f
			}
			continue
		}
		info, err := s.setAttributes(e)
		if err != nil {
			return err
		}
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_FILE {
			files[name] = &file{stampOf(info), without(e.GetChunks(), missed), true}
		}
	}
	if len(missed) > 0 {
		want = nil
	}
	s.tree.learn(files, want)
	return nil
}

func (s *syncer) setAttributes(e *pb.Entry) (fs.FileInfo, error) {
	name := pathOf(e)
	s.tree.progress.Add(1)
	info, err := s.root.Lstat(name)
	// The owner comes before the mode, or for a moment there could be a setuid file of root's.
	if to := s.opts.Owner; err == nil && to != nil && OwnerOf(info) != *to {
		if err = s.root.Lchown(name, int(to.UID), int(to.GID)); err == nil {
			info, err = s.root.Lstat(name)
		}
	}
	if err != nil {
		return nil, err
	}
	modeRight := e.GetKind() == pb.EntryKind_ENTRY_KIND_SYMLINK || unixMode(info.Mode()) == e.GetMode()
	if modeRight && info.ModTime().UnixNano() == e.GetModifiedNs() {
		return info, nil
	}
	if e.GetKind() == pb.EntryKind_ENTRY_KIND_FILE || e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY {
		s.tree.changed(name)
	}
	if !modeRight {
		if err := s.root.Chmod(name, fileMode(e.GetMode())); err != nil {
			return nil, err
		}
	}
	at := unix.NsecToTimespec(e.GetModifiedNs())
	err = s.beside(name, func(dir *os.File, base string) error {
		return unix.UtimesNanoAt(int(dir.Fd()), base, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	})
	if err != nil {
		return nil, fmt.Errorf("setting the time of %w", err)
	}
	return s.root.Lstat(name)
}

// without gives missed chunks a hash that names nothing, so that their place counts as holding stale data.
func without(chunks []*pb.Chunk, missed map[Hash]bool) []*pb.Chunk {
	if len(missed) == 0 {
		return chunks
	}
	chunks = slices.Clone(chunks)
	for i, chunk := range chunks {
		if missed[HashOf(chunk.GetHash())] {
			chunks[i] = &pb.Chunk{Offset: chunk.GetOffset(), Size: chunk.GetSize()}
		}
	}
	return chunks
}

// RemoveAll removes a tree, even where its directories forbid writing, as a Go module cache's do.
func RemoveAll(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	_ = filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(name, 0o700) // The removal below reports whatever this could not mend.
		}
		return nil
	})
	return os.RemoveAll(dir)
}

// Empty is the manifest of an empty directory.
func Empty(modifiedNs int64) *pb.Manifest {
	return listing{rootPath: directory(rootPath, modifiedNs)}.manifest()
}
