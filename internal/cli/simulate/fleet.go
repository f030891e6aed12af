package simulate

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/units"
)

const (
	maxSimMembers  = 2000
	maxSimPrograms = 5000
	maxSimLength   = 7 * 24 * time.Hour
)

const loadUsage = "take owners' load from a `CSV` file, plain or gzipped: " +
	"a header like name,0,300,600 in seconds, then rows of CPU percentages"

func simFleetCommand() *cobra.Command {
	var cfg sim.FleetConfig
	var faulty faultFlags
	cmd := simulation("fleet", "Show what the rebalancer gains for guests as owners come and go, "+
		"or try the fleet under faults", func(ctx context.Context, p cli.Printer) error {
		if faulty.wanted {
			return faulty.run(ctx, p, cfg)
		}
		began := time.Now()
		result, err := sim.Fleet(ctx, cfg)
		if err != nil {
			return err
		}
		report := fleetReport{result, math.Round(time.Since(began).Seconds()*1000) / 1000}
		if err := p.Result(report, report.draw); err != nil {
			return err
		}
		if n := result.Violations + result.Paused.Violations; n > 0 {
			return fmt.Errorf("the run had %s, which is a bug in sublet; report it with this command line",
				units.Count(n, "violation"))
		}
		return nil
	})
	cmd.Example = "  sublet sim fleet --members 20 --seed 7\n" +
		"  sublet sim fleet --for 8h --set hold=1m --set per_min=10\n  sublet sim fleet --faults --seeds 1000"
	var settings []string
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntVar(&cfg.Members, "members", 16, "the `NUMBER` of members")
	flags.IntVar(&cfg.Programs, "programs", 0, "the `NUMBER` of programs (default: one for each member)")
	flags.Uint64Var(&cfg.Seed, "seed", 1, "the `NUMBER` from which members, programs and owners are drawn")
	cli.ParsedFlag(flags, &cfg.For, "for", simLength,
		"the `DURATION` to simulate (default 1h, and less for over 20 members, many programs or a shorter trace)")
	flags.StringVar(&cfg.Load, "load", "", loadUsage)
	flags.StringArrayVar(&settings, "set", nil, "change one of the fleet's settings, as `KEY=VALUE`; may be repeated")
	faulty.add(flags)
	cmd.PreRunE = func(*cobra.Command, []string) (err error) {
		if err := faulty.check(cmd, cfg); err != nil {
			return err
		}
		if !flags.Changed("programs") {
			cfg.Programs = cfg.Members
		}
		if flags.Changed("load") && cfg.Load == "" {
			return cli.Usage("--load is empty; name a file, or leave it out to draw owners from the seed")
		}
		cfg.Settings, err = cli.ParseSettings(settings)
		return cmp.Or(simCount("members", cfg.Members, maxSimMembers),
			simCount("programs", cfg.Programs, maxSimPrograms), err)
	}
	cmd.Long = cmd.Short + ".\n\n" +
		"A modelled fleet is run twice, the second time without voluntary moves. Members have 4, 8 or 16 cores, " +
		"programs compute without pause, and moves copy 100 MiB a second. An owner is away for 15 minutes on " +
		"average, and then works for about 30 s or 10 minutes. These are assumptions, and a copy costs an owner " +
		"nothing, so moves look cheaper than they are. It exits with 1 if a promise is broken."
	return cmd
}

func simCount(flag string, n, most int) error {
	if n < 1 || n > most {
		return cli.Usage("--%s is %d; give a number from 1 to %d", flag, n, most)
	}
	return nil
}

func simLength(text string) (time.Duration, error) {
	length, err := units.ParseDuration(text)
	if err == nil && (length < time.Second || length > maxSimLength) {
		err = fmt.Errorf("give a duration from 1s to %s", units.Duration(maxSimLength))
	}
	return length, err
}

// fleetReport adds the one figure that differs from run to run.
type fleetReport struct {
	sim.FleetResult
	WallS float64 `json:"wall_s"`
}

func (r fleetReport) draw(out *cli.Page) {
	out.Line("%s and %s for %s, seed %d; owners used %s of their cores. It took %.1f s.",
		units.Count(r.Members, "member"), units.Count(r.Programs, "program"),
		units.Duration(time.Duration(r.VirtualS*float64(time.Second))), r.Seed, cli.Percent(r.OwnerLoad), r.WallS)
	out.Line("")
	rows := cli.Heading("REBALANCER|ON|OFF")
	on, off := fleetFigures(r.FleetOutcome), fleetFigures(r.Paused)
	for i, figure := range on {
		rows = append(rows, []string{figure[0], figure[1], off[i][1]})
	}
	out.Table("", rows...)
	for _, text := range r.FirstViolations {
		out.Line("on: %s", text)
	}
	for _, text := range r.Paused.FirstViolations {
		out.Line("off: %s", text)
	}
}

// fleetFigures gives each row's title and value.
func fleetFigures(o sim.FleetOutcome) [][2]string {
	share := func(fraction float64) string { return fmt.Sprintf("%.1f%%", fraction*100) }
	var gap string
	if o.MeanGapMs > 0 {
		gap = fmt.Sprintf("%.1f s", o.MeanGapMs/1000)
	}
	return [][2]string{
		{"replicas placed", fmt.Sprintf("%d of %d", o.Placements, o.Placements+o.Waiting)},
		{"guests' progress", share(o.Progress)},
		{"  of the slowest replica", share(o.WorstProgress)},
		{"time on busy members", share(o.OnBusy)},
		{"moves", strconv.Itoa(o.Moves)},
		{"  reverted", strconv.Itoa(o.Reverted)},
		{"  undone within " + units.Duration(sim.UndoneWithin), strconv.Itoa(o.Undone)},
		{"  source free within " + units.Duration(sim.NeedlessWithin), strconv.Itoa(o.Needless)},
		{"  mean gap", gap},
		{"  copied", units.Size(o.CopiedBytes)},
		{"violations", strconv.Itoa(o.Violations)},
	}
}
