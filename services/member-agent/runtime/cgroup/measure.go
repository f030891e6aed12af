//go:build linux

package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Each of the two starts with a turn of some milliseconds, whatever its weight.
const settleFor, measureFor = 300 * time.Millisecond, time.Second

// GuestsShare measures the part of a core that weights alone leave to a guest of this account's, when a process of
// the caller's session wants all of it.
func GuestsShare(ctx context.Context) (float64, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var pids [2]int
	for i := range pids {
		pid, err := spin(ctx)
		if pids[i] = pid; err != nil {
			return 0, err
		}
	}
	owner, guest := pids[0], pids[1]
	if _, err := newIdleScope(ctx, scopeName("trial", newID()), guest); err != nil {
		return 0, err
	}
	proc.Pin(pids[:], []uint32{uint32(proc.Affinity(0)[0])})
	bus.Pause(ctx, settleFor)
	owners, guests := cpuTime(owner), cpuTime(guest)
	bus.Pause(ctx, measureFor)
	if owners, guests = cpuTime(owner)-owners, cpuTime(guest)-guests; owners <= 0 {
		return 0, errors.New("the kernel does not say how long a process has run")
	}
	return guests / (owners + guests), ctx.Err()
}

// spin keeps one core busy until ctx or this process ends.
func spin(ctx context.Context) (pid int, err error) {
	started := make(chan struct{})
	go proc.OnSpareThread(func() (struct{}, error) { //nolint:errcheck // It gives its results before it ends.
		cmd := exec.CommandContext(ctx, "/bin/sh", "-c", "while :; do :; done")
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if err = cmd.Start(); err == nil {
			pid = cmd.Process.Pid
		}
		close(started)
		return struct{}{}, cmd.Wait()
	})
	<-started
	return pid, err
}

func cpuTime(pid int) (nanoseconds float64) {
	_, _ = fmt.Sscan(read(fmt.Sprint("/proc/", pid), "schedstat"), &nanoseconds) // Then it stays zero.
	return nanoseconds
}
