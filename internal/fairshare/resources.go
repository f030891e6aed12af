package fairshare

import "math"

// maxSeconds is beyond any fleet, and keeps a total finite whatever is charged.
const maxSeconds = 1e18

// Resources is an amount of usage. Its parts are kept apart, so that new weights apply to the past as well.
type Resources struct{ CoreSeconds, GPUSeconds, MemoryGiBSeconds float64 }

// Weights is what a second of each resource counts for.
type Weights struct{ Core, GPU, MemoryGiB float64 }

// Weighted is the usage as one number.
func (r Resources) Weighted(w Weights) float64 {
	return r.CoreSeconds*w.Core + r.GPUSeconds*w.GPU + r.MemoryGiBSeconds*w.MemoryGiB
}

// Plus adds more, which may be negative.
// No part of the sum is below zero, and a part that is no finite number adds nothing.
func (r Resources) Plus(more Resources) Resources {
	add := func(total, more float64) float64 {
		if math.IsNaN(more) || math.IsInf(more, 0) {
			return total
		}
		return min(max(total+more, 0), maxSeconds)
	}
	return Resources{
		add(r.CoreSeconds, more.CoreSeconds), add(r.GPUSeconds, more.GPUSeconds),
		add(r.MemoryGiBSeconds, more.MemoryGiBSeconds),
	}
}

// Times scales every part.
func (r Resources) Times(factor float64) Resources {
	return Resources{r.CoreSeconds * factor, r.GPUSeconds * factor, r.MemoryGiBSeconds * factor}
}

func (r Resources) size() float64 { return r.CoreSeconds + r.GPUSeconds + r.MemoryGiBSeconds }
