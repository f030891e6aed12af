package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/units"
)

const (
	maxSimWarm      = 1000
	maxSimColdStart = 24 * time.Hour
)

func simWarmCommand() *cobra.Command {
	var path string
	var warm int
	coldStart := time.Minute
	cmd := simulation("warm --jobs CSV", "Show what warm CI runners save in waiting, and cost in idle time", func(ctx context.Context, p printer) error {
		switch {
		case path == "":
			return Usage("--jobs is missing; name a CSV file with the columns repository, run_id and run_created")
		case warm < 0 || warm > maxSimWarm:
			return Usage("--warm is %d; give a number from 0 to %d", warm, maxSimWarm)
		}
		history, err := sim.ReadCIHistory(path)
		if err != nil {
			return err
		}
		result, err := sim.Warm(ctx, history, coldStart, warm)
		if err != nil {
			return err
		}
		return p.result(result, func(out *page) { drawWarm(out, result, coldStart, warm) })
	})
	cmd.Example = "  sublet sim warm --jobs jobs.csv.gz --cold-start 90s --warm 4"
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&path, "jobs", "", "a `CSV` file, plain or gzipped, with a row for each job: repository, run_id, run_created in Unix seconds, and optionally workflow and labels")
	parsed(flags, &coldStart, "cold-start", simColdStart, "the `DURATION` from starting a runner until it can take a job (default 60s)")
	flags.IntVar(&warm, "warm", 1, "the `NUMBER` of runners that each pool keeps waiting")
	return cmd
}

func simColdStart(text string) (time.Duration, error) {
	coldStart, err := units.ParseDuration(text)
	if err == nil && coldStart > maxSimColdStart {
		err = fmt.Errorf("give a duration from 0s to %s", units.Duration(maxSimColdStart))
	}
	return coldStart, err
}

func drawWarm(out *page, r sim.WarmResult, coldStart time.Duration, warm int) {
	out.line("%s in %s over %.1f hours, with warm %d and a cold start of %s",
		units.Count(r.Jobs, "job"), units.Count(r.Pools, "pool"), r.Hours, warm, units.Duration(coldStart))
	if r.Dropped > 0 {
		out.line("left out: %s that never ran", units.Count(r.Dropped, "job"))
	}
	out.line("")
	row := func(name string, o sim.WarmOutcome) []string {
		return []string{name, fmt.Sprintf("%.1f s", o.MeanWaitS), fmt.Sprintf("%.1f%%", o.NoWait*100), fmt.Sprintf("%.1f", o.IdleRunnerHours)}
	}
	out.table("", append(heading("WARMING|MEAN WAIT|NO WAIT|IDLE RUNNER-HOURS"), row("none", r.None), row("fixed", r.Fixed), row("forecast", r.Forecast))...)
}
