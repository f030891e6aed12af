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

const (
	typeHeader, binaryType = "Content-Type", "application/protobuf"
	// binaryFrom leaves a quiet member's messages readable. JSON takes over ten times as long, which shows once
	// thousands of members each list their guests every second.
	binaryFrom = 256
)

// Compact makes a message between a member and the leader: in JSON if it is small, and otherwise in binary, with a
// header that says so.
func Compact(subject string, m proto.Message) (msg *nats.Msg, err error) {
	if msg = nats.NewMsg(subject); proto.Size(m) < binaryFrom {
		msg.Data, err = Encode(m)
		return msg, err
	}
	msg.Header.Set(typeHeader, binaryType)
	msg.Data, err = proto.Marshal(m)
	return msg, err
}

// PublishCompact sends what Compact makes.
func PublishCompact(nc *nats.Conn, subject string, m proto.Message) error {
	msg, err := Compact(subject, m)
	if err != nil {
		return err
	}
	return nc.PublishMsg(msg)
}

// DecodeCompact reads a message in whichever form its header says.
func DecodeCompact(header nats.Header, data []byte, m proto.Message) error {
	if header.Get(typeHeader) == binaryType {
		return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, m)
	}
	return Decode(data, m)
}
