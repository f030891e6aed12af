//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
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

// MountsOnMachine reports whether a launch is the owner's, and has its directory mounted on one of the machine's.
func MountsOnMachine(l *pb.Launch) bool {
	return l.GetSandbox() == nil && cmp.Or(l.GetView().GetWorkdir(), WorkPath) != WorkPath &&
		l.GetView().GetInPlace() == "" && !hasImage(l)
}

// PutWorkdirBack has the workdir's path lead to the directory of such a launch again, after its mount point has been
// renamed or deleted. The calling thread enters the view of the launch's first process for good.
// After an error, the work has to start again.
func PutWorkdirBack(l *pb.Launch, pid int, renamedTo string) error {
	if err := enterViewOf(pid); err != nil {
		return err
	}
	own, err := os.Stat(WorkPath)
	if err != nil {
		return err
	}
	isAt := func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && os.SameFile(info, own)
	}
	workdir := l.GetView().GetWorkdir()
	if isAt(workdir) {
		return nil
	}
	// The same mount has to go back, since the work's current directory is in it.
	mounted, _ := os.OpenFile(renamedTo, unix.O_PATH, 0) // It has been deleted.
	defer mounted.Close()
	info, _ := mounted.Stat() // The same.
	// A directory that came back by itself would be in the way of whatever the owner puts there next.
	if err := (mountPoint{path: workdir, fleeting: !wouldSealTmp(workdir)}).make(l); err != nil {
		return err
	}
	if !os.SameFile(info, own) || mountAt(workdir, byFD(mounted), unix.MS_MOVE) != nil || !isAt(workdir) {
		// A new one lets the work save by absolute paths, but its current directory is left with no path at all.
		_, inside := layersToPlace(l)
		return cmp.Or(mountAt(workdir, WorkPath, unix.MS_BIND), place(l, inside), errors.New("its mount has gone"))
	}
	return nil
}

func enterViewOf(pid int) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	root, err := os.Open(fmt.Sprintf("/proc/%d/root", pid))
	if err != nil {
		return err
	}
	defer root.Close()
	if err := JoinStage(namespace); err != nil {
		return err
	}
	return cmp.Or(root.Chdir(), unix.Chroot("."))
}

// wouldSealTmp reports whether a missing path's stand-in would cover a directory such as /tmp, which has to stay
// writable.
func wouldSealTmp(path string) bool {
	info, err := os.Stat(path)
	if err != nil && path != "/" {
		return wouldSealTmp(filepath.Dir(path))
	}
	return err == nil && info.Mode()&os.ModeSticky != 0
}

func becomeOwner(l *pb.Launch) error {
	if l.GetUid() == 0 {
		return nil
	}
	return errors.Join(syscall.Setgroups(groupsOf(l)), syscall.Setgid(int(l.GetGid())), syscall.Setuid(int(l.GetUid())))
}
