//go:build linux

package agent

import (
	"context"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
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

func (r *reacher) forward(v visit, req *pb.ForwardRequest) error {
	allotted, port := v.view.Guest.GetLaunch().GetPorts(), req.GetNumber()
	switch index := req.GetIndex(); {
	case port > math.MaxUint16:
		return fleet.Refuse(fleet.Invalid, "there is no port %d; ports go up to %d", port, math.MaxUint16)
	case port != 0:
	case int(index) < len(allotted):
		port = allotted[index]
	default:
		return fleet.Refuse(fleet.NotFound, "%s has no allotted port with index %d; give the number of a port that it listens on", v.label(), index)
	}
	for _, host := range network.Loopbacks {
		address := netip.AddrPortFrom(host, uint16(port))
		own := func() bool { return slices.Contains(allotted, port) || r.listens(v.worker, address) }
		if !own() {
			continue
		}
		if req.GetTrial() {
			return v.Accept()
		}
		tcp := r.connect(v.Context(), v.view.Guest, address, connectWithin)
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
	if !v.view.facts.Proved || age(v.view.Guest, proc.Now()) < listensWithin {
		code = fleet.TryLater
	}
	return fleet.Refuse(code, "no process of %s listens on port %d of %s's loopback; `sublet logs %[1]s` may show which port it uses", v.label(), port, r.name)
}

// connect dials in a guest's network.
func (a *agent) connect(ctx context.Context, guest *pb.Run, to netip.AddrPort, within time.Duration) *net.TCPConn {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	tcp, _ := a.keeper.Dial(ctx, guest.GetLaunch(), to) // Whatever the cause, nothing listens.
	return tcp
}

// listens reports whether a connection to the address can reach only the guest, or a command beside it.
func (r *reacher) listens(w *worker, address netip.AddrPort) bool {
	found, err := r.finder.Find()
	var pids []int
	v := w.ownView()
	for _, run := range v.Alive {
		pids = append(pids, found[proc.Tag(run.GetTag())]...)
	}
	in := []int{os.Getpid()}
	if v.Guest.GetLaunch().GetNetwork() != nil {
		// Some of them may have ended, or have made networks of their own.
		in = pids[:min(len(pids), maxNetworksSeen)]
	}
	return err == nil && slices.ContainsFunc(in, func(pid int) bool { return proc.SoleListeners(pid, pids, address) })
}
