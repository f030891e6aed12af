//go:build linux

package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"

	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// masterPort is 0 for any order but that of a group's rank 0.
func masterPort(order *pb.Order) uint32 {
	if order.GetIndex() != 0 {
		return 0
	}
	return order.GetRendezvous().GetMasterPort()
}

// stillLent leaves out the ports that the owner has since taken out of the range.
func (m *Machine) stillLent(ports []uint32) []uint32 {
	return slices.DeleteFunc(slices.Clone(ports), func(port uint32) bool {
		return port < m.PortRange.GetFirst() || port >= m.PortRange.GetFirst()+m.PortRange.GetCount()
	})
}

// reservePorts picks free ports, keeping those that the guest had before if it can. It also makes sure of the port that
// the leader has chosen for a group, or its ranks would call whatever else listens there.
// Call release after the launch.
func (m *Machine) reservePorts(
	ctx context.Context, count uint32, before []uint32, master uint32,
) (ports []uint32, release func(), err error) {
	if count == 0 && master == 0 {
		return nil, func() {}, nil
	}
	m.launching.Lock()
	taken := map[uint32]bool{}
	runs, _ := m.Supervisor.Runs(reconcile.Living)
	for _, run := range runs {
		taken[run.GetLaunch().GetMasterPort()] = true
		for _, port := range run.GetLaunch().GetPorts() {
			taken[port] = true
		}
	}
	take := func(port uint32) bool {
		free := !taken[port] && bindable(ctx, port)
		taken[port] = true
		return free
	}
	if master != 0 && !take(master) {
		m.launching.Unlock()
		return nil, nil, fmt.Errorf("%w: something else has port %d", reconcile.ErrPortTaken, master)
	}
	// Members that share a machine share its ports, so each begins somewhere else.
	all := m.PortRange.GetCount()
	start, kept := rand.Uint32N(all), uint32(len(before))
	for try := uint32(0); try < kept+all && len(ports) < int(count); try++ {
		port := m.PortRange.GetFirst() + (start+try)%all
		if try < kept {
			port = before[try]
		}
		if take(port) {
			ports = append(ports, port)
		}
	}
	if len(ports) < int(count) {
		m.launching.Unlock()
		return nil, nil, errors.New("could not start: the member has no free port")
	}
	return ports, m.launching.Unlock, nil
}

func bindable(ctx context.Context, port uint32) bool {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", port))
	return err == nil && listener.Close() == nil
}
