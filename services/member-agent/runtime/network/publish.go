//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// connectWithin is for a guest that stands still with its backlog full.
const connectWithin = time.Minute

// Publish opens ports on every address of the member, until withdraw is called. What comes to the member's loopback
// goes to the network's, and the rest to its link. So a guest that listens on loopback alone is as private as it means.
func (n *Network) Publish(ports []uint32) (withdraw func(), err error) {
	var open []io.Closer
	withdraw = func() { closeAll(open) }
	for _, number := range ports {
		port := uint16(number)
		listener, err := listenTCP(n.ctx, fmt.Sprint(":", port))
		if err != nil {
			withdraw()
			return nil, err
		}
		open = append(open, listener)
		go n.relay(listener, func(c stream) (*net.TCPConn, error) {
			at, hosts := addressOf(c.LocalAddr()).Addr(), n.own
			if at.IsLoopback() {
				hosts = append([]netip.Addr{at}, Loopbacks...)
			}
			return firstOf(hosts, port, n.dialIn)
		})
		socket, err := net.ListenUDP("udp", &net.UDPAddr{Port: int(port)})
		if err != nil {
			continue // A port is chosen for being free for TCP, which is all that most guests want.
		}
		open = append(open, socket)
		go n.relayDatagrams(socket, func(from netip.Addr) (*net.UDPConn, error) {
			host := n.own[0]
			if from.IsLoopback() {
				host = from
			}
			return inside(n, func() (*net.UDPConn, error) { return dialUDP(netip.AddrPortFrom(host, port)) })
		})
	}
	open = append(open, announce(ports)...)
	return withdraw, nil
}

// Announce lets the machine's confined guests reach the ports of a guest that listens in the machine's own network,
// until withdraw is called.
func Announce(ports []uint32) (withdraw func()) {
	open := announce(ports)
	return func() { closeAll(open) }
}

// announce uses abstract sockets, which the supervisors of all of a machine's members see, and no confined guest does.
func announce(ports []uint32) (open []io.Closer) {
	for _, port := range ports {
		// If the name is taken, the port is announced already.
		if socket, err := net.ListenUnixgram("unixgram", announcement(uint16(port))); err == nil {
			open = append(open, socket)
		}
	}
	return open
}

func announcement(port uint16) *net.UnixAddr {
	return &net.UnixAddr{Name: fmt.Sprint("@sublet/declared/", port)}
}

func isAnnounced(port uint16) bool {
	c, err := net.DialUnix("unixgram", nil, announcement(port))
	return err == nil && c.Close() == nil
}

func closeAll(open []io.Closer) {
	for _, c := range open {
		_ = c.Close()
	}
}

// Socket makes a TCP socket in the network, for Connect.
func (n *Network) Socket(ipv6 bool) (*os.File, error) {
	domain := unix.AF_INET
	if ipv6 {
		domain = unix.AF_INET6
	}
	fd, err := inside(n, func() (int, error) {
		return unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "socket"), nil
}

func (n *Network) dialIn(to netip.AddrPort) (*net.TCPConn, error) {
	socket, err := n.Socket(to.Addr().Is6())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(n.ctx, connectWithin)
	defer cancel()
	return Connect(ctx, socket, to)
}

// Connect uses up a socket from Socket.
func Connect(ctx context.Context, socket *os.File, to netip.AddrPort) (*net.TCPConn, error) {
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	// A caller from outside must not pass for one of the guest's own processes.
	if from := netip.AddrPortFrom(familyOf(to.Addr()).relay, 0); !to.Addr().IsLoopback() {
		_ = raw.Control(func(fd uintptr) { // If it is closed, so is it below.
			err = cmp.Or(unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1),
				unix.Bind(int(fd), sockaddr(from)))
		})
		if err != nil {
			return nil, err
		}
	}
	// Asking again gives the outcome of the first call.
	errWait := raw.Write(func(fd uintptr) bool {
		err = unix.Connect(int(fd), sockaddr(to))
		return !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY)
	})
	if err = cmp.Or(errWait, err); err != nil {
		return nil, err
	}
	conn, err := net.FileConn(socket)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
