package remote

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/tunnel"
)

// keepIdle lets the steps of a transfer share a tunnel, and so what that has learnt of the link.
const keepIdle = 3 * time.Second

// directAgainAfter is how long a silent route keeps to the bus.
const directAgainAfter = 10 * time.Minute

type route struct {
	conn           *nats.Conn
	caller, holder string
}

// session is the one tunnel that carries all requests from a connection to a holder. However many transfers there
// are, they then have one window between them.
type session struct {
	route
	hangUp context.CancelFunc
	// The tunnel is set before opened is closed, and err before ended is.
	opened, ended chan struct{}
	tunnel        *tunnel.Conn
	err           error

	// direct takes the requests over from the tunnel, once the holder's offer has been taken.
	direct atomic.Pointer[direct]

	// These are guarded by the lock of sessions.
	last    uint64
	waiting map[uint64]chan *nats.Msg
	idle    *time.Timer
	offered bool
}

var sessions = struct {
	sync.Mutex
	open map[route]*session
	// silent routes have had a direct connection that opened and then carried nothing, and would again.
	silent map[route]bool
}{open: map[route]*session{}, silent: map[route]bool{}}

// join numbers a request, on a new session if need be. leave must follow.
func join(r route) (s *session, number uint64, reply chan *nats.Msg) {
	sessions.Lock()
	defer sessions.Unlock()
	if s = sessions.open[r]; s == nil {
		ctx, hangUp := context.WithCancel(context.Background())
		s = &session{route: r, hangUp: hangUp, opened: make(chan struct{}), ended: make(chan struct{})}
		s.waiting, s.idle = map[uint64]chan *nats.Msg{}, time.AfterFunc(keepIdle, s.endIfIdle)
		sessions.open[r] = s
		go s.run(ctx)
	}
	s.last++
	s.waiting[s.last] = make(chan *nats.Msg, 1)
	return s, s.last, s.waiting[s.last]
}

func (s *session) leave(number uint64) {
	sessions.Lock()
	defer sessions.Unlock()
	if delete(s.waiting, number); len(s.waiting) == 0 {
		s.idle.Reset(keepIdle)
	}
}

func (s *session) endIfIdle() {
	sessions.Lock()
	defer sessions.Unlock()
	if len(s.waiting) == 0 {
		s.forgetLocked()
	}
}

func (s *session) forgetLocked() {
	if s.hangUp(); sessions.open[s.route] == s {
		delete(sessions.open, s.route)
	}
}

// HangUp ends the tunnels of a connection that is about to close, which spares their holders a wait.
func HangUp(conn *nats.Conn) {
	var ending []*session
	sessions.Lock()
	for r, s := range sessions.open {
		if r.conn == conn {
			s.forgetLocked()
			ending = append(ending, s)
		}
	}
	sessions.Unlock()
	for _, s := range ending {
		<-s.ended
	}
}

func (s *session) run(ctx context.Context) {
	if s.tunnel, s.err = tunnel.DialHolder(ctx, s.conn, s.caller, s.holder); s.err == nil {
		close(s.opened)
		s.err = s.receive(s.tunnel)
		s.tunnel.Close(s.err)
	}
	sessions.Lock()
	s.forgetLocked()
	sessions.Unlock()
	close(s.ended)
}

// goDirect moves the session to a connection of its own. If that breaks the session ends, and its requests are sent
// again.
func (s *session) goDirect(offer nats.Header) {
	d, err := takeOffer(s.tunnel.Context(), ownAddress(s.conn), offer)
	if err != nil {
		return // The bus goes on carrying it.
	}
	s.direct.Store(d)
	err = s.receive(d)
	sessions.Lock()
	defer sessions.Unlock()
	if s.forgetLocked(); errors.Is(err, os.ErrDeadlineExceeded) {
		sessions.silent[s.route] = true
		time.AfterFunc(directAgainAfter, func() {
			sessions.Lock()
			defer sessions.Unlock()
			delete(sessions.silent, s.route)
		})
	}
}

func (s *session) link() link {
	if d := s.direct.Load(); d != nil {
		return d
	}
	return s.tunnel
}

func (s *session) receive(l link) error {
	for {
		number, reply, err := receive(l)
		if err != nil {
			return err
		}
		sessions.Lock()
		if reply.Header.Get(addressHeader) != "" && !s.offered && !sessions.silent[s.route] {
			s.offered = true
			go s.goDirect(reply.Header)
		}
		select {
		case s.waiting[number] <- reply:
		default:
		}
		sessions.Unlock()
	}
}

// moved is when data last went through in either direction, for any request.
func (s *session) moved() time.Time {
	select {
	case <-s.opened:
		if d := s.direct.Load(); d != nil && d.moved.Load() > s.tunnel.Moved().UnixNano() {
			return time.Unix(0, d.moved.Load())
		}
		return s.tunnel.Moved()
	default:
		return time.Time{}
	}
}

// exchange asks once, and fails only if no reply came. It advances moved for as long as the tunnel carries anything,
// since a request may be waiting its turn behind others.
func (c Client) exchange(ctx context.Context, request *nats.Msg, moved *time.Time) (*nats.Msg, error) {
	s, number, replies := join(route{c.Conn, c.Caller, c.Holder})
	defer s.leave(number)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var ended bool
	for opened := s.opened; !ended; {
		var stalled <-chan time.Time
		if c.Patience > 0 {
			stalled = time.After(c.Patience - time.Since(*moved))
		}
		select {
		case <-opened:
			opened = nil
			go func() { _ = send(ctx, s.link(), number, request) }() // A failure ends the session.
		case reply := <-replies:
			return reply, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-s.ended:
			ended = true
		case <-stalled:
		}
		if at := s.moved(); at.After(*moved) {
			*moved = at
		}
		if !ended && c.outOfPatience(*moved) {
			return nil, context.DeadlineExceeded
		}
	}
	if len(replies) > 0 {
		return <-replies, nil
	}
	return nil, s.err
}
