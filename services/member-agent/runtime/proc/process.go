//go:build linux

package proc

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Now reads the boot clock. Go's monotonic clock stops while the machine sleeps; a lease must not.
func Now() time.Duration {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &ts) // Every kernel that Go runs on has it.
	return time.Duration(ts.Nano())
}

// BootID names this boot of the machine.
func BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, every boot looks like the same one.
	return string(bytes.TrimSpace(id))
}

// Signal signals a process only if it carries the tag.
// The pidfd is opened before the check, so the id cannot change hands in between.
func Signal(pid int, tag Tag, signal syscall.Signal) {
	process, err := os.FindProcess(pid)
	if err != nil {
		return
	}
	defer func() { _ = process.Release() }()
	if has, _ := tagOf(pid); has == tag {
		_ = process.Signal(signal) // It has just ended, or the next look finds it again.
	}
}

// Living reports whether a process can still do anything. A zombie cannot, unless only its first thread has ended.
func Living(pid int) bool {
	stat, err := statOf(pid)
	return err == nil && (stat.State != "Z" && stat.State != "X" || stat.NumThreads > 1)
}

// Frozen reports whether every thread of a process has stopped or ended.
func Frozen(pid int) bool {
	threads, _ := procfs.AllThreads(pid) // A process that has gone has none.
	for _, thread := range threads {
		if stat, err := thread.Stat(); err == nil && !strings.ContainsAny(stat.State, "TtZX") {
			return false
		}
	}
	return true
}

// StoppedTwice reports whether a process is stopped, and has another SIGSTOP waiting.
func StoppedTwice(pid int) bool {
	status := Status(pid)
	return slices.Contains(status["State"], "T") && has(mask(status["ShdPnd"]), syscall.SIGSTOP)
}

// Interrupted reports whether a process that stands still has a signal waiting with which a person would end or stop
// it, or has been killed.
func Interrupted(pid int) bool {
	status := Status(pid)
	pending := (mask(status["ShdPnd"]) | mask(status["SigPnd"])) &^ mask(status["SigIgn"])
	return slices.Contains(status["State"], "Z") || slices.ContainsFunc([]syscall.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGKILL, syscall.SIGTERM, syscall.SIGTSTP,
	}, func(signal syscall.Signal) bool { return has(pending, signal) })
}

// Affinity returns the cores on which a process may run; 0 is this one.
func Affinity(pid int) []int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(pid, &set) != nil {
		return nil
	}
	var cpus []int
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
