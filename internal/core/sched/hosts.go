package sched

import (
	"cmp"
	"slices"

	"github.com/sublet/sublet/internal/core/speed"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/mix"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// wholeCard is the unit in which strategies count GPUs.
	wholeCard = mix.WholeCard
	// maxRemembered bounds the sets of models whose matches are kept.
	maxRemembered = 4096
)

// Host is a member in the few numbers that a strategy looks at.
// It may show room that Fits then denies, never the reverse.
type Host struct {
	// CPU is in thousandths of a core, Memory in bytes, and GPU in thousandths of a card. All are what is left to book.
	CPU, Memory, GPU float64
	Cores            float64
	// Cards is fastest first, and then fullest. distinct has one of each kind of them.
	Cards    []Slot
	distinct []Slot
	// open is false if nothing may start there. The cards with most room have largest bytes free,
	// and empty ones are not booked at all.
	open    bool
	largest uint64
	empty   int
	// unwanted is the CPU that neither bookings nor measured use take.
	unwanted float64
	// load is the share of its cores that is booked or in use.
	load float64
	// calm is its score for packed work, without a GPU and with one, if it were the fastest. perf is the part of that
	// which speed scales, and lag is that of its cores.
	calm, perf [2]float64
	lag        float64
	member     *pb.Member
}

// Slot is a card that may take work.
type Slot struct {
	// Model indexes Search.Models.
	Model, Left int
	Bytes, free uint64
	empty       bool
	uuid        string
	lag         float64
}

// Model is a kind of card, and how much of it is free in the whole fleet.
type Model struct {
	name string
	Free float64
}

// Planner places subtasks. It keeps a Host for each member, and works out again only those that have changed.
type Planner struct {
	view       View
	settings   fleet.Settings
	speeds     *speed.Table
	strategies map[string]Strategy
	hosts      []*Host
	byName     map[string]*Host
	stale      fleet.Set
	models     []Model
	suits      map[string][]bool
	// cores and cards are all that members have.
	cores, cards float64
	// freeCPU and freeGPU are what is left to book on the members that are open.
	freeCPU, freeGPU float64
	// offers is kept between searches for its room.
	offers []offer
}

// NewPlanner starts with nothing learned. A document has only one.
func NewPlanner(v View) *Planner {
	p := &Planner{
		view: v, strategies: strategies(), byName: map[string]*Host{}, stale: fleet.Set{}, suits: map[string][]bool{},
	}
	v.Doc.Ledger.OnChange(p.Touch)
	return p
}

// Touch says that a member's load has changed. The document tells of the rest.
func (p *Planner) Touch(member string) { p.stale.Add(member) }

// Observe tells the strategies of work that has arrived.
func (p *Planner) Observe(needs *pb.Needs, count int) {
	for _, strategy := range p.strategies {
		if learner, ok := strategy.(Learner); ok {
			learner.Observe(needs, count)
		}
	}
}

// Strategy returns the one that places some work.
func (p *Planner) Strategy(work *pb.Program) Strategy { return p.strategies[p.strategyOf(work)] }

func (p *Planner) strategyOf(work *pb.Program) string {
	if work.GetPack() {
		return "pack"
	}
	return cmp.Or(work.GetStrategy(), p.view.Doc.Settings().Strategy)
}

func (p *Planner) refresh() {
	if settings, speeds := p.view.Doc.Settings(), p.view.Doc.Speeds(); settings != p.settings || speeds != p.speeds {
		p.settings, p.speeds = settings, speeds
		for _, name := range p.view.Doc.Members.IDs() {
			p.stale.Add(name)
		}
	}
	if len(p.stale) == 0 {
		return
	}
	for _, name := range p.stale.Take() {
		at, known := slices.BinarySearchFunc(p.hosts, name,
			func(h *Host, name string) int { return cmp.Compare(h.member.GetName(), name) })
		switch m := p.view.Doc.Members.Get(name); {
		case m == nil && known:
			p.count(p.hosts[at], -1)
			p.hosts = slices.Delete(p.hosts, at, at+1)
			delete(p.byName, name)
		case m != nil:
			if !known {
				p.hosts = slices.Insert(p.hosts, at, &Host{})
				p.byName[name] = p.hosts[at]
			}
			p.describe(p.hosts[at], m)
		}
	}
}

func (p *Planner) count(h *Host, sign float64) {
	p.cores, p.cards = p.cores+sign*h.Cores, p.cards+sign*float64(len(h.member.GetFacts().GetGpus()))
	if h.open {
		p.freeCPU, p.freeGPU = p.freeCPU+sign*h.CPU, p.freeGPU+sign*h.GPU
	}
	for _, card := range h.Cards {
		p.models[card.Model].Free += sign * float64(card.Left)
	}
}

func (p *Planner) describe(h *Host, m *pb.Member) {
	v, name, booked := p.view, m.GetName(), p.view.Doc.Ledger.Booked(m.GetName())
	p.count(h, -1)
	defer p.count(h, 1)
	cpu, memory := v.unbooked(m, booked)
	*h = Host{
		CPU: float64(cpu), Memory: float64(memory), Cores: float64(m.GetFacts().GetCores()), Cards: h.Cards[:0],
		distinct: h.distinct[:0], member: m,
	}
	if h.open = Open(m); !h.open {
		return
	}
	h.unwanted = unwanted(m, v.lessFillers(m, booked, func(*pb.Placement) bool { return true }))
	calm := v.calm(m)
	guests := Clamp(cmp.Or(v.Loads[name], noLoad).Sample.GetCpuGuests())
	millis := booked.CPUMillis + booked.MeasuredMillis + booked.Revocable.CPUMillis
	h.load = calm.CPUUse + max(guests, float64(millis)/1000/max(h.Cores, 1))
	terms := calm.Terms(p.settings.Weights)
	h.calm[0], h.perf[0], h.lag = terms.Score(), terms.Perf, p.speeds.CoresLag(m)
	if len(m.GetFacts().GetGpus()) == 0 {
		return
	}
	cards := v.Doc.Ledger.Cards(name, nil)
	calm.Share = 1
	for _, card := range m.GetFacts().GetGpus() {
		booking := cards[card.GetUuid()]
		if booking.Whole || v.Cards().Block(name, card) != "" {
			continue
		}
		slot := Slot{
			Model: p.model(card.GetModel()), Bytes: max(card.GetMemoryBytes(), 1), free: v.Cards().room(name, card, booking),
			empty: booking.Bytes == 0 && !card.GetOnlyShares(), uuid: card.GetUuid(), lag: p.speeds.CardLag(card),
		}
		if slot.Left = int(slot.free * wholeCard / slot.Bytes); slot.empty {
			h.empty++
		}
		h.Cards, h.GPU, h.largest = append(h.Cards, slot), h.GPU+float64(slot.Left), max(h.largest, slot.free)
		calm.Share = min(calm.Share, v.Cards().share(name, card.GetUuid()))
	}
	slices.SortStableFunc(h.Cards, func(a, b Slot) int {
		return cmp.Or(cmp.Compare(a.lag, b.lag), cmp.Compare(a.free, b.free))
	})
	for i, card := range h.Cards {
		if i == 0 || card.free != h.Cards[i-1].free || card.Model != h.Cards[i-1].Model || card.empty != h.Cards[i-1].empty {
			h.distinct = append(h.distinct, card)
		}
	}
	terms = calm.Terms(p.settings.Weights)
	h.calm[1], h.perf[1] = terms.Score(), terms.Perf
}

func (p *Planner) model(name string) int {
	i := slices.IndexFunc(p.models, func(m Model) bool { return m.name == name })
	if i < 0 {
		i, p.models = len(p.models), append(p.models, Model{name: name})
		clear(p.suits)
	}
	return i
}

// suiting says which models a request's gpu_model allows.
func (p *Planner) suiting(wanted string) []bool {
	suits, known := p.suits[wanted]
	if known {
		return suits
	}
	for _, model := range p.models {
		suits = append(suits, isModel(model.name, wanted))
	}
	if len(p.suits) >= maxRemembered {
		clear(p.suits)
	}
	p.suits[wanted] = suits
	return suits
}
