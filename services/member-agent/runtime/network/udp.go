//go:build linux

package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// With more than this, the flow that has been quiet for longest goes.
	maxUDPFlows = 512
	quietFor    = 3 * time.Minute
)

// udpFlow is the socket that stands in for one sender, and takes the answers.
type udpFlow struct {
	*net.UDPConn
	used time.Time
}

type udpFlows struct {
	mu     sync.Mutex
	byEnds map[ends]*udpFlow
}

// pass sends a datagram on. If it is the first between its ends, dial is called and answer will get what comes back.
func (n *Network) pass(e ends, data []byte, dial func() (*net.UDPConn, error), answer func([]byte)) {
	n.udp.mu.Lock()
	defer n.udp.mu.Unlock()
	f := n.udp.byEnds[e]
	if f == nil {
		conn, err := dial()
		if err != nil {
			return
		}
		f = &udpFlow{UDPConn: conn}
		n.udp.add(e, f, min(maxUDPFlows, n.most))
		go n.awaitAnswers(e, f, answer)
	}
	// A full buffer loses the datagram, since a wait would hold up the whole link.
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), data) })
	}
	f.touch()
}

func (f *udpFlow) touch() {
	f.used = time.Now()
	_ = f.SetReadDeadline(f.used.Add(quietFor)) // It has been closed.
}

func (u *udpFlows) add(e ends, f *udpFlow, most int) {
	if u.byEnds == nil {
		u.byEnds = map[ends]*udpFlow{}
	}
	if len(u.byEnds) >= most {
		var oldest ends
		for other, flow := range u.byEnds {
			if known := u.byEnds[oldest]; known == nil || flow.used.Before(known.used) {
				oldest = other
			}
		}
		_ = u.byEnds[oldest].Close()
		delete(u.byEnds, oldest)
	}
	u.byEnds[e] = f
}

func (n *Network) awaitAnswers(e ends, f *udpFlow, answer func([]byte)) {
	defer context.AfterFunc(n.ctx, func() { _ = f.Close() })()
	raw, err := f.SyscallConn()
	// The kernel's own errors are each about one datagram.
	for err == nil || errors.As(err, new(syscall.Errno)) {
		err = readWith(raw, unix.Read, func(data []byte) {
			n.udp.mu.Lock()
			f.touch()
			n.udp.mu.Unlock()
			answer(data)
		})
	}
	n.udp.mu.Lock()
	defer n.udp.mu.Unlock()
	if _ = f.Close(); n.udp.byEnds[e] == f {
		delete(n.udp.byEnds, e)
	}
}

func dialUDP(to netip.AddrPort) (*net.UDPConn, error) {
	return net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
}

func (n *Network) sendDatagram(p packet) {
	from, to := p.from, p.to
	dial := func() (*net.UDPConn, error) {
		if !n.inReach(to) {
			return nil, errOutOfReach
		}
		return dialUDP(to)
	}
	n.pass(ends{from, to}, p.segment[udpBytes:], dial, func(data []byte) {
		segment := append(make([]byte, udpBytes, udpBytes+len(data)), data...)
		wire.PutUint16(segment[4:], uint16(len(segment)))
		n.link.send(packet{unix.IPPROTO_UDP, to, from, segment})
	})
}

// relayDatagrams passes on what a socket receives, until that is closed.
func (n *Network) relayDatagrams(socket *net.UDPConn, dial func(from netip.Addr) (*net.UDPConn, error)) {
	var sender unix.Sockaddr
	receive := func(fd int, into []byte) (size int, err error) {
		size, sender, err = unix.Recvfrom(fd, into, 0)
		return size, err
	}
	at := socket.LocalAddr().(*net.UDPAddr).AddrPort()
	raw, err := socket.SyscallConn()
	for err == nil || errors.As(err, new(syscall.Errno)) {
		err = readWith(raw, receive, func(data []byte) {
			from := fromSockaddr(sender)
			n.pass(ends{from, at}, data, func() (*net.UDPConn, error) { return dial(from.Addr().Unmap()) },
				func(answer []byte) { _, _ = socket.WriteToUDPAddrPort(answer, from) })
		})
	}
}

func fromSockaddr(a unix.Sockaddr) netip.AddrPort {
	if v6, ok := a.(*unix.SockaddrInet6); ok {
		return netip.AddrPortFrom(netip.AddrFrom16(v6.Addr), uint16(v6.Port))
	}
	v4 := a.(*unix.SockaddrInet4)
	return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), uint16(v4.Port))
}
