//go:build linux

package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Where a guest finds its things, on every member. Only Root may exist outside its namespace, as an empty directory.
const (
	Root     = fleet.GuestRoot
	WorkPath = Root + "/work"
	HomePath = Root + "/home"
	// UserHomePath has the HOME of its user's other work, where its own is a setup's.
	UserHomePath = Root + "/user"
)

// A working directory may be neither in nor above one of fleet.SystemPaths, unless it is in one of fleet.ProjectPaths.
// It may be beneath a needed one. The lists are the same on every member, and so is the path that follows from them.
var needed = []string{"/opt", "/tmp", "/var/tmp", "/var/lib"}

// Workdir is where work sees its directory: at its submitter's path, unless it has none or would cover system files.
func Workdir(submitted string) string {
	in := func(top string) bool { return home.Within(top, submitted) }
	above := func(path string) bool { return home.Within(submitted, path) }
	if !filepath.IsAbs(submitted) || filepath.Clean(submitted) != submitted ||
		slices.ContainsFunc(fleet.SystemPaths, above) || slices.ContainsFunc(needed, above) ||
		slices.ContainsFunc(fleet.SystemPaths, in) && !slices.ContainsFunc(fleet.ProjectPaths, in) {
		return WorkPath
	}
	return submitted
}

// addRoot adds what a guest has beneath Root.
func (v *view) addRoot(l *pb.Launch) error {
	if l.GetView() == nil && l.GetPortable() == nil {
		return nil
	}
	v.mounts = append(v.mounts, mount{at: Root, fs: "tmpfs", options: small, readOnly: true})
	for at, path := range map[string]string{
		WorkPath: l.GetPath(), HomePath: cmp.Or(l.GetView().GetHome(), l.GetPortable().GetHome()),
		UserHomePath: l.GetView().GetUserHome(),
	} {
		if err := v.mustBind(mount{at: at}, path); err != nil {
			return err
		}
	}
	return cmp.Or(v.addPortable(l.GetPortable()), v.addLayers(l))
}

// lookFromInside changes a launch's paths to those of its view, once that is built.
func lookFromInside(l *pb.Launch) {
	if l.GetView() == nil && l.GetPortable() == nil {
		return
	}
	if l.Path = cmp.Or(l.GetView().GetInPlace(), l.GetView().GetWorkdir(), WorkPath); l.GetSandbox() != nil {
		l.Sandbox.Home = HomePath
	}
	if hasImage(l) {
		l.Path = WorkPath
	}
}

// placeWorkdir binds WorkPath at the view's workdir. It covers whatever else is there.
func placeWorkdir(l *pb.Launch) error {
	workdir := cmp.Or(l.GetView().GetWorkdir(), WorkPath)
	if workdir == WorkPath {
		return nil
	}
	kept := map[string]*os.File{}
	for _, dir := range wanted(l) {
		if dir == workdir || !home.Within(workdir, dir) || kept[dir] != nil {
			continue
		}
		if source, err := openAsGuest(l, dir); err == nil {
			defer source.Close()
			kept[dir] = source
		}
	}
	if err := (mountPoint{path: workdir}).make(l); err != nil {
		return fmt.Errorf("making %s: %w", workdir, err)
	}
	if err := mountAt(workdir, WorkPath, unix.MS_BIND); err != nil {
		return fmt.Errorf("mounting %s: %w", workdir, err)
	}
	for dir, source := range kept {
		if err := showInside(l, dir, source); err != nil {
			return fmt.Errorf("mounting %s: %w", dir, err)
		}
	}
	return nil
}

// wanted lists directories that the working directory must not hide: shares, those that the work needs, and other
// file systems, which an overlay leaves out.
func wanted(l *pb.Launch) (dirs []string) {
	for _, share := range l.GetSandbox().GetConfinement().GetShares() {
		dirs = append(dirs, share.GetPath())
	}
	for _, path := range l.GetPaths() {
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			path = filepath.Dir(path)
		}
		dirs = append(dirs, filepath.Clean(path))
	}
	if l.GetView().GetCoveredFile() != "" {
		mounts, _ := procfs.GetMounts() // Nothing works without /proc.
		for _, m := range mounts {
			dirs = append(dirs, proc.Unescape(m.MountPoint))
		}
	}
	return dirs
}

// showInside shows a directory inside the working one, unless the guest has files of its own by that name.
func showInside(l *pb.Launch, dir string, source *os.File) error {
	vacant := false
	_ = asGuest(l, func() error { // Then it is not vacant.
		_ = os.MkdirAll(dir, 0o755)
		entries, err := os.ReadDir(dir)
		vacant = err == nil && len(entries) == 0
		return err
	})
	if !vacant {
		return nil
	}
	// A confined guest's view has already made read-only what is to be.
	if err := bindAt(dir, byFD(source)); err != nil || l.GetSandbox() != nil {
		return err
	}
	return makeReadOnly(dir)
}
