//go:build linux

// Package reach serves the users who reach into a member's guests, with exec, forward and input.
package reach

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime"
)

// Config ties the server to its agent.
type Config struct {
	*runtime.Machine
	Member *reconcile.Member
	// Admits reports whether a caller may reach into the guests of a keyspace.
	Admits func(ctx context.Context, caller, keyspace string) bool
}

type server struct {
	Config
	log *slog.Logger
	// attended holds the keys of the execs whose ends someone is still waiting for.
	attended sync.Map
	tidyNow  wake.Signal
}

// visit is one user's tunnel to a running guest.
type visit struct {
	*tunnel.Conn
	reconcile.View
	caller     string
	reconciler *reconcile.Reconciler
	guest      *runtime.Guest
}

func (v visit) label() string { return fmt.Sprintf("%s/%d", v.Order.GetName(), v.Order.GetIndex()) }

func (v visit) notRunning() error {
	return fleet.Refuse(fleet.TryLater, "%s is not running on %s just now; `sublet why %[1]s` says why",
		v.label(), v.guest.Name)
}

// Serve takes tunnels until ctx ends.
func Serve(ctx context.Context, nc *nats.Conn, cfg Config, log *slog.Logger) error {
	s := &server{Config: cfg, log: log, tidyNow: wake.New()}
	go s.keepTidying(ctx)
	return tunnel.Serve(ctx, nc, s.Name, s.serve)
}

func (s *server) serve(c *tunnel.Conn, caller string, request []byte) error {
	req := &pb.ReachRequest{}
	if err := bus.Decode(request, req); err != nil {
		return fleet.Refuse(fleet.Invalid, "the request is not a ReachRequest in JSON: %s", reconcile.Brief(err.Error()))
	}
	r := s.Member.Get(req.GetDirectory())
	order := r.Order()
	if order == nil {
		return fleet.Refuse(fleet.TryLater, "%s has no order for %.200q; `sublet ps` shows where work runs",
			s.Name, req.GetDirectory())
	}
	if !s.Admits(c.Context(), caller, order.GetKeyspace()) {
		return fleet.Refuse(fleet.Forbidden, "%s has no word from the leader that %s may reach that work; "+
			"`sublet users` lists each user's keyspaces", s.Name, caller)
	}
	v := visit{c, r.View(), caller, r, runtime.GuestOf(r)}
	if v.Guest == nil || v.Guest.GetEnded() || v.Guest.GetStopAt() != 0 || v.Spec == nil || !v.Current {
		return v.notRunning()
	}
	switch purpose := req.GetPurpose().(type) {
	case *pb.ReachRequest_Exec:
		return s.exec(v, purpose.Exec)
	case *pb.ReachRequest_Input:
		return s.input(v, purpose.Input)
	case *pb.ReachRequest_Forward:
		return s.forward(v, purpose.Forward)
	}
	return fleet.Refuse(fleet.Invalid, "the agent of %s does not know that request; upgrade it", s.Name)
}
