package client

import (
	"context"
	"math"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// EventOptions says which events to read.
type EventOptions struct {
	// After is the number of the last event already seen.
	After uint64
	// Follow waits for new events until the context ends.
	Follow bool
}

// Events calls each for every event that the user may see, in order. An error from each ends it.
func (c *Client) Events(ctx context.Context, opts EventOptions, each func(*pb.Event) error) error {
	req, last := &pb.EventsRequest{After: opts.After}, uint64(math.MaxUint64)
	// Otherwise it would not end for as long as anyone else makes events.
	if !opts.Follow {
		status, err := c.Status(ctx)
		if err != nil {
			return err
		}
		last = status.GetEvents()
	}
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
		return req.GetAfter() > before && req.GetAfter() < last, err
	})
}

// EventPage is Events for a caller that keeps its own pace.
// The next page follows this one's Through, and there is none yet if that equals after.
func (c *Client) EventPage(ctx context.Context, after uint64) (*pb.EventPage, error) {
	return call(ctx, c, bus.Events, &pb.EventsRequest{After: after}, &pb.EventPage{})
}
