//go:build linux

// Package ptrace holds one of the owner's processes still, in a way that no fault of sublet's can make last.
//
// The process is stopped by a tracer, which is a process of its own. The kernel lets go of a tracee as soon as its
// tracer is dead, and the tracer has the kernel kill it when its time is up. That needs nothing of sublet's to run, so
// it holds for a tracer that is stopped or starved as well. Unlike SIGSTOP, a tracer's stop is not reported to a shell.
package ptrace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Argument starts this program as a tracer.
const Argument = "--hold-process"

const (
	lookEvery = 10 * time.Millisecond
	// holding is what a tracer prints once it has stopped a thread.
	holding = "holding\n"
)

// These end a hold before its caller does.
var (
	ErrTooLong   = errors.New("its time was up")
	ErrSignalled = errors.New("it was signalled, or has ended")
)

// Hold keeps the process with this id and birth still until ctx ends, and then returns no error.
// It reports whether the process was held at all.
func Hold(ctx context.Context, pid int, birth string, most time.Duration) (held bool, err error) {
	var said strings.Builder
	tracer := exec.CommandContext(ctx, "/proc/self/exe", Argument, strconv.Itoa(pid), birth, most.String())
	// With a session of its own, it is not stopped along with an agent that runs in a terminal.
	tracer.Args[0], tracer.Stdout, tracer.SysProcAttr = "sublet", &said, &syscall.SysProcAttr{Setsid: true}
	// Nothing is written to this pipe. Its end tells the tracer that its caller has died.
	if _, err = tracer.StdinPipe(); err == nil {
		err = tracer.Run()
	}
	failure, held := strings.CutPrefix(said.String(), holding)
	switch {
	case failure != "":
		return held, errors.New(failure)
	case ctx.Err() != nil:
		return held, nil //nolint:nilerr // That is how a hold is meant to end.
	case tracer.ProcessState != nil && tracer.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL:
		return held, ErrTooLong
	}
	return held, cmp.Or(err, ErrSignalled)
}

// Main is the tracer. It never waits for a tracee, since that would take from it a signal that was being delivered.
func Main(args []string) error {
	if len(args) != 3 {
		return errors.New("a tracer takes a process's id, its birth and a duration")
	}
	pid, errPID := strconv.Atoi(args[0])
	most, errMost := time.ParseDuration(args[2])
	if err := errors.Join(errPID, errMost); err != nil {
		return err
	}
	if err := dieAfter(most); err != nil {
		return fmt.Errorf("no timer could be set: %w", err)
	}
	orphaned := make(chan struct{})
	go func() {
		defer close(orphaned)
		_, _ = io.Copy(io.Discard, os.Stdin) // Any end of it means the same.
	}()
	// Only the thread that has seized a tracee may stop it.
	runtime.LockOSThread()
	for seized := map[int]bool{}; proc.Birth(pid) == args[1] && !proc.Interrupted(pid); {
		before := len(seized)
		if err := seize(pid, seized); err != nil {
			return err
		}
		if before == 0 && len(seized) > 0 {
			_, _ = os.Stdout.WriteString(holding) // A caller that has gone is noticed below.
		}
		select {
		case <-orphaned:
			return nil
		case <-time.After(lookEvery):
		}
	}
	return nil
}

// dieAfter has the kernel kill this process, which no state of the process delays.
func dieAfter(d time.Duration) error {
	// This is struct sigevent, whose zero way of notifying is by a signal.
	event := struct {
		_      uintptr
		signal int32
		_      [15]int32
	}{signal: int32(unix.SIGKILL)}
	var timer int32
	if _, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_BOOTTIME,
		uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&timer))); errno != 0 {
		return errno
	}
	// No time at all would leave the timer unset.
	when := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(d, 1)))}
	if _, _, errno := unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(timer), 0,
		uintptr(unsafe.Pointer(&when)), 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// seize stops the threads that are not yet among those seized.
func seize(pid int, seized map[int]bool) error {
	threads, _ := procfs.AllThreads(pid) // It has ended.
	for _, thread := range threads {
		if seized[thread.PID] {
			continue
		}
		wasTraced := traced(pid)
		switch err := unix.PtraceSeize(thread.PID); {
		case err == nil:
			seized[thread.PID] = true
			_ = unix.PtraceInterrupt(thread.PID) // It has just ended.
		case len(seized) > 0 || !proc.Living(thread.PID) || !errors.Is(err, unix.EPERM):
		case wasTraced || traced(pid):
			// Another member of this machine may be holding it for other cards, and may be the first to let go.
			return nil
		default:
			return errors.New("the kernel does not let this agent trace it; " +
				"that takes an agent that is root, or one of the same account where kernel.yama.ptrace_scope is 0")
		}
	}
	return nil
}

func traced(pid int) bool { return strings.Join(proc.Status(pid)["TracerPid"], "") != "0" }
