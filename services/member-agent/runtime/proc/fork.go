//go:build linux

package proc

import (
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Child is a program to be started in a session of its own, in the root directory.
type Child struct {
	Program   string
	Args, Env []string
	// Files become its descriptors from 0 on.
	Files []uintptr
	// As is nil for the calling thread's own user. Either way it gets Capabilities, as ambient ones.
	As           *syscall.Credential
	Capabilities []uintptr
}

// systemCall is a number and its arguments.
type systemCall [4]uintptr

// Fork starts it from the calling thread, which must be locked. One that cannot be started exits with 127.
//
// syscall.ForkExec lets the child share our memory until it is loaded. Before Linux 6.2 the kernel refuses that to a
// thread which has made a time namespace, as a restore must.
func (c Child) Fork() (pid int, err error) {
	var pinned runtime.Pinner
	defer pinned.Unpin()
	address := func(p unsafe.Pointer) uintptr {
		pinned.Pin(p)
		return uintptr(p)
	}
	text := func(s string) uintptr { return address(unsafe.Pointer(unsafe.SliceData([]byte(s + "\x00")))) }
	list := func(all []string) uintptr {
		pointers := make([]uintptr, len(all)+1)
		for i, s := range all {
			pointers[i] = text(s)
		}
		return address(unsafe.Pointer(&pointers[0]))
	}
	calls := []systemCall{{unix.SYS_SETSID}, {unix.SYS_CHDIR, text("/")}}
	for to, file := range c.Files {
		// The copy lies above all the numbers that are about to be taken.
		from, err := unix.FcntlInt(file, unix.F_DUPFD_CLOEXEC, len(c.Files))
		if err != nil {
			return 0, err
		}
		defer func() { _ = unix.Close(from) }()
		calls = append(calls, systemCall{unix.SYS_DUP3, uintptr(from), uintptr(to)})
	}
	if as := c.As; as != nil {
		groups := address(unsafe.Pointer(unsafe.SliceData(as.Groups)))
		calls = append(calls, systemCall{unix.SYS_PRCTL, unix.PR_SET_KEEPCAPS, 1},
			systemCall{unix.SYS_SETGROUPS, uintptr(len(as.Groups)), groups},
			systemCall{unix.SYS_SETGID, uintptr(as.Gid)}, systemCall{unix.SYS_SETUID, uintptr(as.Uid)})
	}
	if len(c.Capabilities) > 0 {
		header, sets := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, new([2]unix.CapUserData)
		calls = append(calls, systemCall{unix.SYS_CAPSET, address(unsafe.Pointer(header)), address(unsafe.Pointer(sets))})
		for _, capability := range c.Capabilities {
			set, bit := &sets[capability/32], uint32(1)<<(capability%32)
			set.Permitted, set.Inheritable = set.Permitted|bit, set.Inheritable|bit
			calls = append(calls, systemCall{unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability})
		}
	}
	calls = append(calls, systemCall{unix.SYS_EXECVE, text(c.Program), list(c.Args), list(c.Env)})

	syscall.ForkLock.Lock()
	defer syscall.ForkLock.Unlock()
	child, errno := fork(calls)
	if errno != 0 {
		return 0, errno
	}
	return int(child), nil
}

// fork has a child make some calls in turn.
// The child has no Go runtime, so nothing here may allocate or grow the stack.
//
//go:nosplit
//go:norace
func fork(calls []systemCall) (pid uintptr, errno syscall.Errno) {
	if pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0); pid != 0 {
		return pid, errno
	}
	for i := 0; i < len(calls) && errno == 0; i++ {
		_, _, errno = syscall.RawSyscall6(calls[i][0], calls[i][1], calls[i][2], calls[i][3], 0, 0, 0)
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 127, 0, 0, 0, 0, 0)
	}
}
