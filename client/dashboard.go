package client

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// SignInLink returns a link that signs one browser in to the dashboard as this user.
func (c *Client) SignInLink(ctx context.Context, readOnly bool) (*pb.SignInLink, error) {
	return call(ctx, c, bus.SignIn, &pb.SignInRequest{ReadOnly: readOnly}, &pb.SignInLink{})
}

// WhoAmI is refused with Forbidden to anyone who is not, or is no longer, a user.
func (c *Client) WhoAmI(ctx context.Context) (*pb.Caller, error) {
	return call(ctx, c, bus.WhoAmI, &emptypb.Empty{}, &pb.Caller{})
}

// ConnectFor is for the dashboard, and works only in the fleet's own home. Its client asks in a user's name, with the few verbs that the bus allows it.
func ConnectFor(dir, user string) (*Client, error) {
	h, err := home.At(dir)
	if err != nil {
		return nil, err
	}
	id, err := auth.Issue(h, fleet.Dashboard)
	if err != nil {
		return nil, err
	}
	c := &Client{home: h, id: id, caller: user, keyspace: user, refused: new(atomic.Bool)}
	if c.conn, err = bus.Connect(id, nats.CustomInboxPrefix(bus.DashboardInbox(user)), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})); err != nil {
		return nil, fmt.Errorf("%w from the bus: %w", ErrUnavailable, err)
	}
	return c, nil
}

// LogPages is Logs for a caller that keeps its own pace. Each call of next passes one page to each, and reports whether that held anything.
func (c *Client) LogPages(work *pb.WorkDetail, index *uint32, each func(*pb.LogPiece) error) (next func(context.Context) (more bool, err error)) {
	logs := c.In(work.GetKeyspace()).newLogReader(work.GetName(), work.GetProgram().GetSerial(), index, each)
	return func(ctx context.Context) (bool, error) { return logs.next(ctx, false) }
}

// EventPage is Events for such a caller. The next page follows this one's Through, and there is none yet if that equals after.
func (c *Client) EventPage(ctx context.Context, after uint64) (*pb.EventPage, error) {
	return call(ctx, c, bus.Events, &pb.EventsRequest{After: after}, &pb.EventPage{})
}
