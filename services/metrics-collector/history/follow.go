package history

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	messagesPerRead, bytesPerRead = 2000, 4 << 20
	storeWithin                   = 10 * time.Second
)

func read(
	ctx context.Context, js jetstream.JetStream, stream, subject string, after uint64, messages int,
) ([]*jetstream.RawStreamMsg, error) {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	return bus.Read(ctx, js, bus.Page{
		Stream: stream, Subject: subject, After: after, Messages: messages, MaxBytes: bytesPerRead,
	})
}

// follow passes on what a stream holds beyond a place, and returns the bus's time.
// While take runs, the place is that of the message before.
func follow(ctx context.Context, js jetstream.JetStream, stream string, place *pb.StreamPlace, missed *uint64,
	take func(context.Context, *jetstream.RawStreamMsg) error,
) (time.Time, error) {
	info, err := bus.StreamInfo(ctx, js, stream, storeWithin)
	if err != nil {
		return time.Time{}, fmt.Errorf("reading %s: %w", stream, err)
	}
	// The stream was made anew or copied, or a power cut took its end.
	if place.GetSequence() > info.State.LastSeq || !place.GetStreamCreatedAt().AsTime().Equal(info.Created) {
		place.Sequence, place.StreamCreatedAt, place.Rereading = 0, timestamppb.New(info.Created), true
	}
	for info.State.Msgs > 0 && place.GetSequence() < info.State.LastSeq {
		msgs, err := read(ctx, js, stream, ">", place.GetSequence(), messagesPerRead)
		if err != nil {
			return time.Time{}, fmt.Errorf("reading %s: %w", stream, err)
		}
		if len(msgs) == 0 {
			break
		}
		for _, msg := range msgs {
			if place.GetRereading() && !msg.Time.After(place.GetStoredAt().AsTime()) {
				place.Sequence = msg.Sequence
				continue
			}
			if err := take(ctx, msg); err != nil {
				return time.Time{}, err
			}
			if !place.GetRereading() {
				*missed += msg.Sequence - place.GetSequence() - 1
			}
			place.Sequence, place.StoredAt, place.Rereading = msg.Sequence, timestamppb.New(msg.Time), false
		}
	}
	return info.TimeStamp, nil
}
