// Package tunnel carries ordered, flow-controlled streams over the bus, between a user and a member.
//
// Both subjects of a tunnel name the two ends, so the bus's permissions keep everyone else out, and no reply subject is ever followed.
// Nothing is sent twice: a frame that the bus loses, or a peer that falls silent, ends the tunnel with an error.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
)

const (
	// MaxFrame bounds a frame, and window the frames that are on their way or unread.
	MaxFrame = 32 << 10
	window   = 16
	// Silence is counted in pings and not by the clock, so that an end which was itself held up does not blame its peer.
	pingEvery   = time.Second
	silentPings = 8
)

// Every message says how many frames its sender has sent and taken, so even a ping shows a gap, and makes up for a lost one.
const (
	opHeader, channelHeader = "Sublet-Op", "Sublet-Channel"
	sentHeader, takenHeader = "Sublet-Sent", "Sublet-Taken"

	opOpen, opFrame, opNote, opPing, opClose = "open", "frame", "note", "ping", "close"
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
)

// ErrBroken means that data may have been lost.
var ErrBroken = errors.New("the connection broke")

type frame struct {
	channel Channel
	data    []byte
}

// Conn is one end of a tunnel. One goroutine may receive while any number send.
type Conn struct {
	nc            *nats.Conn
	peer, subject string
	// user is the context of whoever dialled or serves, who may still be receiving after the tunnel's end.
	user context.Context
	// The cause of ctx's end is io.EOF if either end closed the tunnel in good order.
	ctx    context.Context
	cancel context.CancelCauseFunc

	frames chan frame
	notes  chan []byte
	// unacknowledged holds a token for each frame that the peer has yet to take.
	unacknowledged chan struct{}
	taken          atomic.Uint64
	silence        atomic.Int32
	// These belong to the subscription's goroutine.
	received, acknowledged uint64

	sending sync.Mutex
	sent    uint64
}

func newConn(ctx context.Context, nc *nats.Conn, peer, subject string) *Conn {
	c := &Conn{
		nc: nc, peer: peer, subject: subject, user: ctx,
		frames: make(chan frame, window), notes: make(chan []byte, 1), unacknowledged: make(chan struct{}, window),
	}
	c.ctx, c.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	return c
}

// Context ends with the tunnel, perhaps while frames are still to be received.
func (c *Conn) Context() context.Context { return c.ctx }

// Send waits until the peer has room for a frame of at most MaxFrame bytes.
func (c *Conn) Send(channel Channel, data []byte) error {
	select {
	case c.unacknowledged <- struct{}{}:
	case <-c.ctx.Done():
	}
	if c.ctx.Err() == nil {
		if err := c.publish(opFrame, &nats.Msg{Data: data, Header: nats.Header{channelHeader: {strconv.Itoa(int(channel))}}}); err != nil {
			c.breakOff("the bus went out of reach")
		}
	}
	return context.Cause(c.ctx)
}

// SendAll sends what r holds. It returns only r's errors: the tunnel's are for the receiver to find.
func (c *Conn) SendAll(channel Channel, r io.Reader) error {
	for buffer := make([]byte, MaxFrame); c.ctx.Err() == nil; {
		n, err := r.Read(buffer)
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

// Receive returns the next frame. After the last it returns why the tunnel ended, which is io.EOF if nothing went wrong.
func (c *Conn) Receive() (Channel, []byte, error) {
	var f frame
	select {
	case f = <-c.frames:
	case <-c.ctx.Done():
		if len(c.frames) == 0 {
			return 0, nil, context.Cause(c.ctx)
		}
		f = <-c.frames
	}
	if c.taken.Add(1)%(window/4) == 0 && c.ctx.Err() == nil {
		c.ping()
	}
	return f.channel, f.data, nil
}

// Note sends a small message that does not wait behind frames. Of those that are unread, only the latest is kept.
func (c *Conn) Note(data []byte) {
	_ = c.publish(opNote, &nats.Msg{Data: data}) // Nothing depends on a note.
}

// Notes gives the peer's notes.
func (c *Conn) Notes() <-chan []byte { return c.notes }

// Close ends the tunnel. The peer receives what was sent, and then err, or io.EOF if that is nil.
func (c *Conn) Close(err error) {
	if c.ctx.Err() != nil {
		return
	}
	msg := &nats.Msg{}
	if err == nil {
		err = io.EOF
	} else {
		msg = bus.Refusal("", err)
	}
	_ = c.publish(opClose, msg) // Then the peer finds out from the silence.
	c.cancel(err)
}

func (c *Conn) breakOff(format string, args ...any) {
	c.Close(fmt.Errorf("%w: %s", ErrBroken, fmt.Sprintf(format, args...)))
}

func (c *Conn) ping() {
	_ = c.publish(opPing, &nats.Msg{}) // The next one says the same.
}

func (c *Conn) publish(op string, msg *nats.Msg) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	if msg.Subject = c.subject; msg.Header == nil {
		msg.Header = nats.Header{}
	}
	msg.Header.Set(opHeader, op)
	msg.Header.Set(sentHeader, strconv.FormatUint(c.sent, 10))
	msg.Header.Set(takenHeader, strconv.FormatUint(c.taken.Load(), 10))
	if op == opFrame {
		c.sent++
	}
	return c.nc.PublishMsg(msg)
}

func (c *Conn) keepAlive() {
	for bus.Pause(c.ctx, pingEvery) {
		if c.silence.Add(1) > silentPings {
			c.breakOff("nothing has come from %s for %s", c.peer, silentPings*pingEvery)
			return
		}
		c.ping()
	}
}

// deliver never waits for the receiver, since on a member all tunnels share one subscription.
func (c *Conn) deliver(msg *nats.Msg) {
	if c.ctx.Err() != nil {
		return
	}
	if err := bus.ProblemIn(msg); err != nil {
		c.cancel(err)
		return
	}
	c.silence.Store(0)
	sent, errSent := strconv.ParseUint(msg.Header.Get(sentHeader), 10, 64)
	taken, errTaken := strconv.ParseUint(msg.Header.Get(takenHeader), 10, 64)
	if errSent != nil || errTaken != nil || sent != c.received {
		c.breakOff("the bus lost some of what %s sent", c.peer)
		return
	}
	for ; c.acknowledged < taken && len(c.unacknowledged) > 0; c.acknowledged++ {
		<-c.unacknowledged
	}
	switch msg.Header.Get(opHeader) {
	case opFrame:
		channel, err := strconv.ParseUint(msg.Header.Get(channelHeader), 10, 8)
		if err != nil || len(msg.Data) > MaxFrame || len(c.frames) == window {
			c.breakOff("%s sent more than there is room for", c.peer)
			return
		}
		c.received++
		c.frames <- frame{Channel(channel), msg.Data}
	case opNote:
		select {
		case <-c.notes:
		default:
		}
		c.notes <- msg.Data[:min(len(msg.Data), MaxFrame)]
	case opClose:
		c.cancel(io.EOF)
	}
}
