package history

import (
	"context"
	"math"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// pieceBytes is also where a page ends. Two pieces must fit in a message as JSON, in which a byte can become six.
	pieceBytes      = 48 << 10
	maxWaitingBytes = 1 << 20
	// piecesPerPage bounds the work of a page on which the caller may see nothing.
	piecesPerPage = 500
)

// pending is finished work that waits for the next write.
type pending struct {
	pieces []*pendingPiece
	bytes  int
}

type pendingPiece struct {
	entry
	*pb.HistoryPiece
}

func (s *state) waiting() int { return s.pending[tasksPart].bytes + s.pending[movesPart].bytes }

func (s *state) keep(part string, one *pb.HistoryPiece, ended *timestamppb.Timestamp) {
	waiting, size, at := s.pending[part], proto.Size(one), ended.GetSeconds()
	if len(waiting.pieces) == 0 || waiting.pieces[len(waiting.pieces)-1].bytes >= pieceBytes {
		waiting.pieces = append(waiting.pieces, &pendingPiece{entry{label: label{from: at, to: at}}, &pb.HistoryPiece{}})
	}
	tick(&s.head.Kept, part)
	p := waiting.pieces[len(waiting.pieces)-1]
	p.Tasks, p.Moves = append(p.Tasks, one.GetTasks()...), append(p.Moves, one.GetMoves()...)
	p.from, p.to, p.through, p.bytes = min(p.from, at), max(p.to, at), s.head.GetKept()[part], p.bytes+int64(size)
	waiting.bytes += size
}

// window is the time that a request asks about. Both ends are in it.
type window struct{ since, until time.Time }

func windowOf(since, until *timestamppb.Timestamp) window {
	if until == nil {
		return window{since.AsTime(), time.Unix(math.MaxInt32<<8, 0)}
	}
	return window{since.AsTime(), until.AsTime()}
}

func (w window) holds(t *timestamppb.Timestamp) bool {
	return !t.AsTime().Before(w.since) && !t.AsTime().After(w.until)
}

var errBadCursor = fleet.Refuse(fleet.Invalid, "after must be the next of an earlier page")

// finishedPage is a page being filled. Tasks and moves are numbered as they are kept,
// so a page's end holds wherever they are by then.
type finishedPage struct {
	*pb.FinishedPage
	window
	reach         *pb.Reach
	after         uint64
	bytes, pieces int
}

func (p *finishedPage) wants(e entry) bool {
	return e.through > p.after && e.to >= p.since.Unix() && e.from <= p.until.Unix()
}

func (p *finishedPage) add(e entry, piece *pb.HistoryPiece) (more bool) {
	p.Tasks = append(p.Tasks, shown(p, e, piece.GetTasks())...)
	p.Moves = append(p.Moves, shown(p, e, piece.GetMoves())...)
	if p.pieces++; p.bytes >= pieceBytes || p.pieces >= piecesPerPage {
		p.Next = strconv.FormatUint(e.through, 10)
	}
	return p.GetNext() == ""
}

type work interface {
	proto.Message
	GetKeyspace() string
	GetEndedAt() *timestamppb.Timestamp
}

func shown[W work](p *finishedPage, e entry, all []W) (some []W) {
	for i, w := range all {
		number := e.through - uint64(len(all)-1-i)
		if number > p.after && p.holds(w.GetEndedAt()) &&
			(p.reach.GetAll() || slices.Contains(p.reach.GetKeyspaces(), w.GetKeyspace())) {
			some, p.bytes = append(some, w), p.bytes+proto.Size(w)
		}
	}
	return some
}

// Finished returns a page of the tasks or moves that are within someone's reach.
func (b *Book) Finished(ctx context.Context, reach *pb.Reach, req *pb.FinishedRequest) (*pb.FinishedPage, error) {
	after, err := strconv.ParseUint("0"+req.GetAfter(), 10, 64)
	if err != nil {
		return nil, errBadCursor
	}
	part := tasksPart
	if req.GetMoves() {
		part = movesPart
	}
	page := &finishedPage{
		FinishedPage: &pb.FinishedPage{}, window: windowOf(req.GetSince(), req.GetUntil()), reach: reach, after: after,
	}
	var stored []entry
	var waiting []pendingPiece
	if err := b.look(ctx, after == 0, func(s *state) {
		for _, e := range s.index[part] {
			if page.wants(e) {
				stored = append(stored, e)
			}
		}
		// A piece that waits is only ever appended to.
		for _, p := range s.pending[part].pieces {
			waiting = append(waiting, pendingPiece{p.entry, &pb.HistoryPiece{Tasks: p.GetTasks(), Moves: p.GetMoves()}})
		}
	}); err != nil {
		return nil, err
	}
	err = fetch(ctx, b.js, part, stored, page.add)
	for _, p := range waiting {
		if page.GetNext() == "" && page.wants(p.entry) {
			page.add(p.entry, p.HistoryPiece)
		}
	}
	return page.FinishedPage, err
}
