package leader

import (
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// watched tells of each read of the head.
type watched struct {
	jetstream.JetStream
	reading func()
}

func (w watched) Conn() *nats.Conn {
	w.reading()
	return w.JetStream.Conn()
}

func TestStandbyWaitsAgainForALeaderThatItHearsLate(t *testing.T) {
	b := bustest.Start(t)
	epoch, js, reads := elect(t, b, "slow").head.GetEpoch(), b.Connect(fleet.Leader), 0
	c := &candidate{Config: Config{Ready: func() {}}, nc: js.Conn(), heard: make(chan *pb.Announcement, 1)}
	c.store = &store{js: watched{js, func() {
		if reads++; reads == 2 {
			c.heard <- &pb.Announcement{Leader: "slow", Epoch: epoch}
		}
	}}}
	if b.Must(c.standBy(t.Context())); reads != 3 {
		t.Errorf("it was ready to take over after %d silences", reads-1)
	}
}
