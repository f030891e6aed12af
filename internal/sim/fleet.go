package sim

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"
)

// FleetConfig describes a simulated fleet.
type FleetConfig struct {
	Members, Programs int
	// Seed draws the members, the programs and the owners.
	Seed uint64
	// For is the virtual time that is measured. Zero picks one that suits the fleet's size and the trace.
	For time.Duration
	// Load names a trace of owners' load. Without one, owners are drawn from the seed.
	Load string
	// Settings are changes to the fleet's defaults.
	Settings map[string]string
}

// FleetResult is one run, beside the same run with the rebalancer off.
type FleetResult struct {
	Members  int     `json:"members"`
	Programs int     `json:"programs"`
	Seed     uint64  `json:"seed"`
	VirtualS float64 `json:"virtual_s"`
	// OwnerLoad is the mean share of a member's cores that its owner used.
	OwnerLoad float64 `json:"owner_load"`
	FleetOutcome
	Paused FleetOutcome `json:"paused"`
}

// FleetOutcome is what became of the guests in one run.
type FleetOutcome struct {
	// Placements and Waiting count the replicas that had a member at the end, and those that had none.
	Placements int `json:"placements"`
	Waiting    int `json:"waiting"`
	// Progress is the share of the CPU time that all replicas asked for which they got.
	Progress float64 `json:"progress"`
	// WorstProgress is the same for the replica that fared worst, of those that ran.
	WorstProgress float64 `json:"worst_progress"`
	// OnBusy is the share of guests' running time that was spent on members marked busy.
	OnBusy float64 `json:"on_busy"`
	// Moves counts those that began.
	Moves    int `json:"moves"`
	Reverted int `json:"reverted"`
	// Undone moves had their replica head back to their source within UndoneWithin.
	Undone int `json:"undone"`
	// Needless moves left a busy member that was free again within NeedlessWithin.
	Needless    int     `json:"needless"`
	MeanGapMs   float64 `json:"mean_gap_ms"`
	CopiedBytes uint64  `json:"copied_bytes"`
	Violations  int     `json:"violations"`
	// FirstViolations describes the earliest few.
	FirstViolations []string `json:"first_violations"`
}

// Fleet runs control.Step over modelled members twice: with the given settings, and with paused=true besides.
func Fleet(ctx context.Context, cfg FleetConfig) (FleetResult, error) {
	sc, err := drawScenario(cfg)
	if err != nil {
		return FleetResult{}, err
	}
	paused := map[string]string{}
	maps.Copy(paused, cfg.Settings)
	paused["paused"] = "true"

	result := FleetResult{
		Members: cfg.Members, Programs: cfg.Programs, Seed: cfg.Seed, VirtualS: sc.length.Seconds(),
		OwnerLoad: sc.ownerLoad(),
	}
	var pausedErr error
	var both sync.WaitGroup
	both.Go(func() { result.Paused, pausedErr = sc.run(ctx, paused) })
	result.FleetOutcome, err = sc.run(ctx, cfg.Settings)
	both.Wait()
	return result, cmp.Or(err, pausedErr)
}

func (sc *scenario) run(ctx context.Context, settings map[string]string) (FleetOutcome, error) {
	w, err := newWorld(sc, settings)
	if err != nil {
		return FleetOutcome{}, err
	}
	if err := w.pass(ctx, sc.length); err != nil {
		return FleetOutcome{}, err
	}
	return w.outcome(), nil
}
