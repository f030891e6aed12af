package fleet

import (
	"crypto/sha256"
	"encoding/hex"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A move's trace and span ids are derived, not drawn, so that every leader uses the same ones.

// TraceID is the id of a move's trace.
func TraceID(incarnation, move string) string { return digest(incarnation+"/"+move, 16) }

// SpanID is the id of a step's span. The unspecified step stands for the whole move.
func SpanID(move *pb.Move, step pb.MoveStep) string {
	return digest(move.GetTraceId()+"/"+step.String(), 8)
}

// Traceparent is the W3C trace context of a move's current step.
func Traceparent(move *pb.Move) string {
	return "00-" + move.GetTraceId() + "-" + SpanID(move, move.GetStep()) + "-01"
}

// ReceiptID is the id under which a caller's write is remembered.
func ReceiptID(caller, key string) string { return digest(caller+"/"+key, 12) }

// Digest tells one message from another. It is not promised to be the same in another release.
func Digest(m proto.Message) string {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(m) // What is in the document has been checked.
	return digest(string(encoded), 8)
}

func digest(text string, size int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:size])
}
