//go:build linux

package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// go-landlock binds every thread of a process, and the first process must stay outside to start dumps.
// Hence the bare calls.

// The versions of Landlock that matter here. The first is of no use, since it forbids every rename between directories.
const (
	landlockUsable    = 2
	landlockTruncates = 3
	landlockScopes    = 6
	landlockSockets   = 9
)

const (
	reading = unix.LANDLOCK_ACCESS_FS_EXECUTE | unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_READ_DIR |
		unix.LANDLOCK_ACCESS_FS_RESOLVE_UNIX
	writing = reading | unix.LANDLOCK_ACCESS_FS_WRITE_FILE | unix.LANDLOCK_ACCESS_FS_TRUNCATE
	// everything is those and each right up to truncation. Others, such as a device's ioctls, are left alone.
	everything = writing | (unix.LANDLOCK_ACCESS_FS_TRUNCATE - 1)
	onFiles    = writing &^ unix.LANDLOCK_ACCESS_FS_READ_DIR
)

// landlockVersion returns 0 where there is none to use.
func landlockVersion() uint32 {
	version, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	if errno != 0 || version < landlockUsable {
		return 0
	}
	return uint32(version)
}

func landlockRules(l *pb.Launch) map[string]uint64 {
	box := l.GetSandbox()
	rules := map[string]uint64{"/proc": writing, "/dev/pts": writing, "/dev/ptmx": writing, "/dev/shm": everything}
	if box.GetConfinement().GetNamespaces() {
		rules["/"], rules["/tmp"] = reading, everything
	} else {
		rules[box.GetTmp()] = everything
	}
	for _, path := range systemPaths {
		rules[path] = reading
	}
	for _, path := range slices.Concat(devices, box.GetDevices()) {
		rules[path] = writing
	}
	if l.GetAttachment().GetTerminal() != "" {
		rules["/proc/self/fd/0"] = writing
	}
	if l.GetPortable().GetImage() != nil || slices.Index(l.GetCommand(), self) == 0 {
		rules[self] = reading
	}
	for _, share := range box.GetConfinement().GetShares() {
		if rules[share.GetPath()] |= reading; share.GetWritable() {
			rules[share.GetPath()] = everything
		}
	}
	if l.GetView().GetUserHome() != "" {
		rules[UserHomePath] = everything
	}
	for _, layer := range l.GetView().GetLayers() {
		if layer.GetPath() == "/" {
			rules[ImageRoot] = everything
		} else if layer.GetWritten() != "" {
			rules[layer.GetPath()] = everything
		}
	}
	// Work that runs in place has no more of that directory than the shares give it.
	own := l.GetPath()
	if l.GetView().GetInPlace() != "" {
		own = WorkPath
	}
	rules[own], rules[box.GetHome()] = everything, everything
	return rules
}

func restrictWithLandlock(l *pb.Launch) error {
	version, attr := l.GetSandbox().GetConfinement().GetLandlock(), unix.LandlockRulesetAttr{Handled_access_fs: everything}
	if version < landlockTruncates {
		attr.Handled_access_fs &^= unix.LANDLOCK_ACCESS_FS_TRUNCATE
	}
	if version < landlockSockets {
		attr.Handled_access_fs &^= unix.LANDLOCK_ACCESS_FS_RESOLVE_UNIX
	}
	if version >= landlockScopes {
		attr.Scoped = unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | unix.LANDLOCK_SCOPE_SIGNAL
	}
	// Those of its own network are its unit's, and CRIU's in a dump.
	if l.GetNetwork() != nil {
		attr.Scoped &^= unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET
	}
	return restrict(attr, landlockRules(l))
}

func restrict(attr unix.LandlockRulesetAttr, rules map[string]uint64) error {
	fd, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr), 0)
	if errno != 0 {
		return errno
	}
	ruleset := os.NewFile(fd, "ruleset")
	defer ruleset.Close()
	for path, rights := range rules {
		if err := allow(fd, path, rights&attr.Handled_access_fs); err != nil {
			return err
		}
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, fd, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// allow skips a path that the guest could not reach anyway.
func allow(ruleset uintptr, path string, rights uint64) error {
	f, err := os.OpenFile(path, unix.O_PATH, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.IsDir() {
		rights &= onFiles
	}
	rule := unix.LandlockPathBeneathAttr{Allowed_access: rights, Parent_fd: int32(f.Fd())}
	if _, _, errno := unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, ruleset, unix.LANDLOCK_RULE_PATH_BENEATH,
		uintptr(unsafe.Pointer(&rule)), 0, 0, 0); errno != 0 {
		return &os.PathError{Op: "allowing", Path: path, Err: errno}
	}
	return nil
}
