//go:build linux

package private

import (
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/core/fleet"
)

// A directory that would pass one of these bounds counts as private, with all that is in it.
const (
	// maxNames is how many entries are looked at in one tree.
	maxNames = 5_000_000
	// maxPaths is how many private entries a directory may have beneath it. Each costs every guest a mount.
	maxPaths = 1000
	// maxPathBytes leaves room for the place where a sandbox is built, within the kernel's bound on a path.
	maxPathBytes = 2048
)

var (
	errManyNames = errors.New("the system's directories have too many files to check")
	errManyPaths = errors.New("it has too many private files to hide one by one")
	errDeep      = errors.New("it lies too deep")
	errName      = errors.New("the name of a private file in it is not UTF-8")
)

type walk struct {
	namesLeft int
	except    fleet.Set
	// entering is called before a directory is read, so that a watch misses nothing.
	entering func(dir string)
	// installed reports whether a directory of this uid is to be passed over as the inside of an installed program.
	installed func(dir string, uid uint32) bool
	log       *slog.Logger
}

// open reports whether a mode gives every account all that a guest could do with the entry on a read-only mount.
func open(mode uint32) bool {
	needed := uint32(unix.S_IROTH)
	switch mode & unix.S_IFMT {
	case unix.S_IFREG, unix.S_IFLNK:
	case unix.S_IFDIR:
		needed |= unix.S_IXOTH
	default:
		// Such a mount does not keep anybody from writing to a socket, a pipe or a device.
		needed |= unix.S_IWOTH
	}
	return mode&needed == needed
}

// tree returns the private paths of a whole tree. A link may have put that in somebody's closed directory.
func (w *walk) tree(top string) []string {
	for dir := filepath.Dir(top); dir != "/"; dir = filepath.Dir(dir) {
		if info, err := os.Stat(dir); err != nil || info.Mode()&unix.S_IXOTH == 0 {
			return []string{top}
		}
	}
	w.namesLeft = maxNames
	return w.entry(unix.AT_FDCWD, top, top)
}

// entry returns the private paths at or beneath one, which has a name in an open directory.
func (w *walk) entry(at int, name, path string) []string {
	if w.except.Has(path) {
		return nil
	}
	var stat unix.Stat_t
	err := unix.Fstatat(at, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	if err == nil && !open(stat.Mode) {
		return []string{path}
	}
	var found []string
	if err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR && !w.installed(path, stat.Uid) {
		found, err = w.directory(path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		w.log.Warn("this is hidden from confined guests; if they need it, give it as --share", "path", path, "why", err)
		return []string{path}
	}
	return found
}

func (w *walk) directory(path string) (found []string, err error) {
	if len(path) > maxPathBytes {
		return nil, errDeep
	}
	w.entering(path)
	dir, err := os.OpenFile(path, unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for at := int(dir.Fd()); ; {
		names, err := dir.Readdirnames(256)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if w.namesLeft -= len(names); w.namesLeft < 0 {
			return nil, errManyNames
		}
		for _, name := range names {
			if found = append(found, w.entry(at, name, filepath.Join(path, name))...); len(found) > maxPaths {
				return nil, errManyPaths
			}
		}
	}
	if !allText(found) {
		return nil, errName
	}
	return found, nil
}

// allText reports whether a launch, whose strings are UTF-8, can carry these paths.
func allText(paths []string) bool {
	return !slices.ContainsFunc(paths, func(path string) bool { return !utf8.ValidString(path) })
}
