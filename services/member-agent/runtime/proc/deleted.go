//go:build linux

package proc

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Deleted is a file that has no name left, and fills its disk for as long as a process holds it.
type Deleted struct {
	// Name is the one that it had, as that process saw it.
	Name  string
	Inode uint64
	Bytes uint64
}

// DeletedFiles lists those that a process holds on a device, or on an overlay, which has a device number of its own.
// Only root is shown a file that is mapped and no longer open.
func DeletedFiles(pid int, device uint64) (files []Deleted) {
	for _, dir := range []string{path(pid, "fd/"), path(pid, "map_files/")} {
		links, _ := os.ReadDir(dir) // A process that has gone holds nothing.
		for _, link := range links {
			target, _ := os.Readlink(dir + link.Name()) // It has just been closed.
			name, deleted := strings.CutSuffix(target, " (deleted)")
			var stat unix.Stat_t
			if !deleted || unix.Stat(dir+link.Name(), &stat) != nil || stat.Nlink > 0 {
				continue
			}
			var system unix.Statfs_t
			if stat.Dev == device || unix.Statfs(dir+link.Name(), &system) == nil && system.Type == unix.OVERLAYFS_SUPER_MAGIC {
				files = append(files, Deleted{name, stat.Ino, uint64(stat.Blocks) * 512})
			}
		}
	}
	return files
}
