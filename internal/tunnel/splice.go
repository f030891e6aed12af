package tunnel

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
)

// lastWordsWithin is how long one direction may carry on after the other has failed.
// A server often answers and hangs up without reading all.
const lastWordsWithin = 2 * time.Second

// ErrReset means that the program at one end of a splice dropped its connection, which is its own affair.
var ErrReset = fleet.Refuse(resetCode, "the connection was reset")

// resetCode is what the peer knows it by.
const resetCode = 410

// Splice joins a tunnel to a TCP connection until both directions have ended, and closes both.
// After a failure it resets the connection, so that a stream which was cut short cannot pass for whole.
func Splice(c *Conn, tcp *net.TCPConn) error {
	// Deadlines fail only on a connection that is closed.
	defer context.AfterFunc(c.ctx, func() {
		if _ = tcp.SetReadDeadline(time.Now()); !errors.Is(context.Cause(c.ctx), io.EOF) {
			_ = tcp.SetWriteDeadline(time.Now().Add(lastWordsWithin))
		}
	})()
	defer context.AfterFunc(c.user, func() { _ = tcp.SetWriteDeadline(time.Now()) })()
	sent := make(chan error, 1)
	go func() {
		if c.SendAll(Data, tcp) != nil {
			c.Close(ErrReset)
		}
		// The peer may close in good order the moment it has this.
		if err := c.Send(End, nil); !errors.Is(err, io.EOF) {
			sent <- err
		}
		close(sent)
	}()
	err := c.receiveInto(tcp)
	if err != nil {
		defer time.AfterFunc(lastWordsWithin, func() { c.Close(err) }).Stop()
	}
	failure := cmp.Or(<-sent, err)
	if c.Close(failure); failure != nil {
		_ = tcp.SetLinger(0)
	}
	_ = tcp.Close()
	if fleet.CodeOf(failure) == resetCode {
		return ErrReset
	}
	return failure
}

func (c *Conn) receiveInto(tcp *net.TCPConn) error {
	for {
		channel, data, err := c.Receive()
		switch {
		case errors.Is(err, io.EOF):
			return ErrReset
		case err != nil:
			return err
		case channel == End:
			_ = tcp.CloseWrite() // It has hung up, which reading finds.
			return nil
		}
		if _, err := tcp.Write(data); err != nil {
			return ErrReset
		}
	}
}
