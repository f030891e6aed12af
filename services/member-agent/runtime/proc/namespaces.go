//go:build linux

package proc

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// KeepDescriptors keeps what this process has inherited, such as a shell's open files, from going on to its children.
func KeepDescriptors() {
	open, _ := os.ReadDir("/proc/self/fd") // Nothing works without /proc.
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
}

// OnSpareThread runs do on a thread that ends with it, so that it may change what belongs to a thread for good.
func OnSpareThread[T any](do func() (T, error)) (result T, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if runtime.LockOSThread(); unix.Gettid() != unix.Getpid() {
			result, err = do()
			return
		}
		// The first thread cannot end, and speaks for the process in /proc.
		defer runtime.UnlockOSThread()
		result, err = OnSpareThread(do)
	}()
	<-done
	return result, err
}

// Status returns the words of each line of a process's or thread's status. It is empty for one that has gone.
func Status(pid int) map[string][]string {
	text, _ := os.ReadFile(path(pid, "status"))
	status := map[string][]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(line, ":")
		status[name] = strings.Fields(value)
	}
	return status
}

// InnerID is the id that a process has in its own PID namespace, or 0.
func InnerID(pid int) int32 {
	ids := Status(pid)["NSpid"]
	if len(ids) == 0 {
		return 0
	}
	id, _ := strconv.ParseInt(ids[len(ids)-1], 10, 32) // The kernel wrote it.
	return int32(id)
}

// Clock reads the monotonic or the boot clock in nanoseconds, as it is outside any time namespace plus the offset of a
// process's. 0 has none.
func Clock(pid int, clock int32) int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(clock, &now) // Every kernel that Go runs on has both.
	return now.Nano() - clockOffset(os.Getpid(), clock) + clockOffset(pid, clock)
}

func clockOffset(pid int, clock int32) int64 {
	text, _ := os.ReadFile(path(pid, "timens_offsets")) // Then there is none.
	_, row, _ := strings.Cut(string(text),
		map[int32]string{unix.CLOCK_MONOTONIC: "monotonic", unix.CLOCK_BOOTTIME: "boottime"}[clock])
	var seconds, nanos int64
	_, _ = fmt.Sscan(row, &seconds, &nanos)
	return seconds*1e9 + nanos
}
