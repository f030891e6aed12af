package logs

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
)

const (
	// pieceOverhead is a little more than the bus counts for a piece besides its subject, headers and body. Counting
	// less than it does could leave the stream full, with nothing that seems to need trimming.
	pieceOverhead = 64
	maxTallies    = 100_000
	// A keyspace's output goes a segment at a time, and this many fill the stream.
	segmentsPerCap = 256
	lookEvery      = time.Second
)

// segment is a stretch of one keyspace's output.
type segment struct {
	last  uint64
	bytes int
}

// tally splits a subject's output at the point where half of the cap had been written.
type tally struct {
	bytes int
	// half is the sequence at which the bytes began to count.
	half uint64
	// older and newer are what the subject has in each segment, before half and since.
	older, newer map[*segment]int
}

// trimmer counts what is in the stream from its pieces' headers.
type trimmer struct {
	stream        jetstream.Stream
	log           *slog.Logger
	maxPerReplica int
	tallies       map[string]*tally
	// segments has each keyspace's, oldest first.
	segments map[string][]*segment
	// bytes is their sum, as of the last look at the stream and with all that has come since.
	bytes    int
	maxBytes int64
}

// Trim drops the older half of a subject's output each time it reaches maxPerReplica. As the stream fills, it drops the
// oldest output of the keyspaces that are over their share. It runs until ctx ends.
func Trim(ctx context.Context, js jetstream.JetStream, log *slog.Logger, maxPerReplica int) error {
	stream, err := js.Stream(ctx, bus.LogsStream)
	if err != nil {
		return err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{HeadersOnly: true})
	if err != nil {
		return err
	}
	t := &trimmer{
		stream: stream, log: log, maxPerReplica: maxPerReplica, maxBytes: stream.CachedInfo().Config.MaxBytes,
		tallies: map[string]*tally{}, segments: map[string][]*segment{},
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pieces := make(chan jetstream.Msg)
	consuming, err := consumer.Consume(func(msg jetstream.Msg) {
		select {
		case pieces <- msg:
		case <-ctx.Done():
		}
	})
	if err != nil {
		return err
	}
	defer consuming.Stop()
	// A full stream takes no piece that could set off a trim, and an admin may change its cap.
	for looks, closed := time.Tick(lookEvery), consuming.Closed(); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-closed:
			return errors.New("the consumer of LOGS was closed")
		case <-looks:
			t.divide(ctx)
		case msg := <-pieces:
			t.take(ctx, msg)
		}
	}
}

// keyspaceOf returns "" for a subject that no agent would use, and that a purge could mistake for a pattern.
func keyspaceOf(subject string) string {
	if tokens := strings.Split(subject, "."); len(tokens) > 4 && !strings.ContainsAny(subject, "*>") {
		return tokens[3]
	}
	return ""
}

func (t *trimmer) take(ctx context.Context, msg jetstream.Msg) {
	meta, err := msg.Metadata()
	if err != nil {
		return
	}
	subject, sequence, keyspace := msg.Subject(), meta.Sequence.Stream, keyspaceOf(msg.Subject())
	if keyspace == "" {
		t.warn(t.stream.DeleteMsg(ctx, sequence), subject)
		return
	}
	bytes := int(number(msg.Headers().Get(nats.MsgSize))) +
		(&nats.Msg{Subject: subject, Header: msg.Headers()}).Size() + pieceOverhead
	own := t.segments[keyspace]
	if len(own) == 0 || t.maxBytes > 0 && int64(own[len(own)-1].bytes) >= t.maxBytes/segmentsPerCap {
		own = append(own, &segment{})
		t.segments[keyspace] = own
	}
	latest := own[len(own)-1]
	latest.last, latest.bytes, t.bytes = sequence, latest.bytes+bytes, t.bytes+bytes
	t.countReplica(ctx, subject, latest, bytes)
	if trimAt, _ := fleet.StreamBounds(t.maxBytes); t.bytes >= trimAt && t.bytes-bytes < trimAt {
		t.divide(ctx)
	}
}

func (t *trimmer) countReplica(ctx context.Context, subject string, latest *segment, bytes int) {
	if len(t.tallies) >= maxTallies {
		clear(t.tallies) // Each keyspace's share still holds.
	}
	own := t.tallies[subject]
	if own == nil {
		own = &tally{newer: map[*segment]int{}}
		t.tallies[subject] = own
	}
	if own.bytes += bytes; own.bytes >= t.maxPerReplica/2 {
		if own.older != nil && t.purge(ctx, subject, own.half) {
			for s, gone := range own.older {
				s.bytes -= gone
			}
		}
		*own = tally{half: latest.last, older: own.newer, newer: map[*segment]int{}}
	}
	own.newer[latest] += bytes
}

// divide counts afresh, and trims the stream if that is due.
func (t *trimmer) divide(ctx context.Context) {
	info, err := t.stream.Info(ctx)
	if err != nil {
		return // The next look will do.
	}
	held := map[string]int{}
	t.maxBytes, t.bytes = info.Config.MaxBytes, 0
	for keyspace, own := range t.segments {
		own = slices.DeleteFunc(own, func(s *segment) bool { return s.last < info.State.FirstSeq || s.bytes <= 0 })
		if t.segments[keyspace] = own; len(own) == 0 {
			delete(t.segments, keyspace)
		}
		for _, s := range own {
			held[keyspace], t.bytes = held[keyspace]+s.bytes, t.bytes+s.bytes
		}
	}
	trimAt, keep := fleet.StreamBounds(t.maxBytes)
	if t.maxBytes <= 0 || t.bytes < trimAt {
		return
	}
	share := fleet.Share(keep, slices.Collect(maps.Values(held)))
	for keyspace, own := range t.segments {
		count, gone := 0, 0
		for ; held[keyspace]-gone > share; count++ {
			gone += own[count].bytes
		}
		if count > 0 && t.purge(ctx, bus.KeyspaceLogs(keyspace), own[count-1].last+1) {
			t.segments[keyspace], t.bytes = own[count:], t.bytes-gone
		}
	}
}

func (t *trimmer) purge(ctx context.Context, subject string, before uint64) bool {
	err := t.stream.Purge(ctx, jetstream.WithPurgeSubject(subject), jetstream.WithPurgeSequence(before))
	t.warn(err, subject)
	return err == nil
}

func (t *trimmer) warn(err error, subject string) {
	if err != nil {
		t.log.Warn("cannot trim a log", "subject", subject, "error", err)
	}
}
