//go:build linux

package proc

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const cgroupRoot = "/sys/fs/cgroup"

// cgroup is where this process is in one hierarchy. That of v2 names no controllers.
type cgroup struct{ controllers, path string }

func ownCgroups() (cgroups []cgroup) {
	text, _ := os.ReadFile("/proc/self/cgroup") // Without it, there are none.
	for line := range strings.Lines(string(text)) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 {
			cgroups = append(cgroups, cgroup{fields[1], fields[2]})
		}
	}
	return cgroups
}

func (c cgroup) unified() bool { return c.controllers == "" }

// dirs lists its directory and each above it, or none if it cannot have the controller. The last is the top of the
// mount, which in a container is the container's own cgroup.
func (c cgroup) dirs(controller string) (dirs []string) {
	mount := cgroupRoot
	if slices.Contains(strings.Split(c.controllers, ","), controller) {
		mount = filepath.Join(cgroupRoot, controller)
	} else if !c.unified() {
		return nil
	}
	for dir := filepath.Join(mount, c.path); strings.HasPrefix(dir, mount); dir = filepath.Dir(dir) {
		dirs = append(dirs, dir)
	}
	return dirs
}

// readNumber reports false for a file that is missing or holds a word, such as "max".
func readNumber(file string) (uint64, bool) {
	text, _ := os.ReadFile(file)
	n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	return n, err == nil
}

// Cgroups says how they are mounted: "v1", "v2", "hybrid" or "". weight is that of the highest cgroup on the way
// to this process's, since weights count only among siblings. 100 is ordinary, and zero means that none applies. Under
// one, the kernel ignores autogroup, and idle priority gives way only within that cgroup.
func Cgroups() (kind string, weight uint32) {
	var v1, v2 bool
	for _, c := range ownCgroups() {
		file, ordinary := "cpu.weight", uint64(100)
		if v2 = v2 || c.unified(); !c.unified() {
			v1, file, ordinary = true, "cpu.shares", 1024
		}
		for _, dir := range c.dirs("cpu") {
			// Only the root of a hierarchy of v1 has this file, and its shares count for nothing.
			_, errRoot := os.Stat(filepath.Join(dir, "release_agent"))
			if n, ok := readNumber(filepath.Join(dir, file)); ok && errRoot != nil && (c.unified() || c.path != "/") {
				weight = uint32(max(n*100/ordinary, 1))
			}
		}
	}
	return map[[2]bool]string{{true, false}: "v1", {false, true}: "v2", {true, true}: "hybrid"}[[2]bool{v1, v2}], weight
}
