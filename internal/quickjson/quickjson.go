// Package quickjson is a short cut for protobuf's JSON form, with fields under their proto names.
//
// protojson reflects on every field of every message, which was over a third of a busy leader's time. This package instead
// translates between JSON and the binary form, for which the library has fast tables. It takes only the plain JSON that it writes
// itself. It declines all else, errors included, and the caller then asks protojson, which so remains the judge of what is valid.
package quickjson

import (
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	durationName, timestampName = "google.protobuf.Duration", "google.protobuf.Timestamp"
	// The JSON form allows these seconds: 10,000 years of a duration, and the years 1 to 9999.
	maxDuration, minTimestamp, maxTimestamp = 315_576_000_000, -62_135_596_800, 253_402_300_799

	maxFields, maxDepth = 128, 32
)

// layout is what translating needs from a message's descriptor, whose methods are slow.
type layout struct {
	name     protoreflect.FullName
	byNumber map[protowire.Number]*field
	byName   map[string]*field
	// plain is false for a message with a JSON form of its own, or with more fields than can be ticked off.
	plain bool
}

type field struct {
	name   string
	number protowire.Number
	kind   protoreflect.Kind
	// slot is shared by the fields of a oneof, of which JSON may give only one.
	slot          int
	list, mapping bool
	// message is lazy, since a message may hold its own kind. For a map it is the entry.
	message func() *layout
	names   map[uint64]string
	numbers map[string]uint64
}

var layouts sync.Map

func layoutOf(d protoreflect.MessageDescriptor) *layout {
	cached, _ := layouts.Load(d)
	if l, ok := cached.(*layout); ok {
		return l
	}
	fields := d.Fields()
	l := &layout{
		name: d.FullName(), byNumber: map[protowire.Number]*field{}, byName: map[string]*field{},
		plain: fields.Len() <= maxFields && (d.ParentFile().Package() != "google.protobuf" || d.Name() == "Empty"),
	}
	for i := range fields.Len() {
		f := fieldOf(fields.Get(i))
		l.byNumber[f.number], l.byName[f.name] = f, f
	}
	layouts.Store(d, l)
	return l
}

func fieldOf(d protoreflect.FieldDescriptor) *field {
	f := &field{name: string(d.Name()), number: d.Number(), kind: d.Kind(), slot: d.Index(), list: d.IsList(), mapping: d.IsMap()}
	if oneof := d.ContainingOneof(); oneof != nil {
		f.slot = oneof.Fields().Get(0).Index()
	}
	if d.Message() != nil {
		f.message = sync.OnceValue(func() *layout { return layoutOf(d.Message()) })
	}
	if d.Enum() != nil {
		f.names, f.numbers = map[uint64]string{}, map[string]uint64{}
		for i, values := 0, d.Enum().Values(); i < values.Len(); i++ {
			name, number := string(values.Get(i).Name()), uint64(values.Get(i).Number())
			f.names[number], f.numbers[name] = name, number
		}
	}
	return f
}

// wireType is that of one value.
func (f *field) wireType() protowire.Type {
	switch f.kind {
	case protoreflect.StringKind, protoreflect.BytesKind, protoreflect.MessageKind:
		return protowire.BytesType
	case protoreflect.DoubleKind:
		return protowire.Fixed64Type
	default:
		return protowire.VarintType
	}
}

// entry returns a map's key and value, if its keys are strings.
func (f *field) entry() (key, value *field, ok bool) {
	fields := f.message().byNumber
	return fields[1], fields[2], fields[1].kind == protoreflect.StringKind
}
