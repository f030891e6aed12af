package sched

import (
	"cmp"
	"hash/crc32"
	"iter"
	"math"
	"slices"
	"sync"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/mix"
)

const (
	// costedAtOnce is how many members are worth a goroutine.
	costedAtOnce = 4096
	// loadBands is how finely load is told apart before a member that has the work's files wins.
	loadBands         = 4
	codeAgainstLayers = 0.01
	// hintAgainstPrefer lets a subtask's own hint count for less than anything that its user has asked for.
	hintAgainstPrefer = 0.25
)

// Search is one look for room, for any number of like subtasks.
type Search struct {
	// What each asks for, in a Host's units.
	CPU, Memory float64
	GPUs        int
	Hosts       []*Host
	Models      []Model

	planner *Planner
	demand  Demand
	// busy is the CPU that each is known to want, or 0.
	busy       float64
	gpuBytes   uint64
	suits      []bool
	admit      func(member string) bool
	order      string
	prefer     []string
	concurrent bool
	holders    fleet.Set
	hinted     *Host
	// tries is set for work that names no mode, and restored if a snapshot has its process.
	tries, restored bool
	// best is the highest score among the members with room, from which tiers are counted down.
	best float64
}

// Choice is where one subtask goes. With no member, Why is the reason that it is unplaced.
type Choice struct {
	Member string
	GPUs   []string
	Why    string
}

// Cost is lower for a better member. cards are those that would do, in the Host's order, and there are enough.
// It may name the card to take; otherwise the first are.
type Cost func(h *Host, cards []*Slot) (float64, *Slot)

// offer is a member with room. Its keys are compared in order, and then its place among the hosts.
type offer struct {
	keys [9]float64
	host int32
}

// The keys of an offer, before those of the rank hint.
const (
	processLostKey = iota
	tierKey
	preferKey
	costKey
	hintKeys
)

// Place finds members for a task's subtasks, one at a time. admit may be nil, or rule members out.
func (p *Planner) Place(d Demand, admit func(member string) bool) iter.Seq[Choice] {
	p.refresh()
	work, needs := d.Programs[0], d.needs()
	// It speaks for each subtask in turn, so the first must count against the rest once it is placed.
	// The dump that it would resume from is kept, since that fits fewer members.
	head := d.unit.Head()
	d.unit = fleet.Unit{{
		Keyspace: work.GetKeyspace(), Program: work.GetName(), Index: math.MaxUint32, Process: head.GetProcess(),
		Snapshots: head.GetSnapshots(),
	}}
	strategy := p.Strategy(work)
	s := &Search{
		CPU: float64(d.Wants.CPUMillis), Memory: float64(d.Wants.MemoryBytes), GPUs: int(needs.GetGpus()), Hosts: p.hosts,
		Models:  p.models,
		planner: p, demand: d, gpuBytes: needs.GetGpuMemoryBytes(), suits: p.suiting(needs.GetGpuModel()), admit: admit,
		order: work.GetRankHint(), prefer: work.GetPrefer(),
		concurrent: strategy.Concurrent(), holders: p.view.Doc.Ledger.Holders(d.specs[0].GetShip()),
	}
	s.tries, s.hinted = fleet.MobilityOf(d.specs[0]).Tries(), p.byName[d.Hint.Member]
	s.restored = s.tries && p.view.hasProcess(d.unit.Head())
	if d.Wants.MeasuredMillis > 0 && !d.untried {
		s.busy = float64(d.Wants.CPUMillis + d.Wants.MeasuredMillis)
	}
	if pin := work.GetPin(); pin != "" {
		s.Hosts = slices.DeleteFunc([]*Host{p.byName[pin]}, func(h *Host) bool { return h == nil })
	}
	if s.GPUs == 0 && p.strategyOf(work) != "pack" {
		s.PreferUnloaded()
	}
	return strategy.Map(s)
}

// PreferUnloaded has ties go to the less loaded member, unless the work has a rank hint.
func (s *Search) PreferUnloaded() { s.order = cmp.Or(s.order, "load") }

// Likes counts the task's subtasks on a member.
func (s *Search) Likes(h *Host) int { return s.demand.replicas[h.member.GetName()] }

// Share is what one subtask takes of a card.
func (s *Search) Share(card *Slot) int { return mix.Thousandths(s.gpuBytes, card.Bytes) }

// Takes is what one subtask takes of the first cards.
func (s *Search) Takes(cards []*Slot) (total float64) {
	for _, card := range cards[:s.GPUs] {
		total += float64(s.Share(card))
	}
	return total
}

// roomy appends the cards that would do.
func (s *Search) roomy(h *Host, cards []*Slot) ([]*Slot, bool) {
	switch {
	case !h.open || h.CPU < s.CPU || h.Memory < s.Memory || s.busy > 0 && h.unwanted < min(s.busy, h.Cores*1000):
		return cards, false
	case s.GPUs == 0:
		return cards, true
	case h.largest < s.gpuBytes || s.gpuBytes == 0 && h.empty < s.GPUs:
		return cards, false
	}
	slots := h.Cards
	if s.GPUs == 1 {
		slots = h.distinct
	}
	for i := range slots {
		if card := &slots[i]; s.suits[card.Model] && card.free >= s.gpuBytes && (card.empty || s.gpuBytes > 0) {
			cards = append(cards, card)
		}
	}
	return cards, len(cards) >= s.GPUs
}

// judge leaves the member's score where its tier belongs.
func (s *Search) judge(o *offer, h *Host, cards []*Slot, cost Cost) (named *Slot) {
	var prefers float64
	for _, term := range s.prefer {
		if fleet.Matches(term, h.member) {
			prefers++
		}
	}
	o.keys[costKey], named = cost(h, cards)
	kind, lag := min(s.GPUs, 1), s.lag(h, cards, named)
	o.keys[tierKey] = max(h.calm[kind]-h.perf[kind]*lag, minScore) + prefers*s.planner.settings.Weights.Prefer
	if o.keys[preferKey] = -prefers; h == s.hinted {
		o.keys[preferKey] -= hintAgainstPrefer
	}
	if s.restored && s.planner.view.losesProcess(s.demand, h.member) {
		o.keys[processLostKey] = 1
	}
	// That it could not leave alive counts for less than a preference, and than one more of its like where it is spread.
	likes := 0.0
	if traps := s.tries && trapsProcess(s.demand, h.member); traps && s.order == "load" {
		likes = 0.5
	} else if traps {
		o.keys[preferKey] += 0.5
	}
	// Layers are mostly far larger than shipped code.
	lacks := s.demand.lackedPart(h.member)
	if len(s.holders) > 0 && !s.holders.Has(h.member.GetName()) {
		lacks += codeAgainstLayers
	}
	switch hints := (*[5]float64)(o.keys[hintKeys:]); s.order {
	case "load":
		*hints = [5]float64{likes + float64(s.Likes(h)), math.Floor(h.load * loadBands), lag, lacks, round(h.load)}
	case "defrag":
		*hints = [5]float64{lag, lacks, h.GPU, h.CPU, h.Memory}
	case "random":
		*hints = [5]float64{
			lag, lacks, float64(crc32.ChecksumIEEE([]byte(h.member.GetName() + s.demand.Programs[0].GetName()))),
		}
	default:
		*hints = [5]float64{lag, lacks}
	}
	return named
}

// lag is that of the cores, or of the slowest of the cards that a subtask would get.
func (s *Search) lag(h *Host, cards []*Slot, named *Slot) float64 {
	switch {
	case s.GPUs == 0:
		return h.lag
	case named != nil:
		return named.lag
	}
	return cards[s.GPUs-1].lag
}

// tier puts members whose scores differ by less than the rebalancer cares about on one level,
// so that nothing just placed is worth moving.
func (s *Search) tier(o *offer) {
	step := 1 + max(s.planner.settings.Improve, minScore)
	if score := o.keys[tierKey]; score*step > s.best {
		o.keys[tierKey] = 0
	} else {
		o.keys[tierKey] = math.Floor(math.Log(s.best/score) / math.Log(step))
	}
}

func (s *Search) scan(offers []offer, from, to int, cost Cost) []offer {
	cards := make([]*Slot, 0, 8)
	for i := from; i < to; i++ {
		if cards, ok := s.roomy(s.Hosts[i], cards); ok {
			offers = append(offers, offer{host: int32(i)})
			s.judge(&offers[len(offers)-1], s.Hosts[i], cards, cost)
		}
	}
	return offers
}

func (s *Search) survey(cost Cost) offerHeap {
	offers := s.planner.offers[:0]
	if n := len(s.Hosts); s.concurrent && n >= 2*costedAtOnce {
		parts := make([][]offer, n/costedAtOnce)
		var scans sync.WaitGroup
		for i := range parts {
			scans.Go(func() { parts[i] = s.scan(nil, i*n/len(parts), (i+1)*n/len(parts), cost) })
		}
		scans.Wait()
		offers = slices.Concat(parts...)
	} else {
		offers = s.scan(offers, 0, n, cost)
	}
	for i := range offers {
		s.best = max(s.best, offers[i].keys[tierKey])
	}
	for i := range offers {
		s.tier(&offers[i])
	}
	s.planner.offers = offers
	return offers
}

// Cheapest looks at every member once, and then only at the one that it has just chosen.
// why says what a low cost means.
func (s *Search) Cheapest(why string, cost Cost) iter.Seq[Choice] {
	return func(yield func(Choice) bool) {
		offers, cards := s.survey(cost), make([]*Slot, 0, 8)
		// Most searches are for one subtask, and its first choice passes.
		for ordered := false; len(offers) > 0; ordered = true {
			if !ordered {
				offers.lift()
			}
			h := s.Hosts[offers[0].host]
			name := h.member.GetName()
			fits := (s.admit == nil || s.admit(name)) && s.planner.view.Fits(s.demand, h.member) == nil
			if fits {
				if !yield(s.choose(offers, h, cards, cost, why)) {
					return
				}
				s.demand.Placed(name)
				s.planner.describe(h, h.member)
			}
			if cards, roomy := s.roomy(h, cards); fits && roomy {
				s.judge(&offers[0], h, cards, cost)
				s.tier(&offers[0])
			} else {
				offers[0], offers = offers[len(offers)-1], offers[:len(offers)-1]
			}
			offers.mend(ordered)
		}
		yield(Choice{Why: "no member has room for it"})
	}
}

func (s *Search) choose(offers offerHeap, h *Host, cards []*Slot, cost Cost, why string) Choice {
	choice, keys := Choice{Member: h.member.GetName(), Why: why}, offers[0].keys
	if cards, _ = s.roomy(h, cards); s.GPUs > 0 {
		if _, named := cost(h, cards); named != nil {
			cards[0] = named
		}
		for _, card := range cards[:s.GPUs] {
			choice.GPUs = append(choice.GPUs, card.uuid)
		}
		// The member's own order, which people know them by.
		choice.GPUs = fleet.InCardOrder(h.member, choice.GPUs)
	}
	switch {
	case s.demand.Programs[0].GetPin() != "":
		choice.Why = "it is pinned to " + choice.Member
	case s.demand.Programs[0].GetColocateWith() != "":
		choice.Why = "it is colocated with " + s.demand.Programs[0].GetColocateWith()
	case len(offers) == 1:
		choice.Why = "it was the only member with room"
	case h == s.hinted:
		choice.Why = s.demand.Hint.Why
	case keys[preferKey] < 0:
		choice.Why = "it is preferred"
	case s.demand.holdsLayers(h.member):
		choice.Why += hasLayers
	case s.holders.Has(choice.Member):
		choice.Why += ", and its files are there already"
	}
	return choice
}

// offerHeap is written out, since container/heap's calls through an interface would be most of a search's time.
type offerHeap []offer

func (h offerHeap) before(i, j int) bool {
	for k := range h[i].keys {
		if a, b := h[i].keys[k], h[j].keys[k]; a != b {
			return a < b
		}
	}
	return h[i].host < h[j].host
}

// lift puts the best first, and leaves the rest unordered.
func (h offerHeap) lift() {
	best := 0
	for i := range h {
		if h.before(i, best) {
			best = i
		}
	}
	h[0], h[best] = h[best], h[0]
}

// mend orders the heap, of which only the top may have changed if it was ordered before.
func (h offerHeap) mend(ordered bool) {
	last := len(h) / 2
	if ordered {
		last = 0
	}
	for top := last; top >= 0; top-- {
		for i, child := top, 2*top+1; child < len(h); i, child = child, 2*child+1 {
			if child+1 < len(h) && h.before(child+1, child) {
				child++
			}
			if !h.before(child, i) {
				break
			}
			h[i], h[child] = h[child], h[i]
		}
	}
}
