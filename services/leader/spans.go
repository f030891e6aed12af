package leader

import (
	"context"
	"log/slog"
	"strings"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// spans records a move's own span and one for each step. They are made after the fact, from the times
// in the move's record, so a span that one leader began is finished by whichever leads when it ends.
type spans struct{ tracer trace.Tracer }

func newSpans(nc *nats.Conn, name string) *spans {
	return &spans{tracing.NewTracer(nc, fleet.Leader, "sublet-leader", name, sdktrace.WithIDGenerator(givenIDs{}))}
}

// givenIDs hands the SDK the ids that the context carries.
type givenIDs struct{}

func (givenIDs) NewIDs(ctx context.Context) (trace.TraceID, trace.SpanID) {
	given, _ := ctx.Value(givenIDs{}).(trace.SpanContext)
	return given.TraceID(), given.SpanID()
}

func (g givenIDs) NewSpanID(ctx context.Context, _ trace.TraceID) trace.SpanID {
	_, id := g.NewIDs(ctx)
	return id
}

func spanContext(move *pb.Move, step pb.MoveStep) trace.SpanContext {
	// Both ids are our own hex digests.
	traceID, _ := trace.TraceIDFromHex(move.GetTraceId())
	spanID, _ := trace.SpanIDFromHex(fleet.SpanID(move, step))
	return trace.NewSpanContext(trace.SpanContextConfig{TraceID: traceID, SpanID: spanID, TraceFlags: trace.FlagsSampled})
}

// logMove leads from the leader's log to a move's trace.
func logMove(ctx context.Context, log *slog.Logger, e *pb.Event) {
	move := e.GetMove()
	if move.GetEndedAt() == nil {
		return
	}
	level := slog.LevelInfo
	if move.GetState() == pb.MoveState_MOVE_STATE_REVERTED {
		level = slog.LevelWarn
	}
	log.Log(trace.ContextWithSpanContext(ctx, spanContext(move, pb.MoveStep_MOVE_STEP_UNSPECIFIED)), level,
		"a move has ended",
		"move", move.GetId(), "from", move.GetFrom(), "to", move.GetTo(), "cause", fleet.Word(move.GetCause()), "result",
		fleet.Word(move.GetState()), "gap_ms", move.GetGapMs())
}

// record emits the spans that an event ends.
func (s *spans) record(ctx context.Context, e *pb.Event) {
	move := e.GetMove()
	steps := move.GetSteps()
	if ended := move.GetEndedAt(); ended != nil {
		s.recordStep(ctx, move, steps[len(steps)-1], ended)
		s.recordMove(ctx, move)
	} else if len(steps) > 1 {
		s.recordStep(ctx, move, steps[len(steps)-2], steps[len(steps)-1].GetAt())
	}
}

func (s *spans) recordStep(ctx context.Context, move *pb.Move, step *pb.StepStart, end *timestamppb.Timestamp) {
	ctx = trace.ContextWithSpanContext(ctx, spanContext(move, pb.MoveStep_MOVE_STEP_UNSPECIFIED))
	_, span := s.tracer.Start(context.WithValue(ctx, givenIDs{}, spanContext(move, step.GetStep())),
		fleet.Word(step.GetStep()),
		trace.WithTimestamp(step.GetAt().AsTime()), trace.WithAttributes(attribute.String("begun_by", step.GetLeader())))
	span.End(trace.WithTimestamp(end.AsTime()))
}

func (s *spans) recordMove(ctx context.Context, move *pb.Move) {
	_, span := s.tracer.Start(context.WithValue(ctx, givenIDs{}, spanContext(move, pb.MoveStep_MOVE_STEP_UNSPECIFIED)),
		"move",
		trace.WithTimestamp(move.GetStartedAt().AsTime()), trace.WithAttributes(
			attribute.String("move", move.GetId()), attribute.String("programs", strings.Join(move.GetPrograms(), ",")),
			attribute.String("from", move.GetFrom()), attribute.String("to", move.GetTo()),
			attribute.Bool("forced", move.GetForced()),
			attribute.String("reason", move.GetWhy()), attribute.String("result", fleet.Word(move.GetState())),
			tracing.Bytes("bytes", move.GetBytes()), attribute.Float64("gap_ms", move.GetGapMs()),
		))
	if move.GetState() == pb.MoveState_MOVE_STATE_REVERTED {
		span.SetStatus(codes.Error, move.GetOutcome())
	}
	span.End(trace.WithTimestamp(move.GetEndedAt().AsTime()))
}
