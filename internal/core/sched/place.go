package sched

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
)

// Candidate is how one member looks to one unit.
type Candidate struct {
	Member string
	// Refusal is nil if the unit fits.
	Refusal *reason.Refusal
	Terms   Terms
	Score   float64
	// Replicas counts the head's other replicas there.
	Replicas int
	// LosesProcess says that a subtask could not carry on there as a process, and Traps that it could not leave as one.
	LosesProcess, Traps bool
	// Visits is how often its owner is expected to take it back while the unit lasts.
	Visits   float64
	exposure exposure
}

// Ranking is every member, best first: those that fit or come closest to it, then those where its process
// carries on, then those with fewer of the program's replicas, then by score. Ties go to the lower name, so any leader
// gets the same answer.
type Ranking []Candidate

// fullest names the two members that have the most placements.
func (v View) fullest() (names [2]string) {
	var counts [2]int
	for _, name := range v.Doc.Members.IDs() {
		switch count := v.Doc.Ledger.Booked(name).Placements; {
		case count > counts[0]:
			names, counts = [2]string{name, names[0]}, [2]int{count, counts[0]}
		case count > counts[1]:
			names[1], counts[1] = name, count
		}
	}
	return names
}

// most is the most placements on any member, without the unit's own. They are on only one of the two fullest.
func (v View) most(d Demand, fullest [2]string) (most int) {
	for _, name := range fullest {
		if name != "" {
			most = max(most, v.others(d, name).Placements)
		}
	}
	return most
}

// Rank judges every member for a unit.
func (v View) Rank(d Demand) Ranking {
	members, most := v.Doc.Members.All(), v.most(d, v.fullest())
	ranking, weights := make(Ranking, len(members)), v.Doc.Settings().Weights
	exposure := d.exposure()
	for i, m := range members {
		terms := v.conditions(d, m, most).Terms(weights)
		ranking[i] = Candidate{
			m.GetName(), v.Fits(d, m), terms, terms.Score(), d.replicas[m.GetName()], v.losesProcess(d, m), trapsProcess(d, m),
			v.visits(exposure, m), exposure,
		}
	}
	refused := func(c Candidate) float64 {
		if c.Refusal != nil {
			return 1 + c.Refusal.Distance
		} else if c.LosesProcess {
			return 0.5
		}
		return 0
	}
	// A member that traps a process has to be so much better that the rebalancer would move the unit there anyway, and
	// one whose owner is sure to come nearly so. The score itself knows of neither, so a forecast never starts a move.
	worth := func(c Candidate) float64 {
		if c.Traps {
			return c.Score / (1 + v.Doc.Settings().Improve)
		}
		return c.Score / (1 + v.Doc.Settings().Improve*c.Visits/(1+c.Visits))
	}
	slices.SortStableFunc(ranking, func(a, b Candidate) int {
		return cmp.Or(cmp.Compare(refused(a), refused(b)), cmp.Compare(a.Replicas, b.Replicas),
			cmp.Compare(worth(b), worth(a)))
	})
	return ranking
}

// Where keeps the candidates that pass.
func (r Ranking) Where(keep func(Candidate) bool) Ranking {
	return slices.DeleteFunc(slices.Clone(r), func(c Candidate) bool { return !keep(c) })
}

// Only keeps one member, or all if member is "".
func (r Ranking) Only(member string) Ranking {
	return r.Where(func(c Candidate) bool { return member == "" || c.Member == member })
}

// Without drops one member.
func (r Ranking) Without(member string) Ranking {
	return r.Where(func(c Candidate) bool { return c.Member != member })
}

// Best returns the first candidate, if it fits.
func (r Ranking) Best() (Candidate, bool) {
	if len(r) == 0 || r[0].Refusal != nil {
		return Candidate{}, false
	}
	return r[0], true
}

// WhyBest says why the first candidate won.
func (r Ranking) WhyBest() string {
	switch {
	case len(r) == 1:
		return "it was the only member to choose from"
	case r[1].Refusal != nil:
		return fmt.Sprintf("it was the only member that fit (%s %s)", r[1].Member, r[1].Refusal.String())
	case r[1].LosesProcess && !r[0].LosesProcess:
		return "its process can carry on there"
	case r[1].Replicas > r[0].Replicas:
		return "it had the fewest of its like"
	case r[1].Traps && !r[0].Traps && r[1].Score >= r[0].Score:
		return "it could leave from there alive"
	case r[1].Visits > r[0].Visits && r[1].Score >= r[0].Score:
		return r[0].exposure.against(r[0].Visits, r[1].Member, r[1].Visits)
	}
	why := fmt.Sprintf("it had the best score, %.2f against %.2f on %s", r[0].Score, r[1].Score, r[1].Member)
	if r[0].Terms.Layers == 0 && r[1].Terms.Layers < 0 {
		why += hasLayers
	}
	return why
}

const hasLayers = ", and it holds its layers already"

// WhyNone says why nothing fits, by count and for the most promising member, and what would change that.
// otherwise follows that member's remedy.
func (r Ranking) WhyNone(otherwise string) (why, remedy string) {
	if len(r) == 0 {
		return "there is no member to take it", "add one with `sublet invite member`"
	}
	first := r[0].Member + " " + r[0].Refusal.String()
	if len(r) == 1 {
		return first, r[0].Refusal.Remedy() + otherwise
	}
	counts := map[string]int{}
	for _, c := range r {
		counts[c.Refusal.Summary()]++
	}
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprint(counts[kind], " ", kind))
	}
	return fmt.Sprintf("0 of %s fit (%s); %s", units.Count(len(r), "member"), strings.Join(parts, ", "),
		"the closest, "+r[0].Member+", "+r[0].Refusal.String()), r[0].Refusal.Remedy() + otherwise
}

// Choices ranks the members that a unit may go to.
func (v View) Choices(unit fleet.Unit) Ranking {
	bound, _ := v.Bound(unit)
	return v.Rank(v.Demand(unit)).Without(unit.Head().GetMember()).Only(bound)
}
