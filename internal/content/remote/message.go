package remote

import (
	"context"
	"encoding/json"
	"errors"
	"maps"

	"github.com/klauspost/compress/s2"
	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/sublet/sublet/internal/tunnel"
)

const (
	// compressedHeader marks a body that is a block of S2. That codec keeps up with 1 Gb/s on a fraction of a core,
	// and tells at once when there is nothing to gain.
	compressedHeader = "Sublet-S2"
	leastCompressed  = 4 << 10
)

// link carries messages in both directions: a tunnel on the bus, or a direct connection. One goroutine may receive
// while any number send.
type link interface {
	SendMessage(ctx context.Context, head, body []byte) error
	ReceiveMessage() ([]byte, error)
	// Context ends with the link.
	Context() context.Context
}

// compressionPays is true of a body that would shrink by an eighth, unless it stays on this machine.
func compressionPays(l link, body []byte) bool {
	if d, ok := l.(*direct); ok && d.local || len(body) < leastCompressed {
		return false
	}
	size := s2.EstimateBlockSize(body)
	return size > 0 && size < len(body)/8*7
}

// send writes a request or its reply: the request's number as a varint, the headers as a frame of JSON, and the body.
func send(ctx context.Context, l link, number uint64, msg *nats.Msg) error {
	header, body := nats.Header{}, msg.Data
	if maps.Copy(header, msg.Header); compressionPays(l, body) {
		header.Set(compressedHeader, "1")
		body = s2.Encode(nil, body)
	}
	encoded, _ := json.Marshal(header) // Strings always can be.
	return l.SendMessage(ctx, AppendFrame(protowire.AppendVarint(nil, number), encoded), body)
}

var errMalformed = errors.New("a message about chunks is malformed")

func receive(l link) (uint64, *nats.Msg, error) {
	data, err := l.ReceiveMessage()
	if err != nil {
		return 0, nil, err
	}
	msg := &nats.Msg{}
	number, n := protowire.ConsumeVarint(data)
	header, m := protowire.ConsumeBytes(data[max(n, 0):])
	if n < 0 || m < 0 || json.Unmarshal(header, &msg.Header) != nil {
		return 0, nil, errMalformed
	}
	if msg.Data = data[n+m:]; msg.Header.Get(compressedHeader) != "" {
		if size, err := s2.DecodedLen(msg.Data); err != nil || size > tunnel.MaxMessage {
			return 0, nil, errMalformed
		}
		msg.Data, err = s2.Decode(nil, msg.Data)
	}
	return number, msg, err
}
