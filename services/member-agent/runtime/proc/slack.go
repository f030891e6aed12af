//go:build linux

package proc

import (
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const serviceSlack, usualSlack = time.Millisecond, 50 * time.Microsecond

// SlackenTimers lets the kernel fire this process's timers up to a millisecond late. Go's runtime has a thread that
// polls every 20 µs whenever anything runs, which under a stream of brief subtasks is a fifth of all CPU time.
// That thread is older than any of our code and only inherits the setting, so the program starts itself again. If it cannot, it carries on.
func SlackenTimers() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	now, errNow := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	self, errSelf := os.Executable()
	if errNow != nil || errSelf != nil || now == 0 || now >= int(serviceSlack) {
		return
	}
	// A real-time thread ignores it, and would start itself for ever.
	if setSlack(serviceSlack) == int(serviceSlack) {
		_ = syscall.Exec(self, os.Args, os.Environ())
	}
}

// UsualTimers undoes that for the calling thread, and so for the guests that it forks.
func UsualTimers() { setSlack(usualSlack) }

func setSlack(slack time.Duration) (now int) {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0) // What it is now tells.
	now, _ = unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	return now
}
