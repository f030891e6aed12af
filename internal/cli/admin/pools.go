package admin

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func poolsCommand() *cobra.Command {
	return cli.Command("pools", "List pools of CI runners, with their jobs, targets and problems",
		func(ctx context.Context, s *cli.Session) error {
			pools, err := s.Pools(ctx)
			if err != nil {
				return err
			}
			if len(pools) == 0 && !s.JSON {
				s.Remark("there is no pool; `sublet apply` makes one from a file with kind: pool")
				return nil
			}
			return s.Result(cli.JSONList(pools), func(out *cli.Page) { drawPools(out, pools, s.Keyspace()) })
		})
}

func drawPools(out *cli.Page, pools []*pb.PoolView, keyspace string) {
	name := func(p *pb.PoolView) string {
		if p.GetKeyspace() == keyspace {
			return p.GetName()
		}
		return fmt.Sprintf("%s (%s)", p.GetName(), p.GetKeyspace())
	}
	out.List("NAME|REPOSITORY|QUEUED|BUSY|IDLE|STARTING|NO ROOM|MAX|FOUND A RUNNER|TARGET",
		cli.Map(pools, func(p *pb.PoolView) []string {
			found := ""
			if p.GetJobs() > 0 {
				found = fmt.Sprintf("%s of %d", cli.Percent(p.GetWarmShare()), p.GetJobs())
			}
			return []string{
				name(p), p.GetRepository(), cli.Number(p.GetQueued()), cli.Number(p.GetBusy()), cli.Number(p.GetIdle()),
				cli.Number(p.GetStarting()), cli.Number(p.GetWaiting()),
				cli.Number(p.GetMax()), found, p.GetReason(),
			}
		}))
	for _, p := range pools {
		if p.GetProblem() != "" {
			out.Line("%s: %s", name(p), p.GetProblem())
		}
	}
}
