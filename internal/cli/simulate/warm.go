package simulate

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/units"
)

const (
	maxSimWarm      = 1000
	maxSimColdStart = 24 * time.Hour
)

func simWarmCommand() *cobra.Command {
	var path, arrival string
	var warm int
	var skip time.Duration
	coldStart := time.Minute
	cmd := simulation("warm --jobs CSV", "Show what warm CI runners save in waiting, and cost in idle time",
		func(ctx context.Context, p cli.Printer) error {
			switch {
			case path == "":
				return cli.Usage("--jobs is missing; name a CSV file with the columns repository, run_id and run_created")
			case arrival == "":
				return cli.Usage("--arrival is empty; name a column, or leave it out for %s", sim.CIArrival)
			case warm < 0 || warm > maxSimWarm:
				return cli.Usage("--warm is %d; give a number from 0 to %d", warm, maxSimWarm)
			}
			history, err := sim.ReadCIHistory(path, arrival)
			if err != nil {
				return err
			}
			result, err := sim.Warm(ctx, history, sim.WarmConfig{ColdStart: coldStart, Warm: warm, Skip: skip})
			if err != nil {
				return err
			}
			return p.Result(result, func(out *cli.Page) { drawWarm(out, result, coldStart, warm) })
		})
	cmd.Example = "  sublet sim warm --jobs jobs.csv.gz --cold-start 90s --warm 4"
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&path, "jobs", "", "a `CSV` file, plain or gzipped, with a row for each job: repository, run_id, "+
		"run_created, and optionally workflow and labels")
	cli.ParsedFlag(flags, &coldStart, "cold-start", simColdStart,
		"the `DURATION` from starting a runner until it can take a job (default 60s)")
	flags.IntVar(&warm, "warm", 1, "the `NUMBER` of runners that each pool keeps waiting")
	flags.StringVar(&arrival, "arrival", sim.CIArrival,
		"the `COLUMN` that says when a job was queued, in Unix seconds or RFC 3339")
	cli.ParsedFlag(flags, &skip, "skip", units.ParseDuration,
		"the `DURATION` at the history's start that is only learned from, and not counted")
	return cmd
}

func simColdStart(text string) (time.Duration, error) {
	coldStart, err := units.ParseDuration(text)
	if err == nil && coldStart > maxSimColdStart {
		err = fmt.Errorf("give a duration from 0s to %s", units.Duration(maxSimColdStart))
	}
	return coldStart, err
}

func drawWarm(out *cli.Page, r sim.WarmResult, coldStart time.Duration, warm int) {
	out.Line("%s in %s over %.1f hours, with warm %d and a cold start of %s",
		units.Count(r.Jobs, "job"), units.Count(r.Pools, "pool"), r.Hours, warm, units.Duration(coldStart))
	if r.Dropped > 0 {
		out.Line("left out: %s that never ran", units.Count(r.Dropped, "job"))
	}
	if r.Repeats > 0 {
		out.Line("left out: %s with the job_id of an earlier one", units.Count(r.Repeats, "row"))
	}
	out.Line("")
	row := func(name string, o sim.WarmOutcome) []string {
		return []string{
			name, fmt.Sprintf("%.1f s", o.MeanWaitS), fmt.Sprintf("%.1f%%", o.NoWait*100),
			fmt.Sprintf("%.1f", o.IdleRunnerHours),
		}
	}
	out.List("WARMING|MEAN WAIT|NO WAIT|IDLE RUNNER-HOURS",
		[][]string{row("none", r.None), row("fixed", r.Fixed), row("forecast", r.Forecast)})
	out.Line("")
	var curve [][]string
	for i, p := range r.Curve.Forecast {
		fixed, against := r.Curve.Fixed[i], ""
		if hours, ok := r.FixedIdleAt(p.MeanWaitS); ok && hours > 0 {
			against = fmt.Sprintf("%.0f%%", 100*p.IdleRunnerHours/hours)
		}
		curve = append(curve, []string{
			fmt.Sprint(p.Warm), fmt.Sprintf("%.1f s", fixed.MeanWaitS), fmt.Sprintf("%.1f", fixed.IdleRunnerHours),
			fmt.Sprintf("%.1f s", p.MeanWaitS), fmt.Sprintf("%.1f", p.IdleRunnerHours), against,
		})
	}
	out.List("WARM|FIXED WAIT|IDLE HOURS|FORECAST WAIT|IDLE HOURS|OF FIXED AT THAT WAIT", curve)
}
