package bus_test

import (
	"io"
	"log/slog"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
)

const handshakeLimit = 250 * time.Millisecond

type elsewhere struct {
	bus.Locator
	address string
}

func (e elsewhere) Addresses() ([]string, error) { return []string{e.address}, nil }

// connectThrough reaches a real bus by way of a proxy, which first lets meddle hold up each connection.
func connectThrough(t *testing.T, meddle func(client, server net.Conn)) {
	b := bustest.Start(t)
	id, err := auth.Issue(b.Home, fleet.Leader)
	b.Must(err)
	addresses, err := id.Addresses()
	b.Must(err)
	proxy, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	b.Must(err)
	defer func() { b.Must(proxy.Close()) }()
	go func() {
		for client, err := proxy.Accept(); err == nil; client, err = proxy.Accept() {
			go func() {
				defer client.Close()
				server, err := new(net.Dialer).DialContext(t.Context(), "tcp", addresses[0])
				if err != nil {
					return
				}
				defer server.Close()
				meddle(client, server)
				go func() { _, _ = io.Copy(client, server) }()
				_, _ = io.Copy(server, client)
			}()
		}
	}()
	id.Locator = elsewhere{id.Locator, proxy.Addr().String()}
	connected := make(chan struct{})
	nc, err := bus.ConnectService(id, slog.New(slog.DiscardHandler), nats.Timeout(handshakeLimit),
		nats.ConnectHandler(func(*nats.Conn) { close(connected) }))
	b.Must(err)
	defer nc.Close()
	select {
	case <-connected:
	case <-time.After(bus.LongestHandshake):
		t.Fatal("it never connected")
	}
}

func TestAServerThatIsAlwaysTooSlowIsWaitedFor(t *testing.T) {
	connectThrough(t, func(client, server net.Conn) {
		_, _ = io.CopyN(client, server, 1)
		bus.Pause(t.Context(), 2*handshakeLimit)
	})
}

func TestAServerThatSaysNothingIsNotWaitedFor(t *testing.T) {
	var dials atomic.Int32
	connectThrough(t, func(client, _ net.Conn) {
		if dials.Add(1) <= 3 {
			_, _ = io.Copy(io.Discard, client)
		}
	})
}
