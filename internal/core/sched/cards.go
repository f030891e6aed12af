package sched

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// unobservedShare is what a card is taken to give before its member has reported on it.
const unobservedShare = 0.75

// Cards judges members' GPUs, and deals them out.
type Cards struct{ view View }

// Cards returns the rules for GPUs.
func (v View) Cards() Cards { return Cards{v} }

// Load returns how a card was last seen, or nil.
func (c Cards) Load(member, uuid string) *pb.GpuLoad {
	if load := c.view.Loads[member]; load != nil {
		for _, card := range load.Sample.GetGpus() {
			if card.GetUuid() == uuid {
				return card
			}
		}
	}
	return nil
}

// Block says why nothing new may start on a card, whatever is booked. It reads after the card's name.
func (c Cards) Block(member string, card *pb.Gpu) string {
	if share := Clamp(c.Load(member, card.GetUuid()).GetOwnerShare()); card.GetBlocked() == "" &&
		1-share < c.view.Doc.Settings().OwnerShare {
		return "is busy with its owner's work"
	}
	return cmp.Or(card.GetBlocked(), fleet.Failing(c.view.Doc.Members.Get(member), card.GetUuid()))
}

// isModel reports whether a name holds one of some words with | between them. An A100 is no A10.
func isModel(name, wanted string) bool {
	if wanted == "" {
		return true
	}
	digit := func(text string, i int) bool { return i >= 0 && i < len(text) && text[i] >= '0' && text[i] <= '9' }
	for word := range strings.SplitSeq(strings.ToLower(wanted), "|") {
		word = strings.TrimSpace(word)
		for rest, found := strings.ToLower(name), word != ""; found; {
			if _, rest, found = strings.Cut(rest, word); found && (!digit(word, len(word)-1) || !digit(rest, 0)) {
				return true
			}
		}
	}
	return false
}

func (c Cards) room(member string, card *pb.Gpu, booked fleet.CardBooking) uint64 {
	return room(room(card.GetMemoryBytes(), c.Load(member, card.GetUuid()).GetOwnerMemoryBytes()), booked.Bytes)
}

func (c Cards) share(member, uuid string) float64 {
	if load := c.Load(member, uuid); load != nil {
		return 1 - Clamp(load.GetOwnerShare())
	}
	return unobservedShare
}

// unsuitable says what rules a card out for good.
func unsuitable(card *pb.Gpu, needs *pb.Needs) string {
	switch {
	case !isModel(card.GetModel(), needs.GetGpuModel()):
		return fmt.Sprintf("is a %s, not a %s", card.GetModel(), needs.GetGpuModel())
	case needs.GetGpuMemoryBytes() > card.GetMemoryBytes():
		return fmt.Sprintf("has only %s in all, and needs.gpu_memory is %s",
			units.Size(card.GetMemoryBytes()), units.Size(needs.GetGpuMemoryBytes()))
	}
	return ""
}

// hasCards is the part of the filter that holds however empty a member is.
func hasCards(needs *pb.Needs, m *pb.Member) *reason.Refusal {
	if needs.GetGpus() == 0 {
		return nil
	}
	cards, suitable, why := m.GetFacts().GetGpus(), uint32(0), ""
	for _, card := range cards {
		if problem := unsuitable(card, needs); problem == "" {
			suitable++
		} else {
			why = cmp.Or(why, fmt.Sprintf(": GPU %d %s", card.GetIndex(), problem))
		}
	}
	switch {
	case suitable >= needs.GetGpus():
		return nil
	case m.GetFacts().GetNoGpus() != "":
		return reason.NoDriver.On(m, m.GetFacts().GetNoGpus())
	case len(cards) == 0:
		return reason.NoGPU.On(m)
	}
	return reason.OtherGPUs.On(m, units.Count(suitable, "suitable GPU"), needs.GetGpus(), why)
}

// Deal chooses cards on a member for a unit's placements, which are to run these specs.
// Those that it has come first, then the fastest, and then the fullest that will do, which keeps the emptiest for
// work that needs them.
func (c Cards) Deal(unit fleet.Unit, specs []*pb.Spec, m *pb.Member) (dealt [][]string, refusal *reason.Refusal) {
	return c.deal(Demand{unit: unit, specs: specs}, m)
}

func (c Cards) deal(d Demand, m *pb.Member) (dealt [][]string, refusal *reason.Refusal) {
	unit, specs := d.unit, d.specs
	dealt = make([][]string, len(specs))
	if !slices.ContainsFunc(specs, func(spec *pb.Spec) bool { return spec.GetNeeds().GetGpus() > 0 }) {
		return dealt, nil
	}
	booked := c.view.Doc.Ledger.Cards(m.GetName(), slices.Concat(unit, d.Without))
	for i, spec := range specs {
		if refusal := hasCards(spec.GetNeeds(), m); refusal != nil {
			return nil, refusal
		}
		if dealt[i], refusal = c.dealOne(spec.GetNeeds(), unit[i], m, booked); refusal != nil {
			return nil, refusal
		}
		booked.Add(dealt[i], spec)
	}
	return dealt, nil
}

func (c Cards) dealOne(
	needs *pb.Needs, p *pb.Placement, m *pb.Member, booked fleet.CardBookings,
) ([]string, *reason.Refusal) {
	var uuids []string
	left := func(card *pb.Gpu) uint64 { return c.room(m.GetName(), card, booked[card.GetUuid()]) }
	taken := func(card *pb.Gpu) bool {
		booking := booked[card.GetUuid()]
		return booking.Whole || booking.Bytes > 0 && needs.GetGpuMemoryBytes() == 0
	}
	partFilled := func(card *pb.Gpu) bool { return card.GetOnlyShares() && needs.GetGpuMemoryBytes() == 0 }
	var free, blocked []*pb.Gpu
	for _, card := range m.GetFacts().GetGpus() {
		switch {
		case unsuitable(card, needs) != "":
		case c.Block(m.GetName(), card) != "" || taken(card) || partFilled(card) || needs.GetGpuMemoryBytes() > left(card):
			blocked = append(blocked, card)
		default:
			free = append(free, card)
		}
	}
	if len(free) < int(needs.GetGpus()) {
		var blocks []string
		for _, card := range blocked[:min(len(blocked), 8)] {
			block := "has " + units.Size(left(card)) + " left"
			if taken(card) {
				block = "is held by " + strings.Join(booked[card.GetUuid()].Users, " and ")
			} else if partFilled(card) {
				block += " beside its owner's idle processes, and so is given only by --gpu-memory"
			}
			blocks = append(blocks, fmt.Sprintf("GPU %d %s", card.GetIndex(), cmp.Or(c.Block(m.GetName(), card), block)))
		}
		return nil, reason.ShortOfGPUs.On(m, strings.Join(blocks, ", ")).Having(float64(len(free)), float64(needs.GetGpus()))
	}
	// A subtask that has failed tries other cards, in case the fault is in those that it has.
	failed := p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING && c.view.Doc.Task(p) != nil
	second := func(card *pb.Gpu) int {
		if slices.Contains(p.GetGpus(), card.GetUuid()) != failed {
			return 0
		}
		return 1
	}
	lag := c.view.Doc.Speeds().CardLag
	slices.SortStableFunc(free, func(a, b *pb.Gpu) int {
		return cmp.Or(cmp.Compare(second(a), second(b)), cmp.Compare(lag(a), lag(b)), cmp.Compare(left(a), left(b)))
	})
	for _, card := range free[:needs.GetGpus()] {
		uuids = append(uuids, card.GetUuid())
	}
	return uuids, nil
}

// ToPark is the host memory that the guests of a member's whole cards would be parked in, leaving out some placements.
// They have named no size, so they book what they are seen to hold. One that holds more than the member lends could
// never be parked, and books nothing.
func (c Cards) ToPark(m *pb.Member, without fleet.Unit) (bytes uint64) {
	if len(m.GetFacts().GetGpus()) == 0 {
		return 0
	}
	for uuid, booking := range c.view.Doc.Ledger.Cards(m.GetName(), without) {
		if held := c.Load(m.GetName(), uuid).GetGuestsMemoryBytes(); booking.Whole && held <= m.GetFacts().GetMemoryBytes() {
			bytes += held
		}
	}
	return bytes
}

// roomToPark holds back only starts, since a guest that grows is no reason to move another.
func (q Query) roomToPark() *reason.Refusal {
	if q.d.Wants.MemoryBytes == 0 {
		return nil
	}
	toPark := q.Cards().ToPark(q.m, slices.Concat(q.d.unit, q.d.Without))
	if toPark == 0 {
		return nil
	}
	_, unbooked := q.unbooked(q.m, q.others)
	if left := room(min(unbooked, q.freeMemory()), toPark); q.d.Wants.MemoryBytes > left {
		return shortOfBytes(q.m, "memory", "left beside the "+units.Size(toPark)+" that its GPUs' guests would be parked in",
			left, q.d.Wants.MemoryBytes)
	}
	return nil
}

// Unparkable says why a guest with GPUs could not be parked as things stand, or returns "".
func (c Cards) Unparkable(p *pb.Placement) string {
	m, load := c.view.Doc.Members.Get(p.GetMember()), c.view.Loads[p.GetMember()]
	if len(p.GetGpus()) == 0 || load == nil {
		return ""
	}
	var held uint64
	for _, uuid := range p.GetGpus() {
		onCard := c.Load(m.GetName(), uuid).GetGuestsMemoryBytes()
		held += min(onCard, cmp.Or(c.view.Doc.Spec(p).GetNeeds().GetGpuMemoryBytes(), onCard))
	}
	sample := load.Sample
	free := room(sample.GetMemoryTotalBytes(), sample.GetMemoryOwnerBytes()+sample.GetMemoryGuestsBytes())
	if why := m.GetFacts().GetCannotPark(); why != "" || held <= free {
		return why
	}
	return fmt.Sprintf("it holds %s of GPU memory, and the host has only %s free to keep that in",
		units.Size(held), units.Size(free))
}

func (q Query) cards() *reason.Refusal {
	if q.d.Wants.GPUs == 0 || q.question == stay && q.sameCards(q.d) {
		return nil
	}
	_, refusal := q.Cards().deal(q.d, q.m)
	return refusal
}

// Shut says why a unit that has stopped could not start again on its own member, or returns nil.
func (v View) Shut(unit fleet.Unit) *reason.Refusal {
	d := v.ownDemand(unit)
	return v.ask(resume, d, v.Doc.Members.Get(d.Here))
}

// onCards gives the part of its cards that a unit would get on a member, and the lag of the slowest, for which the
// others would wait.
func (v View) onCards(d Demand, m *pb.Member) (share, lag float64) {
	dealt, _ := v.Cards().Deal(d.unit, d.specs, m)
	if m.GetName() == d.Here {
		dealt = nil
		for _, p := range d.unit {
			dealt = append(dealt, p.GetGpus())
		}
	}
	uuids := slices.Concat(dealt...)
	for _, uuid := range uuids {
		share += v.Cards().share(m.GetName(), uuid)
	}
	for _, card := range m.GetFacts().GetGpus() {
		if slices.Contains(uuids, card.GetUuid()) {
			lag = max(lag, v.Doc.Speeds().CardLag(card))
		}
	}
	return share / float64(max(len(uuids), 1)), lag
}
