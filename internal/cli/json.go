package cli

import (
	"bytes"
	"encoding/json"
	"io"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
)

// Scripts get a plainer form than protobuf's own JSON, which quotes 64-bit numbers and spells
// MOVE_STATE_DONE: every field is present, numbers are numbers, enumerations are words, and a
// duration is a number of milliseconds under its name with _ms.

// WriteJSON writes one value, and ends the line.
func WriteJSON(w io.Writer, value any, indent string) error {
	if m, ok := value.(proto.Message); ok {
		value = jsonMessage(m.ProtoReflect())
	}
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	return encoder.Encode(value)
}

// JSONList never gives null for an empty list.
func JSONList[M proto.Message](messages []M) []any {
	return Map(messages, func(m M) any { return jsonMessage(m.ProtoReflect()) })
}

// Object is a JSON object that keeps its pairs of name and value in order.
type Object [][2]any

// MarshalJSON writes the fields in order.
func (o Object) MarshalJSON() ([]byte, error) {
	buf := bytes.NewBufferString("{")
	for i, f := range o {
		if i > 0 {
			buf.WriteByte(',')
		}
		if err := WriteJSON(buf, f[0], ""); err != nil {
			return nil, err
		}
		buf.WriteByte(':')
		if err := WriteJSON(buf, f[1], ""); err != nil {
			return nil, err
		}
	}
	return append(buf.Bytes(), '}'), nil
}

func jsonMessage(m protoreflect.Message) any {
	switch known := m.Interface().(type) {
	case *timestamppb.Timestamp:
		return known.AsTime().Format(time.RFC3339Nano)
	case *durationpb.Duration:
		return float64(known.AsDuration()) / float64(time.Millisecond)
	}
	fields := m.Descriptor().Fields()
	o := make(Object, fields.Len())
	for i := range o {
		fd := fields.Get(i)
		name := string(fd.Name())
		if fd.Message() != nil && fd.Message().FullName() == "google.protobuf.Duration" {
			name += "_ms"
		}
		o[i][0] = name
		if m.Has(fd) || !fd.HasPresence() {
			o[i][1] = jsonField(fd, m.Get(fd))
		}
	}
	return o
}

func jsonField(fd protoreflect.FieldDescriptor, v protoreflect.Value) any {
	switch {
	case fd.IsList():
		list := make([]any, v.List().Len())
		for i := range list {
			list[i] = jsonValue(fd, v.List().Get(i))
		}
		return list
	case fd.IsMap():
		entries := map[string]any{}
		v.Map().Range(func(key protoreflect.MapKey, v protoreflect.Value) bool {
			entries[key.String()] = jsonValue(fd.MapValue(), v)
			return true
		})
		return entries
	}
	return jsonValue(fd, v)
}

func jsonValue(fd protoreflect.FieldDescriptor, v protoreflect.Value) any {
	switch {
	case fd.Message() != nil:
		return jsonMessage(v.Message())
	case fd.Enum() != nil:
		return fleet.WordOf(fd.Enum(), v.Enum())
	}
	return v.Interface()
}
