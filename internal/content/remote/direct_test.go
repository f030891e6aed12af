package remote

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pki"
)

// near is a client and the holder of one chunk, both beside the bus.
type near struct {
	bustest.Bus
	Client
	t     *testing.T
	chunk []byte
	stop  func()
}

func newNear(t *testing.T) *near {
	manifest, read := randomFile(t, content.MaxChunk)
	n := &near{Bus: bustest.Start(t), t: t, chunk: read(content.HashOf(content.Chunks(manifest)[0].GetHash()))}
	n.Client = Client{Conn: n.Connect("m1").Conn(), Caller: "m1", Holder: "m2", Grant: "granted", Patience: time.Minute}
	n.serve()
	return n
}

func (n *near) serve() {
	ctx, cancel := context.WithCancel(n.t.Context())
	holder, served := n.Connect("m2").Conn(), make(chan error)
	go func() {
		defer close(served)
		served <- Serve(ctx, holder, "m2", func(ctx context.Context, req Request) ([]byte, error) {
			if req.Caller != "m1" || req.GetGrant() != "granted" {
				return nil, fleet.Refuse(fleet.Forbidden, "that is not granted")
			}
			return req.Answer(ctx, content.Reader(func(content.Hash) []byte { return n.chunk }))
		})
	}()
	n.stop = func() { cancel(); n.Must(<-served) }
	n.t.Cleanup(n.stop)
}

// get returns how many bytes the bus has carried for one chunk.
func (n *near) get() int {
	n.t.Helper()
	before := n.Conn.Stats().InBytes
	data, err := n.Get(n.t.Context(), []content.Hash{content.Sum(n.chunk)})
	if n.Must(err); !bytes.Equal(data[0], n.chunk) {
		n.t.Fatal("the chunk has arrived wrong")
	}
	return int(n.Conn.Stats().InBytes - before)
}

func (n *near) goDirect() *direct {
	n.t.Helper()
	for deadline := time.Now().Add(time.Minute); n.get() >= len(n.chunk); {
		if time.Now().After(deadline) {
			n.t.Fatal("the transfer stays on the bus")
		}
	}
	sessions.Lock()
	defer sessions.Unlock()
	return sessions.open[route{n.Conn, n.Caller, n.Holder}].direct.Load()
}

func TestALargeTransferLeavesTheBusAndOutlivesItsConnection(t *testing.T) {
	n := newNear(t)
	if n.get() < len(n.chunk) {
		t.Error("a first chunk has not come over the bus")
	}
	d := n.goDirect()
	other := n.Client
	other.Grant = "another"
	if _, err := other.Get(t.Context(), []content.Hash{{}}); fleet.CodeOf(err) != fleet.Forbidden {
		t.Errorf("what was not granted gave %v", err)
	}

	n.Must(d.socket.Close())
	n.get()
	n.goDirect()
	n.stop()
	other.Patience = 200 * time.Millisecond
	if _, err := other.Get(t.Context(), []content.Hash{{}}); err == nil || fleet.CodeOf(err) == fleet.Forbidden {
		t.Errorf("a holder that has gone gave %v", err)
	}
	n.serve()
	d = n.goDirect()

	// The bus closes the connection of a caller that is revoked.
	n.Conn.Close()
	HangUp(n.Conn)
	<-d.Context().Done()
}

func TestAConnectionThatFallsSilentGivesWayToTheBus(t *testing.T) {
	t.Parallel()
	n := newNear(t)
	d := n.goDirect()
	d.turn.take(t.Context()) // Nothing more is sent on it, not even a ping.
	if n.get() < len(n.chunk) || d.Context().Err() == nil {
		t.Error("the transfer is still on the silent connection")
	}
}

func TestDirectTransferCanBeTurnedOff(t *testing.T) {
	t.Setenv(DirectEnv, "off")
	n := newNear(t)
	for sent := 0; sent < 4*offerAfter; sent += len(n.chunk) {
		if n.get() < len(n.chunk) {
			t.Fatal("a chunk has come another way")
		}
	}
}

func TestWhatShrinksIsCompressed(t *testing.T) {
	n := newNear(t)
	n.chunk = bytes.Repeat([]byte("import torch\n"), 20_000)
	if carried := n.get(); carried > len(n.chunk)/10 {
		t.Errorf("%d bytes took %d", len(n.chunk), carried)
	}
}

func TestAnOfferIsGoodOnlyAsItWasMade(t *testing.T) {
	nc, loopback := bustest.Start(t).Connect("m2").Conn(), netip.MustParseAddr("127.0.0.1")
	another, err := pki.SelfSigned()
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		own           netip.Addr
		header, value string
		good          bool
	}{
		"as it was made":      {own: loopback, good: true},
		"with another ticket": {own: loopback, header: ticketHeader, value: "guess"},
		"of another certificate": {
			own: loopback, header: certificateHeader, value: base64.StdEncoding.EncodeToString(another.Certificate[0]),
		},
		"of loopback, from afar": {own: netip.MustParseAddr("192.0.2.1")},
	} {
		o := &offerer{nc: nc, serve: func(l link) { _ = l.SendMessage(t.Context(), []byte("served"), nil) }}
		reply := &nats.Msg{Data: make([]byte, offerAfter)}
		o.consider(t.Context(), &nats.Msg{Header: nats.Header{fromHeader: {loopback.String()}}}, reply)
		reply.Header.Set(c.header, c.value)
		d, err := takeOffer(t.Context(), c.own, reply.Header)
		if err == nil {
			_, err = d.ReceiveMessage()
		}
		if (err == nil) != c.good || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("an offer %s gave %v", name, err)
		}
	}
}
