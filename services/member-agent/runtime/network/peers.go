//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// peers knows a group's ranks by where their connections come from. The address alone would let in the other guests
// of their machines, so the port counts too. It is the supervisor that chooses a connection's port, never the guest.
type peers struct {
	addresses, open []string
	// ports are the group's share of the blocks, where the kernel picks none for other connections.
	ports []uint16
}

func newPeers(spec *pb.Peers) peers {
	p := peers{addresses: spec.GetAddresses(), open: spec.GetOpenAddresses()}
	for _, block := range blocks {
		for i := spec.GetPortSet() % fleet.PortSets; i < blockPorts; i += fleet.PortSets {
			p.ports = append(p.ports, block+uint16(i))
		}
	}
	return p
}

func (p peers) isOpen(a netip.Addr) bool { return slices.Contains(p.open, a.String()) }

func (p peers) has(a netip.Addr) bool { return p.isOpen(a) || slices.Contains(p.addresses, a.String()) }

func (p peers) admit(from netip.AddrPort) bool {
	return p.isOpen(from.Addr()) || p.has(from.Addr()) && slices.Contains(p.ports, from.Port())
}

// dial needs only a port that has no connection to the same place, so a few are enough.
func (p peers) dial(ctx context.Context, to netip.AddrPort) (c *net.TCPConn, err error) {
	dialer, anywhere := net.Dialer{KeepAlive: keepAlive, Control: sharePort}, netip.IPv6Unspecified()
	if to.Addr().Is4() {
		anywhere = netip.IPv4Unspecified()
	}
	first := rand.N(len(p.ports))
	for i := range p.ports {
		from := netip.AddrPortFrom(anywhere, p.ports[(first+i)%len(p.ports)])
		c, err = dialer.DialTCP(ctx, "tcp", from, to)
		if !errors.Is(err, unix.EADDRINUSE) && !errors.Is(err, unix.EADDRNOTAVAIL) {
			break
		}
	}
	return c, err
}

// sharePort leaves a connection's port free for others, and for a listener.
func sharePort(_, _ string, socket syscall.RawConn) (err error) {
	errClosed := socket.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	})
	return cmp.Or(errClosed, err)
}

// MachineAddresses are those from which a rank on this machine may be seen to call. IPv4's come first.
func MachineAddresses() (texts []string) {
	prefixes, _ := net.InterfaceAddrs() // Then the next beat tells them.
	var addresses []netip.Addr
	for _, prefix := range prefixes {
		if p, err := netip.ParsePrefix(prefix.String()); err == nil && elsewhere(p.Addr()) {
			addresses = append(addresses, p.Addr())
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	for _, address := range addresses[:min(len(addresses), fleet.MaxAddresses)] {
		texts = append(texts, address.String())
	}
	return texts
}
