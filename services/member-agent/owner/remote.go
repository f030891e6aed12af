//go:build linux

package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxQueuedOrders = 64
	// maxRemoteStays keeps an answer within one message.
	maxRemoteStays = 1000
)

// Hear takes one user's orders from the bus, until ctx ends. The bus vouches for the name, so this needs no leader.
func (srv *Server) Hear(ctx context.Context, nc *nats.Conn, user string) error {
	srv.fleet.Store(nc)
	sub, err := nc.Subscribe(bus.Owner(bus.Any, srv.cfg.Member), func(msg *nats.Msg) {
		caller := bus.Sender(msg.Subject)
		if strings.HasPrefix(msg.Reply, bus.OwnerInbox(caller, srv.cfg.Member)+".") {
			reply, err := srv.hear(ctx, user, caller, msg.Data)
			_ = bus.Answer(nc, msg.Reply, reply, err) // The caller finds out from the silence.
		}
	})
	if err != nil {
		return err
	}
	if err = sub.SetPendingLimits(maxQueuedOrders, maxQueuedOrders*maxRequest); err == nil {
		<-ctx.Done()
	}
	return errors.Join(err, sub.Unsubscribe())
}

func (srv *Server) hear(ctx context.Context, user, caller string, data []byte) (*pb.OwnerReply, error) {
	order := &pb.RemoteOrder{}
	switch {
	case caller != user:
		return nil, fleet.Refuse(fleet.Forbidden, "its owner is %s, and it takes orders from nobody else; "+
			"an admin can `sublet drain` it", cmp.Or(user, "no user of the fleet"))
	case len(data) > maxRequest || bus.Decode(data, order) != nil:
		return nil, fleet.Refuse(fleet.Invalid, "the request is not a RemoteOrder in JSON of up to %d KiB", maxRequest>>10)
	}
	req, reclaim, reply := order.GetRequest(), order.GetRequest().GetReclaim(), &pb.OwnerReply{}
	if reclaim.GetCommand() != "" {
		return nil, fleet.Refuse(fleet.Invalid,
			"a reclaim lasts for a command only on the member's own machine; run this there, or use --for")
	}
	if reclaim != nil && order.GetLasts() != nil {
		reclaim.Until = timestamppb.New(srv.now().Add(order.GetLasts().AsDuration()))
	}
	if !order.GetWaiting() {
		warning, err := srv.obey(ctx, req, 0)
		if err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "%v", err)
		}
		reply.Warning = cmp.Or(srv.saveOrWarn(), warning)
	}
	if waits(req) {
		way, err := srv.inTheWay(req)
		if err != nil {
			return nil, fleet.Refuse(fleet.Conflict, "%v", err)
		}
		reply.InTheWay = summary(way)
	}
	reply.Loan = srv.loan(req, srv.cfg.Present)
	reply.Loan.AgentRunning = true
	if over := len(reply.Loan.GetGuests()) - maxRemoteStays; over > 0 {
		reply.Loan.Guests = slices.Delete(reply.Loan.Guests, 0, over)
		reply.Warning = fmt.Sprintf("these are its last %d rows; `sublet guests` on its own machine has all", maxRemoteStays)
	}
	return reply, nil
}
