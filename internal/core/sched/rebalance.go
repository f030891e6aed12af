package sched

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	budgetWindow = time.Minute
	// maxAges bounds what every commit carries.
	maxAges = 100
	// weighedAtOnce bounds the members and replicas that a tick looks at, so that a large fleet's leader stays quick.
	weighedAtOnce = 5000
)

// Rebalancer decides on voluntary moves. Its timers live only in the leader's memory.
type Rebalancer struct {
	holds map[string]hold
	// wanted holds the set that each group would re-form on, in place of a source.
	wanted    map[string]hold
	lastMoves map[string]time.Duration
	starts    []time.Duration
	dueAt     time.Duration
	turn      int
	// chose says that the last tick returned a move, which may not be in the document yet.
	chose bool
	// Notes are the reasons that the last tick left.
	Notes []*pb.SchedNote
}

type hold struct {
	source string
	since  time.Duration
}

// NewRebalancer returns one with no history.
func NewRebalancer() *Rebalancer {
	return &Rebalancer{holds: map[string]hold{}, lastMoves: map[string]time.Duration{}}
}

// Option is the best move open to one unit.
type Option struct {
	Unit     fleet.Unit
	From, To Candidate
	// Gain is To's score over From's, less one. Without a target, To is empty and Gain is 0.
	Gain float64
}

// String compares the two scores.
func (o Option) String() string {
	return fmt.Sprintf("%s scores %.2f against %.2f on %s (%+.0f%%)",
		o.To.Member, o.To.Score, o.From.Score, o.From.Member, o.Gain*100)
}

// Began charges a move of any kind to the budget, and starts its programs' dwell. Failures cost too.
func (r *Rebalancer) Began(move *pb.Move, now time.Duration) {
	r.starts = append(r.starts, now)
	for _, name := range move.GetPrograms() {
		id := fleet.Qualify(move.GetKeyspace(), name)
		r.lastMoves[id] = now
		delete(r.holds, id)
	}
}

// Recent counts the moves that began in the last minute.
func (r *Rebalancer) Recent(now time.Duration) int {
	r.starts = slices.DeleteFunc(r.starts, func(at time.Duration) bool { return now-at >= budgetWindow })
	return len(r.starts)
}

// Ages says how many whole seconds ago the moves began that count against a budget, oldest first.
func (r *Rebalancer) Ages(budget int, now time.Duration) (ages []uint32) {
	recent := r.Recent(now)
	for _, at := range r.starts[recent-min(recent, budget, maxAges):] {
		ages = append(ages, uint32((now-at)/time.Second))
	}
	return ages
}

// Inherit takes over the Ages of an earlier leader's last commit.
// How long ago that was is unknown, so it counts as now.
func (r *Rebalancer) Inherit(ages []uint32, now time.Duration) {
	r.starts = nil
	for _, age := range ages {
		r.starts = append(r.starts, now-time.Duration(age)*time.Second)
	}
}

// Exempt says why the rebalancer leaves a unit alone, or "" if it does not.
func (v View) Exempt(unit fleet.Unit) string {
	if v.Doc.Program(unit.Head()).GetEverywhere() {
		return "it runs everywhere"
	}
	if v.Doc.Program(unit.Head()).GetLockstep() {
		return "it is a rank of a group, which is only ever re-formed"
	}
	if rooted := v.Doc.Rooted(unit); rooted != "" {
		return rooted + " has migrate: never"
	}
	stall := v.Stalls[fleet.PlacementID(unit.Head())]
	if !fleet.MobilityOf(v.Doc.Spec(unit.Head())).Saves && !stall.Over() {
		return stall.why(v.Doc.Settings().Hold)
	} else if v.Doc.Task(unit.Head()) != nil && !unit.Head().GetDirectory().GetEstablished() {
		return "it has only just started"
	}
	if member, why := v.Bound(unit); member != "" {
		return "it is " + why
	}
	for _, p := range unit {
		switch {
		case p.GetMove() != "":
			return "it is already moving"
		case p.GetHalt() != pb.Halt_HALT_UNSPECIFIED:
			return "it is stopped"
		case v.holdsFollowers(p):
			return "a task that is colocated with " + p.GetProgram() + " runs beside it"
		case p.GetParked() != "":
			return "it is parked"
		case p.GetFailures() > 0 && p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING:
			return p.GetProgram() + " is failing, so a move could not succeed"
		}
	}
	if v.Loads[unit.Head().GetMember()] == nil {
		return "its member has not reported its load"
	}
	return ""
}

// holdsFollowers keeps a replica from a move for gain, which takes no account of the subtasks beside it. On a busy
// member they are no better off than it is, so there only those that could not follow hold it.
func (v View) holdsFollowers(p *pb.Placement) bool {
	return slices.ContainsFunc(v.Doc.Followers(p), func(follower *pb.Placement) bool {
		return !v.Doc.Members.Get(p.GetMember()).GetBusy() || !v.Doc.CanFollow(follower)
	})
}

// Weigh finds the best member for a unit among those without one of its program's replicas.
func (v View) Weigh(unit fleet.Unit) Option {
	ranking := v.Rank(v.Demand(unit))
	option := Option{Unit: unit, From: ranking.Only(unit.Head().GetMember())[0]}
	subtask := v.Doc.Task(unit.Head()) != nil
	targets := ranking.Without(option.From.Member).Where(func(c Candidate) bool {
		return (c.Replicas == 0 || subtask) && v.Loads[c.Member] != nil
	})
	if to, ok := targets.Best(); ok {
		option.To, option.Gain = to, to.Score/option.From.Score-1
	}
	return option
}

// worst returns the option of a program's worst-scoring replica. A tie goes to the higher member.
func (v View) worst(program *pb.Program, fullest [2]string) (Option, bool) {
	var options []Option
	for _, p := range v.Doc.Replicas(fleet.ProgramID(program)) {
		if p.GetMove() != "" {
			return Option{}, false
		}
		if unit := v.Doc.UnitOf(p); unit.Head() == p && v.Exempt(unit) == "" {
			d := v.ownDemand(unit)
			terms := v.conditions(d, v.Doc.Members.Get(d.Here), v.most(d, fullest)).Terms(v.Doc.Settings().Weights)
			options = append(options, Option{Unit: unit, From: Candidate{Member: d.Here, Score: terms.Score()}})
		}
	}
	if len(options) == 0 {
		return Option{}, false
	}
	return v.Weigh(slices.MinFunc(options, func(a, b Option) int {
		return cmp.Or(cmp.Compare(a.From.Score, b.From.Score), cmp.Compare(b.From.Member, a.From.Member))
	}).Unit), true
}

// movable lists the programs, and the tasks that are known to save or that have waited long enough for an owner.
func (v View) movable() []*pb.Program {
	work := v.Doc.Programs.All()
	programs, starved := len(work), fleet.Set{}
	for id, stall := range v.Stalls {
		if stall.Over() {
			starved.Add(fleet.ProgramOf(v.Doc.Placements.Get(id)))
		}
	}
	for t := range v.Doc.PlacedTasks() {
		saves := fleet.MobilityOf(v.Doc.Specs.Get(t.GetWork().GetSpec())).Saves
		if t.GetState() == fleet.Running && (saves || starved.Has(fleet.TaskID(t))) {
			work = append(work, t.GetWork())
		}
	}
	slices.SortFunc(work[programs:],
		func(a, b *pb.Program) int { return cmp.Compare(fleet.ProgramID(a), fleet.ProgramID(b)) })
	return work
}

// inTurn is all that is movable, or else as much as one tick can weigh: some of what is being held,
// and the next of the rest.
func (r *Rebalancer) inTurn(v View, held map[string]hold) []*pb.Program {
	all, chosen, left := v.movable(), fleet.Set{}, weighedAtOnce
	choose := func(id string) {
		if left > 0 && !chosen.Has(id) {
			chosen.Add(id)
			left -= v.Doc.Members.Len() + v.Doc.Placed(id)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(held)) {
		choose(id)
	}
	left = weighedAtOnce
	for range all {
		if left > 0 {
			r.turn = (r.turn + 1) % len(all)
			choose(fleet.ProgramID(all[r.turn]))
		}
	}
	return slices.DeleteFunc(all, func(p *pb.Program) bool { return !chosen.Has(fleet.ProgramID(p)) })
}

// Due reports whether it is time for a tick: one has passed, a hold has just run its course, or Wake was called.
func (r *Rebalancer) Due(now time.Duration) bool { return now >= r.dueAt }

// Wake makes a tick due now, as when a member turns busy or the settings change.
func (r *Rebalancer) Wake() { r.dueAt = 0 }

// Tick looks at the programs whose turn it is, and returns the move to start, if there is one.
func (r *Rebalancer) Tick(v View, now time.Duration) (Option, bool) {
	s := v.Doc.Settings()
	r.Notes, r.dueAt, r.chose = nil, now+s.Tick, false
	maps.DeleteFunc(r.lastMoves, func(id string, _ time.Duration) bool { return v.Doc.Work(id) == nil })
	recent, held := r.Recent(now), r.holds
	r.holds = map[string]hold{}
	if s.Paused {
		return Option{}, false
	}

	var ready []Option
	fullest := v.fullest()
	for _, program := range r.inTurn(v, held) {
		id := fleet.ProgramID(program)
		option, ok := v.worst(program, fullest)
		if !ok || option.To.Member == "" || option.Gain <= s.Improve {
			continue
		}
		h := held[id]
		if h.source != option.From.Member {
			h = hold{option.From.Member, now}
		}
		r.holds[id] = h
		last, moved := r.lastMoves[id]
		switch {
		case now-h.since < s.Hold:
			r.dueAt = min(r.dueAt, h.since+s.Hold)
			r.note(v, option, fmt.Sprintf("holding, %s of %s", units.Seconds(now-h.since), units.Duration(s.Hold)))
		case moved && now-last < s.Dwell:
			r.note(v, option, fmt.Sprintf("dwelling, %s of %s since its last move",
				units.Seconds(now-last), units.Duration(s.Dwell)))
		default:
			ready = append(ready, option)
		}
	}
	if len(ready) == 0 {
		return Option{}, false
	}

	slices.SortStableFunc(ready, func(a, b Option) int { return cmp.Compare(b.Gain, a.Gain) })
	winner := ready[0]
	for _, option := range ready[1:] {
		r.note(v, option, "ready, behind "+v.Doc.Label(winner.Unit.Head())+", which gains more")
	}
	switch {
	case v.Doc.Moves.Len() > 0:
		r.note(v, winner, "ready, waiting for move "+v.Doc.Moves.IDs()[0]+" to end")
	case recent >= s.PerMin:
		r.note(v, winner, fmt.Sprintf("ready, waiting for the budget: %s began in the last minute, and per_min is %d",
			units.Count(recent, "move"), s.PerMin))
	default:
		r.chose = true
		return winner, true
	}
	return Option{}, false
}

func (r *Rebalancer) note(v View, o Option, text string) {
	r.Notes = append(r.Notes, &pb.SchedNote{
		Keyspace: o.Unit.Head().GetKeyspace(), Name: v.Doc.Label(o.Unit.Head()),
		From: o.From.Member, To: o.To.Member, Gain: round(o.Gain), Text: o.String() + ": " + text,
	})
}
