package client

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// follow reads pages until one is empty or, to keep following, until ctx ends.
// Once something has answered, a follower waits out any outage.
func follow(ctx context.Context, keepOn bool, next func() (more bool, err error)) error {
	for answered := false; ; {
		more, err := next()
		switch {
		case err == nil:
			answered = true
		case !keepOn || !answered || !errors.Is(err, ErrUnavailable):
			return err
		}
		switch {
		case more:
		case !keepOn:
			return nil
		case !bus.Pause(ctx, pollEvery):
			return ctx.Err()
		}
	}
}

// EventOptions says which events to read.
type EventOptions struct {
	// After is the number of the last event already seen.
	After uint64
	// Follow waits for new events until the context ends.
	Follow bool
}

// Events calls each for every event that the user may see, in order. An error from each ends it.
func (c *Client) Events(ctx context.Context, opts EventOptions, each func(*pb.Event) error) error {
	req := &pb.EventsRequest{After: opts.After}
	return follow(ctx, opts.Follow, func() (bool, error) {
		page, err := call(ctx, c, bus.Events, req, &pb.EventPage{})
		before := req.GetAfter()
		for _, event := range page.GetEvents() {
			if event.GetNumber() <= req.GetAfter() {
				continue
			}
			if err := each(event); err != nil {
				return false, err
			}
			req.After = event.GetNumber()
		}
		req.After = max(req.GetAfter(), page.GetThrough())
		return req.GetAfter() > before, err
	})
}

// LogOptions says which output to read.
type LogOptions struct {
	// Follow waits for new output, across restarts and moves, until the context ends.
	Follow bool
}

// Logs calls each for every piece of the output of NAME or NAME/INDEX, in order and once.
// Where output was dropped, a piece of the notice stream says how much. An error from each ends it.
func (c *Client) Logs(ctx context.Context, name string, opts LogOptions, each func(*pb.LogPiece) error) error {
	bare, index, err := fleet.ParseReplica(name)
	if err != nil {
		return fleet.Refuse(fleet.Invalid, "%v", err)
	}
	work, err := c.Show(ctx, name)
	if err != nil {
		return err
	}
	req := &pb.LogsRequest{Keyspace: c.keyspace, Name: bare, Serial: work.GetProgram().GetSerial(), Index: index}
	offsets := map[string]uint64{}
	return follow(ctx, opts.Follow, func() (bool, error) {
		page, err := call(ctx, c, bus.Logs, req, &pb.LogPage{})
		if err != nil {
			return false, err
		}
		for _, piece := range page.GetPieces() {
			if err := deliver(piece, offsets, each); err != nil {
				return false, err
			}
		}
		req.After = page.GetNext()
		return len(page.GetPieces()) > 0, nil
	})
}

func deliver(piece *pb.LogPiece, offsets map[string]uint64, each func(*pb.LogPiece) error) error {
	expected, end := offsets[piece.GetRun()], piece.GetOffset()+uint64(len(piece.GetData()))
	if end <= expected {
		return nil
	}
	offsets[piece.GetRun()] = end
	if piece.GetOffset() > expected {
		notice := proto.CloneOf(piece)
		notice.Stream, notice.Offset = pb.LogStream_LOG_STREAM_NOTICE, expected
		notice.Data = fmt.Appendf(nil, "[sublet: %s of output was dropped here]\n", units.Size(piece.GetOffset()-expected))
		if err := each(notice); err != nil {
			return err
		}
	} else {
		piece.Data, piece.Offset = piece.GetData()[expected-piece.GetOffset():], expected
	}
	return each(piece)
}
