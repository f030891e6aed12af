package tunnel

import (
	"bytes"
	"context"
	"fmt"
	"slices"
)

// MaxMessage bounds a message.
const MaxMessage = 1 << 20

// SendMessage sends a short head and a body as one message for ReceiveMessage, unless ctx ends before its turn.
//
// Long messages go one after another, so that a tunnel which breaks cuts only one short. Short ones pass between.
func (c *Conn) SendMessage(ctx context.Context, head, body []byte) error {
	if len(head)+len(body) <= leastWindow {
		return c.Send(shortMessage, slices.Concat(head, body))
	}
	select {
	case c.messageTurn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-c.messageTurn }()
	err := c.Send(messagePart, head)
	for size := c.frameSize(); err == nil && len(body) > size; body, size = body[size:], c.frameSize() {
		err = c.Send(messagePart, body[:size])
	}
	if err != nil {
		return err
	}
	return c.Send(lastMessagePart, body)
}

// ReceiveMessage is Receive for a tunnel that carries only messages.
func (c *Conn) ReceiveMessage() ([]byte, error) {
	for {
		channel, data, err := c.Receive()
		if err != nil || channel == shortMessage {
			return data, err
		}
		if c.partBytes += max(len(data), frameCost); c.partBytes > MaxMessage {
			return nil, fmt.Errorf("%w: %s sent a message of over %d KiB", ErrBroken, c.peer, MaxMessage>>10)
		}
		if c.parts = append(c.parts, data); channel == lastMessagePart {
			data, c.parts, c.partBytes = bytes.Join(c.parts, nil), nil, 0
			return data, nil
		}
	}
}
