package bus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
)

// Page says which stored messages to read.
type Page struct {
	Stream, Subject string
	// After is a sequence number in the stream.
	After              uint64
	Messages, MaxBytes int
}

// Read returns a page of a stream without making a consumer, of which a stream can have only so many.
func Read(ctx context.Context, js jetstream.JetStream, page Page) ([]*jetstream.RawStreamMsg, error) {
	batch, err := jetstreamext.GetBatch(ctx, js, page.Stream, page.Messages,
		jetstreamext.GetBatchSeq(page.After+1), jetstreamext.GetBatchSubject(page.Subject), jetstreamext.GetBatchMaxBytes(page.MaxBytes))
	if err != nil {
		return nil, err
	}
	var msgs []*jetstream.RawStreamMsg
	for msg, err := range batch {
		if errors.Is(err, jetstreamext.ErrNoMessages) {
			break
		}
		if err != nil {
			return nil, err
		}
		msgs = append(msgs, msg)
	}
	return msgs, ctx.Err()
}

// Lagging names the servers whose copy of a stream is away or behind.
func Lagging(info *jetstream.StreamInfo) []string {
	if info.Config.Replicas <= 1 {
		return nil
	}
	if info.Cluster == nil || info.Cluster.Leader == "" || len(info.Cluster.Replicas) < info.Config.Replicas-1 {
		return []string{"unknown"}
	}
	var names []string
	for _, replica := range info.Cluster.Replicas {
		if replica.Offline || !replica.Current {
			names = append(names, replica.Name)
		}
	}
	return names
}
