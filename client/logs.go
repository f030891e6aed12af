package client

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// LogOptions says which output to read.
type LogOptions struct {
	// Follow waits for new output, across restarts and moves, until the context or the task ends.
	Follow bool
}

// Logs calls each for every piece of the output of NAME, NAME/INDEX or NAME/3-7, in order and once.
// Where output was dropped, a piece of the notice stream says how much. An error from each ends it.
func (c *Client) Logs(ctx context.Context, name string, opts LogOptions, each func(*pb.LogPiece) error) error {
	bare, indexes, err := fleet.ParseSelection(name)
	if err != nil {
		return err
	}
	var index *uint32
	switch all := each; {
	case indexes.Len() == 1:
		index, name = &indexes[0], fmt.Sprint(bare, "/", indexes[0])
	case indexes != nil:
		name, each = bare, func(p *pb.LogPiece) error {
			if !indexes.Has(p.GetIndex()) {
				return nil
			}
			return all(p)
		}
	}
	work, err := c.Show(ctx, name)
	if err != nil {
		return err
	}
	if has := fleet.Indexes(work.GetTask().GetSubtasks()); work.GetTask().GetSteps() == 1 && has != nil &&
		indexes != nil && len(indexes.Within(has)) == 0 {
		return fleet.Refuse(fleet.NotFound, "%s has no subtask in %s; it has %s", bare, indexes, has)
	}
	if work.GetTask() != nil && opts.Follow {
		_, err := c.Watch(ctx, bare, WatchOptions{Output: each, index: index})
		return err
	}
	logs := c.newLogReader(bare, work.GetProgram().GetSerial(), index, each)
	return follow(ctx, opts.Follow, func() (bool, error) { return logs.next(ctx, !opts.Follow) })
}

// What follows a gap is held back for a while, since a member sends again what the bus has lost.
const (
	holdFor      = 5 * time.Second
	maxHeldBytes = 8 << 20
)

type logReader struct {
	client *Client
	req    *pb.LogsRequest
	each   func(*pb.LogPiece) error
	// offsets is how much of each run has been passed on.
	offsets   map[string]uint64
	held      map[string][]*pb.LogPiece
	heldBytes int
	heldAt    time.Time
}

func (c *Client) newLogReader(name string, serial uint64, index *uint32, each func(*pb.LogPiece) error) *logReader {
	return &logReader{
		client: c, req: &pb.LogsRequest{Keyspace: c.keyspace, Name: name, Serial: serial, Index: index}, each: each,
		offsets: map[string]uint64{}, held: map[string][]*pb.LogPiece{},
	}
}

// next passes on one page, and reports whether it held anything. With last set, an empty page is the end.
func (r *logReader) next(ctx context.Context, last bool) (more bool, err error) {
	page, err := call(ctx, r.client, bus.Logs, r.req, &pb.LogPage{})
	if err != nil {
		return false, err
	}
	for _, piece := range page.GetPieces() {
		if err := r.take(piece); err != nil {
			return false, err
		}
	}
	r.req.After, more = page.GetNext(), len(page.GetPieces()) > 0
	if last && !more || r.heldBytes > maxHeldBytes || time.Since(r.heldAt) > holdFor {
		err = r.release(func(*pb.LogPiece) bool { return true })
	}
	return more, err
}

func (r *logReader) take(piece *pb.LogPiece) error {
	run := piece.GetRun()
	// A later run of the same index shows that no more of the earlier one is coming.
	if err := r.release(func(o *pb.LogPiece) bool {
		return o.GetRun() != run && o.GetIndex() == piece.GetIndex()
	}); err != nil {
		return err
	}
	if piece.GetOffset() <= r.offsets[run] {
		return r.deliver(piece)
	}
	if len(r.held) == 0 {
		r.heldAt = time.Now()
	}
	r.held[run], r.heldBytes = append(r.held[run], piece), r.heldBytes+len(piece.GetData())
	return nil
}

// release gives up on the gaps of the runs whose first held piece passes.
func (r *logReader) release(which func(*pb.LogPiece) bool) error {
	for _, run := range slices.Sorted(maps.Keys(r.held)) {
		pieces := r.held[run]
		if !which(pieces[0]) {
			continue
		}
		delete(r.held, run)
		for _, piece := range pieces {
			r.heldBytes -= len(piece.GetData())
			if err := r.deliver(piece); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *logReader) deliver(piece *pb.LogPiece) error {
	expected, end := r.offsets[piece.GetRun()], piece.GetOffset()+uint64(len(piece.GetData()))
	if end <= expected {
		return nil
	}
	r.offsets[piece.GetRun()] = end
	if piece.GetOffset() > expected {
		notice := proto.CloneOf(piece)
		notice.Stream, notice.Offset = pb.LogStream_LOG_STREAM_NOTICE, expected
		notice.Data = fmt.Appendf(nil, "[sublet: %s of output was dropped here]\n", units.Size(piece.GetOffset()-expected))
		if err := r.each(notice); err != nil {
			return err
		}
	} else {
		piece.Data, piece.Offset = piece.GetData()[expected-piece.GetOffset():], expected
	}
	return r.each(piece)
}

// LogPages is Logs for a caller that keeps its own pace. Each call of next passes one page to each,
// and reports whether that held anything.
func (c *Client) LogPages(
	work *pb.WorkDetail, index *uint32, each func(*pb.LogPiece) error,
) (next func(context.Context) (more bool, err error)) {
	logs := c.In(work.GetKeyspace()).newLogReader(work.GetName(), work.GetProgram().GetSerial(), index, each)
	return func(ctx context.Context) (bool, error) { return logs.next(ctx, false) }
}
