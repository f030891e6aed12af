package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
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
		jetstreamext.GetBatchSeq(page.After+1), jetstreamext.GetBatchSubject(page.Subject),
		jetstreamext.GetBatchMaxBytes(page.MaxBytes))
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

// Last reads a subject's last message from the stream's own leader. A direct get, which the library prefers,
// may be answered by a follower that is behind. The sequence is 0 if there is none.
func Last(ctx context.Context, nc *nats.Conn, stream, subject string) (sequence uint64, data []byte, err error) {
	msg, err := nc.RequestWithContext(ctx, "$JS.API.STREAM.MSG.GET."+stream,
		fmt.Appendf(nil, `{"last_by_subj":%q}`, subject))
	if err != nil {
		return 0, nil, err
	}
	var reply struct {
		Error   *jetstream.APIError `json:"error"`
		Message struct {
			Sequence uint64 `json:"seq"`
			Data     []byte `json:"data"`
		} `json:"message"`
	}
	switch err := json.Unmarshal(msg.Data, &reply); {
	case err != nil:
		return 0, nil, err
	case reply.Error == nil || reply.Error.ErrorCode == jetstream.JSErrCodeMessageNotFound:
		return reply.Message.Sequence, reply.Message.Data, nil
	}
	return 0, nil, reply.Error
}

// Streams lists a bus's streams, those behind its buckets included.
func Streams(ctx context.Context, js jetstream.JetStream) (streams []*jetstream.StreamInfo, err error) {
	lister := js.ListStreams(ctx)
	for info := range lister.Info() {
		streams = append(streams, info)
	}
	return streams, lister.Err()
}

// StreamInfo asks once, since a request that meets an election is never answered.
func StreamInfo(
	ctx context.Context, js jetstream.JetStream, name string, within time.Duration,
) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// Bucket opens one of the fleet's own.
func Bucket(ctx context.Context, js jetstream.JetStream, name string) (jetstream.KeyValue, error) {
	bucket, err := js.KeyValue(ctx, name)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return nil, fmt.Errorf("the bus has no bucket %q; restart `sublet up` or `sublet serve bus`, which makes it", name)
	}
	return bucket, err
}
