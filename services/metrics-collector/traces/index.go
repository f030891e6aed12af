// Package traces finds a trace's spans in the SPANS stream, and forwards all spans to an OTLP endpoint.
package traces

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"
	common "go.opentelemetry.io/proto/otlp/common/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// maxTraces is more than the stream's cap can hold.
	maxTraces     = 20_000
	spansPerTrace = 1000
	readTimeout   = 30 * time.Second
)

// Index remembers which messages hold each trace.
// It catches up with the stream when asked, so it is never behind and costs nothing while idle.
type Index struct {
	js jetstream.JetStream
	mu sync.Mutex
	// seen is a sequence in the stream that was made at streamCreatedAt.
	seen            uint64
	streamCreatedAt time.Time
	traces          *lru.Cache[string, []uint64]
}

// NewIndex returns an empty index.
func NewIndex(js jetstream.JetStream) *Index {
	traces, _ := lru.New[string, []uint64](maxTraces) // It fails only for a size under one.
	return &Index{js: js, traces: traces}
}

// Read returns a trace's spans, each once, in order of their start.
func (x *Index) Read(ctx context.Context, req *pb.TraceRequest) (*pb.Trace, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	trace, err := x.trace(ctx, req.GetTraceId())
	if bus.Transient(err) {
		return nil, bus.ErrNoAnswer
	}
	return trace, err
}

func (x *Index) trace(ctx context.Context, id string) (*pb.Trace, error) {
	sequences, err := x.find(ctx, id)
	if err != nil {
		return nil, err
	}
	trace, seen := &pb.Trace{TraceId: id}, fleet.Set{}
	for _, sequence := range sequences {
		msgs, err := x.read(ctx, sequence-1, 1)
		if err != nil {
			return nil, err
		}
		for _, msg := range msgs {
			eachSpan(msg.Data, func(traceID string, span *pb.Span) {
				if traceID == id && !seen.Has(span.GetSpanId()) {
					seen.Add(span.GetSpanId())
					trace.Spans = append(trace.Spans, span)
				}
			})
		}
	}
	slices.SortStableFunc(trace.Spans, func(a, b *pb.Span) int {
		return cmp.Or(a.GetStartedAt().AsTime().Compare(b.GetStartedAt().AsTime()),
			cmp.Compare(b.GetDurationMs(), a.GetDurationMs()))
	})
	return trace, nil
}

func (x *Index) read(ctx context.Context, after uint64, messages int) ([]*jetstream.RawStreamMsg, error) {
	return bus.Read(ctx, x.js, bus.Page{
		Stream: bus.SpansStream, Subject: bus.Span(bus.Any), After: after, Messages: messages, MaxBytes: 4 << 20,
	})
}

func (x *Index) find(ctx context.Context, id string) ([]uint64, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	stream, err := x.js.Stream(ctx, bus.SpansStream)
	if err != nil {
		return nil, err
	}
	// The stream was made anew, or a power cut took its end.
	if info := stream.CachedInfo(); info.State.LastSeq < x.seen || !info.Created.Equal(x.streamCreatedAt) {
		x.seen, x.streamCreatedAt = 0, info.Created
		x.traces.Purge()
	}
	for {
		msgs, err := x.read(ctx, x.seen, 1000)
		if len(msgs) == 0 {
			sequences, _ := x.traces.Peek(id)
			return sequences, err
		}
		for _, msg := range msgs {
			x.seen = msg.Sequence
			eachSpan(msg.Data, func(traceID string, _ *pb.Span) {
				if sequences, _ := x.traces.Peek(traceID); len(sequences) < spansPerTrace {
					x.traces.Add(traceID, append(sequences, msg.Sequence))
				}
			})
		}
	}
}

// eachSpan skips a message that is not OTLP.
func eachSpan(data []byte, each func(traceID string, span *pb.Span)) {
	traces := &otlp.TracesData{}
	if bus.Decode(data, traces) != nil {
		return
	}
	for _, resource := range traces.GetResourceSpans() {
		who := texts(resource.GetResource().GetAttributes())
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				start, end := int64(span.GetStartTimeUnixNano()), int64(span.GetEndTimeUnixNano())
				each(hex.EncodeToString(span.GetTraceId()), &pb.Span{
					SpanId: hex.EncodeToString(span.GetSpanId()), ParentId: hex.EncodeToString(span.GetParentSpanId()),
					Name:    span.GetName(),
					Service: who[tracing.ServiceKey], Instance: who[tracing.InstanceKey], Attributes: texts(span.GetAttributes()),
					StartedAt: timestamppb.New(time.Unix(0, start)), DurationMs: float64(end-start) / 1e6,
					Error: span.GetStatus().GetMessage(),
				})
			}
		}
	}
}

func texts(attributes []*common.KeyValue) map[string]string {
	m := make(map[string]string, len(attributes))
	for _, kv := range attributes {
		switch v := kv.GetValue().GetValue().(type) {
		case *common.AnyValue_IntValue:
			m[kv.GetKey()] = fmt.Sprint(v.IntValue)
		case *common.AnyValue_DoubleValue:
			m[kv.GetKey()] = strconv.FormatFloat(v.DoubleValue, 'f', -1, 64)
		case *common.AnyValue_BoolValue:
			m[kv.GetKey()] = fmt.Sprint(v.BoolValue)
		default:
			m[kv.GetKey()] = kv.GetValue().GetStringValue()
		}
	}
	return m
}
