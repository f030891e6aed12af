//go:build linux

package runtime

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
)

const resolveWithin = 10 * time.Second

// networkFor returns nil for a command that runs in the machine's own network.
func (g *Guest) networkFor(ctx context.Context, v reconcile.View, u user, kind pb.RunKind) (*pb.Network, error) {
	if kind == pb.RunKind_RUN_KIND_EXEC || kind == pb.RunKind_RUN_KIND_CHECK {
		return v.Guest.GetLaunch().GetNetwork(), nil
	}
	if !u.confinement.GetNetwork() {
		return nil, nil
	}
	n := &pb.Network{Name: cmp.Or(v.Order.GetUnit(), g.Dir.Name), SharedPorts: u.confinement.GetSharedPorts()}
	meet := v.Order.GetRendezvous()
	if meet == nil || kind != pb.RunKind_RUN_KIND_GUEST {
		return n, nil
	}
	n.Name = fmt.Sprint(g.Dir.Name, " as rank ", v.Order.GetAttempt())
	group := fmt.Appendln(nil, g.Incarnation(), v.Order.GetKeyspace(), v.Order.GetName(),
		v.Order.GetSerial(), meet.GetMasterPort())
	n.LocalGroup, n.Peers = content.Sum(group).String()[:32], meet.GetPeers()
	if master, _ := netip.ParseAddr(meet.GetMasterAddr()); master.IsLoopback() || meet.GetMasterAddr() == "localhost" {
		n.RankAddress = network.LocalGroupAddress
		return n, nil
	}
	address, err := addressTowards(ctx, meet)
	if err != nil {
		return nil, fmt.Errorf("has no way to rank 0 at %s (%w); give that member a label address=IP that all can reach",
			meet.GetMasterAddr(), err)
	}
	n.RankAddress = address.String()
	return n, nil
}

// addressTowards is the one from which this machine would call rank 0. Connecting a datagram socket sends nothing.
func addressTowards(ctx context.Context, meet *pb.Rendezvous) (netip.Addr, error) {
	master := net.JoinHostPort(meet.GetMasterAddr(), fmt.Sprint(meet.GetMasterPort()))
	conn, err := (&net.Dialer{Timeout: resolveWithin}).DialContext(ctx, "udp", master)
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	address := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	if address.IsLoopback() {
		return address, fmt.Errorf("that name stands for %s here", address)
	}
	return address, nil
}
