package leader

import (
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAKeyspaceLosesOnlyItsOwnOldestEvents(t *testing.T) {
	b := bustest.Start(t)
	js, ctx := b.Connect(fleet.Leader), t.Context()
	stream, err := js.Stream(ctx, bus.EventsStream)
	b.Must(err)
	cfg := stream.CachedInfo().Config
	cfg.MaxBytes = 100 << 10
	_, err = js.UpdateStream(ctx, cfg)
	b.Must(err)
	var number uint64
	publish := func(keyspace string, count int) {
		for range count {
			number++
			data, err := bus.Encode(&pb.Event{Number: number, Keyspace: keyspace, Text: strings.Repeat("x", 900)})
			b.Must(err)
			_, err = js.Publish(ctx, bus.Event("task.submitted"), data)
			b.Must(err)
		}
	}
	publish("", 1)
	publish("quiet", 4)
	publish("loud", 60)
	var slowed []string
	for range 5 {
		publish("loud", 30)
		b.Must(trimEvents(ctx, js, func(keyspaces []string) { slowed = keyspaces }))
	}
	msgs, err := bus.Read(ctx, js, bus.Page{Stream: bus.EventsStream, Subject: bus.Event(">"), Messages: 500,
		MaxBytes: 1 << 20})
	b.Must(err)
	var kept []uint64
	for _, msg := range msgs {
		kept = append(kept, msg.Sequence)
	}
	if len(kept) < 50 || kept[4] != 5 || kept[5] != number-uint64(len(kept)-6) ||
		!slices.Equal(slowed, []string{"loud"}) {
		t.Errorf("of %d it kept %v, and slowed %q", number, kept, slowed)
	}
}
