//go:build linux

package guesttest

import (
	"os"
	"runtime"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// execWithout imitates a container, which refuses namespaces, or a kernel with no Landlock of use.
// The filter binds only this process and its children.
func execWithout(lacks string, command []string) error {
	const (
		load, give       = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_RET | unix.BPF_K
		equals, hasBit   = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K
		number, argument = 0, 16
	)
	rules := map[string][]unix.SockFilter{
		"namespaces": {
			{Code: load, K: number}, {Code: equals, K: unix.SYS_CLONE, Jf: 3},
			{Code: load, K: argument}, {Code: hasBit, K: unix.CLONE_NEWNS, Jf: 1},
			{Code: give, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		},
		"landlock": {
			{Code: load, K: number}, {Code: equals, K: unix.SYS_LANDLOCK_CREATE_RULESET, Jf: 1},
			{Code: give, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		},
	}
	var code []unix.SockFilter
	for lack := range strings.SplitSeq(lacks, ",") {
		code = append(code, rules[lack]...)
	}
	code = append(code, unix.SockFilter{Code: give, K: unix.SECCOMP_RET_ALLOW})
	runtime.LockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0,
		uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return syscall.Exec(command[0], command, os.Environ())
}
