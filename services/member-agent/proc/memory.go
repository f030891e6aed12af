//go:build linux

package proc

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// Memory is what some processes hold that no file backs. Pages that they share are counted once only if the sum is over doubt, as that is slow.
func Memory(pids []int, doubt uint64) uint64 {
	var resident, proportional uint64
	var processes []procfs.Proc
	for _, pid := range pids {
		if process, err := procfs.NewProc(pid); err == nil {
			// statm would count shared memory, in which data loaders pass their batches, among the pages of files.
			status, _ := process.NewStatus() // A process that has gone holds nothing.
			processes, resident = append(processes, process), resident+status.RssAnon+status.RssShmem
		}
	}
	if doubt == 0 || resident <= doubt {
		return resident
	}
	for _, process := range processes {
		rollup, err := process.ProcSMapsRollup()
		if err != nil && Living(process.PID) {
			return resident
		}
		proportional += rollup.Pss
	}
	return min(resident, proportional)
}

const (
	cgroupPrefix = "sublet-run-"
	// delegatedLeaf is where a unit puts its processes, since cgroup v2 gives controllers only to the children of an empty cgroup.
	delegatedLeaf = "sublet-own"
)

// MemoryCgroups is a directory in which this process may make cgroups that limit memory, or "".
type MemoryCgroups string

// FindMemoryCgroups also removes the empty ones that a keeper which was killed has left.
func FindMemoryCgroups() MemoryCgroups {
	text, _ := os.ReadFile("/proc/self/cgroup") // Without it, there are no cgroups.
	dir := ""
	for line := range strings.Lines(string(text)) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
		case slices.Contains(strings.Split(fields[1], ","), "memory"):
			dir = filepath.Join(cgroupRoot, "memory", fields[2])
		case fields[1] == "" && filepath.Base(fields[2]) == delegatedLeaf:
			if parent := filepath.Join(cgroupRoot, filepath.Dir(fields[2])); write(filepath.Join(parent, "cgroup.subtree_control"), "+memory") == nil {
				dir = parent
			}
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
		_ = os.Remove(dir) // The next keeper tries again.
		return ""
	}
	return dir
}

// SetLimit sets a cgroup's limit on memory. Zero lifts it. Swapping would be at the owner's cost, so none is allowed where that can be said.
func SetLimit(cgroup string, bytes uint64) error {
	set := func(file string, n uint64) error {
		return write(filepath.Join(cgroup, file), strconv.FormatUint(n, 10))
	}
	if bytes = cmp.Or(bytes, math.MaxInt64); set("memory.max", bytes) == nil {
		_ = set("memory.swap.max", 0)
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

// Dissolve removes a cgroup, and reports whether the kernel killed anything in it for want of memory.
func Dissolve(cgroup string) (killed bool) {
	for _, file := range []string{"memory.events", "memory.oom_control"} {
		text, _ := os.ReadFile(filepath.Join(cgroup, file)) // Each version has one of the two.
		_, count, found := strings.Cut(string(text), "\noom_kill ")
		killed = killed || found && !strings.HasPrefix(count, "0")
	}
	_ = os.Remove(cgroup) // The next keeper tries again.
	return killed
}
