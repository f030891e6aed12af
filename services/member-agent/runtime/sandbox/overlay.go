//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// On the owner's own machine, a guest's directory covers the one that it was shipped from. So that what was not shipped
// stays readable, the guest gets an overlay of three layers:
//
//	its own directory   takes every write, and is all that is scanned and moved
//	whiteouts           for the shipped names, so that one which the guest has deleted never comes back
//	the original

// MountOverlay gives the calling thread, for good, an overlay at the launch's path, and returns its mount namespace.
// Two overlays of one directory would not see each other's changes, so commands beside a guest must JoinOverlay.
func MountOverlay(l *pb.Launch) (namespace *os.File, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, err
	}
	if err := followMachine(); err != nil {
		return nil, err
	}
	covered, errCovered := os.ReadFile(l.GetView().GetCoveredFile())
	original, err := openAsGuest(l, l.GetView().GetWorkdir())
	if err != nil {
		return nil, err
	}
	defer original.Close()
	// An overlay has the mode of its top layer, so it would open another account's directory to the guest.
	if info, err := original.Stat(); err != nil || l.GetUid() != 0 && content.OwnerOf(info).UID != l.GetUid() {
		return nil, errors.New("the directory is another account's")
	}
	scratch := filepath.Join(filepath.Dir(l.GetPath()), "overlay")
	whiteouts, work := filepath.Join(scratch, "whiteouts"), filepath.Join(scratch, "work")
	if err := errors.Join(errCovered, os.MkdirAll(whiteouts, 0o700), os.MkdirAll(work, 0o700)); err != nil {
		return nil, err
	}
	if err := unix.Mount("tmpfs", whiteouts, "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return nil, err
	}
	for name := range strings.SplitSeq(string(covered), "\x00") {
		path := filepath.Join(whiteouts, name)
		if !filepath.IsLocal(name) {
			continue
		}
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, unix.S_IFCHR, 0)); err != nil {
			return nil, err
		}
	}
	escape := strings.NewReplacer(`\`, `\\`, ",", `\,`, ":", `\:`).Replace
	options := fmt.Sprintf("userxattr,index=off,xino=auto,lowerdir=%s:%s,upperdir=%s,workdir=%s",
		escape(whiteouts), byFD(original), escape(l.GetPath()), escape(work))
	// proc.Writing finds the top layer by the mount's source.
	if err := unix.Mount(l.GetPath(), l.GetPath(), "overlay", 0, options); err != nil {
		return nil, fmt.Errorf("mounting an overlay: %w", err)
	}
	// The kernel makes it read-only, with no error, if the top layer's file system lacks something.
	var stat unix.Statfs_t
	if err := unix.Statfs(l.GetPath(), &stat); err != nil || stat.Flags&unix.ST_RDONLY != 0 {
		return nil, errors.Join(errors.New("the overlay is read-only"), unix.Unmount(l.GetPath(), unix.MNT_DETACH))
	}
	return os.Open("/proc/thread-self/ns/mnt")
}

// JoinOverlay moves the calling thread, for good, to a namespace from MountOverlay.
func JoinOverlay(namespace *os.File) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
}
