package quickjson

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func everyType() (types []protoreflect.MessageType) {
	protoregistry.GlobalTypes.RangeMessages(func(t protoreflect.MessageType) bool {
		if t.Descriptor().ParentFile().Package() == (&pb.Beat{}).ProtoReflect().Descriptor().ParentFile().Package() {
			types = append(types, t)
		}
		return true
	})
	slices.SortFunc(types, func(a, b protoreflect.MessageType) int {
		return strings.Compare(string(a.Descriptor().FullName()), string(b.Descriptor().FullName()))
	})
	return types
}

// filler makes up messages. Only a wild one gives values that may be declined.
type filler struct {
	*rand.Rand
	wild bool
}

func pick[T any](f filler, tame []T, wild ...T) T {
	if f.wild && len(wild) > 0 && f.IntN(10) == 0 {
		tame = wild
	}
	return tame[f.IntN(len(tame))]
}

func (f filler) fill(m protoreflect.Message, depth int) protoreflect.Message {
	fields := m.Descriptor().Fields()
	if name := m.Descriptor().FullName(); name == durationName || name == timestampName {
		m.Set(fields.Get(0), protoreflect.ValueOf(pick(f, []int64{0, 1, 1000, 1_800_000_000, maxTimestamp}, -1, maxDuration, maxDuration+1, minTimestamp, minTimestamp-1)))
		m.Set(fields.Get(1), protoreflect.ValueOf(pick(f, []int32{0, 1, 1000, 120_000_000, 999_999_999}, -1, 1e9)))
		return m
	}
	for i := range fields.Len() {
		switch d := fields.Get(i); {
		case f.IntN(2+depth) != 0 || d.Kind() == protoreflect.FloatKind && !f.wild:
		case d.IsMap():
			for entries := m.Mutable(d).Map(); f.IntN(3) != 0; {
				entries.Set(f.value(d.MapKey(), nil, depth).MapKey(), f.value(d.MapValue(), entries.NewValue, depth))
			}
		case d.IsList():
			for list := m.Mutable(d).List(); f.IntN(2) != 0; {
				list.Append(f.value(d, list.NewElement, depth))
			}
		default:
			m.Set(d, f.value(d, func() protoreflect.Value { return m.NewField(d) }, depth))
		}
	}
	return m
}

func (f filler) value(d protoreflect.FieldDescriptor, empty func() protoreflect.Value, depth int) protoreflect.Value {
	var v any
	switch d.Kind() {
	case protoreflect.BoolKind:
		v = f.IntN(2) == 0
	case protoreflect.Int32Kind:
		v = pick(f, []int32{0, 7, math.MaxInt32}, -1, math.MinInt32)
	case protoreflect.Uint32Kind:
		v = pick(f, []uint32{0, 300, math.MaxUint32})
	case protoreflect.Int64Kind:
		v = pick(f, []int64{0, 7, math.MaxInt64}, -1, math.MinInt64)
	case protoreflect.Uint64Kind:
		v = pick(f, []uint64{0, 300, math.MaxUint64})
	case protoreflect.DoubleKind:
		v = pick(f, []float64{0, math.Copysign(0, -1), f.NormFloat64(), 1e-9, -1e300, 5e-324}, math.NaN(), math.Inf(-1))
	case protoreflect.FloatKind:
		v = f.Float32()
	case protoreflect.StringKind:
		v = pick(f, []string{"", " a, ", "é}]", strings.Repeat("long", 5000)}, `"\`, "\n\t\x00", "\xff")
	case protoreflect.BytesKind:
		v = pick(f, [][]byte{{}, {0xff}, {0xfb, 0xff, 0, 1}})
	case protoreflect.EnumKind:
		v = pick(f, []protoreflect.EnumNumber{d.Enum().Values().Get(f.IntN(d.Enum().Values().Len())).Number()}, 999)
	default:
		v = f.fill(empty().Message(), depth+1)
	}
	return protoreflect.ValueOf(v)
}

// agree checks that whatever is taken means to protojson what it does here.
func agree(t *testing.T, data []byte, like proto.Message) (taken bool) {
	t.Helper()
	quick, slow := like.ProtoReflect().New().Interface(), like.ProtoReflect().New().Interface()
	if !Unmarshal(data, quick) {
		return false
	}
	if err := protojson.Unmarshal(data, slow); err != nil || !proto.Equal(quick, slow) {
		t.Fatalf("%.2000q as %T: got %.2000v, and protojson %.2000v, %v", data, like, quick, slow, err)
	}
	return true
}

func TestEveryMessageMeansTheSameToProtojson(t *testing.T) {
	for i, kind := range everyType() {
		for round := range 40 {
			f := filler{rand.New(rand.NewPCG(uint64(i), uint64(round))), round%2 == 0}
			m := f.fill(kind.New(), 0).Interface()
			slow, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(m)
			quick, written := Marshal(m)
			if back := kind.New().Interface(); written && (err != nil || protojson.Unmarshal(quick, back) != nil || !proto.Equal(m, back)) {
				t.Fatalf("%T: wrote %.2000s, and protojson %.2000s, %v", m, quick, slow, err)
			}
			ownRead, theirsRead := agree(t, quick, m), agree(t, slow, m)
			if !f.wild && (!written || !ownRead || !theirsRead) {
				t.Fatalf("%T takes the long way: %.2000s", m, slow)
			}
		}
	}
}

func FuzzUnmarshal(f *testing.F) {
	for _, seed := range []string{
		`{"number":"1","number":"2"}`, `{"number":"01"}`, `{"number":"18446744073709551616"}`, `{"run":"a",}`, `{"run":"a"} x`, "{\"run\":\"\xff\"}",
		`{"lease":"1.s"}`, `{"lease":"1.0000000001s"}`, `{"lease":"315576000001s"}`, `{"lease":"+1s"}`, `{"lease":"1.5m"}`, `{"lease":null}`,
		`{"facts":{"labels":{"a":"1","a":"2"}}}`, `{"facts":{"labels":{"":"1","":"2"}}}`, `{"facts":{"cores":4294967296}}`, `{"reports":[{"goal":"GOAL_RUN"},]}`,
		`{"cpu_owner":0x1p1}`, `{"cpu_owner":1e999}`, `{"cpu_owner":.5}`, `{"cpu_owner":NaN}`, `{"same_guests":True}`,
		`{"started_at":"0000-01-01T00:00:00Z"}`, `{"started_at":"2030-01-01T00:00:00,5Z"}`, `{"started_at":"2030-01-01T00:00:00.25Z"}`,
		`{"launch":{},"stop":{}}`, `{"hashes":["/w==","/w"]}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, like := range []proto.Message{&pb.Beat{}, &pb.Sample{}, &pb.Placement{}, &pb.KeeperRequest{}, &pb.BlobRequest{}} {
			agree(t, data, like)
		}
	})
}
