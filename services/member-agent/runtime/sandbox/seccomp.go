//go:build linux

package sandbox

import (
	"errors"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Offsets in the kernel's seccomp_data. Both architectures are little-endian, so an argument's low half comes first.
const (
	numberAt, archAt, argumentsAt = 0, 4, 16
	// x32Calls is where amd64's second table of calls begins.
	x32Calls = 1 << 30
)

var architectures = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

// test passes when a word of the call's data does or does not have a value.
type test struct {
	at    uint32
	is    bpf.JumpTest
	value uint32
}

// when returns a verdict if all the tests pass, and otherwise falls through.
func when(verdict uint32, tests ...test) []bpf.Instruction {
	var code []bpf.Instruction
	for i, t := range tests {
		code = append(code, bpf.LoadAbsolute{Off: t.at, Size: 4},
			bpf.JumpIf{Cond: t.is, Val: t.value, SkipFalse: uint8(2*(len(tests)-i) - 1)})
	}
	return append(code, bpf.RetConstant{Val: verdict})
}

func filter(portable bool) []bpf.Instruction {
	const absent, refused = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS), unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	call := func(number uint32) test { return test{numberAt, bpf.JumpEqual, number} }
	locks := func(argument uint32) test { return test{argumentsAt + 8*argument, bpf.JumpEqual, unix.RLIMIT_LOCKS} }
	code := slices.Concat(
		// Another table of calls would be a way round every rule below.
		when(absent, test{archAt, bpf.JumpNotEqual, architectures[runtime.GOARCH]}),
		when(absent, test{numberAt, bpf.JumpGreaterOrEqual, x32Calls}),
		// No namespace covers the keyrings of a session, which may hold the owner's Kerberos tickets.
		when(absent, call(unix.SYS_KEYCTL)), when(absent, call(unix.SYS_ADD_KEY)), when(absent, call(unix.SYS_REQUEST_KEY)),
		// This limit holds the tag by which the supervisor knows the guest.
		when(refused, call(unix.SYS_SETRLIMIT), locks(0)),
		when(refused, call(unix.SYS_PRLIMIT64), locks(1), test{argumentsAt + 16, bpf.JumpNotEqual, 0}),
		when(refused, call(unix.SYS_PRLIMIT64), locks(1), test{argumentsAt + 20, bpf.JumpNotEqual, 0}),
	)
	// A ring cannot be dumped. libuv, and so torchrun and Node.js, make one wherever they can, and do well without.
	if portable {
		code = append(code, when(absent, call(unix.SYS_IO_URING_SETUP))...)
		// Nor can a Multipath TCP socket, which a Go server listens on unless the kernel has none.
		const unknown = unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)
		multipath := test{argumentsAt + 16, bpf.JumpEqual, unix.IPPROTO_MPTCP}
		code = append(code, when(unknown, call(unix.SYS_SOCKET), multipath)...)
	}
	return append(code, when(unix.SECCOMP_RET_ALLOW)...)
}

// installFilter binds the calling thread.
func installFilter(portable bool) error {
	if architectures[runtime.GOARCH] == 0 {
		return errors.New("there is no filter for " + runtime.GOARCH)
	}
	raw, err := bpf.Assemble(filter(portable))
	if err != nil {
		return err
	}
	code := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		code[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	// Older kernels would otherwise turn on a mitigation that slows numerical work and guards only the guest itself.
	const flags = unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}
