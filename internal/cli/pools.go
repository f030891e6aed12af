package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func poolsCommand() *cobra.Command {
	return command("pools", "List pools of CI runners, with their jobs, targets and problems", func(ctx context.Context, s *session) error {
		pools, err := s.Pools(ctx)
		if err != nil {
			return err
		}
		if len(pools) == 0 && !s.json {
			s.remark("there is no pool; `sublet apply` makes one from a file with kind: pool")
			return nil
		}
		return s.result(jsonList(pools), func(out *page) { drawPools(out, pools, s.Keyspace()) })
	})
}

func drawPools(out *page, pools []*pb.PoolView, keyspace string) {
	name := func(p *pb.PoolView) string {
		if p.GetKeyspace() == keyspace {
			return p.GetName()
		}
		return fmt.Sprintf("%s (%s)", p.GetName(), p.GetKeyspace())
	}
	out.table("", append(heading("NAME|REPOSITORY|QUEUED|BUSY|IDLE|STARTING|NO ROOM|MAX|FOUND A RUNNER|TARGET"), mapped(pools, func(p *pb.PoolView) []string {
		found := ""
		if p.GetJobs() > 0 {
			found = fmt.Sprintf("%s of %d", percent(p.GetWarmShare()), p.GetJobs())
		}
		return []string{
			name(p), p.GetRepository(), number(p.GetQueued()), number(p.GetBusy()), number(p.GetIdle()), number(p.GetStarting()), number(p.GetWaiting()),
			number(p.GetMax()), found, p.GetReason(),
		}
	})...)...)
	for _, p := range pools {
		if p.GetProblem() != "" {
			out.line("%s: %s", name(p), p.GetProblem())
		}
	}
}
