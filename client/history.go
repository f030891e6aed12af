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

// glanceFor is how long the collector may hold up an answer that is of use without it.
const glanceFor = time.Second

// glance asks the collector once.
func (c *Client) glance(ctx context.Context, verb string, req, reply proto.Message) error {
	asking, cancel := context.WithTimeout(ctx, glanceFor)
	defer cancel()
	if err := bus.Request(asking, c.conn, bus.API(c.caller, verb), req, reply); err != nil {
		return c.explain(ctx, fleet.Metrics, err)
	}
	return nil
}

// Gained returns the whole fleet's use since its history began. It does not wait for a collector that is away.
func (c *Client) Gained(ctx context.Context) (*pb.Gained, error) {
	gained := &pb.Gained{}
	if err := c.glance(ctx, bus.Gained, &emptypb.Empty{}, gained); err != nil {
		return nil, err
	}
	return gained, nil
}

// Use calls each with members' past use, in order of time and then of member.
func (c *Client) Use(ctx context.Context, req *pb.UseRequest, each func(*pb.MemberUse) error) error {
	for req = proto.CloneOf(cmp.Or(req, &pb.UseRequest{})); ; {
		page, err := call(ctx, c, bus.Use, req, &pb.UsePage{})
		if err == nil {
			err = visit(page.GetRows(), each)
		}
		if req.After = page.GetNext(); err != nil || req.GetAfter() == "" {
			return err
		}
	}
}

// FinishedTasks calls each with the tasks of the user's keyspaces that have ended since some time, deleted ones too, in order of ending.
func (c *Client) FinishedTasks(ctx context.Context, since time.Time, each func(*pb.FinishedTask) error) error {
	return c.finished(ctx, &pb.FinishedRequest{Since: timestamppb.New(since)}, func(page *pb.FinishedPage) error { return visit(page.GetTasks(), each) })
}

// FinishedMoves does the same for moves.
func (c *Client) FinishedMoves(ctx context.Context, since time.Time, each func(*pb.Move) error) error {
	return c.finished(ctx, &pb.FinishedRequest{Moves: true, Since: timestamppb.New(since)}, func(page *pb.FinishedPage) error { return visit(page.GetMoves(), each) })
}

func (c *Client) finished(ctx context.Context, req *pb.FinishedRequest, each func(*pb.FinishedPage) error) error {
	for {
		page, err := call(ctx, c, bus.Finished, req, &pb.FinishedPage{})
		if err == nil {
			err = each(page)
		}
		if req.After = page.GetNext(); err != nil || req.GetAfter() == "" {
			return err
		}
	}
}

// earlierMoves returns those that the collector has kept from before the leader's list begins, as far as it answers.
func (c *Client) earlierMoves(ctx context.Context, listed []*pb.Move) (moves []*pb.Move) {
	req := &pb.FinishedRequest{Moves: true}
	if len(listed) > 0 {
		req.Until = listed[0].GetEndedAt()
	}
	for {
		page := &pb.FinishedPage{}
		if c.glance(ctx, bus.Finished, req, page) != nil {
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
