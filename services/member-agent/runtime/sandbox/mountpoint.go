//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// asGuest has the calling thread reach files as the launch's user would. The thread keeps that user's groups.
func asGuest(l *pb.Launch, do func() error) error {
	if l.GetUid() == 0 {
		return do()
	}
	// Unlike syscall's, this call is for one thread.
	if err := unix.Setgroups(groupsOf(l)); err != nil {
		return err
	}
	if err := errors.Join(unix.Setfsgid(int(l.GetGid())), unix.Setfsuid(int(l.GetUid()))); err != nil {
		return err
	}
	defer func() { _, _ = unix.Setfsuid(0), unix.Setfsgid(os.Getegid()) }() // They are our own.
	return do()
}

func groupsOf(l *pb.Launch) (groups []int) {
	for _, group := range l.GetGroups() {
		groups = append(groups, int(group))
	}
	return groups
}

func openAsGuest(l *pb.Launch, dir string) (f *os.File, err error) {
	err = asGuest(l, func() error {
		f, err = os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
		return err
	})
	return f, err
}

func byFD(f *os.File) string { return fmt.Sprint("/proc/self/fd/", f.Fd()) }

// openExactly refuses a path with a link in it, by which a guest could choose what is mounted over.
func openExactly(dir string) (*os.File, error) {
	f, err := os.OpenFile(dir, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	if found, err := os.Readlink(byFD(f)); err != nil || found != dir {
		return nil, errors.Join(errors.New("the path leads through a link"), f.Close())
	}
	return f, nil
}

// bindAt shows source at a path, with all that is mounted beneath it.
func bindAt(path, source string) error { return mountAt(path, source, unix.MS_BIND|unix.MS_REC) }

func mountAt(path, source string, flags uintptr) error {
	target, err := openExactly(path)
	if err != nil {
		return err
	}
	defer target.Close()
	return unix.Mount(source, byFD(target), "", flags, "")
}

// mountPoint is a path that is to be a directory or a file, which the guest can reach through no link.
type mountPoint struct {
	path string
	file bool
	// fleeting forbids making it for good.
	fleeting bool
	// workdir gets no stand-in in it, which would keep the guest's writes from it.
	workdir string
}

// make makes what is missing for good only where the guest could make it anyway. Elsewhere it is made in a stand-in
// for its parent, which only this view has.
func (p mountPoint) make(l *pb.Launch) error {
	parent := "/"
	for name := range strings.SplitSeq(p.path[1:], "/") {
		dir, fits := filepath.Join(parent, name), false
		isFile := p.file && dir == p.path
		err := asGuest(l, func() error {
			info, err := os.Lstat(dir)
			if errors.Is(err, fs.ErrNotExist) && !p.fleeting {
				_ = makeName(dir, isFile) // Another guest may have been first, so the second look decides.
				info, err = os.Lstat(dir)
			}
			fits = err == nil && (isFile && info.Mode().IsRegular() || !isFile && info.IsDir())
			return err
		})
		if !fits && p.workdir != "" && p.inWorkdir(l, parent) {
			return cmp.Or(err, fmt.Errorf("%s in its directory is in the way; leave that out, or name another path", dir))
		}
		if !fits {
			if err := p.standIn(l, dir, !errors.Is(err, fs.ErrPermission)); err != nil {
				return err
			}
		}
		parent = dir
	}
	return nil
}

// inWorkdir reports whether a directory is the working one or the guest's own beneath it, and not a layer's.
func (p mountPoint) inWorkdir(l *pb.Launch, dir string) bool {
	return home.Within(p.workdir, dir) && !slices.ContainsFunc(l.GetView().GetLayers(), func(layer *pb.ShownLayer) bool {
		return home.Within(p.workdir, layer.GetPath()) && home.Within(layer.GetPath(), dir)
	})
}

func makeName(path string, file bool) error {
	if file {
		return unix.Mknod(path, unix.S_IFREG|0o644, 0)
	}
	return os.Mkdir(path, 0o755)
}

// makeAll makes it with its parents, where nothing is in the way.
func (p mountPoint) makeAll() error {
	return cmp.Or(os.MkdirAll(filepath.Dir(p.path), 0o755), makeName(p.path, p.file))
}

// standIn covers the parent of dir with a read-only one in which dir leads to the mount point.
// It has the parent's other entries too, if the guest could reach those.
func (p mountPoint) standIn(l *pb.Launch, dir string, reachable bool) error {
	parent, options := filepath.Dir(dir), small
	old, err := openExactly(parent)
	if err != nil {
		return err
	}
	defer old.Close()
	var entries []fs.DirEntry
	if reachable {
		entries, _ = os.ReadDir(byFD(old)) // An agent that is not root may not be let to list it.
		if asGuest(l, func() error { _, err := os.ReadDir(parent); return err }) != nil {
			options += ",mode=711"
		}
	}
	// Where dir is a link, the guest keeps what that led to.
	linked, errLinked := openAsGuest(l, dir)
	if errLinked == nil {
		defer linked.Close()
	}
	if err := unix.Mount("tmpfs", byFD(old), "tmpfs", unix.MS_NOSUID, options); err != nil {
		return err
	}
	// A path's first slash leads beneath what is mounted on the root, but its parent leads on top.
	top := parent
	if parent == "/" {
		top = "/.."
	}
	for _, entry := range entries {
		if entry.Name() == filepath.Base(dir) {
			continue
		}
		err := showEntry(byFD(old)+"/"+entry.Name(), top+"/"+entry.Name(), entry.Type())
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("%s: %w", entry.Name(), err)
		}
	}
	if parent == "/" {
		if err := errors.Join(unix.Chroot(top), unix.Chdir("/")); err != nil {
			return err
		}
	}
	if errLinked == nil && (dir != p.path || !p.file) {
		err = cmp.Or(unix.Mkdir(dir, 0o755), bindAt(dir, byFD(linked)))
	} else {
		err = p.makeAll()
	}
	return errors.Join(err, seal(parent))
}

func showEntry(source, target string, kind fs.FileMode) (err error) {
	// A guest that is running may have put a link there since, which must not be followed with our rights.
	flags := unix.O_PATH | unix.O_NOFOLLOW
	switch kind {
	case fs.ModeSymlink:
		to, err := os.Readlink(source)
		if err != nil {
			return err
		}
		return os.Symlink(to, target)
	case fs.ModeDir:
		flags, err = flags|unix.O_DIRECTORY, unix.Mkdir(target, 0o755)
	default:
		err = unix.Mknod(target, unix.S_IFREG, 0)
	}
	if err != nil {
		return err
	}
	entry, err := os.OpenFile(source, flags, 0)
	if err != nil {
		return err
	}
	defer entry.Close()
	return unix.Mount(byFD(entry), target, "", unix.MS_BIND|unix.MS_REC, "")
}
