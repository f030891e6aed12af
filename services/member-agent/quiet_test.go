//go:build linux

package agent

import (
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAQuietAgentStillAsksForItsLeaseAndHearsANewLeader(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.startAgent()
	mark := &pb.Mark{Incarnation: "i", Epoch: 1, Version: 1}
	// next answers as a large fleet's leader does.
	next := func() (*pb.Beat, *nats.Msg) {
		msg, err := r.beats.NextMsg(patience)
		r.Must(err)
		beat, reply := &pb.Beat{}, &pb.BeatReply{Mark: mark, Quiet: true, Crowded: true}
		r.Must(bus.DecodeCompact(msg.Header, msg.Data, beat))
		if beat.GetRepeats() == 0 && beat.GetApplied() == nil {
			reply.Assignment, reply.Quiet = &pb.Assignment{Mark: mark}, false
		}
		if !beat.GetQuiet() {
			r.Must(bus.PublishCompact(r.leader, msg.Reply, reply))
		}
		return beat, msg
	}
	awaitQuiet := func() (msg *nats.Msg) {
		r.await("a quiet beat", func() bool {
			var beat *pb.Beat
			beat, msg = next()
			return beat.GetQuiet()
		})
		return msg
	}
	awaitQuiet()
	r.await("a beat that asks", func() bool { beat, _ := next(); return !beat.GetQuiet() })
	r.Must(bus.Answer(r.leader, awaitQuiet().Reply, nil, fleet.Refuse(fleet.Conflict, "it repeats an unknown beat")))
	r.await("a beat in full", func() bool { beat, _ := next(); return beat.GetFacts() != nil })
}
