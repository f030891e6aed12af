package simulate

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/suggest"
)

func simPlacementCommand() *cobra.Command {
	var nodes, pods, strategy string
	var seed uint64
	cmd := simulation("placement --nodes CSV --pods CSV", "Show how much GPU a strategy allocates as a cluster fills up",
		func(ctx context.Context, p cli.Printer) error {
			switch strategy = strings.ToLower(strategy); {
			case nodes == "" || pods == "":
				return cli.Usage("--nodes and --pods are both needed; each names a CSV file")
			case !slices.Contains(fleet.Strategies, strategy):
				return cli.Usage("--strategy: there is no %.80q; %s",
					strategy, suggest.Hint(strategy, "strategies", fleet.Strategies))
			}
			trace, err := sim.ReadPlacementTrace(nodes, pods)
			if err != nil {
				return err
			}
			result, err := sim.Placement(ctx, trace, strategy, seed)
			if err != nil {
				return err
			}
			return p.Result(result, func(out *cli.Page) {
				out.Line("%s allocated %.2f%% of the GPUs once 100%% had been asked for, and %.2f%% at 130%%",
					strategy, result.AllocatedAt100, result.AllocatedAt130)
				out.Line("it placed %d pods, and dropped %d", result.Placed, result.Dropped)
			})
		})
	flags := cmd.Flags()
	flags.StringVar(&nodes, "nodes", "", "a `CSV` file with the columns cpu_milli, memory_mib, gpu and model")
	flags.StringVar(&pods, "pods", "", "a `CSV` file with cpu_milli, memory_mib, num_gpu, gpu_milli and perhaps gpu_spec")
	flags.StringVar(&strategy, "strategy", fleet.DefaultSettings().Strategy,
		"the `NAME` of one of "+strings.Join(fleet.Strategies, ", "))
	flags.Uint64Var(&seed, "seed", 42, "the `NUMBER` from which the order of pods and nodes is drawn")
	cmd.Long = cmd.Short + ".\n\n" +
		"The lists have the form of Alibaba's openb trace, and are replayed by the protocol of Weng et al. Pods " +
		"are shuffled, and random ones are added or dropped until they ask for 130 % of the GPUs. They are " +
		"placed one at a time with no reserve. Nothing leaves, and a pod that does not fit is dropped."
	return cmd
}
