package faults

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/units"
)

const describedViolations = 10

// RunSeeds runs so many seeds from cfg's on, side by side. Each violation ends with the command that replays it.
func RunSeeds(ctx context.Context, cfg Config, seeds int) (Result, error) {
	var mu sync.Mutex
	var runs errgroup.Group
	runs.SetLimit(runtime.GOMAXPROCS(0))
	sum := Result{FirstViolations: []string{}}
	for i := 0; i < seeds && ctx.Err() == nil; i++ {
		one := cfg
		one.Seed += uint64(i)
		runs.Go(func() error {
			r, err := Run(ctx, one)
			mu.Lock()
			defer mu.Unlock()
			sum.add(r, one)
			return err
		})
	}
	err := runs.Wait()
	// An interrupt between two runs is the error of neither.
	return sum, cmp.Or(err, ctx.Err())
}

func (sum *Result) add(r Result, cfg Config) {
	sum.Faults, sum.Takeovers, sum.Placements, sum.Tasks =
		sum.Faults+r.Faults, sum.Takeovers+r.Takeovers, sum.Placements+r.Placements, sum.Tasks+r.Tasks
	sum.Moves, sum.Voluntary, sum.Reverted, sum.Violations =
		sum.Moves+r.Moves, sum.Voluntary+r.Voluntary, sum.Reverted+r.Reverted, sum.Violations+r.Violations
	sum.Setups, sum.Restores = sum.Setups+r.Setups, sum.Restores+r.Restores
	for _, text := range r.FirstViolations {
		sum.FirstViolations = append(sum.FirstViolations,
			fmt.Sprintf("seed %d: %s; replay it with `%s`", cfg.Seed, text, cfg.command()))
	}
	// Which are kept must not depend on which run ended first.
	slices.SortFunc(sum.FirstViolations, strings.Compare)
	sum.FirstViolations = sum.FirstViolations[:min(len(sum.FirstViolations), describedViolations)]
}

func (cfg Config) command() string {
	command := fmt.Sprint("sublet sim fleet --faults --story --seed ", cfg.Seed)
	if cfg.Members != 0 {
		command += fmt.Sprint(" --members ", cfg.Members)
	}
	if cfg.For != DefaultLength {
		command += " --for " + units.Duration(cfg.For)
	}
	return command
}
