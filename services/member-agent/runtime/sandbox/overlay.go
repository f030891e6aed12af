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

// MountOverlay puts that overlay at the launch's path, on the calling thread's stage.
func MountOverlay(l *pb.Launch) error {
	covered, errCovered := os.ReadFile(l.GetView().GetCoveredFile())
	original, err := openAsGuest(l, l.GetView().GetWorkdir())
	if err != nil {
		return err
	}
	defer original.Close()
	// An overlay has the mode of its top layer, so it would open another account's directory to the guest.
	if info, err := original.Stat(); err != nil || l.GetUid() != 0 && content.OwnerOf(info).UID != l.GetUid() {
		return errors.New("the directory is another account's")
	}
	whiteouts, work := filepath.Join(scratch(l), "whiteouts"), filepath.Join(scratch(l), "work")
	if err := errors.Join(errCovered, os.MkdirAll(whiteouts, 0o700), os.MkdirAll(work, 0o700)); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", whiteouts, "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return err
	}
	for name := range strings.SplitSeq(string(covered), "\x00") {
		path := filepath.Join(whiteouts, name)
		if !filepath.IsLocal(name) {
			continue
		}
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, unix.S_IFCHR, 0)); err != nil {
			return err
		}
	}
	options := fmt.Sprintf("userxattr,index=off,xino=auto,lowerdir=%s:%s,upperdir=%s,workdir=%s",
		escapeOption(whiteouts), byFD(original), escapeOption(l.GetPath()), escapeOption(work))
	// proc.Writing finds the top layer by the mount's source.
	if err := unix.Mount(l.GetPath(), l.GetPath(), "overlay", 0, options); err != nil {
		return fmt.Errorf("mounting an overlay: %w", err)
	}
	// The kernel makes it read-only, with no error, if the top layer's file system lacks something.
	var stat unix.Statfs_t
	if err := unix.Statfs(l.GetPath(), &stat); err != nil || stat.Flags&unix.ST_RDONLY != 0 {
		return errors.Join(errors.New("the overlay is read-only"), unix.Unmount(l.GetPath(), unix.MNT_DETACH))
	}
	return nil
}
