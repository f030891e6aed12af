//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/e2e/harness"
)

// endpoint receives OTLP, and notes each span as its trace id and name.
type endpoint struct {
	collector.UnimplementedTraceServiceServer
	mu    sync.Mutex
	spans []string
}

func (e *endpoint) Export(
	_ context.Context, req *collector.ExportTraceServiceRequest,
) (*collector.ExportTraceServiceResponse, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, resource := range req.GetResourceSpans() {
		for _, span := range resource.GetScopeSpans()[0].GetSpans() {
			e.spans = append(e.spans, fmt.Sprintf("%x %s", span.GetTraceId(), span.GetName()))
		}
	}
	return &collector.ExportTraceServiceResponse{}, nil
}

func (e *endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	req := &collector.ExportTraceServiceRequest{}
	if proto.Unmarshal(body, req) != nil || r.URL.Path != "/v1/traces" {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	_, _ = e.Export(r.Context(), req)
}

func (e *endpoint) listen(t *testing.T, protocol string) (url string) {
	if protocol != "grpc" {
		server := httptest.NewServer(e)
		t.Cleanup(server.Close)
		return server.URL
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	collector.RegisterTraceServiceServer(server, e)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return "http://" + listener.Addr().String()
}

func TestTracesAreExported(t *testing.T) {
	for name, protocol := range map[string]string{"by default": "", "over gRPC": "grpc"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e, f := &endpoint{}, harness.New(t)
			f.Env = []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + e.listen(t, protocol), "OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol}
			f.Up(2, harness.Calm...)
			f.Apply("{kind: program, name: counter, pin: m1, command: [$GUEST]}")
			f.AwaitRunning("counter", "m1")
			f.Run("pin", "counter", "m2")
			id := f.AwaitVerdict("mv1").GetTraceId()
			f.Await("spans of the leader, the source and the target", func() bool {
				e.mu.Lock()
				defer e.mu.Unlock()
				return slices.Contains(e.spans, id+" move") && slices.Contains(e.spans, id+" save and exit") &&
					slices.Contains(e.spans, id+" start")
			})
		})
	}
}
