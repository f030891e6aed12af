//go:build linux

package proc

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Memory is what some processes hold that no file on disk backs, with the files of a /dev/shm of their own.
// Pages that they share are counted once only if the sum is over doubt, as that is slow.
func Memory(pids []int, doubt uint64) uint64 {
	files, device := SharedFiles(pids)
	total := files
	for _, pid := range pids {
		total += resident(pid)
	}
	if doubt == 0 || total <= doubt || len(pids) == 1 && files == 0 {
		return total
	}
	total = files
	for _, pid := range pids {
		own := proportional(pid)
		if files > 0 {
			own -= min(own, mappedFrom(pid, device))
		}
		total += own
	}
	return total
}

// SharedFiles is the size of all that a run keeps in /dev/shm, mapped or not, unless that is the machine's.
func SharedFiles(pids []int) (bytes, device uint64) {
	const shm = "/dev/shm"
	var machines, own unix.Stat_t
	var system unix.Statfs_t
	// The newest are tried first, as a sandbox's first process may not have built its view yet.
	for _, pid := range slices.Backward(pids) {
		if dir := path(pid, "root") + shm; unix.Stat(dir, &own) == nil && unix.Statfs(dir, &system) == nil {
			if unix.Stat(shm, &machines) == nil && own.Dev == machines.Dev || system.Type != unix.TMPFS_MAGIC {
				return 0, 0
			}
			return (system.Blocks - system.Bfree) * uint64(system.Bsize), own.Dev
		}
	}
	return 0, 0
}

// mappedFrom is a process's share of the pages that it has mapped, shared, from the files of one device.
func mappedFrom(pid int, device uint64) (bytes uint64) {
	text, _ := os.ReadFile(path(pid, "smaps")) // Then they count twice, as in proportional.
	number, inside := fmt.Sprintf("%02x:%02x", unix.Major(device), unix.Minor(device)), false
	for line := range strings.Lines(string(text)) {
		switch fields := strings.Fields(line); {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			inside = fields[3] == number && strings.HasSuffix(fields[1], "s")
		case inside && len(fields) > 1 && fields[0] == "Pss:":
			kib, _ := strconv.ParseUint(fields[1], 10, 64) // The kernel wrote it.
			bytes += kib << 10
		}
	}
	return bytes
}

func resident(pid int) uint64 {
	// statm would count shared memory, in which data loaders pass their batches, among the pages of files.
	bytes, _ := sumKiB(path(pid, "status"), "RssAnon", "RssShmem") // A process that has gone holds nothing.
	return bytes
}

// proportional shares each page out among the processes that map it.
func proportional(pid int) uint64 {
	if bytes, ok := sumKiB(path(pid, "smaps_rollup"), "Pss_Anon", "Pss_Shmem"); ok {
		return bytes
	}
	// A process can keep its maps from an agent that is not root, and must not gain by that.
	return resident(pid)
}

// sumKiB adds up some rows of a file of /proc. The library has none of those of smaps_rollup that leave files out.
func sumKiB(file string, rows ...string) (bytes uint64, found bool) {
	text, _ := os.ReadFile(file) // Then no row is found.
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, ":"); slices.Contains(rows, name) {
			kib, err := strconv.ParseUint(strings.Trim(value, " \tkB\n"), 10, 64)
			bytes, found = bytes+kib<<10, err == nil
		}
	}
	return bytes, found
}

const cgroupPrefix = "sublet-run-"

// MemoryCgroups is a directory in which this process may make cgroups of version 1 that limit memory, or "".
type MemoryCgroups string

// FindMemoryCgroups also removes the empty ones that a supervisor which was killed has left.
func FindMemoryCgroups() MemoryCgroups {
	dir := ""
	for _, c := range ownCgroups() {
		if dirs := c.dirs("memory"); len(dirs) > 0 && !c.unified() {
			dir = dirs[0]
		}
	}
	if dir != "" {
		left, _ := filepath.Glob(filepath.Join(dir, cgroupPrefix+"*"))
		for _, cgroup := range left {
			_ = os.Remove(cgroup) // It is in use.
		}
	}
	return MemoryCgroups(dir)
}

// Limit makes a cgroup for a run and puts its first process there. It returns "" if that cannot be done.
func (m MemoryCgroups) Limit(tag Tag, pid int, bytes uint64) string {
	dir := filepath.Join(string(m), fmt.Sprintf("%s%x", cgroupPrefix, uint64(tag)))
	if m == "" || os.Mkdir(dir, 0o755) != nil {
		return ""
	}
	if SetLimit(dir, bytes) != nil || Enter(dir, pid) != nil {
		_ = os.Remove(dir) // The next supervisor tries again.
		return ""
	}
	return dir
}

// SetLimit sets a cgroup's limit on memory. Zero lifts it.
// Swapping would be at the owner's cost, so none is allowed where that can be said.
func SetLimit(cgroup string, bytes uint64) error {
	set := func(file string, n uint64) error {
		return write(filepath.Join(cgroup, file), strconv.FormatUint(n, 10))
	}
	swap := uint64(0)
	if bytes == 0 {
		bytes, swap = math.MaxInt64, math.MaxInt64
	}
	if set("memory.max", bytes) == nil {
		// When one of its processes has to go, they all do.
		_, _ = set("memory.swap.max", swap), set("memory.oom.group", 1)
		return nil
	}
	// Under v1, the limit that includes swap may never be the lower of the two.
	_ = set("memory.memsw.limit_in_bytes", math.MaxInt64)
	err := set("memory.limit_in_bytes", bytes)
	_ = set("memory.memsw.limit_in_bytes", bytes)
	return err
}

// Enter moves a process into a cgroup.
func Enter(cgroup string, pid int) error {
	return write(filepath.Join(cgroup, "cgroup.procs"), strconv.Itoa(pid))
}

// Dissolve removes a cgroup.
func Dissolve(cgroup string) {
	_ = os.Remove(cgroup) // The next supervisor tries again.
}
