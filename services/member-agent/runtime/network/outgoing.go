//go:build linux

package network

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

var errOutOfReach = errors.New("guests may not reach that address")

// mayReach takes an address that is elsewhere, and whether that is the machine's own. A service there would take the
// guest for the machine itself, and no firewall stands between them. Link-local services, such as the one that gives a
// cloud's machine its credentials, trust whoever can reach them.
func (n *Network) mayReach(to netip.AddrPort, own bool) bool {
	switch r := n.rank; {
	case to.Port() == dnsPort && slices.Contains(n.resolvers, to.Addr()):
		return true
	case own:
		// A rank that runs in this machine's network may listen anywhere, and can itself reach all that is here.
		besideOpenRank := r != nil && to.Addr() == r.address && r.peers.isOpen(r.address)
		return besideOpenRank || slices.Contains(n.sharedPorts, uint32(to.Port())) || isAnnounced(to.Port())
	case to.Addr().IsLinkLocalUnicast():
		// Two machines that are joined by a cable may have no other addresses on it.
		return r != nil && r.address.IsLinkLocalUnicast() && r.peers.has(to.Addr())
	}
	return true
}

// isMachines asks the kernel each time, since addresses come and go. A broadcast comes to the machine too.
func isMachines(address netip.Addr) (bool, error) {
	routes, err := netlink.RouteGet(address.AsSlice())
	return slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Type != unix.RTN_UNICAST }), err
}

// inReach is false too for an address of which the kernel cannot say whose it is.
func (n *Network) inReach(to netip.AddrPort) bool {
	own, err := isMachines(to.Addr())
	return err == nil && n.mayReach(to, own)
}

func (n *Network) dialOut(to netip.AddrPort) (stream, error) {
	r := n.rank
	if r != nil && to.Addr() == r.address {
		if c, err := new(net.Dialer).DialUnix(n.ctx, "unix", nil, r.socket(to.Port())); err == nil || r.isLocal() {
			return c, err
		}
	}
	if !n.inReach(to) {
		return nil, errOutOfReach
	}
	if r != nil && r.peers.has(to.Addr()) {
		return r.peers.dial(n.ctx, to)
	}
	dialer := net.Dialer{KeepAlive: keepAlive, Control: keepToUsualPorts}
	return dialer.DialTCP(n.ctx, "tcp", netip.AddrPort{}, to)
}

// keepToUsualPorts keeps a connection off the ports by which ranks know each other, on a machine whose range of
// ephemeral ports has been widened to take them in.
func keepToUsualPorts(_, _ string, socket syscall.RawConn) error {
	const first, last = 32768, 60999
	return socket.Control(func(fd uintptr) {
		ports := uint32(last<<16 | first)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_LOCAL_PORT_RANGE, int(ports)) // It came with Linux 6.3.
	})
}
