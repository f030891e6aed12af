package simulate

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/sim/faults"
	"github.com/sublet/sublet/internal/units"
)

const maxSeeds = 10_000_000

// faultFlags are those of `sim fleet --faults`.
type faultFlags struct {
	wanted, told, sized bool
	seeds               int
	story               io.Writer
}

func (f *faultFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&f.wanted, "faults", false, "inflict crashes, partitions and full disks for 90s, "+
		"and check every promise; the seed also picks 3 or 4 members, unless --members does")
	flags.IntVar(&f.seeds, "seeds", 1, "with --faults: the `NUMBER` of seeds to try, from --seed on")
	flags.BoolVar(&f.told, "story", false, "with --faults: tell every fault, request, event and start on stderr")
}

func (f *faultFlags) check(cmd *cobra.Command, cfg sim.FleetConfig) error {
	changed := cmd.Flags().Changed
	if f.sized = changed("members"); f.told {
		f.story = cmd.ErrOrStderr()
	}
	switch {
	case !f.wanted && (changed("seeds") || f.told):
		return cli.Usage("--seeds and --story are for --faults; add that")
	case f.wanted && (changed("programs") || changed("load") || changed("set")):
		return cli.Usage("--faults draws its own work, owners and settings; leave out --programs, --load and --set")
	case f.wanted && cfg.Members < faults.LeastMembers:
		return cli.Usage("--members is %d, and --faults needs %d or more", cfg.Members, faults.LeastMembers)
	case f.told && f.seeds > 1:
		return cli.Usage("--story tells of one seed; leave out --seeds")
	}
	return simCount("seeds", f.seeds, maxSeeds)
}

func (f *faultFlags) run(ctx context.Context, p cli.Printer, fleet sim.FleetConfig) error {
	began, cfg := time.Now(), faults.Config{Seed: fleet.Seed, For: cmp.Or(fleet.For, faults.DefaultLength), Story: f.story}
	if f.sized {
		cfg.Members = fleet.Members
	}
	result, err := faults.RunSeeds(ctx, cfg, f.seeds)
	if err != nil {
		return err
	}
	report := faultReport{result, f.seeds, math.Round(time.Since(began).Seconds()*1000) / 1000}
	if err := p.Result(report, report.draw); err != nil || result.Violations == 0 {
		return err
	}
	return errors.New(units.Count(result.Violations,
		"run") + " broke a promise, which is a bug in sublet:\n" + strings.Join(result.FirstViolations, "\n"))
}

type faultReport struct {
	faults.Result
	Seeds int     `json:"seeds"`
	WallS float64 `json:"wall_s"`
}

func (r faultReport) draw(out *cli.Page) {
	var rows [][]string
	for _, figure := range []struct {
		name  string
		value int
	}{
		{"seeds", r.Seeds}, {"faults", r.Faults}, {"takeovers", r.Takeovers}, {"tasks accepted", r.Tasks},
		{"guests started", r.Placements},
		{"moves", r.Moves}, {"  voluntary", r.Voluntary}, {"  reverted", r.Reverted}, {"violations", r.Violations},
	} {
		rows = append(rows, []string{figure.name, strconv.Itoa(figure.value)})
	}
	out.Table("", rows...)
}
