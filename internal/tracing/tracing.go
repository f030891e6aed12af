// Package tracing records OpenTelemetry spans and sends them over the bus to the metrics collector.
package tracing

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/sublet/sublet/internal/bus"
)

// The attributes that say who recorded a span.
const (
	ServiceKey  = "service.name"
	InstanceKey = "service.instance.id"
)

const traceparentHeader = "traceparent"

// NewTracer returns a tracer whose spans are published as each one ends: a move has only a few,
// and a process that is killed then loses none that it had finished.
func NewTracer(nc *nats.Conn, caller, service, instance string, more ...sdktrace.TracerProviderOption) trace.Tracer {
	return sdktrace.NewTracerProvider(append([]sdktrace.TracerProviderOption{
		sdktrace.WithSyncer(otlptrace.NewUnstarted(publisher{nc, bus.Span(caller)})),
		sdktrace.WithSampler(sdktrace.AlwaysSample()),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String(ServiceKey, service),
			attribute.String(InstanceKey, instance))),
	}, more...)...).Tracer("sublet")
}

type publisher struct {
	nc      *nats.Conn
	subject string
}

func (publisher) Start(context.Context) error { return nil }
func (publisher) Stop(context.Context) error  { return nil }

func (p publisher) UploadTraces(_ context.Context, spans []*otlp.ResourceSpans) error {
	// With the bus away the span is dropped, like everything else that would be stale.
	_ = bus.Publish(p.nc, p.subject, &otlp.TracesData{ResourceSpans: spans})
	return nil
}

// Within returns a context inside the span that a W3C traceparent names. An empty one changes nothing.
func Within(ctx context.Context, traceparent string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{traceparentHeader: traceparent})
}

// Inject puts the context's span into a message's headers.
func Inject(ctx context.Context, header nats.Header) {
	carrier := propagation.MapCarrier{}
	if (propagation.TraceContext{}).Inject(ctx, carrier); carrier[traceparentHeader] != "" {
		header.Set(traceparentHeader, carrier[traceparentHeader])
	}
}

// Extract is the reverse of Inject.
func Extract(ctx context.Context, header nats.Header) context.Context {
	return Within(ctx, header.Get(traceparentHeader))
}

// Start starts a span, but only inside a trace: work that is no part of a move is not recorded.
// The returned function ends it, with the work's error if there was one.
func Start(
	ctx context.Context, tracer trace.Tracer, name string, attrs ...attribute.KeyValue,
) (context.Context, func(error, ...attribute.KeyValue)) {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return ctx, func(error, ...attribute.KeyValue) {}
	}
	ctx, span := tracer.Start(ctx, name, trace.WithAttributes(attrs...))
	return ctx, func(err error, attrs ...attribute.KeyValue) {
		if span.SetAttributes(attrs...); errors.Is(err, context.Canceled) {
			span.SetAttributes(attribute.Bool("overtaken", true))
		} else if err != nil {
			span.SetStatus(codes.Error, err.Error())
		}
		span.End()
	}
}

// Bytes is an attribute that counts bytes.
func Bytes(key string, n uint64) attribute.KeyValue { return attribute.Int64(key, int64(n)) }
