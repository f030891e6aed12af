//go:build linux

package proc

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MostFiles is how many file descriptors a guest's process could be allowed.
func MostFiles() uint32 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // It cannot fail for ourselves.
	return uint32(min(limit.Max, math.MaxUint32))
}

// AllowMostFiles has processes that are started before restore is called inherit that limit.
// The usual calls would make the Go runtime forget the low limit that it gives every other child.
func AllowMostFiles() (restore func()) {
	set := func(limit unix.Rlimit) {
		_, _, _ = unix.RawSyscall6(unix.SYS_PRLIMIT64, 0, unix.RLIMIT_NOFILE, uintptr(unsafe.Pointer(&limit)), 0, 0, 0)
	}
	var before unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &before) != nil {
		return func() {}
	}
	set(unix.Rlimit{Cur: before.Max, Max: before.Max})
	return func() { set(before) }
}

// Reading reports whether a process is waiting in a read of the file that its descriptors' links give this name.
func Reading(pid int, name string) bool {
	var call, fd int
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", pid)) // It has ended.
	if _, err := fmt.Sscanf(string(text), "%d %v", &call, &fd); err != nil || call != unix.SYS_READ {
		return false
	}
	target, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", pid, fd))
	return err == nil && target == name
}
