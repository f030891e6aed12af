//go:build linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// What a portable guest has besides its directory and HOME.
const (
	TmpPath  = Root + "/tmp"
	CRIUPath = Root + "/criu"
	DumpPath = Root + "/image"
	// ShmPath is its own too.
	ShmPath = "/dev/shm"
)

// reservedPIDs are those that the kernel does not give out again when it has come round. A guest's ids lie above them,
// so on any other member they are free while the first process and CRIU have theirs.
const reservedPIDs = 300

// SkipReservedPIDs gives the next process of this PID namespace an id that a guest may have.
func SkipReservedPIDs() error {
	return os.WriteFile("/proc/sys/kernel/ns_last_pid", fmt.Append(nil, reservedPIDs), 0)
}

// Shows reports whether a confined guest can read beneath a path that has no link in it.
func Shows(c *pb.Confinement, hidden []string, path string) bool {
	within := func(top string) bool { return home.Within(home.Resolve(top), path) }
	return !slices.ContainsFunc(hidden, within) &&
		(slices.ContainsFunc(systemPaths, within) ||
			slices.ContainsFunc(c.GetShares(), func(share *pb.Share) bool { return within(share.GetPath()) }))
}

func (v *view) addPortable(p *pb.Portable) error {
	if p == nil {
		return nil
	}
	sources := map[string]string{TmpPath: p.GetTmp(), CRIUPath: p.GetCriu(), DumpPath: p.GetImageDir()}
	// A CRIU that brings its own libraries has them beside it.
	if _, err := os.Stat(p.GetCriu() + ".d"); err == nil {
		sources[CRIUPath+".d"] = p.GetCriu() + ".d"
	}
	for at, path := range sources {
		if err := v.mustBind(mount{at: at, readOnly: at != TmpPath, shallow: at == TmpPath}, path); err != nil {
			return err
		}
	}
	return nil
}

// noteReads has every read in HOME set the file's access time, and not just one a day. A dump takes such files along.
func noteReads() {
	strict := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_STRICTATIME, Attr_clr: unix.MOUNT_ATTR__ATIME}
	for _, path := range []string{HomePath, UserHomePath, ImageRoot + HomePath, ImageRoot + UserHomePath} {
		_ = unix.MountSetattr(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, strict) // It has no such directory.
	}
}

func setUpPortable(l *pb.Launch) (guest int, err error) {
	if l.GetSandbox() == nil {
		err = buildOwnersView(l)
	} else {
		err = buildView(l)
	}
	if err == nil {
		noteReads()
		err = serveDumps(l)
	}
	if err == nil && l.GetPortable().GetImage() != nil {
		return restore(l)
	}
	if err == nil {
		err = enterImage(l)
	}
	if err == nil {
		err = errors.Join(SkipReservedPIDs(), becomeUser(l))
	}
	if err != nil {
		return 0, fmt.Errorf("its sandbox failed: %w", err)
	}
	// CRIU dumps neither a file from another mount namespace, such as the supervisor's /dev/null, nor part of a session.
	attr := &syscall.ProcAttr{Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setsid: true}}
	if l.GetAttachment() == nil && l.GetInput() == pb.Input_INPUT_UNSPECIFIED {
		null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
		if err != nil {
			return 0, err
		}
		defer null.Close()
		attr.Files[0] = null.Fd()
	}
	return startCommand(l, attr)
}
