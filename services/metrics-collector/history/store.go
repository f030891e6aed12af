package history

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The parts of the stream besides the tiers.
const (
	headPart, openPart   = "head", "open"
	tasksPart, movesPart = "tasks", "moves"
)

const (
	// labelHeader lets the index be made from headers alone.
	labelHeader = "Sublet-Piece"
	// messageOverhead is about what the stream counts for a piece's subject and headers.
	messageOverhead = 300
)

// label says what a piece holds.
type label struct {
	// from and to are a period's start, or the earliest and latest ends of some work, in Unix seconds.
	from, to int64
	// first and last are members.
	first, last string
	// through is the number of its last task or move.
	through uint64
}

func (l label) String() string {
	return fmt.Sprintf("%d,%d,%d,%s,%s", l.from, l.to, l.through, l.first, l.last)
}

func parseLabel(text string) (l label) {
	if fields := strings.Split(text, ","); len(fields) == 5 {
		// A piece whose label is damaged counts as ancient, and goes first.
		l.from, _ = strconv.ParseInt(fields[0], 10, 64)
		l.to, _ = strconv.ParseInt(fields[1], 10, 64)
		l.through, _ = strconv.ParseUint(fields[2], 10, 64)
		l.first, l.last = fields[3], fields[4]
	}
	return l
}

// entry is a stored piece.
type entry struct {
	label
	sequence uint64
	bytes    int64
}

// store is the stream HISTORY, and an index of it.
type store struct {
	js jetstream.JetStream
	// last is the sequence of the stream's last message.
	last uint64
	// index has each part's pieces in the stream's order.
	index map[string][]entry
}

func openStore(ctx context.Context, js jetstream.JetStream) (store, error) {
	s := store{js: js, index: map[string][]entry{}}
	info, err := bus.StreamInfo(ctx, js, bus.HistoryStream, storeWithin)
	if err != nil {
		return s, err
	}
	if s.last = info.State.LastSeq; info.State.Msgs == 0 {
		return s, nil
	}
	consumer, err := js.OrderedConsumer(ctx, bus.HistoryStream,
		jetstream.OrderedConsumerConfig{HeadersOnly: true, InactiveThreshold: storeWithin})
	if err != nil {
		return s, err
	}
	msgs, err := consumer.Messages()
	if err != nil {
		return s, err
	}
	defer msgs.Stop()
	defer context.AfterFunc(ctx, msgs.Stop)()
	for {
		msg, err := msgs.Next(jetstream.NextMaxWait(storeWithin))
		if err != nil {
			return s, err
		}
		meta, err := msg.Metadata()
		if err != nil {
			return s, err
		}
		size, _ := strconv.Atoi(msg.Headers().Get(nats.MsgSize)) // The server wrote it.
		// A server that is behind has nothing pending sooner, and its last head would have things counted twice.
		if s.note(msg.Subject(), msg.Headers(), meta.Sequence.Stream, size); meta.Sequence.Stream >= s.last {
			return s, nil
		}
	}
}

func (s *store) note(subject string, header nats.Header, sequence uint64, size int) {
	part := strings.TrimPrefix(subject, bus.History(""))
	s.index[part] = append(s.index[part],
		entry{parseLabel(header.Get(labelHeader)), sequence, int64(size + messageOverhead)})
}

func message(part string, l label, body proto.Message) (*nats.Msg, error) {
	msg := nats.NewMsg(bus.History(part))
	msg.Header.Set(labelHeader, l.String())
	var err error
	msg.Data, err = proto.Marshal(body)
	return msg, err
}

// write appends all or nothing, and only to the stream as it was last seen.
func (s *store) write(ctx context.Context, msgs []*nats.Msg) error {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	if s.last > 0 {
		msgs[0].Header.Set(jetstream.ExpectedLastSeqHeader, strconv.FormatUint(s.last, 10))
	}
	ack, err := jetstreamext.PublishMsgBatch(ctx, s.js, msgs, jetstreamext.BatchFlowControl{AckTimeout: storeWithin})
	if err != nil {
		return err
	}
	s.last = ack.Sequence
	for i, msg := range msgs {
		s.note(msg.Subject, msg.Header, s.last-uint64(len(msgs)-1-i), len(msg.Data))
	}
	return nil
}

// drop removes a part's first pieces.
func (s *store) drop(ctx context.Context, stream jetstream.Stream, part string, count int) error {
	if count == 0 {
		return nil
	}
	before := s.index[part][count-1].sequence + 1
	s.index[part] = slices.Delete(s.index[part], 0, count)
	return stream.Purge(ctx, jetstream.WithPurgeSubject(bus.History(part)), jetstream.WithPurgeSequence(before))
}

// fetch passes on pieces for as long as each wants more, skipping any that have gone or are damaged. It needs no lock.
func fetch(
	ctx context.Context, js jetstream.JetStream, part string, entries []entry,
	each func(entry, *pb.HistoryPiece) (more bool),
) error {
	// Small pieces are read many at once, even if some between them are not wanted.
	const runBytes, runPieces = 64 << 10, 200
	var ahead []*jetstream.RawStreamMsg
	for i, e := range entries {
		for len(ahead) > 0 && ahead[0].Sequence < e.sequence {
			ahead = ahead[1:]
		}
		if len(ahead) == 0 || i > 0 && e.sequence < entries[i-1].sequence {
			var err error
			if ahead, err = read(ctx, js, bus.HistoryStream, bus.History(part), e.sequence-1,
				min(1+int(runBytes/e.bytes), runPieces, len(entries)-i)); err != nil {
				return err
			}
		}
		piece := &pb.HistoryPiece{}
		if len(ahead) > 0 && ahead[0].Sequence == e.sequence && proto.Unmarshal(ahead[0].Data, piece) == nil &&
			!each(e, piece) {
			break
		}
	}
	return nil
}
