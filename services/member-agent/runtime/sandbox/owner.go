//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// MountCapabilities let a supervisor that is not root build the owner's views, in a user namespace of its own.
var MountCapabilities = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT, unix.CAP_DAC_OVERRIDE}

// CanMount reports whether this process may make a mount namespace.
func CanMount() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}

// EnterOwnersView gives the calling thread, for good, all that the machine has and a launch's own directories.
// It changes the launch's path to match. The owner's work is forked from such a thread, as starting a sandbox's first
// process takes many times longer than a brief command does.
func EnterOwnersView(l *pb.Launch) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("making a mount namespace: %w", err)
	}
	return buildOwnersView(l)
}

// followMachine lets later mounts of the machine into a new mount namespace, and none of its own out.
func followMachine() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "") }

func buildOwnersView(l *pb.Launch) error {
	v := &view{}
	if l.GetPortable() != nil {
		v.mounts = []mount{{at: "/proc", fs: "proc"}, {at: ShmPath, fs: "tmpfs", options: "mode=1777"}}
	}
	defer v.close()
	if err := followMachine(); err != nil {
		return err
	}
	if err := cmp.Or(mountPoint{path: Root}.make(l), v.addRoot(l)); err != nil {
		return err
	}
	if err := v.make("/"); err != nil {
		return err
	}
	if err := cmp.Or(wrapDocker(l), v.seal(), placeAll(l)); err != nil {
		return err
	}
	lookFromInside(l)
	return nil
}

func becomeOwner(l *pb.Launch) error {
	if l.GetUid() == 0 {
		return nil
	}
	return errors.Join(syscall.Setgroups(groupsOf(l)), syscall.Setgid(int(l.GetGid())), syscall.Setuid(int(l.GetUid())))
}
