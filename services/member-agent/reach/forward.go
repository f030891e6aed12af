//go:build linux

package reach

import (
	"math"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// listensWithin is how long a guest that has just started is waited for, even if it has no ready check.
	listensWithin   = 10 * time.Second
	connectWithin   = 5 * time.Second
	maxNetworksSeen = 4
)

func (s *server) forward(v visit, req *pb.ForwardRequest) error {
	allotted, port := v.Guest.GetLaunch().GetPorts(), req.GetNumber()
	switch index := req.GetIndex(); {
	case port > math.MaxUint16:
		return fleet.Refuse(fleet.Invalid, "there is no port %d; ports go up to %d", port, math.MaxUint16)
	case port != 0:
	case int(index) < len(allotted):
		port = allotted[index]
	default:
		return fleet.Refuse(fleet.NotFound,
			"%s has no allotted port with index %d; give the number of a port that it listens on", v.label(), index)
	}
	isAllotted := slices.Contains(allotted, port)
	// The guest need not be listening yet.
	if isAllotted && req.GetTrial() {
		return v.Accept()
	}
	for _, host := range network.Loopbacks {
		address := netip.AddrPortFrom(host, uint16(port))
		own := func() bool { return s.listens(v.reconciler.View(), address, isAllotted) }
		if !own() {
			continue
		}
		if req.GetTrial() {
			return v.Accept()
		}
		tcp := s.Connect(v.Context(), v.Guest, address, connectWithin)
		if tcp == nil {
			continue
		}
		// The port may have changed hands since the first look.
		if own() && v.Accept() == nil {
			return tunnel.Splice(v.Conn, tcp)
		}
		_ = tcp.Close()
	}
	code := uint32(fleet.Conflict)
	if !v.Facts.Proved || proc.Now()-time.Duration(v.Guest.GetStartedAt()) < listensWithin {
		code = fleet.TryLater
	}
	return fleet.Refuse(code, "no process of %s listens on port %d of %s's loopback; "+
		"`sublet logs %[1]s` may show which port it uses", v.label(), port, s.Name)
}

// listens reports whether a connection to the address can reach only the guest, or a command beside it.
func (s *server) listens(v reconcile.View, address netip.AddrPort, allotted bool) bool {
	ownNetwork := v.Guest.GetLaunch().GetNetwork() != nil
	if ownNetwork && allotted {
		return true
	}
	pids, err := s.Processes(v.Alive...)
	if !ownNetwork {
		// Any program of the machine can take an allotted port before the guest does.
		return err == nil &&
			(proc.SoleListeners(os.Getpid(), pids, address) || allotted && proc.HiddenListeners(pids, address))
	}
	// Some of them may have ended, or have made networks of their own.
	in := pids[:min(len(pids), maxNetworksSeen)]
	return err == nil && slices.ContainsFunc(in, func(pid int) bool { return proc.SoleListeners(pid, pids, address) })
}
