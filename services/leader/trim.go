package leader

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
)

// Left to its cap, EVENTS would drop anyone's oldest. So well before that, each keyspace over its share loses its own.
// An event's subject does not name its keyspace, so they cannot be purged, and go one by one.
const (
	deletedAtOnce = 32
	// storedOverhead is about what the bus counts for a message besides its subject and body, with its batch's headers.
	storedOverhead = 110
)

type storedEvent struct {
	sequence uint64
	bytes    int
}

// keepTrimming runs until ctx ends.
func (t *term) keepTrimming(ctx context.Context) {
	behind := func(keyspaces []string) { t.offer(pending{Input: control.EventBacklog{Keyspaces: keyspaces}}) }
	for {
		select {
		case <-ctx.Done():
			return
		case <-t.outbox.published:
		}
		if err := trimEvents(ctx, t.store.js, behind); err != nil && ctx.Err() == nil {
			t.Log.Warn("cannot delete old events this time", "error", err)
		}
	}
}

// trimEvents calls behind, with the keyspaces that it is trimming, for as long as the stream is nearly full.
func trimEvents(ctx context.Context, js jetstream.JetStream, behind func(keyspaces []string)) error {
	stream, err := js.Stream(ctx, bus.EventsStream)
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	trimAt, keep := fleet.StreamBounds(info.Config.MaxBytes)
	if info.Config.MaxBytes <= 0 || info.State.Bytes < uint64(trimAt) {
		return nil
	}
	excess, keyspaces, err := excessEvents(ctx, js, info.State.LastSeq, keep)
	if err != nil {
		return err
	}
	for some := range slices.Chunk(excess, deletedAtOnce) {
		if info, err = stream.Info(ctx); err != nil {
			return err
		}
		if int64(info.State.Bytes) > info.Config.MaxBytes/8*7 {
			behind(keyspaces)
		}
		var deleting errgroup.Group
		for _, sequence := range some {
			deleting.Go(func() error {
				// One that cannot be deleted has most likely gone already.
				if err := stream.DeleteMsg(ctx, sequence); !errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
					return err
				}
				return nil
			})
		}
		if err := deleting.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// excessEvents returns the oldest events of each keyspace that has more than its share of keep. The fleet's own count
// as one more keyspace. The stream's last is never among them, since the outbox goes on from there.
func excessEvents(ctx context.Context, js jetstream.JetStream, last uint64, keep int,
) (excess []uint64, keyspaces []string, err error) {
	events, held := map[string][]storedEvent{}, map[string]int{}
	for after := uint64(0); after < last; {
		reading, cancel := context.WithTimeout(ctx, commitTimeout)
		msgs, err := bus.Read(reading, js, bus.Page{
			Stream: bus.EventsStream, Subject: bus.Event(">"), After: after, Messages: eventsPerPage,
			MaxBytes: bytesPerPage,
		})
		if cancel(); err != nil {
			return nil, nil, err
		}
		if len(msgs) == 0 {
			break
		}
		for _, msg := range msgs {
			var e struct{ Keyspace string }
			_ = json.Unmarshal(msg.Data, &e) // What is no event counts as the fleet's own.
			bytes := len(msg.Subject) + len(msg.Data) + storedOverhead
			events[e.Keyspace] = append(events[e.Keyspace], storedEvent{msg.Sequence, bytes})
			held[e.Keyspace], after = held[e.Keyspace]+bytes, msg.Sequence
		}
	}
	share := fleet.Share(keep, slices.Collect(maps.Values(held)))
	for keyspace, own := range events {
		if held[keyspace] > share {
			keyspaces = append(keyspaces, keyspace)
		}
		for left := held[keyspace]; left > share && own[0].sequence < last; left, own = left-own[0].bytes, own[1:] {
			excess = append(excess, own[0].sequence)
		}
	}
	slices.Sort(excess)
	return excess, keyspaces, nil
}
