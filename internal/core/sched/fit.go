package sched

import (
	"iter"
	"math"

	"github.com/sublet/sublet/internal/core/sched/mix"
)

// fit keeps GPUs usable for the work that is likely to come.
// A choice costs the sum of three losses, in thousandths of a card: leftovers that no share will fill,
// cards stranded without CPU or memory, and cards of a model that other work insists on.
// Where CPU is short every choice strands alike, so a fourth is added: the GPU that the member would no longer yield.
// The risk that the member's owner disturbs the work is priced in the same unit.
type fit struct {
	byNeeds
	*mix.Mix
}

const (
	strandingWeight = 0.25
	scarcityWeight  = 0.2
	yieldWeight     = 0.25
	maxPrice        = 2
	// costSteps keeps rounding noise from breaking a tie.
	costSteps = 1000
)

func newFit() fit { return fit{Mix: mix.New()} }

// Concurrent is false since its tables are filled in as they are needed.
func (fit) Concurrent() bool { return false }

func (f fit) Map(s *Search) iter.Seq[Choice] {
	prices, why := f.prices(s), "it wastes the least GPU there"
	if s.GPUs == 0 {
		why = "it was the least loaded, and strands no more GPU there than elsewhere"
	}
	var yield *mix.Yield
	shortage := f.Shortage(s.planner.freeGPU, s.planner.freeCPU)
	if shortage > 0 {
		if yield = f.Yield(); s.GPUs == 0 {
			why = "cores are short, and it leaves the most GPU usable there"
		}
	}
	waste := func(h *Host, cards []*Slot) (cost float64, best *Slot) {
		taken := s.Takes(cards)
		if s.GPUs == 1 {
			cost = math.Inf(1)
			for _, card := range cards {
				if own := f.cardCost(s, card, prices); own < cost {
					cost, best, taken = own, card, float64(s.Share(card))
				}
			}
		} else {
			for _, card := range cards[:s.GPUs] {
				cost += f.cardCost(s, card, prices)
			}
		}
		gpu, cpu, memory := h.GPU-taken, h.CPU-s.CPU, h.Memory-s.Memory
		cost += strandingWeight * (f.Stranded(gpu, cpu, memory) - f.Stranded(h.GPU, h.CPU, h.Memory))
		if yield != nil {
			cost += yieldWeight * shortage * (yield.Of(h.GPU, h.CPU, h.Memory) - yield.Of(gpu, cpu, memory) - taken)
		}
		return math.Round(cost * costSteps), best
	}
	return s.leastDisturbed(why, waste)
}

func (f fit) cardCost(s *Search, card *Slot, prices []float64) float64 {
	share := s.Share(card)
	cost := scarcityWeight * float64(share) * prices[card.Model]
	if share < wholeCard {
		waste := f.Waste(card.Bytes)
		cost += waste[max(card.Left-share, 0)] - waste[card.Left]
	}
	return cost
}

// prices says, for each model, how much of what is free of it is wanted by work that names models.
func (f fit) prices(s *Search) []float64 {
	prices := make([]float64, len(s.Models))
	if len(f.Named) == 0 || s.GPUs == 0 {
		return prices
	}
	var all float64
	for _, model := range s.Models {
		all += model.Free
	}
	for _, want := range f.Named {
		free, suits := 0.0, s.planner.suiting(want.Models)
		for i, model := range s.Models {
			if suits[i] {
				free += model.Free
			}
		}
		for i := range prices {
			if suits[i] {
				prices[i] = min(prices[i]+want.Share*all/(free+wholeCard), maxPrice)
			}
		}
	}
	return prices
}
