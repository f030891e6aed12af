package history

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	format = 1
	// membersPerPiece keeps the periods that all end at midnight within one batch.
	membersPerPiece = 128
	finishedLasts   = 90 * day
	// Each tier, the tasks and the moves get an eighth of the stream's cap.
	// The rest is room for a write, and for what waits to be dropped.
	parts = 8
	// Each drop costs the bus a write, so they are left until this fraction of a part can go.
	dropAtOnce = 16
)

var errDamaged = fmt.Errorf("its head is damaged; after `nats stream purge %s` history starts afresh",
	bus.HistoryStream)

func load(ctx context.Context, js jetstream.JetStream) (_ *state, err error) {
	s := &state{
		pending: map[string]*pending{tasksPart: {}, movesPart: {}}, heardAt: map[string]time.Time{}, savedAt: time.Now(),
	}
	if s.store, err = openStore(ctx, js); err != nil {
		return nil, err
	}
	if err := s.loadHead(ctx); err != nil {
		return nil, err
	}
	// A tier's open period is the sum of the finer ones that were written after its own last.
	for i := range tiers {
		part, entries := openPart, s.index[openPart][max(0, len(s.index[openPart])-int(s.head.GetOpenPieces())):]
		if i > 0 {
			part, entries = tiers[i-1].name, s.index[tiers[i-1].name][s.rolledUp(i-1):]
		}
		s.open[i] = period{}
		if err := fetch(ctx, js, part, entries, func(_ entry, piece *pb.HistoryPiece) bool {
			for _, row := range piece.GetUse() {
				s.open[i].add(row.GetMember(), loaded(row))
			}
			return true
		}); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *state) loadHead(ctx context.Context) error {
	heads := s.index[headPart]
	if s.head = (&pb.HistoryHead{
		Format: format, Samples: &pb.StreamPlace{}, Events: &pb.StreamPlace{}, Totals: NewTotals(),
	}); len(heads) == 0 {
		return nil
	}
	msgs, err := read(ctx, s.js, bus.HistoryStream, bus.History(headPart), heads[len(heads)-1].sequence-1, 1)
	switch {
	case err != nil:
		return err
	case len(msgs) == 0:
		return errors.New("a server that is behind has answered")
	case proto.Unmarshal(msgs[0].Data, s.head) != nil:
		return errDamaged
	case s.head.GetFormat() > format:
		return fmt.Errorf("it has format %d, and this release reads only %d; run a newer metrics service",
			s.head.GetFormat(), format)
	}
	totals := s.head.GetTotals()
	if s.head.GetSamples() == nil || s.head.GetEvents() == nil || totals.GetGained().GetCoreHours() == nil ||
		totals.GetGained().GetGpuHours() == nil {
		return errDamaged
	}
	return nil
}

// rolledUp counts a tier's first pieces that are part of some stored period of the next. The last tier has no next.
func (s *state) rolledUp(tier int) int {
	entries := s.index[tiers[tier].name]
	count := len(entries)
	for tier+1 < len(tiers) && count > 0 &&
		time.Unix(entries[count-1].from, 0).Truncate(tiers[tier+1].length).Equal(s.start(tier+1)) {
		count--
	}
	return count
}

func (s *state) save(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*storeWithin)
	defer cancel()
	stream, err := s.js.Stream(ctx, bus.HistoryStream)
	if err != nil {
		return err
	}
	if info := stream.CachedInfo(); info.State.LastSeq != s.last || info.State.Msgs == 0 && len(s.index[headPart]) > 0 {
		return errors.New("someone else has changed it")
	}
	// The head has to tell of a loss before it happens.
	drops := s.thin(stream.CachedInfo().Config.MaxBytes)
	msgs, err := s.batch()
	if err == nil {
		err = s.write(ctx, msgs)
	}
	if err != nil {
		return err
	}
	s.ended, s.pending, s.savedAt = nil, map[string]*pending{tasksPart: {}, movesPart: {}}, time.Now()
	if drops[openPart] = len(s.index[openPart]) - int(s.head.GetOpenPieces()); len(s.index[headPart]) > dropAtOnce {
		drops[headPart] = len(s.index[headPart]) - 1
	}
	for part, count := range drops {
		if err := s.drop(ctx, stream, part, count); err != nil {
			return err
		}
	}
	return nil
}

func (s *state) batch() (msgs []*nats.Msg, err error) {
	add := func(part string, l label, body proto.Message) {
		msg, errEncode := message(part, l, body)
		msgs, err = append(msgs, msg), errors.Join(err, errEncode)
	}
	addPeriod := func(part string, start time.Time, p period) {
		for members := range slices.Chunk(p.names(), membersPerPiece) {
			piece := &pb.HistoryPiece{}
			for _, member := range members {
				piece.Use = append(piece.Use, p[member].stored(member))
			}
			add(part, label{from: start.Unix(), to: start.Unix(), first: members[0], last: members[len(members)-1]}, piece)
		}
	}
	for _, ended := range s.ended {
		addPeriod(tiers[ended.tier].name, ended.start, ended.period)
	}
	for part, waiting := range s.pending {
		for _, p := range waiting.pieces {
			add(part, p.label, p.HistoryPiece)
		}
	}
	before := len(msgs)
	addPeriod(openPart, s.start(0), s.open[0])
	s.head.OpenPieces = uint32(len(msgs) - before)
	add(headPart, label{}, s.head)
	return msgs, err
}

// thin says how many of each part's first pieces are to go.
func (s *state) thin(capBytes int64) map[string]int {
	drops := map[string]int{}
	for i, tier := range tiers {
		entries := s.index[tier.name]
		count := min(s.excess(entries, capBytes, tier.lasts), s.rolledUp(i))
		// A period goes whole.
		for count > 0 && count < len(entries) && entries[count].from == entries[count-1].from {
			count++
		}
		if drops[tier.name] = count; count > 0 {
			if s.head.WholeFrom == nil {
				s.head.WholeFrom = map[string]*timestamppb.Timestamp{}
			}
			s.head.WholeFrom[tier.name] = timestamppb.New(time.Unix(entries[count-1].from, 0).Add(tier.length))
		}
	}
	for _, part := range []string{tasksPart, movesPart} {
		drops[part] = s.excess(s.index[part], capBytes, finishedLasts)
	}
	return drops
}

// excess counts the first pieces that are too old or have no room. An admin may have taken the cap off.
func (s *state) excess(entries []entry, capBytes int64, lasts time.Duration) (count int) {
	var bytes int64
	for _, e := range entries {
		bytes += e.bytes
	}
	room := bytes
	if share := capBytes / parts; share > 0 && bytes > share {
		room = share - share/dropAtOnce
	}
	oldest := s.start(0).Add(-lasts)
	if len(entries) == 0 || bytes <= room && entries[0].to >= oldest.Add(-lasts/dropAtOnce).Unix() {
		return 0
	}
	for ; count < len(entries) && (bytes > room || entries[count].to < oldest.Unix()); count++ {
		bytes -= entries[count].bytes
	}
	return count
}
