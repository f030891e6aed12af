package quickjson

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"math"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Marshal returns a message as JSON, or declines.
func Marshal(m proto.Message) (data []byte, ok bool) {
	if m == nil {
		return nil, false
	}
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		return nil, false
	}
	w := writer{out: make([]byte, 0, 2*len(wire)+64)}
	w.message(layoutOf(m.ProtoReflect().Descriptor()), wire)
	return w.out, !w.declined
}

// writer reads the binary form as the library writes it, with each field's values side by side.
type writer struct {
	out      []byte
	declined bool
}

func (w *writer) message(l *layout, wire []byte) {
	w.declined = w.declined || !l.plain
	w.out = append(w.out, '{')
	for len(wire) > 0 && !w.declined {
		number, _, _ := protowire.ConsumeTag(wire)
		f := l.byNumber[number]
		if f == nil {
			w.declined = true
			return
		}
		w.out = append(append(append(w.out, '"'), f.name...), '"', ':')
		wire = w.field(f, wire)
		w.out = append(w.out, ',')
	}
	w.close('}')
}

// close takes the place of the comma that follows every value.
func (w *writer) close(bracket byte) {
	w.out = append(bytes.TrimSuffix(w.out, []byte{','}), bracket)
}

// field writes all the values of a field, and returns what follows them.
func (w *writer) field(f *field, wire []byte) []byte {
	brackets := "[]"
	switch {
	case f.mapping:
		brackets = "{}"
	case !f.list:
		return w.tagged(f, wire)
	}
	w.out = append(w.out, brackets[0])
	for !w.declined {
		number, kind, n := protowire.ConsumeTag(wire)
		if number != f.number {
			break
		}
		if !f.mapping && kind == f.wireType() {
			wire = w.value(f, wire[n:])
			w.out = append(w.out, ',')
			continue
		}
		var inner []byte
		if inner, wire = w.delimited(wire[n:]); f.mapping {
			w.entry(f, inner)
			continue
		}
		for len(inner) > 0 && !w.declined {
			inner = w.value(f, inner)
			w.out = append(w.out, ',')
		}
	}
	w.close(brackets[1])
	return wire
}

func (w *writer) entry(f *field, wire []byte) {
	key, value, ok := f.entry()
	w.declined = w.declined || !ok
	wire = w.tagged(key, wire)
	w.out = append(w.out, ':')
	w.tagged(value, wire)
	w.out = append(w.out, ',')
}

func (w *writer) tagged(f *field, wire []byte) []byte {
	number, kind, n := protowire.ConsumeTag(wire)
	w.declined = w.declined || number != f.number || kind != f.wireType()
	return w.value(f, w.after(wire, n))
}

// after skips what has been consumed.
func (w *writer) after(wire []byte, n int) []byte {
	if n < 0 {
		w.declined = true
		return nil
	}
	return wire[n:]
}

func (w *writer) delimited(wire []byte) (inner, rest []byte) {
	inner, n := protowire.ConsumeBytes(wire)
	return inner, w.after(wire, n)
}

func (w *writer) value(f *field, wire []byte) []byte {
	switch f.wireType() {
	case protowire.Fixed64Type:
		bits, n := protowire.ConsumeFixed64(wire)
		w.double(math.Float64frombits(bits))
		return w.after(wire, n)
	case protowire.VarintType:
		v, n := protowire.ConsumeVarint(wire)
		w.integer(f, v)
		return w.after(wire, n)
	default:
	}
	inner, rest := w.delimited(wire)
	switch {
	case f.kind == protoreflect.StringKind:
		w.text(inner)
	case f.kind == protoreflect.BytesKind:
		w.out = append(base64.StdEncoding.AppendEncode(append(w.out, '"'), inner), '"')
	case f.message().name == durationName || f.message().name == timestampName:
		w.time(f.message().name, inner)
	default:
		w.message(f.message(), inner)
	}
	return rest
}

func (w *writer) integer(f *field, v uint64) {
	switch f.kind {
	case protoreflect.BoolKind:
		w.out = strconv.AppendBool(w.out, v != 0)
	case protoreflect.Int32Kind, protoreflect.Uint32Kind:
		w.out = strconv.AppendInt(w.out, int64(v), 10)
	case protoreflect.Int64Kind:
		w.out = append(strconv.AppendInt(append(w.out, '"'), int64(v), 10), '"')
	case protoreflect.Uint64Kind:
		w.out = append(strconv.AppendUint(append(w.out, '"'), v, 10), '"')
	default:
		name, known := f.names[v]
		w.out, w.declined = append(append(append(w.out, '"'), name...), '"'), w.declined || !known
	}
}

func (w *writer) double(x float64) {
	format := byte('f')
	if size := math.Abs(x); size != 0 && size < 1e-6 || size >= 1e21 {
		format = 'e'
	}
	w.out, w.declined = strconv.AppendFloat(w.out, x, format, -1, 64), w.declined || math.IsNaN(x) || math.IsInf(x, 0)
}

func (w *writer) text(text []byte) {
	w.out = append(w.out, '"')
	from := 0
	for i, c := range text {
		switch {
		case c == '"' || c == '\\':
			w.out = append(append(w.out, text[from:i]...), '\\', c)
		case c == '\n':
			w.out = append(append(w.out, text[from:i]...), '\\', 'n')
		case c < ' ':
			w.out = fmt.Appendf(append(w.out, text[from:i]...), `\u%04x`, c)
		default:
			continue
		}
		from = i + 1
	}
	w.out = append(append(w.out, text[from:]...), '"')
}

// time writes a duration or a timestamp, which are both seconds and nanoseconds.
func (w *writer) time(name protoreflect.FullName, wire []byte) {
	var parts [3]int64
	for len(wire) > 0 {
		number, kind, n := protowire.ConsumeTag(wire)
		if n < 0 || int(number) >= len(parts) || kind != protowire.VarintType {
			w.declined = true
			return
		}
		v, m := protowire.ConsumeVarint(wire[n:])
		parts[number], wire = int64(v), w.after(wire[n:], m)
	}
	seconds, nanos, unit := parts[1], parts[2], byte('s')
	valid := seconds >= 0 && seconds <= maxDuration
	if w.out = append(w.out, '"'); name == durationName {
		w.out = strconv.AppendInt(w.out, seconds, 10)
	} else {
		valid, unit = seconds >= minTimestamp && seconds <= maxTimestamp, 'Z'
		// With this layout the library takes a short cut too.
		w.out = bytes.TrimSuffix(time.Unix(seconds, 0).UTC().AppendFormat(w.out, time.RFC3339), []byte{'Z'})
	}
	w.declined = w.declined || !valid || nanos < 0 || nanos >= 1e9
	if point := len(w.out); nanos > 0 {
		// The leading 1 keeps the zeros that follow it, and becomes the point.
		w.out = strconv.AppendInt(w.out, 1e9+nanos, 10)
		for w.out[point] = '.'; bytes.HasSuffix(w.out, []byte("000")); {
			w.out = w.out[:len(w.out)-3]
		}
	}
	w.out = append(w.out, unit, '"')
}
