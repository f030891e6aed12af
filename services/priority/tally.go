package priority

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	chargedKind   = "usage.charged"
	eventsPerPage = 500
	// bytesPerPage holds at least the last message read and one more.
	bytesPerPage = 4 << 20
	storeWithin  = 5 * time.Second
)

// tally is the ledger and the place in EVENTS that it has reached.
// The two only ever change, are saved and are loaded together.
//
// The ledger decays by the times in events and never by this machine's clock, so whoever reads the same events has the
// same totals.
type tally struct {
	js  jetstream.JetStream
	log *slog.Logger
	// bucket is nil while the stored ledger has yet to be loaded.
	bucket   jetstream.KeyValue
	revision uint64

	ledger   fairshare.Ledger
	position *pb.UsagePosition
	unsaved  bool
	// changes goes up whenever the ledger may have changed.
	changes uint64
}

// catchUp counts every charge that is new.
func (t *tally) catchUp(ctx context.Context, halfLife time.Duration) error {
	if t.bucket == nil {
		if err := t.load(ctx); err != nil {
			return err
		}
	}
	t.ledger.HalfLife = halfLife
	for more := true; more; {
		var err error
		if more, err = t.readPage(ctx); err != nil {
			return fmt.Errorf("reading charges from %s: %w", bus.EventsStream, err)
		}
	}
	return nil
}

// readPage starts with the last message that it read, to see that the stream is still the same one.
// Events' numbers cannot show that, since they start afresh with each incarnation and do not name it.
func (t *tally) readPage(ctx context.Context) (more bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	last := t.position.GetSequence()
	msgs, err := bus.Read(ctx, t.js, bus.Page{
		Stream: bus.EventsStream, Subject: bus.Event(chargedKind), After: max(last, 1) - 1, Messages: eventsPerPage,
		MaxBytes: bytesPerPage,
	})
	if err != nil {
		return false, err
	}
	if last > 0 {
		if lost, err := t.lostPlace(ctx, msgs); err != nil || lost {
			return lost, err
		}
		msgs = msgs[min(1, len(msgs)):]
	}
	for _, msg := range msgs {
		t.count(msg)
	}
	return len(msgs) > 0, nil
}

// lostPlace goes back to the start of a stream that no longer has the last message read.
func (t *tally) lostPlace(ctx context.Context, page []*jetstream.RawStreamMsg) (bool, error) {
	if len(page) == 0 {
		// A replica that lags also has nothing there, so this is for the stream's own leader to say.
		stream, err := t.js.Stream(ctx, bus.EventsStream)
		if err != nil || stream.CachedInfo().State.LastSeq >= t.position.GetSequence() {
			return false, err
		}
	} else if page[0].Sequence == t.position.GetSequence() && page[0].Time.Equal(t.position.GetStoredAt().AsTime()) {
		return false, nil
	}
	t.log.Info("the events stream no longer has the last charge that was counted; counting the later ones that it has",
		"since", t.ledger.At)
	t.position = &pb.UsagePosition{Rereading: true}
	return true, nil
}

func (t *tally) count(msg *jetstream.RawStreamMsg) {
	t.position = &pb.UsagePosition{
		Sequence: msg.Sequence, StoredAt: timestamppb.New(msg.Time), Rereading: t.position.GetRereading(),
	}
	t.unsaved = true
	event := &pb.Event{}
	if err := bus.Decode(msg.Data, event); err != nil || event.GetAt() == nil {
		t.log.Warn("passing over a message that is no event", "stream", bus.EventsStream, "sequence", msg.Sequence)
		return
	}
	at := event.GetAt().AsTime()
	if t.position.GetRereading() && !at.After(t.ledger.At) {
		return
	}
	t.position.Rereading = false
	t.changes++
	for _, c := range event.GetCharges() {
		t.ledger.Charge(at, fairshare.Charge{
			Association: fairshare.Association{User: c.GetUser(), Account: c.GetAccount()}, Lender: c.GetLender(),
			Resources: fairshare.Resources{
				CoreSeconds: c.GetCoreSeconds(), GPUSeconds: c.GetGpuSeconds(), MemoryGiBSeconds: c.GetMemoryGibSeconds(),
			},
		})
	}
}
