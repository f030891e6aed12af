package tunnel

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
)

// The bus answers with this status where nobody listens.
const statusHeader, noResponders = "Status", "503"

// Dial opens a tunnel to a member, and returns once that has accepted the request. The tunnel ends with ctx at the
// latest. It asks only once. After nats.ErrNoResponders, the request is sure not to have been seen.
func Dial(ctx context.Context, nc *nats.Conn, caller, member string, request []byte) (*Conn, error) {
	return toGuests.dial(ctx, nc, caller, member, request)
}

// DialHolder is Dial for a holder of chunks.
func DialHolder(ctx context.Context, nc *nats.Conn, caller, holder string) (*Conn, error) {
	return toHolders.dial(ctx, nc, caller, holder, nil)
}

func (k kind) dial(ctx context.Context, nc *nats.Conn, caller, server string, request []byte) (*Conn, error) {
	id, heard := rand.Text(), false
	c := newConn(ctx, nc, k, server, k.subject(caller, server, id))
	c.reply = k.inbox(caller, server, id)
	sub, err := nc.Subscribe(c.reply, func(msg *nats.Msg) {
		switch {
		case msg.Header.Get(statusHeader) != noResponders:
			heard = true
			c.deliver(msg)
		case heard:
			c.cancel(fmt.Errorf("%w: %s has left the bus", ErrBroken, server))
		default:
			c.cancel(nats.ErrNoResponders)
		}
	})
	if err == nil {
		err = errors.Join(sub.SetPendingLimits(maxQueued, 2*k.window), c.publish(opOpen, 0, request))
	}
	forget := context.AfterFunc(ctx, func() { c.Close(ctx.Err()) })
	go func() {
		c.keepAlive()
		forget()
		_ = sub.Unsubscribe() // It fails only on a closed connection.
	}()
	if err == nil {
		_, _, err = c.Receive()
	}
	if err != nil {
		c.cancel(err)
		return nil, err
	}
	return c, nil
}
