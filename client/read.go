package client

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Status sums up the fleet.
func (c *Client) Status(ctx context.Context) (*pb.Status, error) {
	return call(ctx, c, bus.Status, &emptypb.Empty{}, &pb.Status{})
}

// Sched returns the rebalancer's current notes.
func (c *Client) Sched(ctx context.Context) (*pb.SchedView, error) {
	return call(ctx, c, bus.Sched, &emptypb.Empty{}, &pb.SchedView{})
}

// Settings lists every setting.
func (c *Client) Settings(ctx context.Context) ([]*pb.SettingView, error) {
	list, err := call(ctx, c, bus.Settings, &emptypb.Empty{}, &pb.SettingList{})
	return list.GetSettings(), err
}

// Show describes NAME or NAME/INDEX.
func (c *Client) Show(ctx context.Context, name string) (*pb.WorkDetail, error) {
	return call(ctx, c, bus.Show, &pb.NameRequest{Keyspace: c.keyspace, Name: name}, &pb.WorkDetail{})
}

// Why says why NAME or NAME/INDEX is where it is or waits, and what would change that.
func (c *Client) Why(ctx context.Context, name string) (*pb.Explanation, error) {
	return call(ctx, c, bus.Why, &pb.NameRequest{Keyspace: c.keyspace, Name: name}, &pb.Explanation{})
}

type page interface {
	proto.Message
	GetNext() string
}

// eachPage reads a list to its end. after is the field of req that says where a page begins.
func eachPage[P page](
	ctx context.Context, c *Client, verb string, req proto.Message, after *string, each func(P) error,
) error {
	for {
		var none P
		page, _ := none.ProtoReflect().New().Interface().(P)
		_, err := call(ctx, c, verb, req, page)
		if err == nil {
			err = each(page)
		}
		if *after = page.GetNext(); err != nil || *after == "" {
			return err
		}
	}
}

// list returns the rows of every page.
func list[P page, Row any](
	ctx context.Context, c *Client, verb string, req *pb.ListRequest, rows func(P) []Row,
) (all []Row, err error) {
	if err := eachPage(ctx, c, verb, req, &req.After, func(page P) error {
		all = append(all, rows(page)...)
		return nil
	}); err != nil {
		return nil, err
	}
	return all, nil
}

// MemberOptions asks for less than all of every member, which in a large fleet is megabytes.
type MemberOptions struct {
	// Brief leaves out loads and sizes.
	Brief bool
	// Names keeps only those members, unless it is empty.
	Names []string
}

// Members lists the members, by name.
func (c *Client) Members(ctx context.Context, opts MemberOptions) ([]*pb.MemberView, error) {
	return list(ctx, c, bus.Members, &pb.ListRequest{Brief: opts.Brief, Names: opts.Names}, (*pb.MemberPage).GetMembers)
}

// WorkOptions says which work to list.
type WorkOptions struct {
	// All includes tasks that have ended, and every keyspace that the user may see.
	All bool
	// Unended leaves the ended tasks out of All.
	Unended bool
}

// Work lists work, by name.
func (c *Client) Work(ctx context.Context, opts WorkOptions) ([]*pb.WorkView, error) {
	return list(ctx, c, bus.Work, &pb.ListRequest{Keyspace: c.keyspace, All: opts.All, Unended: opts.Unended},
		(*pb.WorkPage).GetWork)
}

// Moves lists the moves under way and those still in history, oldest first.
func (c *Client) Moves(ctx context.Context) ([]*pb.Move, error) {
	moves, err := list(ctx, c, bus.Moves, &pb.ListRequest{}, (*pb.MovePage).GetMoves)
	if err == nil {
		moves = append(moves, c.earlierMoves(ctx, moves)...)
	}
	byID := map[string]*pb.Move{}
	for _, move := range moves {
		if byID[move.GetId()].GetEndedAt() == nil {
			byID[move.GetId()] = move
		}
	}
	return slices.SortedFunc(maps.Values(byID), fleet.CompareMoves), err
}

// FindMove returns one move. Its id may be given without the leading mv.
func (c *Client) FindMove(ctx context.Context, id string) (*pb.Move, error) {
	if id != "" && strings.Trim(id, "0123456789") == "" {
		id = "mv" + id
	}
	return call(ctx, c, bus.OneMove, &pb.NameRequest{Name: id}, &pb.Move{})
}

// lastSpanWithin is how long an ended move's last span may take to follow its verdict.
const lastSpanWithin = 2 * time.Second

// Trace returns a move's spans. The trace of a move under way has only those that have ended.
func (c *Client) Trace(ctx context.Context, move *pb.Move) (*pb.Trace, error) {
	for deadline := time.Now().Add(lastSpanWithin); ; {
		trace, err := call(ctx, c, bus.Trace, &pb.TraceRequest{TraceId: move.GetTraceId(), Move: move.GetId()}, &pb.Trace{})
		whole := slices.ContainsFunc(trace.GetSpans(), func(span *pb.Span) bool { return span.GetParentId() == "" })
		if err != nil || whole || move.GetEndedAt() == nil || time.Now().After(deadline) || !bus.Pause(ctx, pollEvery/4) {
			return trace, err
		}
	}
}

// Pools lists the pools of every keyspace that the user may see.
func (c *Client) Pools(ctx context.Context) ([]*pb.PoolView, error) {
	return list(ctx, c, bus.Pools, &pb.ListRequest{}, (*pb.PoolPage).GetPools)
}

// Usage returns the fair-share tree with everyone's decayed usage, and what each person has lent and borrowed.
func (c *Client) Usage(ctx context.Context) (*pb.UsageReport, error) {
	req, report := &pb.ListRequest{}, &pb.UsageReport{}
	err := eachPage(ctx, c, bus.Usage, req, &req.After, func(page *pb.UsagePage) error {
		proto.Merge(report, page.GetReport())
		return nil
	})
	if err != nil {
		return nil, err
	}
	return report, nil
}
