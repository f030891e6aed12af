//go:build linux

package proc

import (
	"bytes"
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Priority is how a guest competes with the owner.
type Priority bool

// A guest is idle, except while it saves: starved by a busy owner, it would never finish and leave.
const (
	Idle   Priority = false
	Normal Priority = true
)

const (
	ioprioWhoProcess = 1
	ioprioIdle       = 3 << 13
)

// Set gives one run's processes a priority, and keeps them on the lent cores. It is cheap to repeat, and
// must be repeated, since a guest may start sessions and change its own affinity.
//
// SCHED_IDLE alone is not enough. Autogroup shares a core between sessions first, so a guest in a session
// of its own would get half; the session's nice value decides that share. It is also the only lever that
// an unprivileged supervisor can pull back, as only root may leave SCHED_IDLE.
//
// It returns false if it should be called again soon: the kernel allows one unprivileged autogroup change every 100 ms.
func (p Priority) Set(pids []int, cpus []uint32) (done bool) {
	done = true
	lent, sessions := cpuSet(cpus), map[int]bool{}
	for _, pid := range pids {
		threads, _ := numbersIn(path(pid, "task")) // A process that has gone needs nothing.
		for _, tid := range threads {
			p.setThread(tid, &lent)
		}
		if session, err := unix.Getsid(pid); err == nil && !sessions[session] {
			sessions[session] = true
			done = p.setSession(pid) && done
		}
	}
	return done
}

// Begin is Set for a process that has just been forked, on the lent cores and in a session of its own.
func Begin(pid int) {
	_ = unix.SchedSetAttr(pid, &unix.SchedAttr{Policy: unix.SCHED_IDLE, Nice: int32(ownNice())}, 0) // It has ended.
	_, _, _ = unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoProcess, uintptr(pid), ioprioIdle)
	_ = write(path(pid, "autogroup"), "19") // The next Set tries again.
	DieFirst(pid)
}

// ownNice is what guests inherit. Only root could give them less.
var ownNice = sync.OnceValue(func() int {
	raw, _ := unix.Getpriority(unix.PRIO_PROCESS, 0) // It cannot fail for ourselves.
	return 20 - raw
})

// write is not os.WriteFile, which would wait for the file to become writable on EAGAIN.
func write(name, text string) error {
	fd, err := unix.Open(name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	_, err = unix.Write(fd, []byte(text))
	return errors.Join(err, unix.Close(fd))
}

func cpuSet(cpus []uint32) unix.CPUSet {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(int(cpu))
	}
	return set
}

// setThread ignores errors: the thread has ended, or this is the step that needs root.
func (p Priority) setThread(tid int, lent *unix.CPUSet) {
	policy, io := uint32(unix.SCHED_IDLE), ioprioIdle
	if p == Normal {
		policy, io = unix.SCHED_NORMAL, 0
	}
	if attr, err := unix.SchedGetAttr(tid, 0); err == nil && attr.Policy != policy {
		_ = unix.SchedSetAttr(tid, &unix.SchedAttr{Policy: policy, Nice: attr.Nice}, 0)
	}
	_, _, _ = unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoProcess, uintptr(tid), uintptr(io))
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(tid, &allowed) != nil {
		return
	}
	for i := range allowed {
		if allowed[i]&^lent[i] != 0 {
			_ = unix.SchedSetaffinity(tid, lent)
			return
		}
	}
}

func (p Priority) setSession(pid int) (done bool) {
	nice := "19"
	if p == Normal {
		nice = "0"
	}
	now, err := os.ReadFile(path(pid, "autogroup"))
	if err != nil || bytes.HasSuffix(now, []byte(" nice "+nice+"\n")) {
		return true
	}
	return !errors.Is(write(path(pid, "autogroup"), nice), unix.EAGAIN)
}

// DieFirst makes a process, and those it starts, the first to go when memory runs out.
func DieFirst(pid int) {
	_ = write(path(pid, "oom_score_adj"), "1000") // It has ended, or is setuid.
}

// UseCores puts the calling thread on these cores, so that a process which it forks is there from its
// first instruction.
func UseCores(cpus []uint32) error {
	lent := cpuSet(cpus)
	return unix.SchedSetaffinity(0, &lent)
}

// Pin puts every thread of some processes on these cores. Unlike Set, it also widens what they had.
func Pin(pids []int, cpus []uint32) {
	set := cpuSet(cpus)
	for _, pid := range pids {
		threads, _ := numbersIn(path(pid, "task")) // A process that has gone needs nothing.
		for _, tid := range threads {
			_ = unix.SchedSetaffinity(tid, &set) // Nor does a thread.
		}
	}
}
