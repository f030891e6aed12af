package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const obeysWithin = 10 * time.Second

// Order gives an owner's order to a member's agent, which takes it only from the user named as its owner.
// For a reclaim it calls waiting with what is in the way until nothing is, or with nil returns at once.
func (c *Client) Order(
	ctx context.Context, member string, req *pb.OwnerRequest, waiting func([]string),
) (*pb.OwnerReply, error) {
	if err := fleet.CheckName(member); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	order, warning := &pb.RemoteOrder{Request: req}, ""
	if until := req.GetReclaim().GetUntil(); until != nil {
		order.Lasts = durationpb.New(time.Until(until.AsTime()))
	}
	for ; ; order.Waiting = true {
		reply, err := c.order(ctx, member, order)
		if err != nil {
			return nil, err
		}
		if !order.GetWaiting() {
			warning = reply.GetWarning()
		}
		if reply.Warning = warning; waiting == nil || len(reply.GetInTheWay()) == 0 {
			return reply, nil
		}
		if waiting(reply.GetInTheWay()); !bus.Pause(ctx, pollEvery) {
			return nil, ctx.Err()
		}
	}
}

// order asks only once, since a lend that came late could end a later reclaim.
func (c *Client) order(ctx context.Context, member string, order *pb.RemoteOrder) (*pb.OwnerReply, error) {
	data, err := bus.Encode(order)
	if err != nil {
		return nil, err
	}
	sub, err := c.conn.SubscribeSync(bus.OwnerInbox(c.caller, member) + "." + newKey())
	if err != nil {
		return nil, err
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only on a closed connection.
	asking, giveUp := context.WithTimeout(ctx, obeysWithin)
	defer giveUp()
	var msg *nats.Msg
	if err = c.conn.PublishRequest(bus.Owner(c.caller, member), sub.Subject, data); err == nil {
		msg, err = sub.NextMsgWithContext(asking)
	}
	switch {
	case errors.Is(err, nats.ErrNoResponders):
		return nil, c.noAgent(ctx, member)
	case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil && c.conn.IsConnected() && !c.refused.Load():
		return nil, fmt.Errorf("%w from its agent, so the order may or may not hold; try again, or give it on that machine",
			ErrUnavailable)
	case err != nil:
		return nil, c.explain(ctx, "agent", err)
	}
	reply := &pb.OwnerReply{}
	if err := bus.ProblemIn(msg); err != nil {
		return nil, err
	}
	return reply, bus.Decode(msg.Data, reply)
}

func (c *Client) noAgent(ctx context.Context, member string) error {
	members, err := c.Members(ctx, MemberOptions{Brief: true})
	var names []string
	for _, m := range members {
		names = append(names, m.GetName())
	}
	if err == nil && !slices.Contains(names, member) {
		return fleet.Refuse(fleet.NotFound, "the fleet has no such member; %s", suggest.Hint(member, "members", names))
	}
	return fleet.Refuse(fleet.TryLater, "its agent is away; give the order on that machine, where it needs no agent")
}
