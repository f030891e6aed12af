//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What every guest may reach, where the machine has it. /run and /var are left out for their sockets, but for what resolves names.
var (
	systemPaths = []string{
		"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/nix/store",
		"/run/systemd/resolve", "/run/resolvconf", "/etc/resolv.conf",
	}
	devices = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
)

// mount is one part of a guest's view. Paths inside are the same as outside, but for /tmp.
type mount struct {
	at string
	// Either a file system is made, or source is bound. source is opened before anything is mounted over it.
	fs, options string
	source      *os.File
	readOnly    bool
	// shallow leaves out what is mounted beneath the source.
	shallow bool
}

type view struct {
	mounts []mount
	links  map[string]string
}

// bind adds a path, unless it is missing. One that is a link stays one, to the place where its target is bound.
func (v *view) bind(path string, readOnly bool) {
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return
	}
	if resolved != path {
		v.links[path] = resolved
	}
	if source, err := os.OpenFile(resolved, unix.O_PATH, 0); err == nil {
		v.mounts = append(v.mounts, mount{at: resolved, source: source, readOnly: readOnly})
	}
}

func planView(l *pb.Launch) (*view, error) {
	const small = "mode=755,size=1m"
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
			"/dev/fd": "/proc/self/fd", "/dev/stdin": "fd/0", "/dev/stdout": "fd/1", "/dev/stderr": "fd/2", "/dev/ptmx": "pts/ptmx", "/var/tmp": "/tmp",
		},
	}
	for _, path := range systemPaths {
		v.bind(path, true)
	}
	for _, share := range box.GetConfinement().GetShares() {
		v.bind(share.GetPath(), !share.GetWritable())
	}
	for _, path := range slices.Concat(devices, box.GetDevices(), []string{l.GetPath(), box.GetHome()}) {
		v.bind(path, false)
	}
	// A terminal from outside has no name in this /dev/pts, and some programs need one.
	if terminal, err := os.OpenFile(l.GetAttachment().GetTerminal(), unix.O_PATH, 0); err == nil {
		v.mounts = append(v.mounts, mount{at: "/dev/console", source: terminal})
	}
	for _, path := range box.GetHidden() {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			v.mounts = append(v.mounts, mount{at: resolved, fs: "tmpfs", options: small, readOnly: true})
		}
	}
	if err := v.addPortable(l.GetPortable()); err != nil {
		return nil, err
	}
	// A parent's path is shorter than its children's, and must be mounted before them.
	slices.SortStableFunc(v.mounts, func(a, b mount) int { return cmp.Compare(len(a.at), len(b.at)) })
	return v, nil
}

// buildView gives this process, alone in a new mount namespace, a root that holds only what the guest may reach.
func buildView(l *pb.Launch) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("mounting: %w", err)
	}
	v, err := planView(l)
	if err != nil {
		return err
	}
	// Any directory serves to build in, and this one is ours.
	root := l.GetSandbox().GetTmp()
	for _, m := range v.mounts {
		if err := m.make(filepath.Join(root, m.at)); err != nil {
			return fmt.Errorf("mounting %s: %w", m.at, err)
		}
	}
	if err := errors.Join(os.Chdir(root), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/")); err != nil {
		return fmt.Errorf("changing its root: %w", err)
	}
	// These come after the change of root, when no link can lead outside.
	for path, target := range v.links {
		if os.MkdirAll(filepath.Dir(path), 0o755) == nil {
			_ = os.Symlink(target, path) // It came along with its directory.
		}
	}
	if l.GetUid() != 0 {
		nameUID(l)
	}
	return v.seal()
}

// seal makes the file systems read-only that had to be written to while the view was built.
func (v *view) seal() (err error) {
	for _, m := range v.mounts {
		if m.fs != "" && m.readOnly {
			err = errors.Join(err, unix.Mount("", m.at, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID, ""))
		}
	}
	return err
}

func (m mount) make(target string) error {
	if m.source == nil {
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
		return unix.Mount(m.fs, target, m.fs, unix.MS_NOSUID, m.options)
	}
	defer m.source.Close()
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
	if err = cmp.Or(err, unix.Mount(fmt.Sprint("/proc/self/fd/", m.source.Fd()), target, "", flags, "")); err != nil || !m.readOnly {
		return err
	}
	err = unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	// Before Linux 5.12 only the top mount can be changed at once. That is enough where the guest's uid may write nothing there anyway.
	if errors.Is(err, unix.ENOSYS) && os.Geteuid() == 0 {
		return unix.Mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
	}
	return err
}

// nameUID adds the guest's uid to its own copy of /etc/passwd, without which ssh and git refuse to run. Other programs do not mind a failure.
func nameUID(l *pb.Launch) {
	const passwd, copied = "/etc/passwd", "/dev/.passwd"
	box := l.GetSandbox()
	known, _ := os.ReadFile(passwd)
	entry := fmt.Appendf(nil, "%s:x:%d:%d:guest of sublet:%s:/bin/sh\n", box.GetUser(), l.GetUid(), l.GetGid(), box.GetHome())
	if os.WriteFile(copied, append(entry, known...), 0o644) == nil {
		_ = unix.Mount(copied, passwd, "", unix.MS_BIND, "")
	}
}
