// Package tunnel carries ordered, flow-controlled streams over the bus: from a user to a guest's member, and from
// anyone to a holder of chunks.
//
// Both subjects of a tunnel name the two ends, so the bus's permissions keep everyone else out.
// Nothing is sent twice: a frame that the bus loses, or a peer that falls silent, ends the tunnel with an error.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/wake"
)

const (
	// Silence is counted in pings and not by the clock, so that an end which was itself held up does not blame its peer.
	pingEvery   = time.Second
	silentPings = 8
	// maxUnread bounds what waits in all the tunnels that one caller has to one server.
	maxUnread = 128 << 20
	readBytes = 32 << 10
)

// Channel says what a frame holds. All channels share one order and one window.
type Channel uint8

// The channels.
const (
	accepted Channel = iota
	// Data is the main stream in either direction, and End its end.
	Data
	End
	Stderr
	Result

	shortMessage
	messagePart
	lastMessagePart
)

// ErrBroken means that data may have been lost.
var ErrBroken = errors.New("the connection broke")

type frame struct {
	channel Channel
	data    []byte
}

// Conn is one end of a tunnel. One goroutine may receive while any number send.
type Conn struct {
	nc                   *nats.Conn
	peer, subject, reply string
	// user is the context of whoever dialled or serves, who may still be receiving after the tunnel's end.
	user context.Context
	// The cause of ctx's end is io.EOF if either end closed the tunnel in good order.
	ctx    context.Context
	cancel context.CancelCauseFunc

	notes         chan []byte
	arrived, room wake.Signal
	// Senders line up for these, first come first served: one frame at a time, and one long message.
	frameTurn, messageTurn chan struct{}
	silence                atomic.Int32
	spoke                  atomic.Bool
	// allUnread is shared with the peer's other tunnels.
	allUnread *atomic.Int64
	// The long message so far belongs to the receiver.
	parts     [][]byte
	partBytes int

	// mu is never held while publishing, which can block.
	mu                            sync.Mutex
	window                        window
	unread                        []frame
	unreadBytes                   int
	received, taken, acknowledged uint32
	moved                         time.Time

	sending sync.Mutex
	sent    uint32
	buffer  []byte
}

func newConn(ctx context.Context, nc *nats.Conn, k kind, peer, subject string) *Conn {
	c := &Conn{
		nc: nc, peer: peer, subject: subject, user: ctx, notes: make(chan []byte, 1), allUnread: new(atomic.Int64),
		arrived: wake.New(), room: wake.New(), frameTurn: make(chan struct{}, 1), messageTurn: make(chan struct{}, 1),
		window: window{size: firstWindow, most: float64(k.window)},
	}
	c.ctx, c.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	return c
}

// Context ends with the tunnel, perhaps while frames are still to be received.
func (c *Conn) Context() context.Context { return c.ctx }

// Moved is when a frame last arrived, or the peer last took one. It is zero until one has, after the opening.
func (c *Conn) Moved() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.moved
}

// Send waits until the peer has room for a frame of at most MaxFrame bytes.
func (c *Conn) Send(channel Channel, data []byte) error {
	c.frameTurn <- struct{}{}
	defer func() { <-c.frameTurn }()
	for c.ctx.Err() == nil && !c.reserve(len(data)) {
		select {
		case <-c.room:
		case <-c.ctx.Done():
		}
	}
	if c.ctx.Err() == nil && c.publish(opFrame, channel, data) != nil {
		c.breakOff("the bus went out of reach")
	}
	return context.Cause(c.ctx)
}

func (c *Conn) reserve(length int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.window.admits(length) {
		return false
	}
	c.window.add(length, time.Now())
	return true
}

func (c *Conn) frameSize() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.window.frameSize()
}

// SendAll sends what r holds. It returns only r's errors: the tunnel's are for the receiver to find.
func (c *Conn) SendAll(channel Channel, r io.Reader) error {
	for buffer := make([]byte, readBytes); c.ctx.Err() == nil; {
		n, err := r.Read(buffer[:min(len(buffer), c.frameSize())])
		if n > 0 {
			_ = c.Send(channel, buffer[:n])
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Receive returns the next frame. After the last it returns why the tunnel ended,
// which is io.EOF if nothing went wrong.
func (c *Conn) Receive() (Channel, []byte, error) {
	for {
		ended := context.Cause(c.ctx)
		if f, ok := c.take(); ok {
			if ended == nil {
				c.ping()
			}
			return f.channel, f.data, nil
		}
		if ended != nil {
			return 0, nil, ended
		}
		select {
		case <-c.arrived:
		case <-c.ctx.Done():
		}
	}
}

func (c *Conn) take() (f frame, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.unread) == 0 {
		return frame{}, false
	}
	f, c.unread[0] = c.unread[0], frame{}
	c.unread, c.unreadBytes = c.unread[1:], c.unreadBytes-len(f.data)-frameCost
	c.allUnread.Add(-int64(len(f.data) + frameCost))
	c.taken++
	return f, true
}

// Note sends a small message that does not wait behind frames. Of those that are unread, only the latest is kept.
func (c *Conn) Note(data []byte) {
	_ = c.publish(opNote, 0, data) // Nothing depends on a note.
}

// Notes gives the peer's notes.
func (c *Conn) Notes() <-chan []byte { return c.notes }

// Close ends the tunnel. The peer receives what was sent, and then err, or io.EOF if that is nil.
func (c *Conn) Close(err error) {
	if c.ctx.Err() != nil {
		return
	}
	// If this cannot be sent, the peer finds out from the silence.
	if err == nil {
		_, err = c.publish(opClose, 0, nil), io.EOF
	} else {
		refusal := bus.Refusal(c.subject, err)
		refusal.Reply = c.reply
		_ = c.nc.PublishMsg(refusal)
	}
	c.cancel(err)
}

func (c *Conn) breakOff(format string, args ...any) {
	c.Close(fmt.Errorf("%w: %s", ErrBroken, fmt.Sprintf(format, args...)))
}

func (c *Conn) ping() {
	_ = c.publish(opPing, 0, nil) // The next one says the same.
}

func (c *Conn) publish(op op, channel Channel, data []byte) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	c.mu.Lock()
	h := header{op, channel, c.sent, c.taken}
	c.mu.Unlock()
	if op == opFrame {
		c.sent++
	}
	c.spoke.Store(true)
	c.buffer = append(h.append(c.buffer[:0]), data...)
	return c.nc.PublishMsg(&nats.Msg{Subject: c.subject, Reply: c.reply, Data: c.buffer})
}

func (c *Conn) keepAlive() {
	for bus.Pause(c.ctx, pingEvery) {
		if c.silence.Add(1) > silentPings {
			c.breakOff("nothing has come from %s for %s", c.peer, silentPings*pingEvery)
			return
		}
		if !c.spoke.Load() {
			c.ping()
		}
		c.spoke.Store(false)
	}
}

// deliver never waits for the receiver, since on a server all tunnels share one subscription.
func (c *Conn) deliver(msg *nats.Msg) {
	if c.ctx.Err() != nil {
		return
	}
	if err := bus.ProblemIn(msg); err != nil {
		c.cancel(err)
		return
	}
	c.silence.Store(0)
	h, data, ok := parse(msg.Data)
	switch {
	case !ok || !c.follow(h):
		c.breakOff("the bus lost some of what %s sent", c.peer)
	case h.op == opFrame && !c.keep(frame{h.channel, data}):
		c.breakOff("%s sent more than there is room for", c.peer)
	case h.op == opNote:
		select {
		case <-c.notes:
		default:
		}
		c.notes <- data[:min(len(data), MaxFrame)]
	case h.op == opClose:
		c.cancel(io.EOF)
	}
}

// follow takes in the peer's counts, and reports whether all of its frames have arrived.
func (c *Conn) follow(h header) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for now := time.Now(); c.acknowledged != h.taken && len(c.window.frames) > 0; c.acknowledged++ {
		c.window.acknowledge(now)
		c.moved = now
		c.room.Raise()
	}
	return h.sent == c.received
}

func (c *Conn) keep(f frame) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return true
	}
	if len(f.data) > MaxFrame || float64(c.unreadBytes) >= c.window.most || c.allUnread.Load() >= maxUnread {
		return false
	}
	c.unread, c.unreadBytes = append(c.unread, f), c.unreadBytes+len(f.data)+frameCost
	c.allUnread.Add(int64(len(f.data) + frameCost))
	if c.received++; f.channel != accepted {
		c.moved = time.Now()
	}
	c.arrived.Raise()
	return true
}
