package registrar

import (
	"context"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
)

const (
	askFirstEvery = time.Second
	// missesToStandIn keeps one slow answer from being taken for the loss of a machine.
	missesToStandIn = 3
)

// StandBy enrols members and users whenever the first registrar does not answer, until ctx ends.
// It is silent otherwise, since what it signs is good only for as long as its own server is not revoked.
func StandBy(ctx context.Context, h home.Home, log *slog.Logger) error {
	// The keys come with a certificate, and the bus refuses them until it has been told of them.
	for bus.Pause(ctx, askFirstEvery) {
		authority, id, err := auth.OpenStandby(h)
		if err != nil {
			continue
		}
		nc, err := bus.ConnectService(id, slog.New(slog.DiscardHandler))
		if err != nil {
			return err
		}
		r := &registrar{Config: Config{Home: h, Authority: authority, Log: log}, nc: nc}
		err = r.standIn(ctx)
		if nc.Close(); err != nil {
			log.Warn("cannot stand in for the first server's registrar", "error", err)
		}
	}
	return nil
}

func (r *registrar) standIn(ctx context.Context) error {
	for r.await(ctx, false, missesToStandIn) {
		stop, err := bus.Serve(ctx, r.nc, serviceName+"-standby", about, r.enrolment())
		if err != nil {
			return err
		}
		r.Log.Info("the first server does not answer; this one enrols members and users meanwhile")
		r.await(ctx, true, 1)
		stop()
	}
	return nil
}

// await reports whether the first registrar has answered, or not, so many times in a row while the bus was in reach.
func (r *registrar) await(ctx context.Context, answers bool, times int) bool {
	for n := 0; !r.nc.IsClosed() && bus.Pause(ctx, askFirstEvery); {
		if r.nc.Status() != nats.CONNECTED {
			continue
		}
		if _, err := r.nc.Request("$SRV.PING."+serviceName, nil, askFirstEvery); answers != (err == nil) {
			n = 0
		} else if n++; n == times {
			return true
		}
	}
	return false
}
