// Package owners measures what tasks gain when the fleet learns its owners' free hours. It runs control.Step over days
// of virtual time, a minute at a time, with members that do at once whatever they are told.
package owners

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"
)

const (
	tick = time.Minute
	// maxTrace bounds how much of a trace is played.
	maxTrace = 6 * week
)

// Config describes a simulated fleet.
type Config struct {
	Members int
	// Demand is the part of the members' room that tasks ask for on average, owners aside.
	Demand float64
	Seed   uint64
	// Load names a trace of owners' load. Without one, owners keep office hours.
	Load string
}

// Result is one run, beside the same run with free_hours off.
type Result struct {
	Members int    `json:"members"`
	Seed    uint64 `json:"seed"`
	Tasks   int    `json:"tasks"`
	// Owners are watched for WatchedHours before the first task, and then Hours are counted.
	WatchedHours float64 `json:"watched_hours"`
	Hours        float64 `json:"hours"`
	Learning     Outcome `json:"learning"`
	NotLearning  Outcome `json:"not_learning"`
}

// Outcome is what became of the tasks in one run.
type Outcome struct {
	Finished int `json:"finished"`
	// Disturbed counts the times that an owner came back to a running task.
	Disturbed   int `json:"disturbed"`
	ForcedMoves int `json:"forced_moves"`
	// LostHours is the work that was done again, and HeldHours the time that tasks stood still once they had started.
	LostHours float64 `json:"lost_hours"`
	HeldHours float64 `json:"held_hours"`
	// MeanWaitS is from a task's arrival to its first start, or to the end of the run.
	MeanWaitS float64 `json:"mean_wait_s"`
}

// Run plays a scenario twice.
func Run(ctx context.Context, cfg Config) (Result, error) {
	sc, err := drawScenario(cfg)
	if err != nil {
		return Result{}, err
	}
	result := Result{
		Members: cfg.Members, Seed: cfg.Seed, Tasks: len(sc.tasks), WatchedHours: tenths(sc.begin.Hours()),
		Hours: tenths((sc.end - sc.begin).Hours()),
	}
	var otherErr error
	var both sync.WaitGroup
	both.Go(func() { result.NotLearning, otherErr = sc.play(ctx, false) })
	result.Learning, err = sc.play(ctx, true)
	both.Wait()
	return result, cmp.Or(err, otherErr)
}

func tenths(n float64) float64 { return math.Round(n*10) / 10 }
