//go:build linux

package network

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
)

const dnsPort = 53

// share is called inside the network. It puts there the few things of the member's loopback that guests may reach.
func (n *Network) share(ports []uint32) error {
	for _, port := range ports {
		if err := n.shareTCP(Loopbacks[0], uint16(port), Loopbacks); err != nil {
			return fmt.Errorf("sharing port %d: %w", port, err)
		}
		_ = n.shareTCP(Loopbacks[1], uint16(port), Loopbacks) // This kernel has no IPv6.
	}
	conf, _ := os.ReadFile("/etc/resolv.conf") // Then the default holds.
	n.sharedPorts, n.resolvers = ports, resolversIn(string(conf))
	for _, resolver := range n.resolvers {
		if !resolver.IsLoopback() {
			continue
		}
		at := netip.AddrPortFrom(resolver, dnsPort)
		socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(at))
		if err != nil {
			continue // It is named twice, or is of a family that the member lacks too.
		}
		n.keep(socket)
		go n.relayDatagrams(socket, func(netip.Addr) (*net.UDPConn, error) { return dialUDP(at) })
		_ = n.shareTCP(resolver, dnsPort, []netip.Addr{resolver}) // The owner has shared that port.
	}
	return nil
}

func (n *Network) shareTCP(at netip.Addr, port uint16, hosts []netip.Addr) error {
	listener, err := listenTCP(n.ctx, netip.AddrPortFrom(at, port).String())
	if err != nil {
		return err
	}
	n.keep(listener)
	go n.relay(listener, func(stream) (*net.TCPConn, error) {
		return firstOf(hosts, port, func(to netip.AddrPort) (*net.TCPConn, error) {
			return new(net.Dialer).DialTCP(n.ctx, "tcp", netip.AddrPort{}, to)
		})
	})
	return nil
}

// resolversIn reads a resolv.conf. Where that names none at all, programs ask 127.0.0.1.
func resolversIn(conf string) (resolvers []netip.Addr) {
	for line := range strings.Lines(conf) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "nameserver" {
			if address, err := netip.ParseAddr(words[1]); err == nil {
				resolvers = append(resolvers, address)
			}
		}
	}
	if len(resolvers) == 0 {
		return Loopbacks[:1]
	}
	return resolvers
}
