//go:build linux

package sandbox

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Guests share the machine's network, and with it the abstract sockets, among them the owner's X server, which trusts the owner's uid.
// Landlock guards those only from Linux 6.12. Before that, the first process makes each of the guest's connections itself, from its own
// copy of the address: were it only to look and let the call go on, another thread could change the address in between.

const (
	maxAddress    = 128
	maxConnecting = 256
	familyBytes   = 2
)

// notice and response are the kernel's seccomp_notif and seccomp_notif_resp.
type notice struct {
	id        uint64
	thread    uint32
	_         [5]uint32
	fd, at, n uint64
	_         [3]uint64
}

type response struct {
	id    uint64
	_     int64
	errno int32
	_     uint32
}

// attempt is one connect. A signal makes the guest ask again, and it must then get this outcome, not "already connected".
type attempt struct {
	once sync.Once
	err  error
}

type attemptID struct {
	socket  uint64
	address string
}

type broker struct {
	listener int
	mu       sync.Mutex
	attempts map[attemptID]*attempt
}

// startBroker fails on a kernel that could not broker, rather than leave a guest without a network.
func startBroker(listener int) error {
	trial, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(trial) }()
	if !sameNetwork(trial, trial) {
		return errors.New("checking connections needs Linux 5.14")
	}
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope") // Without Yama nothing is in the way.
	if level := string(bytes.TrimSpace(scope)); level == "2" || level == "3" {
		return errors.New("checking connections needs kernel.yama.ptrace_scope of 0 or 1")
	}
	go (&broker{listener: listener, attempts: map[attemptID]*attempt{}}).serve()
	return nil
}

func (b *broker) control(request uintptr, data unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(b.listener), request, uintptr(data)); errno != 0 {
		return errno
	}
	return nil
}

func (b *broker) serve() {
	for slots := make(chan struct{}, maxConnecting); ; {
		fds := []unix.PollFd{{Fd: int32(b.listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(fds, -1); err != nil {
			continue
		}
		if fds[0].Revents&unix.POLLIN == 0 {
			return
		}
		// It fails for a call that a signal has just broken off.
		if n := new(notice); b.control(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(n)) == nil {
			slots <- struct{}{}
			go func() {
				b.answer(n)
				<-slots
			}()
		}
	}
}

func (b *broker) answer(n *notice) {
	var id attemptID
	socket, process, address, err := b.take(n)
	if err == nil {
		var stat unix.Stat_t
		_ = unix.Fstat(socket, &stat) // It is our own descriptor.
		id = attemptID{stat.Ino, string(address)}
		a := b.attempt(id)
		a.once.Do(func() { a.err = connect(socket, process, address) })
		err, _ = a.err, unix.Close(socket)
	}
	r := &response{id: n.id}
	if err != nil {
		errno, ok := errors.AsType[unix.Errno](err)
		if !ok {
			errno = unix.EPERM
		}
		r.errno = -int32(errno)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.control(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(r)) == nil {
		delete(b.attempts, id)
	}
}

func (b *broker) attempt(id attemptID) *attempt {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.attempts) >= 4*maxConnecting {
		clear(b.attempts)
	}
	if b.attempts[id] == nil {
		b.attempts[id] = &attempt{}
	}
	return b.attempts[id]
}

// take copies a call's socket and address out of the guest.
func (b *broker) take(n *notice) (socket, process int, address []byte, err error) {
	length := uint32(n.n)
	if length < familyBytes || length > maxAddress {
		return 0, 0, nil, unix.EINVAL
	}
	address = make([]byte, length)
	local := unix.Iovec{Base: &address[0]}
	local.SetLen(len(address))
	if _, err := unix.ProcessVMReadv(int(n.thread), []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(n.at), Len: len(address)}}, 0); err != nil {
		return 0, 0, nil, err
	}
	thread, err := procfs.NewProc(int(n.thread))
	if err != nil {
		return 0, 0, nil, err
	}
	status, err := thread.NewStatus()
	if err != nil {
		return 0, 0, nil, err
	}
	if socket, err = borrow(status.TGID, int(int32(n.fd))); err != nil {
		return 0, 0, nil, err
	}
	// If a signal has broken the call off, the descriptor and the memory may by now be those of another.
	if err := b.control(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&n.id)); err != nil {
		return 0, 0, nil, errors.Join(err, unix.Close(socket))
	}
	return socket, status.TGID, address, nil
}

// borrow copies a descriptor of a process in the sandbox.
func borrow(process, fd int) (int, error) {
	pidfd, err := unix.PidfdOpen(process, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(pidfd) }()
	return unix.PidfdGetfd(pidfd, fd, 0)
}

func connect(socket, process int, address []byte) error {
	if name := address[familyBytes:]; binary.NativeEndian.Uint16(address) == unix.AF_UNIX && len(name) > 0 {
		if name[0] != 0 {
			path, _, _ := bytes.Cut(name, []byte{0})
			return connectToPath(socket, process, string(path))
		}
		// While we hold the guest's own listener, nobody else can have its name.
		listener, ok := ownListener(socket, address)
		if !ok {
			return unix.ECONNREFUSED
		}
		defer func() { _ = unix.Close(listener) }()
	}
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&address[0])), uintptr(len(address))); errno != 0 {
		return errno
	}
	return nil
}

// connectToPath needs no check, since we see the same files as the guest.
func connectToPath(socket, process int, path string) error {
	if rest, ok := strings.CutPrefix(path, "/proc/self/"); ok {
		path = fmt.Sprintf("/proc/%d/%s", process, rest)
	} else if !filepath.IsAbs(path) {
		path = fmt.Sprintf("/proc/%d/cwd/%s", process, path)
	}
	f, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Connect(socket, &unix.SockaddrUnix{Name: fmt.Sprint("/proc/self/fd/", f.Fd())})
}

// ownListener finds a socket in the sandbox that has an abstract address. Each type of socket has names of its own.
func ownListener(socket int, address []byte) (int, bool) {
	kind, errKind := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_TYPE)
	links, _ := filepath.Glob("/proc/[0-9]*/fd/*") // The pattern is sound.
	for _, link := range links {
		if target, _ := os.Readlink(link); errKind != nil || !strings.HasPrefix(target, "socket:") {
			continue
		}
		parts := strings.Split(link, "/")
		process, _ := strconv.Atoi(parts[2])
		number, _ := strconv.Atoi(parts[4])
		fd, err := borrow(process, number)
		if err != nil {
			continue
		}
		if listensAt(fd, kind, address) && sameNetwork(fd, socket) {
			return fd, true
		}
		_ = unix.Close(fd) // It was only a copy.
	}
	return 0, false
}

// sameNetwork keeps a guest from making a network namespace of its own, and taking the owner's name there as a decoy.
func sameNetwork(a, b int) bool {
	first, errFirst := unix.GetsockoptUint64(a, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	second, errSecond := unix.GetsockoptUint64(b, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return errFirst == nil && errSecond == nil && first == second
}

func listensAt(fd, kind int, address []byte) bool {
	name, length := make([]byte, maxAddress), uint32(maxAddress)
	_, _, errno := unix.Syscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&name[0])), uintptr(unsafe.Pointer(&length)))
	if errno != 0 || !bytes.Equal(name[:min(length, maxAddress)], address) {
		return false
	}
	has, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	listening, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return has == kind && (listening == 1 || kind == unix.SOCK_DGRAM)
}
