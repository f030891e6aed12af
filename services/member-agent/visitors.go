//go:build linux

package agent

import (
	"context"
	"time"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const (
	rememberedVisitors = 256
	// admittedFor does not delay a revocation, which the bus enforces.
	admittedFor = time.Minute
)

// admits asks the leader, who alone knows users, whether a caller may reach into this member's guests of a keyspace.
func (a *agent) admits(ctx context.Context, caller, keyspace string) bool {
	if at, ok := a.visitors.Get([2]string{caller, keyspace}); ok && time.Since(at) < admittedFor {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, reconcile.AnswerWithin)
	defer cancel()
	reply := &pb.GrantReply{}
	if bus.Call(ctx, a.control, bus.API(a.name, bus.Visitor), &pb.GrantRequest{Caller: caller, Keyspace: keyspace}, reply) == nil && reply.GetGranted() {
		a.visitors.Add([2]string{caller, keyspace}, time.Now())
	}
	return reply.GetGranted()
}
