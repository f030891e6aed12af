// Package bustest gives a test a real bus of its own.
package bustest

import (
	"context"
	"log/slog"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/home"
)

// Bus is a running server with its stores.
type Bus struct {
	Home home.Home
	t    *testing.T
}

// Start runs a bus until the test ends.
func Start(t *testing.T) Bus {
	t.Helper()
	b, ready, ended := Bus{home.Home(t.TempDir()), t}, make(chan struct{}), make(chan error, 1)
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		ended <- busserver.Run(ctx, busserver.Config{
			Home: b.Home, Log: slog.New(slog.DiscardHandler), Started: func() {}, Ready: func() { close(ready) },
		})
	}()
	t.Cleanup(func() { stop(); b.Must(<-ended) })
	select {
	case <-ready:
	case err := <-ended:
		ended <- nil
		t.Fatal(err)
	}
	return b
}

// Must ends the test on an error.
func (b Bus) Must(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

// Connect connects as the admin, a service or a member, with that identity's real permissions.
func (b Bus) Connect(name string) jetstream.JetStream {
	b.t.Helper()
	id, err := auth.Issue(b.Home, name)
	b.Must(err)
	nc, err := bus.Connect(id, nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	b.Must(err)
	b.t.Cleanup(nc.Close)
	js, err := jetstream.New(nc)
	b.Must(err)
	return js
}
