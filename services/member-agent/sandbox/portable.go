//go:build linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Where a portable guest finds its things, on every member. Only Root exists outside its namespace, as an empty directory.
const (
	Root      = "/run/sublet-guest"
	WorkPath  = Root + "/work"
	HomePath  = Root + "/home"
	TmpPath   = Root + "/tmp"
	CRIUPath  = Root + "/criu"
	ImagePath = Root + "/image"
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
		(slices.ContainsFunc(systemPaths, within) || slices.ContainsFunc(c.GetShares(), func(share *pb.Share) bool { return within(share.GetPath()) }))
}

func (v *view) addPortable(p *pb.Portable) error {
	if p == nil {
		return nil
	}
	v.mounts = append(v.mounts, mount{at: Root, fs: "tmpfs", options: "mode=755,size=1m", readOnly: true})
	sources := map[string]string{WorkPath: p.GetWork(), HomePath: p.GetHome(), TmpPath: p.GetTmp(), CRIUPath: p.GetCriu(), ImagePath: p.GetImageDir()}
	// A CRIU that brings its own libraries has them beside it.
	if _, err := os.Stat(p.GetCriu() + ".d"); err == nil {
		sources[CRIUPath+".d"] = p.GetCriu() + ".d"
	}
	for at, path := range sources {
		if path == "" {
			continue
		}
		source, err := os.OpenFile(path, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		v.mounts = append(v.mounts, mount{at: at, source: source, readOnly: at == ImagePath || strings.HasPrefix(at, CRIUPath), shallow: at == TmpPath})
	}
	return nil
}

// buildOwnersView leaves the owner's work all that the machine has, and later mounts.
func buildOwnersView(l *pb.Launch) error {
	v := &view{mounts: []mount{{at: "/proc", fs: "proc"}, {at: ShmPath, fs: "tmpfs", options: "mode=1777"}}}
	if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""), v.addPortable(l.GetPortable())); err != nil {
		return err
	}
	for _, m := range v.mounts {
		if err := m.make(m.at); err != nil {
			return fmt.Errorf("mounting %s: %w", m.at, err)
		}
	}
	return v.seal()
}

func becomeOwner(l *pb.Launch) error {
	if l.GetUid() == 0 {
		return nil
	}
	var groups []int
	for _, group := range l.GetGroups() {
		groups = append(groups, int(group))
	}
	return errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(l.GetGid())), syscall.Setuid(int(l.GetUid())))
}

func setUpPortable(l *pb.Launch) (guest int, err error) {
	if l.Path = WorkPath; l.GetSandbox() == nil {
		err = buildOwnersView(l)
	} else if l.Sandbox.Home = HomePath; os.Getenv(scoped) == "" {
		if err = buildView(l); err == nil {
			err = enterScope(l)
		}
	}
	if err == nil {
		err = serveDumps(l)
	}
	if err == nil && l.GetPortable().GetImage() != nil {
		return restore(l)
	}
	if err == nil {
		err = errors.Join(SkipReservedPIDs(), becomeTenant(l))
	}
	if err != nil {
		return 0, fmt.Errorf("its sandbox failed: %w", err)
	}
	// CRIU dumps neither a file from another mount namespace, such as the keeper's /dev/null, nor part of a session.
	attr := &syscall.ProcAttr{Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setsid: true}}
	if l.GetAttachment() == nil {
		null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
		if err != nil {
			return 0, err
		}
		defer null.Close()
		attr.Files[0] = null.Fd()
	}
	return startCommand(l, attr)
}
