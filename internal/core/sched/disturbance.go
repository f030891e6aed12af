package sched

import (
	"fmt"
	"iter"
	"math"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Work that names no time is taken to last this long. A program lasts longer, but it can move again.
	untimedTask, untimedProgram = 4 * time.Hour, 8 * time.Hour
	// Past a week, every member's habits have come round.
	longestOutlook = 7 * 24 * time.Hour
	// unsavedStake is how much more a visit matters to work that has to sit it out, or to start again.
	unsavedStake = 4
	// slightRisk is the number of visits below which members count as equal.
	slightRisk = 0.05
	// riskCost is what a step of risk weighs against fit's other costs: a tenth of a card.
	riskCost = wholeCard / 10 * costSteps
)

// exposure is how long some work will be open to its member's owner, and how much a visit would matter.
type exposure struct {
	length time.Duration
	gpus   int
	stake  float64
}

func (d Demand) exposure() exposure {
	can := fleet.MobilityOf(d.specs[0])
	e := exposure{length: untimedProgram, gpus: int(d.needs().GetGpus()), stake: 1}
	if limit := d.specs[0].GetBatch().GetTime().AsDuration(); limit > 0 {
		e.length = min(max(limit-d.unit.Head().GetRanFor().AsDuration(), time.Minute), longestOutlook)
	} else if d.Task != nil {
		e.length = untimedTask
	}
	if !can.Movable || !can.Resumable || d.Task != nil && !can.Carries || d.Programs[0].GetLockstep() {
		e.stake = unsavedStake
	}
	return e
}

func (v View) visits(e exposure, m *pb.Member) float64 {
	if len(m.GetVisits()) == 0 || !v.Doc.Settings().FreeHours {
		return 0
	}
	return v.Outlook.Visits(m, e.gpus, e.length)
}

// risk rises by one for each doubling of the visits. What lies between is too little to give up a better fit for.
func (e exposure) risk(visits float64) float64 {
	if visits == 0 {
		return 0
	}
	return math.Floor(math.Log2(1 + e.stake*visits/slightRisk))
}

// leastDisturbed is Cheapest, with each member's risk added to its cost.
func (s *Search) leastDisturbed(why string, cost Cost) iter.Seq[Choice] {
	view, e, worst, most := s.planner.view, s.demand.exposure(), "", 0.0
	choices := s.Cheapest(why, func(h *Host, cards []*Slot) (float64, *Slot) {
		own, named := cost(h, cards)
		visits := view.visits(e, h.member)
		if visits > most {
			worst, most = h.member.GetName(), visits
		}
		return own + riskCost*e.risk(visits), named
	})
	return func(yield func(Choice) bool) {
		for choice := range choices {
			visits := view.visits(e, view.Doc.Members.Get(choice.Member))
			if rest, byCost := strings.CutPrefix(choice.Why, why); byCost && e.risk(visits) < e.risk(most) {
				choice.Why = e.against(visits, worst, most) + rest
			}
			if !yield(choice) {
				return
			}
		}
	}
}

func chanceOf(visits float64) float64 { return 1 - math.Exp(-visits) }

// against compares the visits on the member that was chosen with those on another.
func (e exposure) against(visits float64, other string, others float64) string {
	return fmt.Sprintf("its owner is less likely to want it back within %s: %s, against %s on %s",
		units.Duration(e.length.Round(time.Minute)), reason.Percent(chanceOf(visits)),
		reason.Percent(chanceOf(others)), other)
}

// Disturbance says how likely a unit is to be disturbed where it is, or returns "" if there is no sign of that.
func (v View) Disturbance(unit fleet.Unit) string {
	e, m := v.ownDemand(unit).exposure(), v.Doc.Members.Get(unit.Head().GetMember())
	chance := chanceOf(v.visits(e, m))
	if chance < slightRisk {
		return ""
	}
	return fmt.Sprintf("by its past hours, the chance that the owner of %s wants it back within %s is %s",
		m.GetName(), units.Duration(e.length.Round(time.Minute)), reason.Percent(chance))
}
