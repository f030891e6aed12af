//go:build linux

package proc

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const cgroupRoot = "/sys/fs/cgroup"

// Cgroups says how they are mounted: "v1", "v2", "hybrid" or "". weight is the least CPU weight on the way to this process's, where 100 is ordinary.
// It is zero if none applies. Under one, the kernel ignores autogroup, and idle priority gives way only within that cgroup.
func Cgroups() (kind string, weight uint32) {
	text, _ := os.ReadFile("/proc/self/cgroup") // Without it, there are no cgroups.
	var v1, v2 bool
	for line := range strings.Lines(string(text)) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
		case fields[1] == "":
			v2, weight = true, max(weight, leastWeight(cgroupRoot, fields[2], "cpu.weight", 100))
		case strings.Contains(","+fields[1]+",", ",cpu,") && fields[2] != "/":
			v1, weight = true, max(weight, leastWeight(cgroupRoot+"/cpu", fields[2], "cpu.shares", 1024))
		default:
			v1 = true
		}
	}
	return map[[2]bool]string{{true, false}: "v1", {false, true}: "v2", {true, true}: "hybrid"}[[2]bool{v1, v2}], weight
}

// leastWeight looks at the top of the mount too, which in a container is the container's own cgroup.
func leastWeight(mount, cgroup, file string, ordinary uint32) (least uint32) {
	for ; ; cgroup = filepath.Dir(cgroup) {
		text, _ := os.ReadFile(filepath.Join(mount, cgroup, file)) // The controller is not on at this level.
		if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 24); err == nil {
			if weight := max(uint32(n)*100/ordinary, 1); least == 0 || weight < least {
				least = weight
			}
		}
		if filepath.Dir(cgroup) == cgroup {
			return least
		}
	}
}
