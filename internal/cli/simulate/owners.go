package simulate

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/sim/owners"
	"github.com/sublet/sublet/internal/units"
)

const maxSimOwners = 200

func simOwnersCommand() *cobra.Command {
	var cfg owners.Config
	var demand int
	cmd := simulation("owners", "Show what tasks gain when the fleet learns its owners' free hours",
		func(ctx context.Context, p cli.Printer) error {
			cfg.Demand = float64(demand) / 100
			result, err := owners.Run(ctx, cfg)
			if err != nil {
				return err
			}
			return p.Result(result, func(out *cli.Page) { drawOwners(out, result) })
		})
	cmd.Long = cmd.Short + `.

Each member has room for two tasks, which last from 10 minutes to 8 hours and arrive at random. A third of them save
when they move, a third start again, and a third never move. An owner takes the member back whenever their load is over
25 %. Most owners keep office hours: the fleet watches them for two weeks, and then runs tasks for one. With --load it
watches the first half of the trace, and runs tasks in the second.`
	cmd.Example = "  sublet sim owners --members 40 --demand 30"
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntVar(&cfg.Members, "members", 24, "the `NUMBER` of members")
	flags.IntVar(&demand, "demand", 25, "the `PERCENT` of all members' room that tasks ask for on average")
	flags.Uint64Var(&cfg.Seed, "seed", 1, "the `NUMBER` from which owners and tasks are drawn")
	flags.StringVar(&cfg.Load, "load", "", loadUsage)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if flags.Changed("load") && cfg.Load == "" {
			return cli.Usage("--load is empty; name a file, or leave it out to draw owners from the seed")
		}
		if err := simCount("members", cfg.Members, maxSimOwners); err != nil {
			return err
		}
		return simCount("demand", demand, 100)
	}
	return cmd
}

func drawOwners(out *cli.Page, r owners.Result) {
	out.Line("%s on %s for %g hours, after watching their owners for %g; seed %d",
		units.Count(r.Tasks, "task"), units.Count(r.Members, "member"), r.Hours, r.WatchedHours, r.Seed)
	out.Line("")
	row := func(name string, o owners.Outcome) []string {
		return []string{
			name, strconv.Itoa(o.Finished), strconv.Itoa(o.Disturbed), strconv.Itoa(o.ForcedMoves),
			fmt.Sprintf("%.1f h", o.LostHours), fmt.Sprintf("%.1f h", o.HeldHours), fmt.Sprintf("%.0f s", o.MeanWaitS),
		}
	}
	out.List("FREE_HOURS|FINISHED|DISTURBED|FORCED MOVES|LOST WORK|HELD UP|MEAN WAIT",
		[][]string{row("true", r.Learning), row("false", r.NotLearning)})
}
