package stores

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
)

const (
	answerWithin = 15 * time.Second
	// A server may work through all of a restored stream before it answers the last chunk.
	restoreWithin = 30 * time.Minute
)

// Copy copies a fleet's stores to a bus that has none of its data, and returns once every replica has them.
// Snapshots keep each message's sequence and time, on which the document's head and the logs rely.
// The document goes last, so no leader starts on half a copy, and after any failure it can be run again.
func Copy(ctx context.Context, from, to jetstream.JetStream, layout Layout, log *slog.Logger) error {
	lister := from.ListStreams(ctx)
	var streams []*jetstream.StreamInfo
	for info := range lister.Info() {
		if info.Config.Name == bus.FleetStream {
			streams = append(streams, info)
		} else {
			streams = slices.Insert(streams, 0, info)
		}
	}
	if err := lister.Err(); err != nil {
		return err
	}
	_, err := info(ctx, to, bus.FleetStream)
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

func info(ctx context.Context, js jetstream.JetStream, name string) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

func awaitReplicas(ctx context.Context, js jetstream.JetStream, original *jetstream.StreamInfo) error {
	for {
		copied, err := info(ctx, js, original.Config.Name)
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

// copyStream pipes a snapshot into a restore. The client library has neither.
func copyStream(ctx context.Context, from *nats.Conn, to jetstream.JetStream, cfg jetstream.StreamConfig) error {
	deleting, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	if err := to.DeleteStream(deleting, cfg.Name); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return err
	}
	chunks, err := from.SubscribeSync(from.NewInbox())
	if err != nil {
		return err
	}
	defer func() { _ = chunks.Unsubscribe() }() // It fails only on a closed connection.
	snapshot, err := ask(ctx, from, "$JS.API.STREAM.SNAPSHOT."+cfg.Name, map[string]any{"deliver_subject": chunks.Subject, "no_consumers": true}, answerWithin)
	if err != nil {
		return err
	}
	restore, err := ask(ctx, to.Conn(), "$JS.API.STREAM.RESTORE."+cfg.Name, map[string]any{"config": cfg, "state": snapshot.State}, answerWithin)
	if err != nil {
		return err
	}
	for {
		chunk, err := chunks.NextMsg(answerWithin)
		if err != nil {
			return err
		}
		if len(chunk.Data) == 0 {
			if status := chunk.Header.Get("Status"); status != "" && status != "204" {
				return fmt.Errorf("the snapshot broke off: %s", chunk.Header.Get("Description"))
			}
			_, err := ask(ctx, to.Conn(), restore.DeliverSubject, []byte(nil), restoreWithin)
			return err
		}
		if _, err := ask(ctx, to.Conn(), restore.DeliverSubject, chunk.Data, answerWithin); err != nil {
			return err
		}
		if chunk.Reply != "" {
			if err := chunk.Respond(nil); err != nil {
				return err
			}
		}
	}
}

type answer struct {
	Error          *jetstream.APIError `json:"error"`
	State          json.RawMessage     `json:"state"`
	DeliverSubject string              `json:"deliver_subject"`
}

// ask sends bytes as they are, and anything else as JSON.
func ask(ctx context.Context, nc *nats.Conn, subject string, body any, within time.Duration) (reply answer, err error) {
	data, raw := body.([]byte)
	if !raw {
		if data, err = json.Marshal(body); err != nil {
			return reply, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	msg, err := nc.RequestWithContext(ctx, subject, data)
	if err != nil || len(msg.Data) == 0 {
		return reply, err
	}
	if json.Unmarshal(msg.Data, &reply) != nil {
		return reply, fmt.Errorf("the server says %.200q", msg.Data)
	}
	if reply.Error != nil {
		return reply, reply.Error
	}
	return reply, nil
}
