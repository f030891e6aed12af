package sched

import (
	"iter"
	"math"
)

// fit keeps GPUs usable for the work that is likely to come.
// A choice costs the sum of three losses, in thousandths of a card: leftovers that no share will fill,
// cards stranded without CPU or memory, and cards of a model that other work insists on.
type fit struct {
	byNeeds
	*mix
}

const (
	strandingWeight = 0.25
	scarcityWeight  = 0.2
	maxPrice        = 2
	// costSteps keeps rounding noise from breaking a tie.
	costSteps = 1000
)

func newFit() fit { return fit{mix: newMix()} }

// Concurrent is false since its tables are filled in as they are needed.
func (fit) Concurrent() bool { return false }

func (f fit) Map(s *Search) iter.Seq[Choice] {
	prices, why := f.prices(s), "it wastes the least GPU there"
	if s.GPUs == 0 {
		why = "it was the least loaded, and strands no more GPU there than elsewhere"
	}
	return s.Cheapest(why, func(h *Host, cards []*Slot) (cost float64, best *Slot) {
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
		cost += strandingWeight * (f.stranded(h.GPU-taken, h.CPU-s.CPU, h.Memory-s.Memory) - f.stranded(h.GPU,
			h.CPU, h.Memory))
		return math.Round(cost * costSteps), best
	})
}

func (f fit) cardCost(s *Search, card *Slot, prices []float64) float64 {
	share := s.Share(card)
	cost := scarcityWeight * float64(share) * prices[card.Model]
	if share < wholeCard {
		waste := f.waste(card.Bytes)
		cost += waste[max(card.Left-share, 0)] - waste[card.Left]
	}
	return cost
}

// stranded is the free GPU that a member's free CPU and memory could not serve.
func (f fit) stranded(gpu, cpu, memory float64) float64 {
	served := gpu
	if f.gpuPerCPU > 0 {
		served = min(served, cpu*f.gpuPerCPU)
	}
	if f.gpuPerByte > 0 {
		served = min(served, memory*f.gpuPerByte)
	}
	return gpu - max(served, 0)
}

// prices says, for each model, how much of what is free of it is wanted by work that names models.
func (f fit) prices(s *Search) []float64 {
	prices := make([]float64, len(s.Models))
	if len(f.named) == 0 || s.GPUs == 0 {
		return prices
	}
	var all float64
	for _, model := range s.Models {
		all += model.Free
	}
	for _, want := range f.named {
		free, suits := 0.0, s.planner.suiting(want.models)
		for i, model := range s.Models {
			if suits[i] {
				free += model.Free
			}
		}
		for i := range prices {
			if suits[i] {
				prices[i] = min(prices[i]+want.share*all/(free+wholeCard), maxPrice)
			}
		}
	}
	return prices
}
