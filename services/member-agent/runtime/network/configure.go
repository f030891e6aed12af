//go:build linux

package network

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// family holds the addresses that are the same in every network.
type family struct {
	guest netip.Addr
	// relay is where connections end inside, and where those from outside seem to come from.
	relay netip.Addr
	// gateway is the far end of the link.
	gateway netip.Addr
}

// RFC 7335 keeps 192.0.0.0/29 for use inside one machine, so none of these hides a real host.
var (
	ipv4 = family{ip("192.0.0.2"), ip("192.0.0.1"), ip("192.0.0.3")}
	ipv6 = family{ip("fd73:7562:6c65::2"), ip("fd73:7562:6c65::1"), ip("fd73:7562:6c65::3")}
	// Loopbacks are where a service for its own machine listens.
	Loopbacks = []netip.Addr{ip("127.0.0.1"), netip.IPv6Loopback()}
)

// LocalGroupAddress is that of every rank of a group whose members are all on one machine.
const LocalGroupAddress = "192.0.0.4"

func ip(text string) netip.Addr { return netip.MustParseAddr(text) }

func familyOf(a netip.Addr) family {
	if a.Is4() {
		return ipv4
	}
	return ipv6
}

// listener has a port that no guest may bind, so it is in the way of none.
func (f family) listener() netip.AddrPort { return netip.AddrPortFrom(f.relay, 1) }

func only(a netip.Addr) *net.IPNet { return netlink.NewIPNet(a.AsSlice()) }

// Address is the one that a network's guests have on its link.
func Address(rankAddress string) string { return cmp.Or(rankAddress, ipv4.guest.String()) }

// configure is called in the new namespace. The link is a veth pair, as many machines keep /dev/net/tun for root.
func (n *Network) configure() error {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	attrs, first := netlink.NewLinkAttrs(), ipv4.guest
	// One segment at a time keeps the kernel from handing over several datagrams as one.
	attrs.Name, attrs.MTU, attrs.HardwareAddr, attrs.GSOMaxSegs = "eth0", mtu, guestMAC, 1
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1
	if n.rank != nil {
		attrs.Name, first = cmp.Or(n.rank.device, attrs.Name), n.rank.address
	}
	near := netlink.NewVeth(attrs)
	near.PeerName = "sublet"
	if err := h.LinkAdd(near); err != nil {
		return fmt.Errorf("making a veth pair: %w", err)
	}
	far, err := h.LinkByName(near.PeerName)
	if err != nil {
		return err
	}
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	for _, end := range []netlink.Link{near, far} {
		// A program that picks an interface could take a link-local address for one that others can reach.
		_ = h.LinkSetIP6AddrGenMode(end, nl.IN6_ADDR_GEN_MODE_NONE) // This kernel has no IPv6.
	}
	if err := errors.Join(h.LinkSetUp(lo), h.LinkSetARPOff(near), h.LinkSetUp(far), h.LinkSetUp(near)); err != nil {
		return err
	}
	if err := addFamily(h, first, near, near, lo); err != nil {
		return fmt.Errorf("giving it the address %s: %w", first, err)
	}
	second := ipv6.guest
	if n.own = append(n.own, first); first.Is6() {
		second = ipv4.guest
	}
	// It is kept off the link, so that a rank which looks there finds only the address that the others know.
	if addFamily(h, second, lo, near, lo) == nil {
		n.own = append(n.own, second)
	}
	if n.rank != nil {
		if err := n.rank.configure(h, attrs.Name); err != nil {
			return fmt.Errorf("opening it to the other ranks: %w", err)
		}
	}
	if n.link, err = openLink(far.Attrs().Index); err == nil {
		n.keep(n.link.file)
	}
	return err
}

func addFamily(h *netlink.Handle, own netip.Addr, holder, near, lo netlink.Link) error {
	f := familyOf(own)
	// Without a gateway, each host that a guest calls would take a place in the whole machine's table of neighbours.
	route := &netlink.Route{LinkIndex: near.Attrs().Index, Gw: f.gateway.AsSlice(), Flags: unix.RTNH_F_ONLINK}
	route.Src = own.AsSlice()
	return errors.Join(
		h.AddrAdd(holder, &netlink.Addr{IPNet: only(own), Flags: unix.IFA_F_NODAD}),
		h.AddrAdd(lo, &netlink.Addr{IPNet: only(f.relay), Flags: unix.IFA_F_NODAD}),
		h.RouteAdd(route),
	)
}

// set changes a setting of the calling thread's network, and of no other.
func set(name, value string) error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }
