package tunnel

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
)

const (
	// MaxRequest bounds the message that opens a tunnel.
	MaxRequest = 128 << 10
	// What waits for the subscription is bounded by the windows, unless a caller ignores its own.
	maxQueued, maxQueuedBytes = 1 << 16, maxUnread
)

// Handler serves one tunnel, which is closed with the error that it returns. It calls Accept before it sends anything,
// and must return once the tunnel's context has ended.
type Handler func(c *Conn, caller string, request []byte) error

// Accept lets the caller's Dial return.
func (c *Conn) Accept() error { return c.Send(accepted, nil) }

type server struct {
	kind
	nc      *nats.Conn
	name    string
	handle  Handler
	running sync.WaitGroup

	mu sync.Mutex
	// open is keyed by the caller's inbox, which names the caller, so that knowing another's id is of no use.
	open     map[string]*Conn
	byCaller map[string]*callerShare
}

type callerShare struct {
	open   int
	unread atomic.Int64
}

// Serve answers the tunnels to a member's guests until ctx ends.
func Serve(ctx context.Context, nc *nats.Conn, member string, handle Handler) error {
	return toGuests.serve(ctx, nc, member, handle)
}

// ServeHolder is Serve for a holder of chunks.
func ServeHolder(ctx context.Context, nc *nats.Conn, holder string, handle Handler) error {
	return toHolders.serve(ctx, nc, holder, handle)
}

func (k kind) serve(ctx context.Context, nc *nats.Conn, name string, handle Handler) error {
	s := &server{kind: k, nc: nc, name: name, handle: handle}
	s.open, s.byCaller = map[string]*Conn{}, map[string]*callerShare{}
	sub, err := nc.Subscribe(k.subject(bus.Any, name, bus.Any), func(msg *nats.Msg) { s.route(ctx, msg) })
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
	caller := bus.Sender(msg.Subject)
	// Permissions do not cover a reply subject, so only its last word is believed.
	if msg.Reply != s.inbox(caller, s.name, msg.Reply[strings.LastIndexByte(msg.Reply, '.')+1:]) {
		return
	}
	var refusal error
	s.mu.Lock()
	c := s.open[msg.Reply]
	if c == nil && bus.ProblemIn(msg) == nil {
		refusal = s.admit(ctx, caller, msg)
	}
	s.mu.Unlock()
	if c != nil {
		c.deliver(msg)
	} else if refusal != nil {
		_ = s.nc.PublishMsg(bus.Refusal(msg.Reply, refusal)) // Then the caller finds out from the silence.
	}
}

// admit handles a message for a tunnel that is not open.
func (s *server) admit(ctx context.Context, caller string, msg *nats.Msg) error {
	share := s.byCaller[caller]
	if share == nil {
		share = &callerShare{}
	}
	h, request, ok := parse(msg.Data)
	switch {
	case !ok:
		return fleet.Refuse(fleet.Invalid, "%s and %s run different releases; upgrade sublet on both", caller, s.name)
	case h.op == opClose:
		return nil
	case h.op != opOpen:
		return fmt.Errorf("%w: %s no longer knows of it, as after a restart of its agent", ErrBroken, s.name)
	case ctx.Err() != nil:
		return fleet.Refuse(fleet.TryLater, "the agent of %s is stopping; try again once it is back", s.name)
	case len(request) > MaxRequest:
		return fleet.Refuse(fleet.Invalid, "the request is over %d KiB; shorten it", MaxRequest>>10)
	case len(s.open) >= s.maxOpen || share.open >= s.maxPerCaller:
		return fleet.Refuse(fleet.TryLater, "%s has as many %s open as it allows, %d for one user and %d in all; close some",
			s.name, s.what, s.maxPerCaller, s.maxOpen)
	}
	c := newConn(ctx, s.nc, s.kind, caller, msg.Reply)
	c.allUnread, s.open[msg.Reply], s.byCaller[caller] = &share.unread, c, share
	share.open++
	s.running.Go(func() { s.run(ctx, c, request) })
	return nil
}

func (s *server) run(ctx context.Context, c *Conn, request []byte) {
	defer context.AfterFunc(ctx, func() { c.breakOff("the agent of %s was stopped", s.name) })()
	go c.keepAlive()
	c.Close(s.handle(c, c.peer, request))
	// What was never read no longer counts against the caller.
	c.mu.Lock()
	c.allUnread.Add(-int64(c.unreadBytes))
	c.allUnread = new(atomic.Int64)
	c.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, c.subject)
	if s.byCaller[c.peer].open--; s.byCaller[c.peer].open == 0 {
		delete(s.byCaller, c.peer)
	}
}
