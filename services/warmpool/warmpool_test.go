package warmpool

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestPoolsAreTendedThoughInputsNeverLetUp(t *testing.T) {
	b := bustest.Start(t)
	ctx, stop := context.WithTimeout(t.Context(), 30*time.Second)
	defer stop()
	_, err := bus.Serve(t.Context(), b.Connect(fleet.Leader).Conn(), "leader", "", []bus.Endpoint{
		bus.Handle(bus.Runners, "", func(context.Context, string, *pb.PoolListRequest) (*pb.PoolList, error) {
			return &pb.PoolList{}, nil
		}),
	})
	b.Must(err)
	s := &service{
		Config: Config{Log: slog.Default()}, nc: b.Connect(fleet.WarmPool).Conn(), inputs: make(chan func(), maxInputs),
	}

	// Each input stands for a caller who asks again at once. Only a pass asks for the list.
	var firstList time.Time
	var input func()
	input = func() {
		if firstList.IsZero() {
			firstList = s.listedAt
		}
		if s.listedAt.After(firstList) {
			stop()
		}
		if ctx.Err() == nil {
			s.inputs <- input
		}
	}
	s.inputs <- input
	if s.loop(ctx); firstList.IsZero() || !s.listedAt.After(firstList) {
		t.Error("there was no pass between the inputs")
	}
}
