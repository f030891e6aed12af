package stores

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	answerWithin = 15 * time.Second
	// A server may work through all of a restored stream before it answers the last chunk.
	restoreWithin = 30 * time.Minute
	restoreChunk  = 256 << 10
)

// Snapshot reads a stream in the server's own form, for which the client library has no calls.
// It is not of one moment: a message that is replaced meanwhile is left out.
type Snapshot struct {
	State  json.RawMessage
	chunks *nats.Subscription
	rest   []byte
	ended  bool
}

// OpenSnapshot starts one.
func OpenSnapshot(ctx context.Context, nc *nats.Conn, stream string) (*Snapshot, error) {
	chunks, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return nil, err
	}
	s := &Snapshot{chunks: chunks}
	reply, err := ask(ctx, nc, "$JS.API.STREAM.SNAPSHOT."+stream,
		map[string]any{"deliver_subject": chunks.Subject, "no_consumers": true}, answerWithin)
	if s.State = reply.State; err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Snapshot) Read(p []byte) (int, error) {
	for len(s.rest) == 0 {
		if s.ended {
			return 0, io.EOF
		}
		chunk, err := s.chunks.NextMsg(answerWithin)
		if err != nil {
			return 0, err
		}
		if status := chunk.Header.Get("Status"); status != "" && status != "204" {
			return 0, fmt.Errorf("the snapshot broke off: %s", chunk.Header.Get("Description"))
		}
		if s.rest, s.ended = chunk.Data, len(chunk.Data) == 0; chunk.Reply != "" {
			if err := chunk.Respond(nil); err != nil {
				return 0, err
			}
		}
	}
	n := copy(p, s.rest)
	s.rest = s.rest[n:]
	return n, nil
}

// Close lets go of the snapshot.
func (s *Snapshot) Close() { _ = s.chunks.Unsubscribe() } // It fails only on a closed connection.

// Restore makes a stream from a snapshot.
func Restore(
	ctx context.Context, nc *nats.Conn, cfg jetstream.StreamConfig, state json.RawMessage, snapshot io.Reader,
) error {
	restore, err := ask(ctx, nc, "$JS.API.STREAM.RESTORE."+cfg.Name,
		map[string]any{"config": cfg, "state": state}, answerWithin)
	for chunk := make([]byte, restoreChunk); err == nil; {
		n, errRead := snapshot.Read(chunk)
		if n > 0 {
			_, err = ask(ctx, nc, restore.DeliverSubject, chunk[:n], answerWithin)
		}
		if err == nil && errors.Is(errRead, io.EOF) {
			_, err = ask(ctx, nc, restore.DeliverSubject, []byte(nil), restoreWithin)
			break
		}
		err = errors.Join(err, errRead)
	}
	return err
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
