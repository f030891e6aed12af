package bus

import (
	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// Encode writes a message as JSON, so that the nats CLI shows it as it is.
func Encode(m proto.Message) ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true}.Marshal(m)
}

// Decode reads a message, ignoring fields that a later release added. An empty payload is an empty message.
func Decode(data []byte, m proto.Message) error {
	if len(data) == 0 {
		return nil
	}
	return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, m)
}

// Publish sends a message that gets no reply.
func Publish(nc *nats.Conn, subject string, m proto.Message) error {
	data, err := Encode(m)
	if err != nil {
		return err
	}
	return nc.Publish(subject, data)
}
