package owners

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/sim"
	"github.com/sublet/sublet/internal/units"
)

const (
	day, week = 24 * time.Hour, 7 * 24 * time.Hour
	// A member has room for two tasks.
	memberCores, taskCores, slots = 8, 3, 2
	shortestTask, longestTask     = 10 * time.Minute, 8 * time.Hour
	// takenAbove is the load at which an owner takes the member back.
	takenAbove = 0.25
)

// scenario is everything about a run that the scheduler cannot change. Runs share one, and only read it.
type scenario struct {
	// loads has each owner's share of the cores for each tick.
	loads [][]float32
	// Tasks arrive from begin until end. Before that the fleet only watches its owners.
	begin, end time.Duration
	tasks      []task
}

type task struct {
	name            string
	arrives, length time.Duration
	// limit is 0 for one that names no time.
	limit time.Duration
	mode  string
}

func (t task) file() []byte {
	limit := ""
	if t.limit > 0 {
		limit = "time: " + units.Duration(t.limit) + ", "
	}
	return fmt.Appendf(nil, "{kind: task, keyspace: sim, name: %s, command: [compute], %smigrate: %s, needs: {cpu: %d}}",
		t.name, limit, t.mode, taskCores)
}

func drawScenario(cfg Config) (*scenario, error) {
	sc := &scenario{begin: 2 * week, end: 3 * week}
	rng := rand.New(rand.NewPCG(cfg.Seed, 0))
	if cfg.Load == "" {
		for range cfg.Members {
			sc.loads = append(sc.loads, drawOffice(rng, sc.end))
		}
	} else {
		var err error
		if sc.loads, err = sim.SampleLoad(cfg.Load, cfg.Members, tick, maxTrace, rng); err != nil {
			return nil, err
		}
		sc.end = time.Duration(len(sc.loads[0])) * tick
		sc.begin = (sc.end / 2).Truncate(tick)
	}

	rng = rand.New(rand.NewPCG(cfg.Seed, 1))
	spread := math.Log(float64(longestTask) / float64(shortestTask))
	gap := float64(longestTask-shortestTask) / spread / (cfg.Demand * float64(slots*cfg.Members))
	for at := sc.begin; ; {
		if at += time.Duration(rng.ExpFloat64() * gap); at >= sc.end {
			return sc, nil
		}
		t := task{
			name: "t" + strconv.Itoa(len(sc.tasks)), arrives: at.Truncate(tick),
			length: time.Duration(float64(shortestTask) * math.Exp(spread*rng.Float64())).Truncate(tick),
			mode:   [...]string{"state", "fresh", "never"}[rng.IntN(3)],
		}
		// Users ask for more time than they need, and a third name none.
		if rng.IntN(3) > 0 {
			t.limit = time.Duration(float64(t.length) * (1.2 + rng.Float64())).Truncate(tick)
		}
		sc.tasks = append(sc.tasks, t)
	}
}

// drawOffice gives the load of an owner, from a Monday. Of ten owners five work every weekday, two on three of them,
// one from the afternoon into the night, and two only drop in. Any of them may also drop in at any hour.
func drawOffice(rng *rand.Rand, length time.Duration) []float32 {
	load := make([]float32, length/tick)
	hours := func(h float64) time.Duration { return time.Duration(h * float64(time.Hour)) }
	visit := func(from, lasts time.Duration) {
		for at := max(from, 0); at < min(from+lasts, length); at += tick {
			load[at/tick] = 0.9
		}
	}
	days, comes, dropsInEvery := rng.Perm(5), 8+2*rng.Float64(), week
	switch rng.IntN(10) {
	case 0, 1:
		days = days[:3]
	case 2:
		comes += 6
	case 3, 4:
		days, dropsInEvery = nil, 3*day
	}
	for monday := time.Duration(0); monday < length; monday += week {
		for _, weekday := range days {
			if rng.IntN(10) > 0 {
				visit(monday+time.Duration(weekday)*day+hours(comes+rng.NormFloat64()/2), hours(8+rng.NormFloat64()))
			}
		}
	}
	for at := time.Duration(0); at < length; {
		at += time.Duration(rng.ExpFloat64() * float64(dropsInEvery))
		visit(at, hours(2*rng.ExpFloat64()))
	}
	return load
}
