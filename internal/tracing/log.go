package tracing

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel/trace"
)

// Logging adds trace_id to whatever is logged with a context that is inside a trace.
func Logging(next slog.Handler) slog.Handler { return logging{next} }

type logging struct{ slog.Handler }

func (l logging) Handle(ctx context.Context, record slog.Record) error {
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		record = record.Clone()
		record.AddAttrs(slog.String("trace_id", span.TraceID().String()))
	}
	return l.Handler.Handle(ctx, record)
}

func (l logging) WithAttrs(attrs []slog.Attr) slog.Handler {
	return logging{l.Handler.WithAttrs(attrs)}
}

func (l logging) WithGroup(name string) slog.Handler { return logging{l.Handler.WithGroup(name)} }
