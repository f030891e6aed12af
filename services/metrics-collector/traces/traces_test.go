package traces

import (
	"context"
	"encoding/hex"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type rig struct {
	bustest.Bus
	t     *testing.T
	admin jetstream.JetStream
}

func newRig(t *testing.T) rig {
	b := bustest.Start(t)
	return rig{b, t, b.Connect(fleet.Admin)}
}

func (r rig) send(trace string) {
	span := &otlp.Span{TraceId: []byte(trace), SpanId: []byte("span")}
	r.Must(bus.Publish(r.admin.Conn(), bus.Span("m1"), &otlp.TracesData{
		ResourceSpans: []*otlp.ResourceSpans{{ScopeSpans: []*otlp.ScopeSpans{{Spans: []*otlp.Span{span}}}}},
	}))
}

// remake leaves the stream as a restore does: empty, and with no consumer.
func (r rig) remake() {
	stream, err := r.admin.Stream(r.t.Context(), bus.SpansStream)
	r.Must(err)
	r.Must(r.admin.DeleteStream(r.t.Context(), bus.SpansStream))
	_, err = r.admin.CreateStream(r.t.Context(), stream.CachedInfo().Config)
	r.Must(err)
}

func (r rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatal("gave up waiting for", what)
		}
	}
}

func TestTracesAreFoundInAStreamThatWasMadeAnew(t *testing.T) {
	r := newRig(t)
	index := NewIndex(r.Connect(fleet.Metrics))
	for _, id := range []string{"before", "after"} {
		r.send(id)
		r.await("the trace from "+id, func() bool {
			trace, _ := index.Read(t.Context(), &pb.TraceRequest{TraceId: hex.EncodeToString([]byte(id))})
			return len(trace.GetSpans()) == 1
		})
		r.remake()
	}
}

func TestForwardingOutlivesItsConsumer(t *testing.T) {
	r := newRig(t)
	var uploads atomic.Int32
	endpoint := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { uploads.Add(1) }))
	defer endpoint.Close()
	exporter := func() otlptrace.Client {
		return otlptracehttp.NewClient(otlptracehttp.WithEndpointURL(endpoint.URL + "/v1/traces"))
	}
	ctx, stop := context.WithCancel(t.Context())
	js, ended := r.Connect(fleet.Metrics), make(chan error)
	go func() { ended <- Forward(ctx, js, exporter, slog.Default()) }()
	defer func() { stop(); r.Must(<-ended) }()

	r.send("before")
	r.await("the first span", func() bool { return uploads.Load() > 0 })
	r.remake()
	r.send("after")
	r.await("the second span", func() bool { return uploads.Load() > 1 })
}
