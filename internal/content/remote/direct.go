package remote

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tunnel"
)

const (
	// Each end sends an empty message every pingEvery, so a path that has begun to drop everything shows as silence.
	pingEvery, longestSilence = time.Second, 8 * time.Second
	// socketBuffer gathers TLS's small records, which would each cost a system call.
	socketBuffer = 256 << 10
)

// direct is a TLS connection between a caller and a holder. Each message follows its length.
type direct struct {
	tls    *tls.Conn
	socket *socket
	// local says that both ends are on one machine.
	local bool
	ctx   context.Context //nolint:containedctx // It is the link's life.
	end   context.CancelCauseFunc
	turn  slots
	// moved is when a message last arrived, in Unix nanoseconds.
	moved atomic.Int64
}

// socket buffers a connection. Only a sender gathers what it writes: TLS also writes by itself, as in a handshake.
type socket struct {
	net.Conn
	in *bufio.Reader

	mu        sync.Mutex
	out       *bufio.Writer
	gathering bool
}

func (s *socket) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.gathering {
		return s.Conn.Write(data)
	}
	return s.out.Write(data)
}

// gather sends what has been gathered so far, and says whether to gather from now on.
func (s *socket) gather(on bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gathering = on
	return s.out.Flush()
}

func (s *socket) Read(into []byte) (int, error) {
	if s.in.Buffered() == 0 {
		_ = s.SetReadDeadline(time.Now().Add(longestSilence)) // The read finds out that it is closed.
	}
	return s.in.Read(into)
}

// newDirect takes over a connection until ctx ends, and shakes hands as a client or a server of TLS.
func newDirect(
	ctx context.Context, conn net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, cfg *tls.Config,
) (*direct, error) {
	s := &socket{Conn: conn, in: bufio.NewReaderSize(conn, socketBuffer), out: bufio.NewWriterSize(conn, socketBuffer)}
	d := &direct{tls: side(s, cfg), socket: s, turn: make(slots, 1)}
	d.local = hostOf(conn.LocalAddr().String()) == hostOf(conn.RemoteAddr().String())
	d.ctx, d.end = context.WithCancelCause(ctx)
	context.AfterFunc(d.ctx, func() { _ = conn.Close() })
	shaking, cancel := context.WithTimeout(ctx, offerLasts)
	defer cancel()
	if err := d.tls.HandshakeContext(shaking); err != nil {
		d.end(err)
		return nil, err
	}
	go func() {
		for bus.Pause(d.ctx, pingEvery) {
			_ = d.SendMessage(d.ctx, nil, nil) // A failure ends the link.
		}
	}()
	return d, nil
}

func (d *direct) Context() context.Context { return d.ctx }

func (d *direct) SendMessage(ctx context.Context, head, body []byte) error {
	if !d.turn.take(ctx) {
		return ctx.Err()
	}
	defer d.turn.give()
	errBefore := d.socket.gather(true)
	_, errHead := d.tls.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(head)+len(body))), head...))
	_, errBody := d.tls.Write(body)
	err := cmp.Or(errBefore, errHead, errBody, d.socket.gather(false))
	if err != nil {
		d.end(err)
	}
	return err
}

func (d *direct) ReceiveMessage() ([]byte, error) {
	var length uint32
	for length == 0 {
		if err := binary.Read(d.tls, binary.BigEndian, &length); err != nil {
			return nil, err
		}
	}
	if length > tunnel.MaxMessage {
		return nil, errMalformed
	}
	data := make([]byte, length)
	_, err := io.ReadFull(d.tls, data)
	d.moved.Store(time.Now().UnixNano())
	return data, err
}
