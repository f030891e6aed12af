package quickjson

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Unmarshal replaces a message with what the JSON says, or declines and may leave anything in it.
func Unmarshal(data []byte, m proto.Message) (ok bool) {
	r := reader{in: data, wire: make([]byte, 0, len(data)/2+16)}
	return r.message(layoutOf(m.ProtoReflect().Descriptor()), 0) && len(r.in) == 0 && proto.Unmarshal(r.wire, m) == nil
}

// reader's methods report whether they found what they expected.
type reader struct{ in, wire []byte }

// take skips a mark if it is next, and the space that protojson may put after one.
func (r *reader) take(mark byte) bool {
	if len(r.in) == 0 || r.in[0] != mark {
		return false
	}
	if r.in = r.in[1:]; len(r.in) > 0 && r.in[0] == ' ' {
		r.in = r.in[1:]
	}
	return true
}

// each reads what lies between two brackets.
func (r *reader) each(brackets string, item func() bool) bool {
	if !r.take(brackets[0]) {
		return false
	}
	for first := true; !r.take(brackets[1]); first = false {
		if !first && !r.take(',') || !item() {
			return false
		}
	}
	return true
}

// text reads a string that has no escapes.
func (r *reader) text() (text []byte, ok bool) {
	if len(r.in) == 0 || r.in[0] != '"' {
		return nil, false
	}
	for i, c := range r.in[1:] {
		if c == '"' || c == '\\' || c < ' ' {
			text, r.in = r.in[1:1+i], r.in[2+i:]
			return text, c == '"'
		}
	}
	return nil, false
}

// word reads a number, true or false.
func (r *reader) word() (word []byte) {
	end := 0
	for end < len(r.in) && r.in[end] != ',' && r.in[end] != '}' && r.in[end] != ']' {
		end++
	}
	word, r.in = r.in[:end], r.in[end:]
	return word
}

func (r *reader) message(l *layout, depth int) bool {
	var seen [maxFields]bool
	return l.plain && depth < maxDepth && r.each("{}", func() bool {
		name, ok := r.text()
		f := l.byName[string(name)]
		if !ok || f == nil || seen[f.slot] || !r.take(':') {
			return false
		}
		switch seen[f.slot] = true; {
		case f.mapping:
			return r.mapping(f, depth)
		case f.list:
			return r.each("[]", func() bool { return r.value(f, depth) })
		}
		return r.value(f, depth)
	})
}

// mapping wants its keys in order, which shows that none comes twice.
func (r *reader) mapping(f *field, depth int) bool {
	var last []byte
	key, value, ok := f.entry()
	return ok && r.each("{}", func() bool {
		name, ok := r.text()
		if !ok || last != nil && bytes.Compare(name, last) <= 0 || !r.take(':') {
			return false
		}
		last, r.wire = name, protowire.AppendTag(r.wire, f.number, protowire.BytesType)
		return r.delimited(func() bool {
			r.wire = protowire.AppendBytes(protowire.AppendTag(r.wire, key.number, protowire.BytesType), name)
			return r.value(value, depth)
		})
	})
}

// delimited puts the length of what body appends before it.
func (r *reader) delimited(body func() bool) bool {
	start := len(r.wire)
	ok := body()
	var length [10]byte
	r.wire = slices.Insert(r.wire, start, protowire.AppendVarint(length[:0], uint64(len(r.wire)-start))...)
	return ok
}

func (r *reader) value(f *field, depth int) bool {
	switch r.wire = protowire.AppendTag(r.wire, f.number, f.wireType()); f.kind {
	case protoreflect.MessageKind:
		return r.delimited(func() bool { return r.nested(f.message(), depth+1) })
	case protoreflect.StringKind:
		text, ok := r.text()
		r.wire = protowire.AppendBytes(r.wire, text)
		return ok
	case protoreflect.BytesKind:
		text, ok := r.text()
		return ok && r.delimited(func() bool {
			var err error
			r.wire, err = base64.StdEncoding.AppendDecode(r.wire, text)
			return err == nil
		})
	case protoreflect.DoubleKind:
		word := r.word()
		x, err := strconv.ParseFloat(string(word), 64)
		r.wire = protowire.AppendFixed64(r.wire, math.Float64bits(x))
		return err == nil && json.Valid(word)
	default:
		v, ok := r.integer(f)
		r.wire = protowire.AppendVarint(r.wire, v)
		return ok
	}
}

func (r *reader) integer(f *field) (v uint64, ok bool) {
	switch f.kind {
	case protoreflect.BoolKind:
		if word := r.word(); string(word) != "true" {
			return 0, string(word) == "false"
		}
		return 1, true
	case protoreflect.Int32Kind:
		return natural(r.word(), 31)
	case protoreflect.Uint32Kind:
		return natural(r.word(), 32)
	default:
	}
	text, ok := r.text()
	switch {
	case !ok:
	case f.kind == protoreflect.Int64Kind:
		return natural(text, 63)
	case f.kind == protoreflect.Uint64Kind:
		return natural(text, 64)
	default:
		v, ok = f.numbers[string(text)]
	}
	return v, ok
}

func natural(digits []byte, bits int) (uint64, bool) {
	v, err := strconv.ParseUint(string(digits), 10, bits)
	return v, err == nil && (digits[0] != '0' || len(digits) == 1)
}

func (r *reader) nested(l *layout, depth int) bool {
	if l.name != durationName && l.name != timestampName {
		return r.message(l, depth)
	}
	text, ok := r.text()
	if !ok || len(text) == 0 {
		return false
	}
	whole, fraction, pointed := bytes.Cut(text[:len(text)-1], []byte{'.'})
	var seconds, nanos uint64
	if unit := text[len(text)-1]; l.name == durationName {
		seconds, ok = natural(whole, 64)
		ok = ok && unit == 's' && seconds <= maxDuration
	} else {
		at, err := time.Parse(time.RFC3339, string(whole)+"Z")
		seconds, ok = uint64(at.Unix()), err == nil && unit == 'Z' && len(whole) == len(time.DateTime) && at.Nanosecond() == 0 && at.Unix() >= minTimestamp
	}
	if pointed {
		digits, err := strconv.ParseUint(string(fraction), 10, 64)
		nanos, ok = digits*uint64(math.Pow10(9-len(fraction))), ok && err == nil && len(fraction) <= 9
	}
	r.wire = protowire.AppendVarint(protowire.AppendTag(r.wire, 1, protowire.VarintType), seconds)
	r.wire = protowire.AppendVarint(protowire.AppendTag(r.wire, 2, protowire.VarintType), nanos)
	return ok
}
