//go:build linux

package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// mtu is so large that a gigabit is two thousand packets, and no datagram is split.
	mtu = 65535
	// queueBytes is how much may wait to be read. Without root, the kernel gives no more than net.core.rmem_max.
	queueBytes = 4 << 20

	// The sizes of headers. A frame begins with the kernel's virtio_net_hdr.
	virtioBytes, ethernetBytes = 10, 14
	ipv4Bytes, ipv6Bytes       = 20, 40
	tcpBytes, udpBytes         = 20, 8
	hops                       = 64
)

var (
	guestMAC = net.HardwareAddr{0x02, 0, 0, 0, 0, 0x02}
	wire     = binary.BigEndian
)

// packet is one of TCP or UDP. segment begins with that protocol's header.
type packet struct {
	protocol byte
	from, to netip.AddrPort
	segment  []byte
}

// link is a packet socket on the far end of the veth pair.
type link struct {
	file *os.File
	raw  syscall.RawConn
}

func openLink(device int) (*link, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("making a packet socket: %w", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) != nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueBytes)
	}
	all := binary.NativeEndian.Uint16(wire.AppendUint16(nil, unix.ETH_P_ALL))
	err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: device}))
	l := &link{file: os.NewFile(uintptr(fd), "link")}
	if err == nil {
		l.raw, err = l.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(err, l.file.Close())
	}
	return l, nil
}

// receive returns once the link is closed. A packet's bytes last only for the call.
func (l *link) receive(each func(packet)) {
	for {
		err := readWith(l.raw, unix.Read, func(frame []byte) {
			if p, ok := parse(frame[min(len(frame), virtioBytes+ethernetBytes):]); ok {
				each(p)
			}
		})
		// The kernel's own errors are each about one packet.
		if err != nil && !errors.As(err, new(syscall.Errno)) {
			return
		}
	}
}

func parse(b []byte) (p packet, ok bool) {
	var from, to netip.Addr
	switch {
	case len(b) >= ipv4Bytes && b[0]>>4 == 4 && wire.Uint16(b[6:])&0x3fff == 0: // It is no fragment.
		p.protocol, p.segment = b[9], b[min(len(b), 4*int(b[0]&0xf)):]
		from, to = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
	case len(b) >= ipv6Bytes && b[0]>>4 == 6:
		p.protocol, p.segment = b[6], b[ipv6Bytes:]
		from, to = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
	}
	tcp, udp := p.protocol == unix.IPPROTO_TCP, p.protocol == unix.IPPROTO_UDP
	if ok = tcp && len(p.segment) >= tcpBytes || udp && len(p.segment) >= udpBytes; ok {
		p.from = netip.AddrPortFrom(from, wire.Uint16(p.segment))
		p.to = netip.AddrPortFrom(to, wire.Uint16(p.segment[2:]))
	}
	return p, ok
}

// send puts a packet's ports into its segment, and it into the network. As on any link, it may be lost.
func (l *link) send(p packet) {
	kind, header, checksumAt := uint16(unix.ETH_P_IPV6), p.ipHeader(), uint16(16)
	if p.to.Addr().Is4() {
		kind = unix.ETH_P_IP
	}
	if p.protocol == unix.IPPROTO_UDP {
		checksumAt = 6
	}
	wire.PutUint16(p.segment, p.from.Port())
	wire.PutUint16(p.segment[2:], p.to.Port())
	// A checksum that is marked as still to be made is never checked. Only zero would be refused.
	wire.PutUint16(p.segment[checksumAt:], 1)
	frame, start := make([]byte, virtioBytes+ethernetBytes), uint16(ethernetBytes+len(header))
	frame[0] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
	binary.NativeEndian.PutUint16(frame[2:], start+checksumAt+2)
	binary.NativeEndian.PutUint16(frame[6:], start)
	binary.NativeEndian.PutUint16(frame[8:], checksumAt)
	copy(frame[virtioBytes:], guestMAC)
	wire.PutUint16(frame[len(frame)-2:], kind)
	_ = l.raw.Control(func(fd uintptr) { _, _ = unix.Writev(int(fd), [][]byte{frame, header, p.segment}) })
}

func (p packet) ipHeader() []byte {
	addresses := append(p.from.Addr().AsSlice(), p.to.Addr().AsSlice()...)
	if p.to.Addr().Is6() {
		h := append([]byte{6 << 4, 0, 0, 0, 0, 0, p.protocol, hops}, addresses...)
		wire.PutUint16(h[4:], uint16(len(p.segment)))
		return h
	}
	h := append([]byte{4<<4 | ipv4Bytes/4, 0, 0, 0, 0, 0, 0, 0, hops, p.protocol, 0, 0}, addresses...)
	wire.PutUint16(h[2:], uint16(ipv4Bytes+len(p.segment)))
	var sum uint32
	for i := 0; i < len(h); i += 2 {
		sum += uint32(wire.Uint16(h[i:]))
	}
	sum = sum>>16 + sum&0xffff
	wire.PutUint16(h[10:], ^uint16(sum>>16+sum))
	return h
}
