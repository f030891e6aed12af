package leader

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/usage"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The event stream is the history of moves: a move's last event holds its whole record.
// These handlers read it outside the loop, so a long history holds up no decision.

const (
	eventsPerPage = 500
	bytesPerPage  = 400 << 10
	// recentEvents is how far back the search for a move looks first.
	recentEvents = 2000
)

// readEvents returns a page of events, and the sequence of its last.
func (t *term) readEvents(ctx context.Context, kind string, after uint64) ([]*pb.Event, uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	msgs, err := bus.Read(ctx, t.store.js, bus.Page{
		Stream: bus.EventsStream, Subject: bus.Event(kind), After: after, Messages: eventsPerPage, MaxBytes: bytesPerPage,
	})
	if bus.Transient(err) {
		return nil, 0, bus.ErrNoAnswer
	}
	events := make([]*pb.Event, len(msgs))
	for i, msg := range msgs {
		events[i], after = &pb.Event{}, msg.Sequence
		if err := bus.Decode(msg.Data, events[i]); err != nil {
			return nil, 0, fmt.Errorf("message %d of %s: %w", msg.Sequence, bus.EventsStream, err)
		}
	}
	return events, after, err
}

func (t *term) events(ctx context.Context, caller string, req *pb.EventsRequest) (*pb.EventPage, error) {
	rights, err := t.rights(ctx, caller)
	if err != nil {
		return nil, err
	}
	// Taken first, so that an event published meanwhile is in one or the other.
	waiting := t.outbox.waiting()
	events, _, err := t.readEvents(ctx, ">", t.outbox.sequenceOf(req.GetAfter()))
	// A server that is behind may have answered, and what it lacks must not be skipped.
	if len(events) == 0 && len(waiting) > 0 &&
		(waiting[0].GetNumber() <= req.GetAfter()+1 || t.nc.ConnectedClusterName() == "") {
		events = slices.DeleteFunc(slices.Clone(waiting), func(e *pb.Event) bool { return e.GetNumber() <= req.GetAfter() })
	}
	page := &pb.EventPage{Through: req.GetAfter()}
	for _, e := range events[:min(len(events), eventsPerPage)] {
		if page.Through = e.GetNumber(); e.GetKind() != usage.ChargeEvent &&
			(e.GetKeyspace() == "" || rights.Reach(e.GetKeyspace())) {
			page.Events = append(page.Events, e)
		}
	}
	return page, err
}

// present is what the loop knows of the moves that a caller may see.
type present struct {
	rights      fleet.Rights
	unpublished []*pb.Move
	events      uint64
}

func (t *term) present(ctx context.Context, caller string) (present, error) {
	return forUsers(t, func(s *control.State, rights fleet.Rights, _ *none) present {
		moves := slices.DeleteFunc(s.Views.UnpublishedMoves(),
			func(m *pb.Move) bool { return !rights.Reach(m.GetKeyspace()) })
		return present{rights, moves, s.Document().Head.GetEvents()}
	})(ctx, caller, nil)
}

// moves lists ended moves page by page, and on the last page those under way. A move may appear twice.
func (t *term) moves(ctx context.Context, caller string, req *pb.ListRequest) (*pb.MovePage, error) {
	after, err := strconv.ParseUint("0"+req.GetAfter(), 10, 64)
	if err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "after must be the next of an earlier page")
	}
	now, err := t.present(ctx, caller)
	if err != nil {
		return nil, err
	}
	events, after, err := t.readEvents(ctx, "move.*", after)
	if len(events) == 0 {
		return &pb.MovePage{Moves: now.unpublished}, err
	}
	page := &pb.MovePage{Next: strconv.FormatUint(after, 10)}
	for _, e := range events {
		if e.GetMove().GetEndedAt() != nil && now.rights.Reach(e.GetKeyspace()) {
			page.Moves = append(page.Moves, e.GetMove())
		}
	}
	return page, nil
}

func (t *term) oneMove(ctx context.Context, caller string, req *pb.NameRequest) (*pb.Move, error) {
	now, err := t.present(ctx, caller)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(now.unpublished, func(m *pb.Move) bool { return m.GetId() == req.GetName() }); i >= 0 {
		return now.unpublished[i], nil
	}
	for _, after := range slices.Compact([]uint64{t.outbox.sequenceOf(max(now.events, recentEvents) - recentEvents), 0}) {
		if move, err := t.searchMoves(ctx, req.GetName(), after); move != nil &&
			now.rights.Reach(move.GetKeyspace()) || err != nil {
			return move, err
		}
	}
	return nil, fleet.Refuse(fleet.NotFound, "no move %.40q; `sublet moves` lists them", req.GetName())
}

func (t *term) searchMoves(ctx context.Context, id string, after uint64) (*pb.Move, error) {
	for {
		events, last, err := t.readEvents(ctx, "move.*", after)
		if len(events) == 0 {
			return nil, err
		}
		for _, e := range events {
			if move := e.GetMove(); move.GetId() == id && move.GetEndedAt() != nil {
				return move, nil
			}
		}
		after = last
	}
}
