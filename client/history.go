package client

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// collectorWithin is how long the collector may hold up an answer that is of use without it.
const collectorWithin = time.Second

// askCollectorOnce asks the collector once.
func (c *Client) askCollectorOnce(ctx context.Context, verb string, req, reply proto.Message) error {
	asking, cancel := context.WithTimeout(ctx, collectorWithin)
	defer cancel()
	if err := bus.Request(asking, c.conn, bus.API(c.caller, verb), req, reply); err != nil {
		return c.explain(ctx, fleet.Metrics, err)
	}
	return nil
}

// Gained returns the whole fleet's use since its history began. It does not wait for a collector that is away.
func (c *Client) Gained(ctx context.Context) (*pb.Gained, error) {
	gained := &pb.Gained{}
	if err := c.askCollectorOnce(ctx, bus.Gained, &emptypb.Empty{}, gained); err != nil {
		return nil, err
	}
	return gained, nil
}

// Use calls each with members' past use, in order of time and then of member.
func (c *Client) Use(ctx context.Context, req *pb.UseRequest, each func(*pb.MemberUse) error) error {
	req = proto.CloneOf(cmp.Or(req, &pb.UseRequest{}))
	return eachPage(ctx, c, bus.Use, req, &req.After, func(page *pb.UsePage) error { return visit(page.GetRows(), each) })
}

// FinishedTasks calls each with the tasks of the user's keyspaces that have ended since some time, deleted ones too,
// in order of ending.
func (c *Client) FinishedTasks(ctx context.Context, since time.Time, each func(*pb.FinishedTask) error) error {
	req := &pb.FinishedRequest{Since: timestamppb.New(since)}
	return eachPage(ctx, c, bus.Finished, req, &req.After, func(page *pb.FinishedPage) error {
		return visit(page.GetTasks(), each)
	})
}

// FinishedMoves does the same for moves.
func (c *Client) FinishedMoves(ctx context.Context, since time.Time, each func(*pb.Move) error) error {
	req := &pb.FinishedRequest{Moves: true, Since: timestamppb.New(since)}
	return eachPage(ctx, c, bus.Finished, req, &req.After, func(page *pb.FinishedPage) error {
		return visit(page.GetMoves(), each)
	})
}

// earlierMoves returns those that the collector has kept from before the leader's list begins, as far as it answers.
func (c *Client) earlierMoves(ctx context.Context, listed []*pb.Move) (moves []*pb.Move) {
	req := &pb.FinishedRequest{Moves: true}
	if len(listed) > 0 {
		req.Until = listed[0].GetEndedAt()
	}
	for {
		page := &pb.FinishedPage{}
		if c.askCollectorOnce(ctx, bus.Finished, req, page) != nil {
			return moves
		}
		if moves, req.After = append(moves, page.GetMoves()...), page.GetNext(); req.GetAfter() == "" {
			return moves
		}
	}
}

func visit[Row any](rows []Row, each func(Row) error) error {
	for _, row := range rows {
		if err := each(row); err != nil {
			return err
		}
	}
	return nil
}
