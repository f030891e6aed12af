//go:build linux

package network

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Ranks listen where they like and tell each other their addresses, and some may be unconfined on their user's own
// members. So a rank has its member's address as its own, and each TCP port on which it listens is published there,
// to the group's other ranks alone.

const (
	lookEvery = 100 * time.Millisecond
	// A packet longer than this is taken for bulk data, which announces no port.
	shortPacket = 16 << 10
	blockPorts  = 2000
)

// blocks begin the ranges from which the kernel picks ranks' ports. A port that is free in a rank's network has to be
// free on the member too, so they avoid the member's own ephemeral ports, declared ports and MASTER_PORT.
var blocks = []uint16{61000, 63000, 18000, 16000, 14000, 12000, 10000}

type rank struct {
	address netip.Addr
	// device is the name that the member has for the interface with that address, which users give to NCCL and gloo.
	device string
	// group names the abstract sockets by which the ranks of one machine meet, since a way from one's network to the
	// machine's own addresses would lead to the owner's services too.
	group string
	peers peers
	// block is 0 if all are taken. lock keeps it from the machine's other ranks.
	block uint16
	lock  net.Listener

	mu        sync.Mutex
	listeners *listeners
	// published is nil once the rank has ended.
	published map[uint16][]io.Closer
}

func newRank(spec *pb.Network) (*rank, error) {
	address, err := netip.ParseAddr(spec.GetRankAddress())
	if err != nil {
		return nil, err
	}
	r := &rank{address: address, device: deviceWith(address), group: spec.GetLocalGroup()}
	r.peers, r.published = newPeers(spec.GetPeers()), map[uint16][]io.Closer{}
	for _, block := range blocks {
		if lock, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprint("@sublet/ports/", block)}); err == nil {
			r.block, r.lock = block, lock
			break
		}
	}
	return r, nil
}

func deviceWith(address netip.Addr) string {
	devices, _ := net.Interfaces() // Then the usual name has to do.
	for _, device := range devices {
		prefixes, _ := device.Addrs()
		for _, prefix := range prefixes {
			if p, _ := netip.ParsePrefix(prefix.String()); p.Addr() == address && device.Flags&net.FlagLoopback == 0 {
				return device.Name
			}
		}
	}
	return ""
}

// isLocal reports whether the members have only loopback in common.
func (r *rank) isLocal() bool { return r.address == ip(LocalGroupAddress) }

func (r *rank) socket(port uint16) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@sublet/group/%s/%d", r.group, port)}
}

// configure is called inside the network. Other ranks on this machine have the same address, so connections to it
// leave by the link, but for those that are known to be for this rank.
func (r *rank) configure(h *netlink.Handle, device string) (err error) {
	rule := func(priority, table int) *netlink.Rule {
		rule := netlink.NewRule()
		rule.Family, rule.Priority, rule.Table = nl.GetIPFamily(r.address.AsSlice()), priority, table
		return rule
	}
	relayed, own := rule(1, unix.RT_TABLE_LOCAL), rule(2, unix.RT_TABLE_LOCAL)
	leaving, rest := rule(3, unix.RT_TABLE_MAIN), rule(4, unix.RT_TABLE_LOCAL)
	relayed.Src = only(familyOf(r.address).relay)
	leaving.Dst, leaving.IifName, leaving.IPProto = only(r.address), "lo", unix.IPPROTO_TCP
	if last := r.block + blockPorts - 1; r.block != 0 {
		own.Dport = netlink.NewRulePortRange(r.block, last)
		err = errors.Join(h.RuleAdd(own), set("ipv4/ip_local_port_range", fmt.Sprint(r.block, last)),
			set("ipv4/tcp_tw_reuse", "1"))
	}
	err = errors.Join(err, h.RuleAdd(relayed), h.RuleAdd(leaving), h.RuleAdd(rest),
		h.RuleDel(rule(0, unix.RT_TABLE_LOCAL)), set("ipv4/conf/"+device+"/accept_local", "1"))
	if err == nil {
		r.listeners, err = openListeners()
	}
	return err
}

// beforeRankSends has a port open before any packet leaves that could tell of it.
func (n *Network) beforeRankSends(p packet) {
	hasData := len(p.segment) > 4*int(p.segment[flagsAt-1]>>4)
	if n.rank != nil && len(p.segment) <= shortPacket && (hasData || p.segment[flagsAt]&syn != 0) {
		n.publishListeners()
	}
}

// followListeners is for the ports that the others know without being told, and so keep trying.
func (n *Network) followListeners() {
	for n.publishListeners() {
		time.Sleep(lookEvery)
	}
}

// publishListeners reports whether the rank is still there.
func (n *Network) publishListeners() bool {
	r := n.rank
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.published == nil {
		return false
	}
	ports, err := r.listeners.at(r.address)
	if err != nil {
		return true
	}
	for port, open := range r.published {
		if !ports[port] {
			closeAll(open)
			delete(r.published, port)
		}
	}
	for port := range ports {
		if r.published[port] != nil || len(r.published) == n.most {
			continue
		}
		// One that is taken on the member is tried again at the next look.
		if open, err := n.publishToRanks(port); err == nil {
			r.published[port] = open
		}
	}
	return true
}

func (n *Network) publishToRanks(port uint16) ([]io.Closer, error) {
	r, at := n.rank, netip.AddrPortFrom(n.rank.address, port)
	near, err := net.ListenUnix("unix", r.socket(port))
	if err != nil {
		return nil, err
	}
	open := []io.Closer{near}
	if !r.isLocal() {
		far, err := listenTCP(n.ctx, at.String())
		if err != nil {
			return nil, errors.Join(err, near.Close())
		}
		open = append(open, far)
		go n.relay(far, func(c stream) (*net.TCPConn, error) {
			if !r.peers.admit(addressOf(c.RemoteAddr())) {
				return nil, errors.New("the caller is no rank of the group")
			}
			return n.dialIn(at)
		})
	}
	go n.relay(near, func(stream) (*net.TCPConn, error) { return n.dialIn(at) })
	return open, nil
}

func (r *rank) close() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, open := range r.published {
		closeAll(open)
	}
	if r.published = nil; r.lock != nil {
		_ = r.lock.Close()
	}
	if r.listeners != nil {
		_ = unix.Close(r.listeners.socket)
	}
}
