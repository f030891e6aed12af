//go:build linux

package held

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
)

// A HOME belongs to all of a user's guests on one member, so it stays. A process takes along copies of what it may come
// back to: the files that it has open, and all that has been made, changed or read there since it came.

const (
	maxHomeBytes, maxHomeFiles = 4 << 30, 50_000
	maxVersions                = 4 * maxHomeFiles
	// A tree beyond these is a cache of downloads, whose files stand alone.
	maxTreeBytes, maxTreeFiles = 512 << 20, 20_000

	// removed is the type of an entry for a name that has gone, and closedRecord marks one that no process has open.
	removed      = tar.TypeChar
	closedRecord = "SUBLET.closed"
	// unchangedRecord marks an entry that the guest has only read, and comes before its version in the list of those.
	unchangedRecord = "SUBLET.unchanged"
)

// Home is the directories that are a guest's HOME, as it sees them.
type Home struct {
	Dirs []string
	// Image comes before the paths that /proc gives for a guest that has one.
	Image string
	// Versions names a file that travels with the guest. It lists those of its files that it has left on other members.
	Versions string
}

// homeFile is a name that a guest has used.
type homeFile struct {
	path string
	info fs.FileInfo
	// One that has not changed may well be on the target too, as a cache is.
	open, changed bool
}

func (f homeFile) size() int64 {
	if f.info.Mode().IsRegular() {
		return f.info.Size()
	}
	return 0
}

// inUse lists the files that the processes in our PID namespace have open or mapped.
func (h Home) inUse() map[string]bool {
	paths := map[string]bool{}
	add := func(path string) { paths[strings.TrimPrefix(path, h.Image)] = true }
	processes, _ := procfs.AllProcs() // Nothing works without /proc.
	for _, process := range processes {
		for _, target := range descriptors(process.PID) {
			add(target)
		}
		mapped, _ := process.ProcMaps() // It is not the guest's.
		for _, m := range mapped {
			add(m.Pathname)
		}
		if dir, err := process.Cwd(); err == nil {
			add(dir)
		}
	}
	return paths
}

// used goes by the files' times, so it includes what the user's other guests have done meanwhile.
func (h Home) used(since time.Time, open map[string]bool) (files []homeFile) {
	listed := fleet.SetOf(h.versions())
	for _, dir := range h.Dirs {
		unused, touched := map[string][]homeFile{}, map[string]bool{}
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error { // It is given no error.
			if err != nil || path == dir || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
				return nil //nolint:nilerr // The guest could not read it either.
			}
			if info, err := entry.Info(); err == nil {
				stat, _ := info.Sys().(*syscall.Stat_t)
				// A move stamps every file that it brings, so those that came unchanged are known by their versions.
				stamped := content.ChangedAt(info) >= since.UnixNano()
				f := homeFile{path, info, open[path], stamped && !listed.Has(unchangedRecord+versionOf(path, info))}
				// This walk itself reads every directory.
				if tree := treeOf(dir, path); f.open || stamped || !info.IsDir() && stat.Atim.Nano() >= since.UnixNano() {
					files, touched[tree] = append(files, f), true
				} else if len(unused[tree]) <= maxTreeFiles {
					unused[tree] = append(unused[tree], f)
				}
			}
			return nil
		})
		// Part of an installed package would pass for all of it, to this guest and to later ones.
		for _, tree := range slices.Sorted(maps.Keys(touched)) {
			if rest := unused[tree]; len(rest) <= maxTreeFiles && sizeOf(rest) <= maxTreeBytes {
				files = append(files, rest...)
			}
		}
	}
	return files
}

// treeOf names the part of a HOME that one tool looks after, such as .local or .cache/pip.
func treeOf(home, path string) string {
	first, rest, _ := strings.Cut(strings.TrimPrefix(path, home+"/"), "/")
	if second, _, _ := strings.Cut(rest, "/"); first == ".cache" {
		return first + "/" + second
	}
	return first
}

func sizeOf(files []homeFile) (size int64) {
	for _, f := range files {
		size += f.size()
	}
	return size
}

// withinBounds takes what is open, then what has changed, and then the smallest of the rest.
func withinBounds(files []homeFile) (taken []homeFile, size int64, err error) {
	rank := func(f homeFile) int { return slices.Index([]bool{f.open, f.changed, true}, true) }
	slices.SortStableFunc(files, func(a, b homeFile) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.size(), b.size()))
	})
	for _, f := range files {
		if size+f.size() <= maxHomeBytes && len(taken) < maxHomeFiles {
			taken, size = append(taken, f), size+f.size()
		} else if f.changed && err == nil {
			err = fmt.Errorf("over %s or %d files have been written in its HOME, such as %.200s, and would "+
				"stay behind; keep them in its directory", units.Size(maxHomeBytes), maxHomeFiles, f.path)
		}
	}
	// A directory has to come before what it holds.
	slices.SortFunc(taken, func(a, b homeFile) int { return strings.Compare(a.path, b.path) })
	return taken, size, err
}

// Size is about how large Pack's archive would be.
func (h Home) Size(since time.Time) uint64 {
	_, size, _ := withinBounds(h.used(since, nil)) // Only Pack knows which of them have changed.
	return uint64(size)
}

// Pack writes the files that a guest has used since some time to a new archive, unless there are none.
func (h Home) Pack(archive string, since time.Time) error {
	files, _, err := withinBounds(h.used(since, h.inUse()))
	gone := h.gone()
	if err != nil || len(files)+len(gone) == 0 {
		return err
	}
	out, err := os.Create(archive)
	if err != nil {
		return err
	}
	w := tar.NewWriter(out)
	for _, path := range gone {
		err = cmp.Or(err, w.WriteHeader(&tar.Header{Name: path, Typeflag: removed, Format: tar.FormatPAX}))
	}
	for _, f := range files {
		if err == nil {
			err = pack(w, f)
		}
	}
	if err = cmp.Or(err, w.Close(), out.Close()); err != nil {
		return fmt.Errorf("its files in HOME could not be copied: %w", err)
	}
	return nil
}

// gone lists the names that came with the guest and have been removed, each before its directory. It must not find
// them again on a member where it has been before, least of all a lock.
func (h Home) gone() (paths []string) {
	for _, version := range h.versions() {
		_, path, _ := strings.Cut(version, " ")
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			paths = append(paths, path)
		}
	}
	slices.SortFunc(paths, func(a, b string) int { return strings.Compare(b, a) })
	return slices.Compact(paths)
}

// pack passes over a closed file that another guest has just removed or is still writing, or that nobody may read.
func pack(w *tar.Writer, f homeFile) error {
	header := &tar.Header{
		Name: f.path, Mode: int64(f.info.Mode().Perm()), ModTime: f.info.ModTime(), Format: tar.FormatPAX,
		PAXRecords: map[string]string{},
	}
	if !f.open {
		header.PAXRecords[closedRecord] = "1"
	}
	if !f.changed {
		header.PAXRecords[unchangedRecord] = "1"
	}
	switch f.info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return w.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, _ = os.Readlink(f.path); header.Linkname == "" {
			return nil
		}
		return w.WriteHeader(header)
	}
	in, err := os.OpenFile(f.path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if !f.open && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)) {
		return nil
	} else if err != nil {
		return err
	}
	defer in.Close()
	// It may have been replaced since it was listed.
	info, err := in.Stat()
	if err != nil || !f.open && beingWritten(in) {
		return err
	}
	header.Size, header.ModTime = info.Size(), info.ModTime()
	if err = w.WriteHeader(header); err == nil {
		_, err = io.CopyN(w, in, header.Size)
	}
	return err
}

// beingWritten asks for a lease, which the kernel refuses while anyone has the file open for writing.
func beingWritten(f *os.File) bool {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // It was refused.
	return errors.Is(err, unix.EAGAIN)
}
