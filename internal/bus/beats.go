package bus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// AskBeat sends a beat and waits for its answer. Only in a crowded fleet is it ever in binary.
func AskBeat(ctx context.Context, nc *nats.Conn, member string, beat *pb.Beat, crowded bool) (*pb.BeatReply, error) {
	reply, patience := &pb.BeatReply{}, failoverAfter
	var err error
	if beat.Quiet = false; !crowded {
		err = Request(ctx, nc, Beat(member), beat, reply)
	} else {
		var msg *nats.Msg
		if msg, err = Compact(Beat(member), beat); err == nil {
			patience, err = crowdedFailoverAfter, exchange(ctx, nc, msg, reply)
		}
	}
	// A server that is cut off keeps the subscriptions of a leader that was its client, for minutes. Beats then time out
	// there, and the member would be given up on with other servers in reach.
	if errors.Is(err, context.DeadlineExceeded) {
		noteAnswer(nc, false, patience)
	}
	return reply, err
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
