//go:build linux

package agent

import (
	"context"
	"fmt"
	"sync"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// reacher serves the users who reach into this member's guests.
type reacher struct {
	*agent
	// attended holds the keys of the execs whose ends someone is still waiting for.
	attended sync.Map
	tidyNow  wake.Signal
}

// visit is one user's tunnel to a running guest.
type visit struct {
	*tunnel.Conn
	caller string
	worker *worker
	view   view
}

func (v visit) label() string {
	return fmt.Sprintf("%s/%d", v.view.order.GetName(), v.view.order.GetIndex())
}

func (v visit) notRunning() error {
	return fleet.Refuse(fleet.TryLater, "%s is not running on %s just now; `sublet why %[1]s` says why", v.label(), v.worker.agent.name)
}

func (a *agent) serveTunnels(ctx context.Context) error {
	r := &reacher{agent: a, tidyNow: wake.New()}
	a.running.Go(func() { r.keepTidying(ctx) })
	return tunnel.Serve(ctx, a.chunks, a.name, r.serveTunnel)
}

func (r *reacher) serveTunnel(c *tunnel.Conn, caller string, request []byte) error {
	req := &pb.ReachRequest{}
	if err := bus.Decode(request, req); err != nil {
		return fleet.Refuse(fleet.Invalid, "the request is not a ReachRequest in JSON: %s", brief(err.Error()))
	}
	w := r.worker(req.GetDirectory())
	order := w.currentOrder()
	if order == nil {
		return fleet.Refuse(fleet.TryLater, "%s has no order for %.200q; `sublet ps` shows where work runs", r.name, req.GetDirectory())
	}
	if !r.admits(c.Context(), caller, order.GetKeyspace()) {
		return fleet.Refuse(fleet.Forbidden, "%s has no word from the leader that %s may reach that work; `sublet users` lists each user's keyspaces", r.name, caller)
	}
	v := visit{c, caller, w, w.ownView()}
	if guest := v.view.Guest; guest == nil || guest.GetEnded() || guest.GetStopAt() != 0 || v.view.spec == nil || !v.view.current {
		return v.notRunning()
	}
	switch purpose := req.GetPurpose().(type) {
	case *pb.ReachRequest_Exec:
		return r.exec(v, purpose.Exec)
	case *pb.ReachRequest_Forward:
		return r.forward(v, purpose.Forward)
	}
	return fleet.Refuse(fleet.Invalid, "the agent of %s does not know that request; upgrade it", r.name)
}
