package metrics

import (
	"context"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A pool is private to its keyspace, so these are sums over all pools.
var (
	warmPoolUp     = describe("warmpool_up", "Whether the warm-pool service answered.")
	poolCounts     = describe("pools", "Pools of CI runners.", "state")
	poolTarget     = describe("pool_target_runners", "Runners that pools want waiting, beyond those for queued jobs.")
	poolRunners    = describe("pool_runners", "Pools' runners.", "state")
	poolQueued     = describe("pool_queued_jobs", "CI jobs that no runner has taken.")
	poolRecentJobs = describe("pool_recent_jobs",
		"Jobs of the last 14 days, by whether they found a runner waiting.", "start")
)

func askPools(ctx context.Context, nc *nats.Conn) *pb.PoolPage {
	for all, req := (&pb.PoolPage{}), (&pb.ListRequest{}); ; {
		page := &pb.PoolPage{}
		if bus.Request(ctx, nc, bus.API(fleet.Metrics, bus.Pools), req, page) != nil {
			return nil
		}
		if all.Pools, req.After = append(all.Pools, page.GetPools()...), page.GetNext(); req.GetAfter() == "" {
			return all
		}
	}
}

func (s sink) pools(pools []*pb.PoolView) {
	sum := func(of func(*pb.PoolView) uint32) (total float64) {
		for _, p := range pools {
			total += float64(of(p))
		}
		return total
	}
	states := map[string]uint32{}
	for _, p := range pools {
		if p.GetProblem() == "" {
			states["ok"]++
		} else {
			states["problem"]++
		}
	}
	s.counts(poolCounts, states, "ok", "problem")
	s.gauge(poolTarget, sum((*pb.PoolView).GetTarget))
	s.gauge(poolQueued, sum((*pb.PoolView).GetQueued))
	s.gauge(poolRunners, sum((*pb.PoolView).GetWaiting), "waiting")
	s.gauge(poolRunners, sum((*pb.PoolView).GetStarting), "starting")
	s.gauge(poolRunners, sum((*pb.PoolView).GetIdle), "idle")
	s.gauge(poolRunners, sum((*pb.PoolView).GetBusy), "busy")
	warm := sum((*pb.PoolView).GetWarmJobs)
	s.gauge(poolRecentJobs, warm, "warm")
	s.gauge(poolRecentJobs, sum((*pb.PoolView).GetJobs)-warm, "cold")
}
