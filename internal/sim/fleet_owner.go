package sim

import (
	"fmt"
	"math/rand/v2"
	"sort"
	"time"

	"github.com/sublet/sublet/internal/units"
)

// owner is the share of a member's cores that its owner uses, in order of time.
// The first level also holds before it begins.
type owner []level

type level struct {
	from  time.Duration
	share float64
}

func (o owner) at(now time.Duration) float64 {
	return o[max(0, sort.Search(len(o), func(i int) bool { return o[i].from > now })-1)].share
}

func (o owner) mean(length time.Duration) float64 {
	var sum float64
	for i, l := range o {
		until := length
		if i+1 < len(o) {
			until = min(until, o[i+1].from)
		}
		sum += l.share * max(0, until-max(0, l.from)).Seconds()
	}
	return sum / length.Seconds()
}

// drawOwner alternates absences with visits.
// The short bursts are there to tempt the rebalancer into moves that do not pay.
func drawOwner(rng *rand.Rand, length time.Duration) owner {
	var o owner
	// Beginning well before the run finds some owners at work when it starts.
	at := -2 * time.Hour
	spend := func(least, most float64, mean time.Duration) {
		o = append(o, level{at, least + (most-least)*rng.Float64()})
		at += time.Second + time.Duration(rng.ExpFloat64()*float64(mean))
	}
	for at < length {
		spend(0, 0.05, 15*time.Minute)
		switch rng.IntN(3) {
		case 0:
			spend(0.75, 1, 30*time.Second)
		case 1:
			spend(0.1, 0.5, 10*time.Minute)
		default:
			spend(0.75, 1, 10*time.Minute)
		}
	}
	return o
}

// loadTrace has a row for each machine, and a share of its cores for each time.
type loadTrace struct {
	times []time.Duration
	rows  [][]float32
}

// readLoad reads a `name` column, and columns of percentages that are headed by their time in seconds.
func readLoad(path string) (*loadTrace, error) {
	const shape = "the header should be like name,0,300,600, and each row a name and percentages"
	t, err := openTable(path)
	if err != nil {
		return nil, err
	}

	trace, name := &loadTrace{}, t.optional("name")
	var columns []int
	for i, title := range t.header {
		if i == name {
			continue
		}
		at, err := units.ParseDuration(title + "s")
		if err != nil {
			return nil, fmt.Errorf("%s:1: column %.40q is not a time in seconds; %s", path, title, shape)
		}
		if len(columns) > 0 && at < trace.times[len(columns)-1]+time.Second {
			return nil, fmt.Errorf("%s:1: column %.40q is not a second or more after the one before; %s", path, title, shape)
		}
		columns, trace.times = append(columns, i), append(trace.times, at)
	}
	if len(columns) < 2 {
		return nil, fmt.Errorf("%s:1: there are fewer than two times; %s", path, shape)
	}
	for t.next() {
		row := make([]float32, len(columns))
		for i, column := range columns {
			row[i] = float32(t.number(column, 100) / 100)
		}
		trace.rows = append(trace.rows, row)
	}
	if t.err == nil && len(trace.rows) == 0 {
		return nil, fmt.Errorf("%s has only a header; add a row for each machine", path)
	}
	return trace, t.err
}

// length lets the last column last as long as the one before.
func (t *loadTrace) length() time.Duration {
	last := len(t.times) - 1
	return t.times[last] - t.times[0] + t.times[last] - t.times[last-1]
}

func (t *loadTrace) owner(row int) owner {
	o := make(owner, len(t.times))
	for i, share := range t.rows[row] {
		o[i] = level{t.times[i] - t.times[0], float64(share)}
	}
	return o
}

// SampleLoad reads a trace of owners' load, and gives so many random rows of it, with a share for every step.
func SampleLoad(path string, rows int, step, longest time.Duration, rng *rand.Rand) (loads [][]float32, err error) {
	trace, err := readLoad(path)
	if err != nil {
		return nil, err
	}
	order := rng.Perm(len(trace.rows))
	for i := range rows {
		var load []float32
		for o, at := trace.owner(order[i%len(order)]), time.Duration(0); at < min(trace.length(), longest); at += step {
			load = append(load, float32(o.at(at)))
		}
		loads = append(loads, load)
	}
	return loads, nil
}
