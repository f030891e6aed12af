//go:build linux

// Package network gives guests a network of their own, in the same way with and without root.
//
// It is a network namespace with a loopback, and one link that leads only to the process that opened it. That process
// makes each of the guests' connections again from the machine's own network, and copies between the two. So the
// machine needs no bridge, route or firewall rule, and others see its address.
//
// There is no TCP in here. What arrives on the link is given new addresses and sent back in, to one listener, so that
// the namespace's own kernel stack is both ends of the guest's connection.
package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// maxConnections bounds those that lead in or out of one network.
	maxConnections = 4096
	// Nor may it have more than this part of the descriptors that all networks share, for connections or for UDP.
	filesPart = 16
	// What a guest wrote just before it ended is still passed on, for at most flushWithin.
	flushWithin, flushCheck = time.Minute, 50 * time.Millisecond
)

// Capabilities let a process that is not root open networks, in a user namespace of its own.
var Capabilities = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_RAW, unix.CAP_NET_BIND_SERVICE}

// Network lasts until Close.
type Network struct {
	// ctx ends whatever is still being carried.
	ctx    context.Context
	cancel context.CancelFunc

	namespace *os.File
	link      *link
	// own are the guests' addresses: the one that is on the link, and then any of the other family.
	own []netip.Addr
	// rank is nil for all but a rank of a group.
	rank *rank
	// sharedPorts and resolvers are the services that guests may reach even if they are the member's own.
	sharedPorts []uint32
	resolvers   []netip.Addr

	most        int
	connections atomic.Int64
	tcp         tcpFlows
	udp         udpFlows
}

// Open makes a network. The caller needs Capabilities.
func Open(spec *pb.Network) (*Network, error) {
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // It cannot fail for ourselves.
	n := &Network{most: int(min(maxConnections, files.Max/filesPart))}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	var err error
	if spec.GetRankAddress() != "" {
		n.rank, err = newRank(spec)
	}
	if err == nil {
		_, err = proc.OnSpareThread(func() (struct{}, error) { return struct{}{}, n.build(spec) })
	}
	if err != nil {
		n.rank.close()
		n.cancel()
		return nil, err
	}
	go n.link.receive(n.route)
	if n.rank != nil {
		go n.followListeners()
	}
	return n, nil
}

// build moves the calling thread, for good, to a new namespace.
func (n *Network) build(spec *pb.Network) (err error) {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("making a network namespace: %w", err)
	}
	if n.namespace, err = os.Open("/proc/thread-self/ns/net"); err != nil {
		return err
	}
	n.keep(n.namespace)
	if err := n.configure(); err != nil {
		return err
	}
	return n.share(spec.GetSharedPorts())
}

// keep closes something with the network.
func (n *Network) keep(c io.Closer) { context.AfterFunc(n.ctx, func() { _ = c.Close() }) }

// Close returns at once, with the member's ports free. Call it when no process is left in the network.
func (n *Network) Close() {
	n.rank.close()
	go func() {
		defer n.cancel()
		for deadline := time.Now().Add(flushWithin); time.Now().Before(deadline); {
			if time.Sleep(flushCheck); n.connections.Load() == 0 {
				return
			}
		}
	}()
}

// Enter moves the calling thread into the network for good, and with it whatever that starts.
func (n *Network) Enter() error {
	raw, err := n.namespace.SyscallConn()
	if err != nil {
		return err
	}
	errClosed := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	return errors.Join(errClosed, err)
}

// inside is for making sockets, which stay in the network where they were made. The thread cannot be used again:
// without root there is no way back to the machine's network.
func inside[T any](n *Network, do func() (T, error)) (T, error) {
	return proc.OnSpareThread(func() (none T, err error) {
		if err := n.Enter(); err != nil {
			return none, err
		}
		return do()
	})
}

// carry runs one connection, and reports false if there are too many.
func (n *Network) carry(connection func()) bool {
	if n.connections.Add(1) > int64(n.most) {
		n.connections.Add(-1)
		return false
	}
	go func() {
		defer n.connections.Add(-1)
		connection()
	}()
	return true
}

// route takes each packet that leaves by the link.
func (n *Network) route(p packet) {
	switch {
	case p.protocol == unix.IPPROTO_TCP && p.from == familyOf(p.from.Addr()).listener():
		n.toGuest(p)
	case !elsewhere(p.to.Addr()):
	case p.protocol == unix.IPPROTO_TCP:
		n.fromGuest(p)
	default:
		n.sendDatagram(p)
	}
}

// elsewhere reports whether an address can be that of a host outside the network. Routes alone do not keep loopback's
// off the link, since any program can tie its socket to a device.
func elsewhere(to netip.Addr) bool {
	return (to.IsGlobalUnicast() || to.Is4() && to.IsLinkLocalUnicast()) && !to.Is4In6() && to != familyOf(to).gateway
}
