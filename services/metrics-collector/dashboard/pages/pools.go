package pages

import (
	"context"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const poolsPerPage = 12

type poolCard struct {
	*pb.PoolView
	// Bar is its runners, out of the most that it may have.
	Bar []segment
}

type poolsPage struct {
	*Visit
	Pools   []poolCard
	Pager   pager
	Problem string
}

func drawPools(ctx context.Context, v *Visit) (Page, error) {
	pools, err := viewer.AskBriefly(ctx, v.Own, "pools", v.Own.Pools)
	p := poolsPage{Visit: v}
	if err != nil && len(pools) == 0 {
		p.Problem = viewer.Pending(err, "the warm-pool service")
	}
	search := v.Query("q")
	pools, p.Pager = paged(v, slices.DeleteFunc(slices.Clone(pools), func(pool *pb.PoolView) bool {
		return !matches(search, append([]string{pool.GetName(), pool.GetKeyspace(), pool.GetRepository()},
			pool.GetLabels()...)...)
	}), poolsPerPage)
	for _, pool := range pools {
		counts := []uint32{pool.GetBusy(), pool.GetIdle(), pool.GetStarting(), pool.GetWaiting()}
		p.Pools = append(p.Pools, poolCard{pool, stacked(pool.GetMax(), counts, "guest", "good", "quiet", "owner")})
	}
	return Page{"Pools", "pools", p}, nil
}
