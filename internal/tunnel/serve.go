package tunnel

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
)

const (
	// MaxRequest bounds the message that opens a tunnel.
	MaxRequest = 128 << 10
	// The tunnels that one member has open, in all and to one caller.
	maxOpen, maxPerCaller = 128, 64
	// What waits for the subscription is bounded by the windows, unless a caller ignores its own.
	maxQueued, maxQueuedBytes = 16384, maxOpen * window * MaxFrame
)

// Handler serves one tunnel, which is closed with the error that it returns. It calls Accept before it sends anything,
// and must return once the tunnel's context has ended.
type Handler func(c *Conn, caller string, request []byte) error

// Accept lets the caller's Dial return.
func (c *Conn) Accept() error { return c.Send(accepted, nil) }

type server struct {
	nc      *nats.Conn
	member  string
	handle  Handler
	running sync.WaitGroup

	mu sync.Mutex
	// open is keyed by subject, which names the caller, so that knowing another's id is of no use.
	open     map[string]*Conn
	byCaller map[string]int
}

// Serve answers the tunnels to a member until ctx ends.
func Serve(ctx context.Context, nc *nats.Conn, member string, handle Handler) error {
	s := &server{nc: nc, member: member, handle: handle, open: map[string]*Conn{}, byCaller: map[string]int{}}
	sub, err := nc.Subscribe(bus.Tunnel(bus.Any, member, bus.Any), func(msg *nats.Msg) { s.route(ctx, msg) })
	if err != nil {
		return err
	}
	if err := sub.SetPendingLimits(maxQueued, maxQueuedBytes); err != nil {
		return err
	}
	<-ctx.Done()
	// Whoever takes the lock after this sees that ctx has ended, and starts no handler.
	s.mu.Lock()
	err = sub.Unsubscribe()
	s.mu.Unlock()
	if s.running.Wait(); errors.Is(err, nats.ErrConnectionClosed) {
		return nil
	}
	return err
}

func (s *server) route(ctx context.Context, msg *nats.Msg) {
	caller, op := bus.Sender(msg.Subject), msg.Header.Get(opHeader)
	back := bus.TunnelInbox(caller, s.member, msg.Subject[strings.LastIndexByte(msg.Subject, '.')+1:])
	var refusal error
	s.mu.Lock()
	c := s.open[msg.Subject]
	switch {
	case c != nil, op != opOpen && op != opPing:
	case op == opPing:
		refusal = fmt.Errorf("%w: %s no longer knows of it, as after a restart of its agent", ErrBroken, s.member)
	case ctx.Err() != nil:
		refusal = fleet.Refuse(fleet.TryLater, "the agent of %s is stopping; try again once it is back", s.member)
	case len(msg.Data) > MaxRequest:
		refusal = fleet.Refuse(fleet.Invalid, "the request is over %d KiB; shorten it", MaxRequest>>10)
	case len(s.open) >= maxOpen || s.byCaller[caller] >= maxPerCaller:
		refusal = fleet.Refuse(fleet.TryLater, "%s has as many commands and connections open as it allows, %d for one user and %d in all; close some",
			s.member, maxPerCaller, maxOpen)
	default:
		opened := newConn(ctx, s.nc, caller, back)
		s.open[msg.Subject] = opened
		s.byCaller[caller]++
		s.running.Go(func() { s.run(ctx, opened, msg) })
	}
	s.mu.Unlock()
	if c != nil {
		c.deliver(msg)
	} else if refusal != nil {
		_ = s.nc.PublishMsg(bus.Refusal(back, refusal)) // Then the caller finds out from the silence.
	}
}

func (s *server) run(ctx context.Context, c *Conn, open *nats.Msg) {
	defer context.AfterFunc(ctx, func() { c.breakOff("the agent of %s was stopped", s.member) })()
	go c.keepAlive()
	c.Close(s.handle(c, c.peer, open.Data))
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, open.Subject)
	if s.byCaller[c.peer]--; s.byCaller[c.peer] == 0 {
		delete(s.byCaller, c.peer)
	}
}
