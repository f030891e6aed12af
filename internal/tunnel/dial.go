package tunnel

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
)

// The bus answers with this status where nobody listens.
const statusHeader, noResponders = "Status", "503"

// Dial opens a tunnel to a member, and returns once that has accepted the request. The tunnel ends with ctx at the latest.
// It asks only once. After nats.ErrNoResponders, the request is sure not to have been seen.
func Dial(ctx context.Context, nc *nats.Conn, caller, member string, request []byte) (*Conn, error) {
	id := rand.Text()
	c := newConn(ctx, nc, member, bus.Tunnel(caller, member, id))
	sub, err := nc.Subscribe(bus.TunnelInbox(caller, member, id), func(msg *nats.Msg) {
		if msg.Header.Get(statusHeader) == noResponders {
			c.cancel(nats.ErrNoResponders)
		}
		c.deliver(msg)
	})
	if err == nil {
		err = errors.Join(sub.SetPendingLimits(maxQueued, 4*window*MaxFrame), c.publish(opOpen, &nats.Msg{Reply: sub.Subject, Data: request}))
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
