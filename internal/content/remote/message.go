package remote

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/sublet/sublet/internal/tunnel"
)

// send writes a request or its reply: the request's number as a varint, the headers as a frame of JSON, and the body.
func send(ctx context.Context, c *tunnel.Conn, number uint64, msg *nats.Msg) error {
	header, _ := json.Marshal(msg.Header) // Strings always can be.
	return c.SendMessage(ctx, AppendFrame(protowire.AppendVarint(nil, number), header), msg.Data)
}

func receive(c *tunnel.Conn) (uint64, *nats.Msg, error) {
	data, err := c.ReceiveMessage()
	if err != nil {
		return 0, nil, err
	}
	msg := &nats.Msg{}
	if number, n := protowire.ConsumeVarint(data); n > 0 {
		if header, m := protowire.ConsumeBytes(data[n:]); m > 0 && json.Unmarshal(header, &msg.Header) == nil {
			msg.Data = data[n+m:]
			return number, msg, nil
		}
	}
	return 0, nil, errors.New("a message about chunks is malformed")
}
