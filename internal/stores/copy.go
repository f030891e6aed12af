package stores

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
)

// Copy copies a fleet's stores to a bus that has none of its data, and returns once every replica has them.
// Snapshots keep each message's sequence and time, on which the document's head and the logs rely.
// The document goes last, so no leader starts on half a copy, and after any failure it can be run again.
func Copy(ctx context.Context, from, to jetstream.JetStream, layout Layout, log *slog.Logger) error {
	streams, err := bus.Streams(ctx, from)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(streams,
		func(s *jetstream.StreamInfo) bool { return s.Config.Name == bus.FleetStream }); i >= 0 {
		streams[i], streams[len(streams)-1] = streams[len(streams)-1], streams[i]
	}
	_, err = bus.StreamInfo(ctx, to, bus.FleetStream, answerWithin)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		for _, stream := range streams {
			log.Info("copying a store to the new bus", "store", stream.Config.Name, "bytes", stream.State.Bytes)
			if err := copyStream(ctx, from.Conn(), to, layout.apply(stream.Config)); err != nil {
				return fmt.Errorf("copying %s: %w", stream.Config.Name, err)
			}
		}
	} else if err != nil {
		return err
	}
	for _, stream := range streams {
		if err := awaitReplicas(ctx, to, stream); err != nil {
			return fmt.Errorf("checking the copy of %s: %w", stream.Config.Name, err)
		}
	}
	return nil
}

func awaitReplicas(ctx context.Context, js jetstream.JetStream, original *jetstream.StreamInfo) error {
	for {
		copied, err := bus.StreamInfo(ctx, js, original.Config.Name, answerWithin)
		switch {
		case err != nil:
			return err
		case copied.State.LastSeq < original.State.LastSeq:
			return fmt.Errorf("it ends at message %d, and the original at %d", copied.State.LastSeq, original.State.LastSeq)
		case len(bus.Lagging(copied)) == 0:
			return nil
		case !bus.Pause(ctx, 100*time.Millisecond):
			return ctx.Err()
		}
	}
}

func copyStream(ctx context.Context, from *nats.Conn, to jetstream.JetStream, cfg jetstream.StreamConfig) error {
	deleting, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	if err := to.DeleteStream(deleting, cfg.Name); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return err
	}
	snapshot, err := OpenSnapshot(ctx, from, cfg.Name)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	return Restore(ctx, to.Conn(), cfg, snapshot.State, snapshot)
}
