package fleet

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"strings"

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

// Qualify joins a keyspace and a name into a program's id.
func Qualify(keyspace, name string) string { return keyspace + "." + name }

// ProgramID is a program's id in its table.
func ProgramID(p *pb.Program) string { return Qualify(p.GetKeyspace(), p.GetName()) }

// ProgramOf is the id of the program that a placement belongs to.
func ProgramOf(p *pb.Placement) string { return Qualify(p.GetKeyspace(), p.GetProgram()) }

// ReplicaID is the id of a program's placement with this index.
func ReplicaID(programID string, index uint32) string {
	return programID + "." + strconv.FormatUint(uint64(index), 10)
}

// SplitReplicaID undoes ReplicaID and Qualify. No name has a dot.
func SplitReplicaID(id string) (keyspace, name string, index uint32) {
	keyspace, id, _ = strings.Cut(id, ".")
	name, id, _ = strings.Cut(id, ".")
	number, _ := strconv.ParseUint(id, 10, 32)
	return keyspace, name, uint32(number)
}

// PlacementID is a placement's id in its table.
func PlacementID(p *pb.Placement) string { return ReplicaID(ProgramOf(p), p.GetIndex()) }

// OutboxID is an outbox's id in its table.
func OutboxID(o *pb.Outbox) string { return strconv.FormatUint(o.GetVersion(), 10) }

// CompareMoves orders moves oldest first.
func CompareMoves(a, b *pb.Move) int {
	return cmp.Or(cmp.Compare(len(a.GetId()), len(b.GetId())), cmp.Compare(a.GetId(), b.GetId()))
}

// GroupID is a group's id in its table, which is also its work's.
func GroupID(g *pb.Group) string { return Qualify(g.GetKeyspace(), g.GetName()) }

// PoolID is a pool's id in its table. Pools share their names with programs and tasks.
func PoolID(p *pb.Pool) string { return ProgramID(p.GetWork()) }

// SecretID is a secret's id in its table.
func SecretID(s *pb.Secret) string { return Qualify(s.GetKeyspace(), s.GetName()) }

// TaskID is a task's id in its table. Tasks and programs share their names, and so their ids.
func TaskID(t *pb.Task) string { return ProgramID(t.GetWork()) }

// RecipeID is the id of a recipe, and of its task.
func RecipeID(r *pb.Recipe) string { return Qualify(r.GetKeyspace(), r.GetName()) }
