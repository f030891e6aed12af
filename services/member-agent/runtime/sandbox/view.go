//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What every guest may reach, where the machine has it. /run and /var are left out for their sockets,
// but for what resolves names.
var (
	systemPaths = []string{
		"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/nix/store",
		"/run/systemd/resolve", "/run/resolvconf", "/etc/resolv.conf",
	}
	devices = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
)

// small are the options of a file system that holds only mount points.
const small = "mode=755,size=1m"

// mount is one part of a guest's view.
type mount struct {
	at string
	// Either a file system is made, or source is bound. source is opened before anything is mounted over it.
	fs, options string
	source      *os.File
	readOnly    bool
	// shallow leaves out what is mounted beneath the source.
	shallow bool
	// follows lets in what the machine later mounts beneath a read-only source, as an automounter does. What it mounts
	// beneath a writable one always comes in.
	follows bool
	// unopenable is for a source that is a device.
	unopenable bool
}

type view struct {
	mounts []mount
	links  map[string]string
	// guardsLaterMounts says that the guest could change nothing in a mount that came in writable.
	guardsLaterMounts bool
}

// bind adds a path, unless it is missing. One that is a link stays one, to the place where its target is bound.
func (v *view) bind(path string, readOnly bool) {
	automount(path)
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return
	}
	if resolved != path {
		v.links[path] = resolved
	}
	if source, err := os.OpenFile(resolved, unix.O_PATH, 0); err == nil {
		// Landlock lets a guest write to all that is beneath its /tmp.
		follows := v.guardsLaterMounts && !home.Within("/tmp", resolved)
		v.mounts = append(v.mounts, mount{at: resolved, source: source, readOnly: readOnly, follows: follows})
	}
}

// automount has a path mounted if that is done on demand, which takes a look inside it.
func automount(path string) {
	_, _ = os.Stat(path + "/.") // It is missing, or no directory.
}

// mustBind adds a mount of a path that has to be there, unless that is "".
func (v *view) mustBind(m mount, path string) (err error) {
	if path == "" {
		return nil
	}
	if m.source, err = os.OpenFile(path, unix.O_PATH, 0); err == nil {
		v.mounts = append(v.mounts, m)
	}
	return err
}

func (v *view) close() {
	for _, m := range v.mounts {
		_ = m.source.Close() // It may have none.
	}
}

func planView(l *pb.Launch) (*view, error) {
	box := l.GetSandbox()
	tmp, err := os.OpenFile(box.GetTmp(), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	v := &view{
		mounts: []mount{
			{at: "/", fs: "tmpfs", options: small, readOnly: true},
			{at: "/proc", fs: "proc"},
			{at: "/dev", fs: "tmpfs", options: small, readOnly: true},
			{at: "/dev/shm", fs: "tmpfs", options: "mode=1777"},
			{at: "/dev/pts", fs: "devpts", options: "newinstance,ptmxmode=666"},
			{at: "/tmp", source: tmp, shallow: true},
		},
		links: map[string]string{
			"/dev/fd": "/proc/self/fd", "/dev/stdin": "fd/0", "/dev/stdout": "fd/1", "/dev/stderr": "fd/2",
			"/dev/ptmx": "pts/ptmx", "/var/tmp": "/tmp",
		},
	}
	// A mount that propagates keeps its own flags. Landlock then refuses writes, but only a uid of its own keeps a
	// guest from changing the modes of the owner's files.
	v.guardsLaterMounts = box.GetConfinement().GetUids() && box.GetConfinement().GetLandlock() >= landlockTruncates
	for _, path := range append(slices.Clone(l.GetPaths()), l.GetView().GetInPlace()) {
		if Shows(box.GetConfinement(), box.GetHidden(), path) {
			automount(path)
		}
	}
	for _, path := range systemPaths {
		v.bind(path, true)
	}
	for _, share := range box.GetConfinement().GetShares() {
		v.bind(share.GetPath(), !share.GetWritable())
	}
	// Its directories are at their real paths too, which what was set up without fixed paths may hold.
	for _, path := range slices.Concat(devices, box.GetDevices(), []string{l.GetPath(), box.GetHome()}) {
		v.bind(path, false)
	}
	// A terminal from outside has no name in this /dev/pts, and some programs need one.
	if terminal, err := os.OpenFile(l.GetAttachment().GetTerminal(), unix.O_PATH, 0); err == nil {
		v.mounts = append(v.mounts, mount{at: "/dev/console", source: terminal})
	}
	for _, path := range box.GetHidden() {
		if err := v.hide(path); err != nil {
			return nil, fmt.Errorf("hiding %s: %w", path, err)
		}
	}
	return v, v.addRoot(l)
}

// make mounts the view beneath root.
func (v *view) make(root string) error {
	// A parent's path is shorter than its children's, and must be mounted before them.
	slices.SortStableFunc(v.mounts, func(a, b mount) int { return cmp.Compare(len(a.at), len(b.at)) })
	for _, m := range v.mounts {
		if err := m.make(filepath.Join(root, m.at)); err != nil {
			return fmt.Errorf("mounting %s: %w", m.at, err)
		}
	}
	return nil
}

// buildView gives this process, alone in a new mount namespace, a root that holds only what the guest may reach.
func buildView(l *pb.Launch) error {
	if err := followMachine(); err != nil {
		return fmt.Errorf("mounting: %w", err)
	}
	v, err := planView(l)
	if err != nil {
		return err
	}
	defer v.close()
	// Any directory serves to build in, and this one is ours.
	root := l.GetSandbox().GetTmp()
	if err := v.make(root); err != nil {
		return err
	}
	if err := errors.Join(os.Chdir(root), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH),
		os.Chdir("/")); err != nil {
		return fmt.Errorf("changing its root: %w", err)
	}
	// These come after the change of root, when no link can lead outside.
	for path, target := range v.links {
		if os.MkdirAll(filepath.Dir(path), 0o755) == nil {
			_ = os.Symlink(target, path) // It came along with its directory.
		}
	}
	nameGuest(l)
	makeWayInRoot(l)
	if err := cmp.Or(v.seal(), placeAll(l)); err != nil {
		return err
	}
	lookFromInside(l)
	return nil
}

// makeWayInRoot makes mount points while the root is still writable, which spares it a stand-in.
func makeWayInRoot(l *pb.Launch) {
	points, _ := layersToPlace(l)
	if workdir := l.GetView().GetWorkdir(); workdir != "" {
		points = append(points, placed{mountPoint: mountPoint{path: workdir}})
	}
	free := map[string]bool{}
	for _, p := range points {
		top, _, _ := strings.Cut(p.path[1:], "/")
		if _, err := os.Lstat("/" + top); err != nil || free[top] {
			free[top] = true
			_ = p.makeAll() // Placing it says what is wrong.
		}
	}
}

// seal makes the file systems read-only that had to be written to while the view was built.
func (v *view) seal() (err error) {
	for _, m := range v.mounts {
		if m.fs != "" && m.readOnly {
			err = errors.Join(err, seal(m.at))
		}
	}
	return err
}

func seal(at string) error {
	return unix.Mount("", at, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID, "")
}

func (m mount) make(target string) error {
	if m.source == nil {
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
		return unix.Mount(m.fs, target, m.fs, unix.MS_NOSUID, m.options)
	}
	info, err := m.source.Stat()
	if err != nil {
		return err
	}
	switch _, missing := os.Lstat(target); {
	case missing == nil:
	case info.IsDir():
		err = os.MkdirAll(target, 0o755)
	default:
		err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	flags := uintptr(unix.MS_BIND | unix.MS_REC)
	if m.shallow {
		flags = unix.MS_BIND
	}
	if err = cmp.Or(err, unix.Mount(byFD(m.source), target, "", flags, "")); err == nil && m.readOnly && !m.follows {
		err = unix.Mount("", target, "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	if err != nil || !m.readOnly {
		return err
	}
	if m.unopenable {
		err = unix.MountSetattr(unix.AT_FDCWD, target, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV})
	}
	return cmp.Or(err, makeReadOnly(target))
}

func makeReadOnly(target string) error {
	err := unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	// Before Linux 5.12 only the top mount can be changed at once.
	// That is enough where the guest's uid may write nothing there anyway.
	if errors.Is(err, unix.ENOSYS) && os.Geteuid() == 0 {
		return unix.Mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
	}
	return err
}
