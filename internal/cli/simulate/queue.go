package simulate

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
)

const maxSimProcessors = 4_000_000

func simQueueCommand() *cobra.Command {
	var path, policy string
	var processors int
	var pairs []string
	cmd := simulation("queue --swf FILE", "Show how long a log's jobs would wait under a policy",
		func(ctx context.Context, p cli.Printer) error {
			settings, known := sim.QueuePolicies()[strings.ToLower(policy)]
			changes, err := cli.ParseSettings(pairs)
			switch {
			case err != nil:
				return err
			case path == "":
				return cli.Usage("--swf is missing; name a log in the Standard Workload Format")
			case !known:
				return cli.Usage("--policy: there is no %.80q; %s",
					policy, suggest.Hint(policy, "policies", slices.Collect(maps.Keys(sim.QueuePolicies()))))
			case processors < 0 || processors > maxSimProcessors:
				return cli.Usage("--processors is %d; give a number from 1 to %d", processors, maxSimProcessors)
			}
			log, err := sim.ReadSWF(path, processors)
			if err != nil {
				return err
			}
			maps.Copy(settings, changes)
			result, err := sim.Queue(ctx, log, settings)
			if err != nil {
				return err
			}
			return p.Result(result, func(out *cli.Page) {
				wait := func(seconds float64) string { return words.Estimate(time.Duration(seconds) * time.Second) }
				out.Line("%s on %s: a mean bounded slowdown of %.2f",
					units.Count(result.Jobs, "job"), units.Count(log.Processors, "processor"), result.MeanBoundedSlowdown)
				out.Line("they waited %s on average, and %s at most", wait(result.MeanWaitS), wait(result.MaxWaitS))
			})
		})
	flags := cmd.Flags()
	flags.StringVar(&path, "swf", "", "a `FILE` in the Standard Workload Format, plain or gzipped")
	flags.StringVar(&policy, "policy", "default", "the `NAME` of one of default, easy and fcfs")
	flags.IntVar(&processors, "processors", 0, "the `NUMBER` that the machine has (default: as the file says)")
	flags.StringArrayVar(&pairs, "set", nil, "change one of the policy's settings, as `KEY=VALUE`; may be repeated")
	cmd.Long = cmd.Short + ".\n\n" +
		"The log goes through the real leader, with one member as wide as the whole machine. The policy easy " +
		"has no plugins, and fcfs has no backfill either. A job's bounded slowdown is its wait plus its run, " +
		"over its run counted as at least 10 s."
	return cmd
}

func simFairShareCommand() *cobra.Command {
	var path string
	cmd := simulation("fairshare FILE", "Give each user's fair share, from a JSON file of accounts and users",
		func(_ context.Context, p cli.Printer) error {
			values, err := sim.FairShare(path)
			if err != nil {
				return err
			}
			return p.Result(values, func(out *cli.Page) {
				out.List("USER|FAIR SHARE", cli.Map(slices.Sorted(maps.Keys(values)), func(user string) []string {
					return []string{user, fmt.Sprintf("%.6f", values[user])}
				}))
			})
		})
	cmd.PreRun = func(_ *cobra.Command, args []string) { path = args[0] }
	cmd.Long = cmd.Short + ".\n\n" +
		"The file has the form `{\"accounts\": [{\"name\", \"parent\", \"shares\"}], \"users\": [{\"name\", \"account\", " +
		"\"shares\", \"usage\"}]}`."
	return cmd
}
