//go:build linux

package held

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// sendWithin bounds a wait for room in a socket that nobody reads.
const sendWithin = 2 * time.Second

// Reconnect makes a socket for each connection, and returns them by their old inodes. A child inherits them.
// It is for a process that ends with the restore, so it closes nothing on an error.
func Reconnect(all []*pb.Connection) (map[uint64]int, error) {
	byInode, made := map[uint64]*pb.Connection{}, map[uint64]int{}
	for _, c := range all {
		byInode[c.GetInode()] = c
	}
	for _, c := range all {
		var err error
		if _, done := made[c.GetInode()]; done {
			continue
		} else if peer := byInode[c.GetPeer()]; peer != nil {
			made[c.GetInode()], made[peer.GetInode()], err = rejoin(c, peer)
		} else {
			made[c.GetInode()], err = breakOff(c)
		}
		if err != nil {
			return nil, fmt.Errorf("its connection at %.60s could not be made again: %w", c.GetAddress(), err)
		}
	}
	return made, nil
}

// rejoin makes a connection within the guest.
func rejoin(a, b *pb.Connection) (fdA, fdB int, err error) {
	atA, errA := netip.ParseAddrPort(a.GetAddress())
	atB, errB := netip.ParseAddrPort(b.GetAddress())
	if err = cmp.Or(errA, errB); err == nil {
		fdA, fdB, err = pair(atA, atB)
	}
	if err == nil {
		err = cmp.Or(deliver(fdB, fdA, a), deliver(fdA, fdB, b), configure(fdA, a), configure(fdB, b))
	}
	return fdA, fdB, err
}

// breakOff makes a socket that gives what it had received, and then its end or, if that had yet to come, a reset.
func breakOff(c *pb.Connection) (int, error) {
	at, err := netip.ParseAddrPort(c.GetAddress())
	if err != nil {
		return 0, err
	}
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if at.Addr().Is6() {
		loopback = netip.AddrFrom16(loopback.As16())
	}
	fd, far, err := pair(netip.AddrPortFrom(loopback, 0), netip.AddrPortFrom(loopback, 0))
	if err == nil {
		err = deliver(far, fd, c)
	}
	if err == nil && !c.GetEnded() {
		err = unix.SetsockoptLinger(far, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	if err != nil {
		return 0, err
	}
	return fd, cmp.Or(unix.Close(far), configure(fd, c))
}

// pair connects two new sockets. They let others share their ports, as the guest's listeners will.
func pair(a, b netip.AddrPort) (fdA, fdB int, err error) {
	listener, errA := bound(a)
	fdB, errB := bound(b)
	if err := cmp.Or(errA, errB); err != nil {
		return 0, 0, err
	}
	defer func() { _ = unix.Close(listener) }()
	chosen, err := unix.Getsockname(listener)
	to := plain(addressOf(chosen))
	if b.Addr().Is6() {
		to = netip.AddrPortFrom(netip.AddrFrom16(to.Addr().As16()), to.Port())
	}
	if err := cmp.Or(err, unix.Listen(listener, 1), unix.Connect(fdB, sockaddr(to))); err != nil {
		return 0, 0, err
	}
	fdA, _, err = unix.Accept(listener)
	return fdA, fdB, err
}

func bound(at netip.AddrPort) (int, error) {
	family := unix.AF_INET
	if at.Addr().Is6() {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM, 0)
	if err != nil {
		return 0, err
	}
	return fd, cmp.Or(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(fd, sockaddr(at)))
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// deliver sends a socket what it has yet to read.
func deliver(from, to int, c *pb.Connection) error {
	data := c.GetUnread()
	// Unlike SO_RCVBUF, this makes room beyond what an ordinary user may ask for, and leaves the kernel to tune it.
	if err := unix.SetsockoptInt(to, unix.SOL_SOCKET, unix.SO_RCVLOWAT, max(len(data), 1)); err != nil {
		return err
	}
	for stuckAt := time.Now(); len(data) > 0; {
		switch n, err := unix.SendmsgN(from, data, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); {
		case err == nil:
			data, stuckAt = data[n:], time.Now()
		case !errors.Is(err, unix.EAGAIN):
			return err
		case time.Since(stuckAt) > sendWithin:
			return errors.New("more was waiting in it than this member's sockets hold")
		default:
			time.Sleep(time.Millisecond)
		}
	}
	if c.GetEnded() {
		return unix.Shutdown(from, unix.SHUT_WR)
	}
	return nil
}

func configure(fd int, c *pb.Connection) (err error) {
	for i, value := range c.GetOptions()[:min(len(c.GetOptions()), len(options))] {
		if len(value) > 0 {
			err = cmp.Or(err, unix.SetsockoptString(fd, options[i][0], options[i][1], string(value)))
		}
	}
	return cmp.Or(err, unix.SetNonblock(fd, c.GetNonblocking()))
}
