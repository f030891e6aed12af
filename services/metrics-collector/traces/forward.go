package traces

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/sublet/sublet/internal/bus"
)

const (
	spansPerUpload = 200
	gatherFor      = time.Second
	uploadTimeout  = 20 * time.Second
	// maxDeliveries gives up on a span after an hour or more, so one that the endpoint refuses cannot block the rest
	// for ever.
	maxDeliveries = 720
	retryAfter    = 5 * time.Second
)

// Exporter makes a client of an OTLP endpoint.
type Exporter func() otlptrace.Client

// ExporterFromEnvironment follows OpenTelemetry's standard variables. It returns nil if they name no endpoint.
func ExporterFromEnvironment() (Exporter, error) {
	endpoint := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT"))
	if endpoint == "" {
		return nil, nil
	}
	// The library would fall back on its default address without a word.
	if u, err := url.Parse(endpoint); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_ENDPOINT is %q, which is not a URL; "+
			"write one such as http://localhost:4318", endpoint)
	}
	switch protocol := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"),
		os.Getenv("OTEL_EXPORTER_OTLP_PROTOCOL")); protocol {
	case "", "http/protobuf":
		return func() otlptrace.Client { return otlptracehttp.NewClient() }, nil
	case "grpc":
		return func() otlptrace.Client { return otlptracegrpc.NewClient() }, nil
	default:
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL is %q; sublet speaks http/protobuf and grpc", protocol)
	}
}

// Forward sends spans on until ctx ends.
// Its place in the stream is durable, so spans wait out a stopped collector or endpoint.
func Forward(ctx context.Context, js jetstream.JetStream, exporter Exporter, log *slog.Logger) error {
	client := exporter()
	if err := client.Start(ctx); err != nil {
		return err
	}
	defer func() { _ = client.Stop(ctx) }() // Nothing is buffered in it.
	// A restore, or a move to three servers, leaves the consumer behind, so after any failure it is made again.
	for warner := (bus.Warner{}); ; {
		warner.Warn(log, "cannot read the spans to export; trying again", consume(ctx, js, client, log))
		if !bus.Pause(ctx, gatherFor) {
			return nil
		}
	}
}

func consume(ctx context.Context, js jetstream.JetStream, client otlptrace.Client, log *slog.Logger) error {
	consumer, err := js.CreateOrUpdateConsumer(ctx, bus.SpansStream, jetstream.ConsumerConfig{
		Durable: "otlp", AckPolicy: jetstream.AckExplicitPolicy, AckWait: 2 * uploadTimeout, MaxDeliver: maxDeliveries,
	})
	if err != nil {
		return err
	}
	for ctx.Err() == nil {
		batch, err := consumer.Fetch(spansPerUpload, jetstream.FetchMaxWait(gatherFor))
		if err != nil {
			return err
		}
		if err := upload(ctx, client, batch); err != nil && ctx.Err() == nil {
			log.Warn("cannot export spans; they will be sent again", "error", err)
		}
		if err := batch.Error(); err != nil {
			return err
		}
	}
	return nil
}

func upload(ctx context.Context, client otlptrace.Client, batch jetstream.MessageBatch) (err error) {
	var msgs []jetstream.Msg
	var spans []*otlp.ResourceSpans
	for msg := range batch.Messages() {
		data := &otlp.TracesData{}
		if msgs = append(msgs, msg); bus.Decode(msg.Data(), data) == nil {
			spans = append(spans, data.GetResourceSpans()...)
		}
	}
	if len(spans) > 0 {
		ctx, cancel := context.WithTimeout(ctx, uploadTimeout)
		defer cancel()
		err = client.UploadTraces(ctx, spans)
	}
	// An acknowledgement that is lost only has the span sent again.
	for _, msg := range msgs {
		if err == nil {
			_ = msg.Ack()
		} else {
			_ = msg.NakWithDelay(retryAfter)
		}
	}
	return err
}
