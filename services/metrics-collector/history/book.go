// Package history adds up members' samples into periods, keeps finished tasks and moves,
// and thins both to stay within a byte cap.
//
// All that it holds follows from the streams SAMPLES and EVENTS.
// Each write is one batch that ends with its places in them, so after a crash it reads on from there,
// and everything counts once. Times are the bus's; this machine's clock only spaces out the work.
package history

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	day = 24 * time.Hour
	// A large fleet fills SAMPLES in seconds, and a small one should hardly notice the collector.
	roundOften, roundSeldom = time.Second, 5 * time.Second
	manySamples             = 500
	lastSaveWithin          = 2 * time.Second
)

// tiers are the lengths of period, each a multiple of the one before, and how long they are kept if there is room.
var tiers = [...]struct {
	name          string
	length, lasts time.Duration
}{{"1m", time.Minute, day}, {"10m", 10 * time.Minute, 7 * day}, {"1h", time.Hour, 31 * day}, {"1d", day, 400 * day}}

// Watcher is told of each sample as it is read, with the time that it stands for. After a failure it may be told again.
type Watcher func(member string, at time.Time, over time.Duration, sample *pb.Sample)

// Summary is how things stood after a round.
type Summary struct {
	Totals *pb.Totals
	// At is the bus's time.
	At time.Time
}

// Book is a fleet's history.
type Book struct {
	js      jetstream.JetStream
	log     *slog.Logger
	watch   Watcher
	summary atomic.Pointer[Summary]
	// turn is a lock that can be given up on.
	// It guards state, which is nil until it is loaded and after a write that failed.
	turn  chan struct{}
	state *state
}

// New returns a book, which loads itself when it is first used.
func New(js jetstream.JetStream, log *slog.Logger, watch Watcher) *Book {
	return &Book{js: js, log: log, watch: watch, turn: make(chan struct{}, 1)}
}

func (b *Book) locked(ctx context.Context, use func() error) error {
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
		return use()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Run keeps up with the streams until ctx ends.
func (b *Book) Run(ctx context.Context) {
	var warner bus.Warner
	var samples uint64
	for pause := time.Duration(0); bus.Pause(ctx, pause); {
		warner.Warn(b.log, "cannot keep history", b.CatchUp(ctx))
		before := samples
		if samples, pause = b.Summary().Totals.GetSamples(), roundSeldom; samples-before >= manySamples {
			pause = roundOften
		}
	}
	// Samples last an hour, which a fleet that is shut down for the night outstays.
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastSaveWithin)
	defer cancel()
	_ = b.locked(last, func() error { // What is not saved is read again.
		if b.state == nil || !b.js.Conn().IsConnected() {
			return nil
		}
		if err := b.round(last); err != nil {
			return err
		}
		return b.save(last)
	})
}

// Summary has no totals until the first round has ended.
func (b *Book) Summary() Summary {
	if s := b.summary.Load(); s != nil {
		return *s
	}
	return Summary{}
}

// CatchUp reads all that is in the streams by now.
func (b *Book) CatchUp(ctx context.Context) error {
	return b.locked(ctx, func() error { return b.round(ctx) })
}

func (b *Book) round(ctx context.Context) (err error) {
	if b.state == nil {
		if b.state, err = load(ctx, b.js); err != nil {
			return fmt.Errorf("loading %s: %w", bus.HistoryStream, err)
		}
	}
	head := b.state.head
	if _, err := follow(ctx, b.js, bus.EventsStream, head.GetEvents(), &head.Totals.MissedEvents,
		b.takeEvent); err != nil {
		return err
	}
	now, err := follow(ctx, b.js, bus.SamplesStream, head.GetSamples(), &head.Totals.MissedSamples, b.takeSample)
	if err != nil {
		return err
	}
	b.summary.Store(&Summary{proto.CloneOf(head.GetTotals()), now})
	// With no member up, no minute ends.
	if b.state.waiting() > 0 && time.Since(b.state.savedAt) > 2*time.Minute {
		return b.save(ctx)
	}
	return nil
}

// save leaves the state to be loaded again if it fails, since the batch may have landed all the same.
func (b *Book) save(ctx context.Context) error {
	if err := b.state.save(ctx); err != nil {
		b.state = nil
		return fmt.Errorf("writing to %s: %w", bus.HistoryStream, err)
	}
	return nil
}

// takeSample saves before it counts a sample of a new minute, when there is no open minute to write as well.
func (b *Book) takeSample(ctx context.Context, msg *jetstream.RawStreamMsg) error {
	s := b.state
	// A little before the minute is only disorder, and more is a clock that was set back.
	if minute := s.head.GetMinute(); minute == nil || msg.Time.Sub(minute.AsTime()).Abs() >= time.Minute {
		s.roll(msg.Time)
		if minute != nil {
			if err := b.save(ctx); err != nil {
				return err
			}
		}
	}
	if sample := (&pb.Sample{}); bus.DecodeCompact(msg.Header, msg.Data, sample) == nil {
		member := bus.Sender(msg.Subject)
		b.watch(member, msg.Time, s.count(member, msg.Time, sample), sample)
	}
	return nil
}

// state is what is stored, and what has been read since.
type state struct {
	store
	head *pb.HistoryHead
	// open has the period under way in each tier, less what is still open in finer ones.
	open [len(tiers)]period
	// ended periods and finished work wait for the next write.
	ended   []endedPeriod
	pending map[string]*pending
	heardAt map[string]time.Time
	savedAt time.Time
}

type endedPeriod struct {
	tier  int
	start time.Time
	period
}

func (s *state) start(tier int) time.Time {
	return s.head.GetMinute().AsTime().Truncate(tiers[tier].length)
}

// roll ends every period that a time lies outside.
func (s *state) roll(to time.Time) {
	for i, tier := range tiers {
		if to.Truncate(tier.length).Equal(s.start(i)) {
			break
		}
		if i+1 < len(tiers) {
			s.open[i+1].merge(s.open[i])
		}
		s.ended, s.open[i] = append(s.ended, endedPeriod{i, s.start(i), s.open[i]}), period{}
	}
	s.head.Minute = timestamppb.New(to.Truncate(time.Minute))
	for member, at := range s.heardAt {
		if to.Sub(at).Abs() > longestGap {
			delete(s.heardAt, member)
		}
	}
}
