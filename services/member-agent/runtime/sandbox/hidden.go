//go:build linux

package sandbox

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// SystemTrees returns the system's directories that a guest is shown and that may hold somebody's private files.
// The rest are the distribution's, and so large that a first guest would wait for a minute while they were searched.
// None has a link in its path, or lies in another.
func SystemTrees() (trees []string) {
	for _, path := range []string{"/etc", "/opt", "/usr/local"} {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			trees = append(trees, resolved)
		}
	}
	all := slices.Clone(trees)
	return slices.DeleteFunc(trees, func(path string) bool {
		return slices.ContainsFunc(all, func(top string) bool { return top != path && home.Within(top, path) })
	})
}

// Shared returns the directories and files that a guest is shown as shares, with no link in their paths.
func Shared(c *pb.Confinement) (paths []string) {
	for _, share := range safeShares(c.GetShares()) {
		paths = append(paths, home.Resolve(share.GetPath()))
	}
	return paths
}

// hide covers a directory with an empty one, and anything else with a device that cannot be opened.
func (v *view) hide(path string) error {
	resolved, _ := filepath.EvalSymlinks(path) // Then there is nothing to look at.
	switch info, err := os.Lstat(resolved); {
	case err != nil:
		return nil //nolint:nilerr // The guest cannot reach it either.
	case info.IsDir():
		v.mounts = append(v.mounts, mount{at: resolved, fs: "tmpfs", options: small, readOnly: true})
		return nil
	}
	return v.mustBind(mount{at: resolved, readOnly: true, unopenable: true}, os.DevNull)
}
