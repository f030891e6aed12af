package client

import (
	"context"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Pools lists the pools of every keyspace that the user may see.
func (c *Client) Pools(ctx context.Context) ([]*pb.PoolView, error) {
	return gather(ctx, c, bus.Pools, &pb.ListRequest{}, &pb.PoolPage{}, (*pb.PoolPage).GetPools)
}
