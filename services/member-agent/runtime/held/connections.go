//go:build linux

// Package held carries what a process holds and CRIU alone would not bring to another member: its TCP connections, the
// inodes by which SQLite knows its databases, and the files that it has used in HOME.
//
// Each has two halves. One reads a guest that stands still. The other runs beside the restore, as the guest would, so
// nothing that a dump says is acted on with any privilege.
package held

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// CRIU could carry connections by itself, but only with CAP_NET_ADMIN, which no restore is given. So a connection
// within the guest is made again, between the same ports and with the same bytes waiting. Any other is reset.

const (
	maxConnections = 2048
	maxUnread      = 48 << 20
	// The queues of a socket that is being repaired.
	noQueue, receiveQueue, sendQueue = 0, 1, 2
)

// options are those that travel. New ones go at the end.
var options = [][2]int{
	{unix.SOL_TCP, unix.TCP_NODELAY}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE}, {unix.SOL_TCP, unix.TCP_KEEPIDLE},
	{unix.SOL_TCP, unix.TCP_KEEPINTVL}, {unix.SOL_TCP, unix.TCP_KEEPCNT}, {unix.SOL_TCP, unix.TCP_USER_TIMEOUT},
	{unix.SOL_SOCKET, unix.SO_RCVTIMEO}, {unix.SOL_SOCKET, unix.SO_SNDTIMEO}, {unix.SOL_SOCKET, unix.SO_LINGER},
	{unix.SOL_SOCKET, unix.SO_RCVLOWAT},
}

type ends struct{ local, remote netip.AddrPort }

// socket is our own descriptor for one of the guest's.
type socket struct {
	*pb.Connection
	ends
	fd    int
	state uint8
}

// Connections describes the TCP connections of processes that stand still. Its errors read after "as".
func Connections(pids []int) (all []*pb.Connection, err error) {
	sockets, err := borrowSockets(pids)
	defer func() {
		for _, s := range sockets {
			_ = unix.Close(s.fd) // The guest still has it.
		}
	}()
	if err != nil || len(sockets) == 0 {
		return nil, err
	}
	byEnds := map[ends]*socket{}
	for _, s := range sockets {
		byEnds[s.ends] = s
	}
	if err := checkNoneHalfOpen(pids[0], sockets); err != nil {
		return nil, err
	}
	total := 0
	for _, s := range sockets {
		if s.state == unix.BPF_TCP_LISTEN {
			continue
		}
		if err := s.read(byEnds[ends{s.remote, s.local}]); err != nil {
			return nil, fmt.Errorf("its connection to %s could not be read: %w", s.remote, err)
		}
		if all, total = append(all, s.Connection), total+len(s.GetUnread()); total > maxUnread {
			return nil, errors.New("too much is waiting in its connections")
		}
	}
	return all, nil
}

// descriptors lists what a process has open, as /proc names it.
func descriptors(pid int) map[int]string {
	open := map[int]string{}
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // The pattern is sound.
	for _, link := range links {
		fd, _ := strconv.Atoi(filepath.Base(link)) // The kernel named it.
		if target, err := os.Readlink(link); err == nil {
			open[fd] = target
		}
	}
	return open
}

// borrowSockets returns the listeners too. What it returns with an error has to be closed as well.
func borrowSockets(pids []int) (sockets []*socket, err error) {
	seen := map[string]bool{}
	for _, pid := range pids {
		for fd, target := range descriptors(pid) {
			if !strings.HasPrefix(target, "socket:") || seen[target] {
				continue
			}
			seen[target] = true
			ours, err := borrow(pid, fd)
			if err != nil {
				return sockets, fmt.Errorf("its sockets are out of reach: %w", err)
			}
			if s := inspect(ours); s == nil {
				_ = unix.Close(ours) // The guest still has it.
			} else if sockets = append(sockets, s); len(sockets) > maxConnections {
				return sockets, fmt.Errorf("it has more than %d connections", maxConnections)
			}
		}
	}
	return sockets, nil
}

func borrow(pid, fd int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(process) }()
	return unix.PidfdGetfd(process, fd, 0)
}

// inspect returns nil for a socket that is not TCP, or has never been used. CRIU carries those.
func inspect(fd int) *socket {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	var stat unix.Stat_t
	if err != nil || unix.Fstat(fd, &stat) != nil || info.State == unix.BPF_TCP_CLOSE && info.Segs_in == 0 {
		return nil
	}
	own, _ := unix.Getsockname(fd)   // Every TCP socket has one.
	other, _ := unix.Getpeername(fd) // It listens, or is no longer connected.
	return &socket{
		Connection: &pb.Connection{Inode: stat.Ino, Address: addressOf(own).String()},
		ends:       ends{plain(addressOf(own)), plain(addressOf(other))}, fd: fd, state: info.State,
	}
}

func addressOf(address unix.Sockaddr) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// plain gives an address as both ends of a connection have it, though only one may be an IPv6 socket.
func plain(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// checkNoneHalfOpen finds a connection within the guest of which only the kernel holds an end: one that has yet to be
// accepted, or has been closed with bytes left to send. It would be taken for one from outside, and lose those.
func checkNoneHalfOpen(pid int, sockets []*socket) error {
	fs, err := proc.NetworkOf(pid)
	if err != nil {
		return err
	}
	v4, _ := fs.NetTCP()  //nolint:staticcheck // Some containers lack netlink's diagnostics.
	v6, _ := fs.NetTCP6() //nolint:staticcheck // An error means that the kernel lacks the family.
	at := func(ip net.IP, port uint64) netip.AddrPort {
		address, _ := netip.AddrFromSlice(ip) // The kernel wrote it.
		return netip.AddrPortFrom(address.Unmap(), uint16(port))
	}
	for _, line := range slices.Concat(v4, v6) {
		if line.Inode != 0 {
			continue
		}
		local, remote := at(line.LocalAddr, line.LocalPort), at(line.RemAddr, line.RemPort)
		unaccepted := line.St == unix.BPF_TCP_ESTABLISHED || line.St == unix.BPF_TCP_CLOSE_WAIT
		if slices.ContainsFunc(sockets, func(s *socket) bool {
			if s.state == unix.BPF_TCP_LISTEN {
				return unaccepted && s.local.Port() == local.Port() && remote.Addr() == local.Addr()
			}
			return line.TxQueue > 1 && s.ends == ends{remote, local}
		}) {
			return fmt.Errorf("a connection of its own to port %d is just being made or closed", local.Port())
		}
	}
	return nil
}

// read fills in the description. peer is nil if the other end is not the guest's.
func (s *socket) read(peer *socket) (err error) {
	events := []unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLRDHUP}}
	_, errPoll := unix.Poll(events, 0)
	flags, errFlags := unix.FcntlInt(uintptr(s.fd), unix.F_GETFL, 0)
	if err := errors.Join(errPoll, errFlags); err != nil {
		return err
	}
	s.Ended, s.Nonblocking = events[0].Revents&(unix.POLLRDHUP|unix.POLLERR) == unix.POLLRDHUP, flags&unix.O_NONBLOCK != 0
	for _, option := range options {
		s.Options = append(s.Options, optionOf(s.fd, option))
	}
	if peer == nil {
		s.Unread, err = peek(s.fd, unix.SIOCINQ)
		return err
	}
	shut := peer.state != unix.BPF_TCP_ESTABLISHED && peer.state != unix.BPF_TCP_CLOSE_WAIT
	s.Peer, s.Ended = peer.GetInode(), shut
	s.Unread, err = inTransit(peer.fd, s.fd, shut)
	return err
}

// optionOf returns nil for one that the kernel lacks.
func optionOf(fd int, option [2]int) []byte {
	var value [16]byte
	size := uint32(len(value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(option[0]), uintptr(option[1]),
		uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return nil
	}
	return value[:size]
}

// peek copies a queue, whose length the request gives.
func peek(fd int, request uint) ([]byte, error) {
	size, err := unix.IoctlGetUint32(fd, request)
	if err != nil || size == 0 {
		return nil, err
	}
	data := make([]byte, size)
	n, _, err := unix.Recvfrom(fd, data, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return data[:max(n, 0)], err
}

// inTransit is all that one end has written and the other has yet to read. shut says that a FIN follows it.
func inTransit(from, to int, shut bool) ([]byte, error) {
	if unsent, err := unix.IoctlGetUint32(from, unix.SIOCOUTQ); err != nil {
		return nil, err
	} else if unsent == 0 {
		return peek(to, unix.SIOCINQ)
	}
	// The kernel may go on delivering, so the sender's queue is read first. Sequence numbers say how the two overlap.
	sent, sentUpTo, errSent := queueOf(from, sendQueue, unix.SIOCOUTQ)
	received, receivedUpTo, errReceived := queueOf(to, receiveQueue, unix.SIOCINQ)
	missing := int(sentUpTo - receivedUpTo)
	if shut {
		missing = max(missing-1, 0)
	}
	if err := errors.Join(errSent, errReceived); err != nil {
		return nil, err
	} else if missing > len(sent) {
		return nil, errStirring
	}
	return append(received, sent[len(sent)-missing:]...), nil
}

var errStirring = errors.New("bytes are still on their way")

// queueOf copies a queue, and gives the sequence number that follows it. Only a socket under repair shows those.
func queueOf(fd, queue int, request uint) (data []byte, next uint32, err error) {
	reuse, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR)
	if err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON)); err != nil {
		return nil, 0, err
	}
	// The end of a repair clears that option.
	defer func() {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, noQueue),
			unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, reuse))
	}()
	if err := unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, queue); err != nil {
		return nil, 0, err
	}
	before, errBefore := unix.GetsockoptInt(fd, unix.SOL_TCP, unix.TCP_QUEUE_SEQ)
	data, err = peek(fd, request)
	after, errAfter := unix.GetsockoptInt(fd, unix.SOL_TCP, unix.TCP_QUEUE_SEQ)
	if err = errors.Join(errBefore, err, errAfter); err == nil && before != after {
		err = errStirring
	}
	return data, uint32(after), err
}
