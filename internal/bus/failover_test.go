package bus_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// twice has one server pass for two.
type twice struct{ bus.Locator }

func (t twice) Addresses() ([]string, error) {
	addresses, err := t.Locator.Addresses()
	return slices.Repeat(addresses, 2), err
}

func TestAMemberLeavesAServerWhereItsBeatsTimeOut(t *testing.T) {
	t.Parallel()
	b := bustest.Start(t)
	leader, err := auth.Issue(b.Home, fleet.Leader)
	b.Must(err)
	deaf, err := bus.Connect(leader)
	b.Must(err)
	defer deaf.Close()
	_, err = deaf.Subscribe(bus.Beat("m1"), func(*nats.Msg) {})
	b.Must(err)
	b.Must(deaf.Flush())

	member, err := auth.Issue(b.Home, "m1")
	b.Must(err)
	member.Locator = twice{member.Locator}
	nc, err := bus.Connect(member)
	b.Must(err)
	defer nc.Close()
	for deadline := time.Now().Add(time.Minute); nc.Stats().Reconnects == 0; {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		_, err := bus.AskBeat(ctx, nc, "m1", &pb.Beat{}, false)
		if cancel(); time.Now().After(deadline) {
			t.Fatalf("it stays, though its beats end with: %v", err)
		}
	}
}
