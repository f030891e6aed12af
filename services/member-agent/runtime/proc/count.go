//go:build linux

package proc

import (
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// MostThreads is how many processes and threads the machine, this account and this cgroup can all hold.
func MostThreads() uint64 {
	limit := unix.Rlimit{Cur: math.MaxUint64}
	_ = unix.Getrlimit(unix.RLIMIT_NPROC, &limit) // It cannot fail for ourselves.
	files := []string{"/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"}
	for _, c := range ownCgroups() {
		for _, dir := range c.dirs("pids") {
			files = append(files, filepath.Join(dir, "pids.max"))
		}
	}
	for _, file := range files {
		if n, ok := readNumber(file); ok {
			limit.Cur = min(limit.Cur, n)
		}
	}
	return limit.Cur
}

// LimitThreads binds this process and all that it starts, for good. The kernel counts those of the same uid in the
// same user namespace, so the owner's are not among a confined guest's. Zero changes nothing.
func LimitThreads(most uint64) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &limit); err != nil || most == 0 {
		return err
	}
	reserveThreads()
	return unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: min(limit.Cur, most), Max: min(limit.Max, most)})
}

// Threads counts those of some processes. A zombie still holds its id.
func Threads(pids []int) (count uint64) {
	for _, pid := range pids {
		if stat, err := statOf(pid); err == nil {
			count += uint64(max(stat.NumThreads, 1))
		}
	}
	return count
}

// AllThreads counts the machine's in one read.
func AllThreads() uint64 {
	text, _ := os.ReadFile("/proc/loadavg") // Nothing works without /proc.
	_, rest, _ := strings.Cut(string(text), "/")
	total, _, _ := strings.Cut(rest, " ")
	count, _ := strconv.ParseUint(total, 10, 64) // The kernel wrote it.
	return count
}

// reserveThreads leaves the Go runtime some idle threads. It dies if it cannot start one, as it could not once a guest
// had used up the limit that it shares with this process.
func reserveThreads() {
	const spare = 3
	var locked, done sync.WaitGroup
	locked.Add(spare)
	for range spare {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
}
