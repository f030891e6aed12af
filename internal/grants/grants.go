// Package grants asks the leader, who alone knows users and orders, what a caller of the store or the collector
// may reach.
package grants

import (
	"context"
	"time"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	remembered = 4096
	// lasts does not delay a revocation, which the bus enforces.
	lasts     = time.Minute
	askWithin = time.Second
)

// Checker remembers the leader's permissions for a while, and never its refusals.
type Checker struct {
	nc      *nats.Conn
	granted *expirable.LRU[question, struct{}]
}

type question struct {
	access                                    pb.Access
	caller, keyspace, manifest, move, traceID string
}

// New returns a Checker that asks over a connection with the identity that those two share.
func New(nc *nats.Conn) *Checker {
	return &Checker{nc, expirable.NewLRU[question, struct{}](remembered, nil, lasts)}
}

// Check returns nil, a refusal, or a transient error if there is no leader to ask.
func (c *Checker) Check(ctx context.Context, req *pb.GrantRequest) error {
	q := question{req.GetAccess(), req.GetCaller(), req.GetKeyspace(), req.GetManifest(), req.GetMove(), req.GetTraceId()}
	if _, ok := c.granted.Get(q); ok || q.caller == fleet.Admin {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	reply := &pb.GrantReply{}
	if err := bus.Call(ctx, c.nc, bus.API(fleet.Metrics, bus.Grant), req, reply); err != nil {
		return err
	}
	switch {
	case reply.GetGranted():
		c.granted.Add(q, struct{}{})
		return nil
	case q.access == pb.Access_ACCESS_TRACE:
		return fleet.Refuse(fleet.Forbidden, "that is not the trace of a move that %s may see", q.caller)
	}
	return fleet.Refuse(fleet.Forbidden, "%s has not been granted that in keyspace %.80q", q.caller, q.keyspace)
}

// Guard lets a handler run only for a caller that has been granted what its request needs.
func Guard[Req, Reply any](
	c *Checker, needs func(Req) *pb.GrantRequest, handle func(context.Context, Req) (Reply, error),
) func(context.Context, string, Req) (Reply, error) {
	return func(ctx context.Context, caller string, req Req) (none Reply, err error) {
		grant := needs(req)
		grant.Caller = caller
		switch err := c.Check(ctx, grant); {
		case bus.Transient(err):
			return none, bus.ErrNoAnswer
		case err != nil:
			return none, err
		}
		return handle(ctx, req)
	}
}
