package remote

import (
	"context"
	"encoding/binary"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// maxInFlight bounds the requests that a holder works on. Of each caller's, bus.PerCaller are in line for that.
	maxInFlight = 16
	// One tunnel's requests that have no answer yet, and of those, the long ones and the gets whose chunks are in memory.
	maxWaiting, maxLong, maxGets = 128, 8, 6
	// longRequest is more than a get takes.
	longRequest = 64 << 10
)

// Request is one operation, as a holder sees it.
type Request struct {
	*pb.BlobRequest
	Caller, Op, Keyspace string
	// Chunks are those of a put.
	Chunks [][]byte
}

// Handler answers a request with the body of its reply.
type Handler func(ctx context.Context, req Request) ([]byte, error)

type server struct {
	handle Handler
	slots  slots

	mu      sync.Mutex
	callers map[string]*line
}

// line is shared by one caller's tunnels.
type line struct {
	slots
	tunnels int
}

// slots is a semaphore that serves first who came first.
type slots chan struct{}

func (s slots) take(ctx context.Context) bool {
	select {
	case s <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s slots) give() { <-s }

// Serve answers a holder's requests until ctx ends.
func Serve(ctx context.Context, nc *nats.Conn, holder string, handle Handler) error {
	s := &server{handle: handle, slots: make(slots, maxInFlight), callers: map[string]*line{}}
	return tunnel.ServeHolder(ctx, nc, holder, func(c *tunnel.Conn, caller string, _ []byte) error {
		if err := c.Accept(); err != nil {
			return err
		}
		own, leave := s.enter(caller)
		defer leave()
		// The caller asks again on the bus if a direct connection ends.
		o := &offerer{nc: nc, serve: func(l link) { _ = s.serve(ctx, l, caller, own, nil) }}
		return s.serve(ctx, c, caller, own, o)
	})
}

func (s *server) enter(caller string) (own slots, leave func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.callers[caller]
	if l == nil {
		l = &line{slots: make(slots, bus.PerCaller)}
		s.callers[caller] = l
	}
	l.tunnels++
	return l.slots, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.tunnels--; l.tunnels == 0 {
			delete(s.callers, caller)
		}
	}
}

// serve turns nothing away for want of room, since it would be sent again. It stops reading, and the caller waits.
// o is nil for a link that is direct already.
func (s *server) serve(ctx context.Context, c link, caller string, own slots, o *offerer) error {
	open := c.Context()
	waiting, longs, gets := make(slots, maxWaiting), make(slots, maxLong), make(slots, maxGets)
	for waiting.take(open) {
		number, msg, err := receive(c)
		if err != nil {
			return err
		}
		op := msg.Header.Get(opHeader)
		long := op == OpPut || len(msg.Data) > longRequest
		if long && !longs.take(open) {
			break
		}
		go func() {
			defer waiting.give()
			if long {
				defer longs.give()
			}
			if op == OpGet {
				if !gets.take(open) {
					return
				}
				defer gets.give()
			}
			// A holder that is stopping stays silent, so that the caller asks its successor.
			if reply := s.answer(ctx, open, own, caller, msg); reply != nil && ctx.Err() == nil {
				if o != nil && bus.ProblemIn(reply) == nil {
					o.consider(open, msg, reply)
				}
				_ = send(open, c, number, reply) // The caller asks again.
			}
		}()
	}
	return context.Cause(open)
}

// answer returns nil if the tunnel ends before the request's turn. The reply is sent without a slot, so that a slow
// link holds up nobody else.
func (s *server) answer(ctx, open context.Context, own slots, caller string, msg *nats.Msg) *nats.Msg {
	for _, turn := range []slots{own, s.slots} {
		if !turn.take(open) {
			return nil
		}
		defer turn.give()
	}
	reply := &nats.Msg{}
	req, err := parse(caller, msg)
	if err == nil {
		reply.Data, err = s.handle(tracing.Extract(ctx, msg.Header), req)
	}
	if err != nil {
		return bus.Refusal("", err)
	}
	return reply
}

func parse(caller string, msg *nats.Msg) (Request, error) {
	req := Request{
		BlobRequest: &pb.BlobRequest{}, Caller: caller, Op: msg.Header.Get(opHeader),
		Keyspace: msg.Header.Get(keyspaceHeader),
	}
	var err error
	if req.Op == OpPut {
		req.Chunks, err = Unframe(msg.Data)
	} else {
		err = bus.Decode(msg.Data, req.BlobRequest)
	}
	if err != nil {
		return req, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	return req, nil
}

// ErrTooMany refuses a get that is more than a batch.
var ErrTooMany error = fleet.Refuse(fleet.Invalid, "more chunks were asked for than one message holds")

// Answer is the reply to a get.
func (r Request) Answer(ctx context.Context, source content.Source) ([]byte, error) {
	if len(r.GetHashes()) > content.MaxBatchChunks {
		return nil, ErrTooMany
	}
	var chunks [][]byte
	var total int
	for _, raw := range r.GetHashes() {
		data, err := source.Get(ctx, []content.Hash{content.HashOf(raw)})
		if err != nil {
			return nil, err
		}
		if total += len(data[0]); total > content.MaxBatchBytes {
			return nil, ErrTooMany
		}
		chunks = append(chunks, data[0])
	}
	body := make([]byte, 0, total+len(chunks)*binary.MaxVarintLen32)
	for _, data := range chunks {
		body = AppendFrame(body, data)
	}
	return body, nil
}
