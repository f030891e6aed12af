package bus

import (
	"context"

	"github.com/nats-io/nats.go"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// AskBeat sends a beat and waits for its answer. Only in a crowded fleet is it ever in binary.
func AskBeat(ctx context.Context, nc *nats.Conn, member string, beat *pb.Beat, crowded bool) (*pb.BeatReply, error) {
	reply := &pb.BeatReply{}
	if beat.Quiet = false; !crowded {
		return reply, Request(ctx, nc, Beat(member), beat, reply)
	}
	msg, err := Compact(Beat(member), beat)
	if err != nil {
		return reply, err
	}
	return reply, exchange(ctx, nc, msg, reply)
}

func quietInbox(member string) string { return Inbox(member) + ".quiet" }

// BeatQuietly sends a beat without waiting, since it seldom has an answer.
func BeatQuietly(nc *nats.Conn, member string, beat *pb.Beat) error {
	data, err := Encode(beat)
	if err != nil {
		return err
	}
	return nc.PublishRequest(Beat(member), quietInbox(member), data)
}

// HearQuietly has hear called with each answer to such a beat. The bus's word that there is no leader is an empty one.
func HearQuietly(nc *nats.Conn, member string, hear func(*pb.BeatReply, error)) (*nats.Subscription, error) {
	return nc.Subscribe(quietInbox(member), func(msg *nats.Msg) {
		reply, err := &pb.BeatReply{}, ProblemIn(msg)
		if err == nil {
			err = DecodeCompact(msg.Header, msg.Data, reply)
		}
		hear(reply, err)
	})
}
