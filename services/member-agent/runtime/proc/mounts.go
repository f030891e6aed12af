//go:build linux

package proc

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Unescape gives the path that a field of mountinfo stands for.
func Unescape(field string) string {
	return strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\043`, "#", `\134`, `\`).Replace(field)
}

// statBeneath describes a process's file, given by a path through /proc. An overlay gives files ids of its own, so for
// one on a guest's overlay it describes the file in the top layer, which is that mount's source.
func statBeneath(pid int, name string) (fs.FileInfo, error) {
	var system unix.Statfs_t
	if unix.Statfs(name, &system) != nil || system.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return os.Stat(name)
	}
	seen, mapped := strings.CutPrefix(name, path(pid, "root"))
	if !mapped {
		seen, _ = os.Readlink(name) // It has been closed.
	}
	mounts, _ := procfs.GetProcMounts(pid) // It has ended.
	for _, m := range mounts {
		rest, inside := strings.CutPrefix(seen, Unescape(m.MountPoint)+"/")
		if inside && m.FSType == "overlay" && filepath.IsAbs(m.Source) {
			return os.Stat(filepath.Join(Unescape(m.Source), rest))
		}
	}
	return os.Stat(name)
}
