package sched

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Proposal is a set of members for a group. It is the present one if Leaving is empty.
type Proposal struct {
	Work *pb.Program
	// Members is sorted. Lost are those of Leaving that are down.
	Members, Leaving, Lost []string
	// Gain compares the summed scores of the two sets.
	Gain float64
}

func (p Proposal) String() string {
	text := "would re-form on " + strings.Join(p.Members, ", ")
	if len(p.Lost) > 0 {
		return text + ", since it has lost " + strings.Join(p.Lost, ", ")
	}
	return text + fmt.Sprintf(", which score %+.0f%% together", p.Gain*100)
}

// Propose finds the best set for a group: lost members are replaced, or else the worst,
// for as long as another scores higher.
func (v View) Propose(work *pb.Program) (p Proposal, hindrance string) {
	p.Work = work
	var seats, others Ranking
	for _, rank := range v.Doc.Replicas(fleet.ProgramID(work)) {
		if rank.GetMember() == "" || fleet.Retired(rank) {
			return p, "not all its ranks have had a member yet"
		}
		ranking := v.Rank(v.Demand(fleet.Unit{rank}))
		seats, others = append(seats, ranking.Only(rank.GetMember())...), ranking
		if !v.Doc.Up(rank.GetMember()) {
			seats[len(seats)-1].Score, p.Lost = 0, append(p.Lost, rank.GetMember())
		}
	}
	others = others.Where(func(c Candidate) bool { return len(seats.Only(c.Member)) == 0 })
	slices.SortStableFunc(seats, func(a, b Candidate) int { return cmp.Compare(a.Score, b.Score) })
	var before, after float64
	rooted := !fleet.MobilityOf(v.Doc.Specs.Get(work.GetSpec())).Movable
	for i, seat := range seats {
		before += seat.Score
		best, ok := others.Best()
		switch lost := i < len(p.Lost); {
		case lost && !ok:
			why, _ := others.WhyNone("")
			return p, "no other member can take the place of " + seat.Member + ": " + why
		case lost || ok && len(p.Lost) == 0 && !rooted && best.Score > seat.Score && v.Loads[best.Member] != nil:
			p.Leaving, seat, others = append(p.Leaving, seat.Member), best, others[1:]
		}
		p.Members, after = append(p.Members, seat.Member), after+seat.Score
	}
	slices.Sort(p.Members)
	p.Gain = after/max(before, minScore) - 1
	return p, ""
}

// Reformed charges a re-form to the budget, and starts its group's dwell.
func (r *Rebalancer) Reformed(work *pb.Program, now time.Duration) {
	r.Began(&pb.Move{Keyspace: work.GetKeyspace(), Programs: []string{work.GetName()}}, now)
	delete(r.wanted, fleet.ProgramID(work))
}

// TickGroups follows Tick. It notes each proposal that has been wanted for long enough,
// and returns those that groups allow to be carried out.
func (r *Rebalancer) TickGroups(v View, now time.Duration) (allowed []Proposal) {
	s, wanted := v.Doc.Settings(), r.wanted
	r.wanted = map[string]hold{}
	for _, g := range v.Doc.Groups.All() {
		id := fleet.GroupID(g)
		work, t := v.Doc.Work(id), v.Doc.Tasks.Get(id)
		if !work.GetLockstep() || len(g.GetFormingOn())+len(g.GetLeaving()) > 0 ||
			t != nil && (t.GetState() != fleet.Running || len(t.GetSubtasks().GetSucceed()) > 0) {
			continue
		}
		p, hindrance := v.Propose(work)
		if hindrance != "" || len(p.Lost) == 0 && (s.Paused || p.Gain <= s.Improve) {
			continue
		}
		h := wanted[id]
		if set := strings.Join(p.Members, ","); h.source != set {
			h = hold{set, now}
		}
		r.wanted[id] = h
		note := &pb.SchedNote{
			Keyspace: g.GetKeyspace(), Name: g.GetName(), From: strings.Join(p.Leaving, ","), To: h.source,
			Proposal: now-h.since >= s.Hold,
		}
		if note.Text = p.String() + ": proposed; `sublet reform " + g.GetName() + "` carries it out"; len(p.Lost) == 0 {
			note.Gain = round(p.Gain)
		}
		if r.Notes = append(r.Notes, note); !note.GetProposal() {
			note.Text = fmt.Sprintf("%s: holding, %s of %s", p, units.Seconds(now-h.since), units.Duration(s.Hold))
		} else if work.GetReforms() && (len(p.Lost) > 0 || r.mayReform(v, id, len(allowed), now)) {
			allowed = append(allowed, p)
		}
	}
	return allowed
}

// mayReform holds a re-form for gain to the rules of a voluntary move.
// ahead counts those that this tick has allowed already.
func (r *Rebalancer) mayReform(v View, id string, ahead int, now time.Duration) bool {
	s := v.Doc.Settings()
	last, moved := r.lastMoves[id]
	return (!moved || now-last >= s.Dwell) && !r.chose && v.Doc.Moves.Len() == 0 && r.Recent(now)+ahead < s.PerMin
}
