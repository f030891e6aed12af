package history

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The places of a member's amounts, which are stored in this order.
// A resource has three: its capacity, the owner's use and the guests'.
const (
	up = iota
	cores
	gpus          = cores + 3
	memory        = gpus + 3
	stalls        = memory + 3
	memberAmounts = stalls + 3
)

// The same for a card.
const (
	cardTime, cardMemory, cardAmounts = 0, 3, 6
)

// Bounds on what members can make the collector hold.
const (
	maxMembers = 20_000
	// MaxCards is the most of one member's GPUs that are told apart.
	MaxCards = 32
)

// whole is the name under which a period holds the sum of all members.
const whole = ""

// use is in seconds, so that periods add up.
type use struct {
	amounts [memberAmounts]float64
	cards   []cardUse
}

type cardUse struct {
	index   uint32
	amounts [cardAmounts]float64
}

// Fraction keeps what a member reports between 0 and 1, since one NaN would spoil a total for good.
func Fraction(f float64) float64 {
	if math.IsNaN(f) {
		return 0
	}
	return min(max(f, 0), 1)
}

func fill(into []float64, capacity, owner, guests float64) {
	into[0], into[1], into[2] = capacity, capacity*Fraction(owner), capacity*Fraction(guests)
}

func fillMemory(into []float64, seconds float64, total, owner, guests uint64) {
	fill(into, seconds*float64(total)/units.GiB, float64(owner)/float64(total), float64(guests)/float64(total))
}

// useOf is the use of a member that has been as a sample shows it for some time.
func useOf(s *pb.Sample, over time.Duration) *use {
	u, seconds := &use{}, over.Seconds()
	u.amounts[up] = seconds
	fill(u.amounts[cores:], seconds*float64(s.GetCores()), s.GetCpuOwner(), s.GetCpuGuests())
	fillMemory(u.amounts[memory:], seconds, s.GetMemoryTotalBytes(), s.GetMemoryOwnerBytes(), s.GetMemoryGuestsBytes())
	for i, pressure := range [...]float64{s.GetCpuPressure(), s.GetMemoryPressure(), s.GetIoPressure()} {
		u.amounts[stalls+i] = seconds * Fraction(pressure)
	}
	for _, load := range s.GetGpus()[:min(len(s.GetGpus()), MaxCards)] {
		card := cardUse{index: load.GetIndex()}
		fill(card.amounts[cardTime:], seconds, load.GetOwnerShare(), load.GetGuestsShare())
		fillMemory(card.amounts[cardMemory:], seconds, load.GetMemoryBytes(), load.GetOwnerMemoryBytes(),
			load.GetGuestsMemoryBytes())
		addTo(u.amounts[gpus:memory], card.amounts[cardTime:])
		u.cards = append(u.cards, card)
	}
	return u
}

func addTo[N float32 | float64](sums []float64, more []N) {
	for i := range min(len(sums), len(more)) {
		sums[i] += float64(more[i])
	}
}

func (u *use) add(more *use) {
	addTo(u.amounts[:], more.amounts[:])
	for _, card := range more.cards {
		switch i, found := slices.BinarySearchFunc(u.cards, card.index,
			func(c cardUse, index uint32) int { return cmp.Compare(c.index, index) }); {
		case found:
			addTo(u.cards[i].amounts[:], card.amounts[:])
		case len(u.cards) < MaxCards:
			u.cards = slices.Insert(u.cards, i, card)
		}
	}
}

func (u *use) stored(member string) *pb.StoredUse {
	row := &pb.StoredUse{Member: member}
	for _, amount := range u.amounts {
		row.Amounts = append(row.Amounts, float32(amount))
	}
	for _, card := range u.cards {
		row.Cards = append(row.Cards, float32(card.index))
		for _, amount := range card.amounts {
			row.Cards = append(row.Cards, float32(amount))
		}
	}
	return row
}

func loaded(row *pb.StoredUse) *use {
	u := &use{}
	addTo(u.amounts[:], row.GetAmounts())
	for stored := range slices.Chunk(row.GetCards(), 1+cardAmounts) {
		card := cardUse{index: uint32(stored[0])}
		addTo(card.amounts[:], stored[1:])
		u.cards = append(u.cards, card)
	}
	return u
}

func inHours(seconds float64) float64 { return seconds / time.Hour.Seconds() }

func hours(seconds []float64) *pb.Hours {
	return &pb.Hours{Capacity: inHours(seconds[0]), Owner: inHours(seconds[1]), Guests: inHours(seconds[2])}
}

func (u *use) row(member string, start time.Time, length time.Duration) *pb.MemberUse {
	a := u.amounts[:]
	row := &pb.MemberUse{
		Member: member, Start: timestamppb.New(start), Length: durationpb.New(length), UpHours: inHours(a[up]),
		CoreHours: hours(a[cores:]), GpuHours: hours(a[gpus:]), MemoryGibHours: hours(a[memory:]),
		CpuStallHours: inHours(a[stalls]), MemoryStallHours: inHours(a[stalls+1]), IoStallHours: inHours(a[stalls+2]),
	}
	for _, card := range u.cards {
		row.Cards = append(row.Cards, &pb.CardUse{
			Index: card.index, GpuHours: hours(card.amounts[cardTime:]), MemoryGibHours: hours(card.amounts[cardMemory:]),
		})
	}
	return row
}

// period is use by member.
type period map[string]*use

// add leaves out a member that there is no room for.
func (p period) add(member string, more *use) {
	if p[member] == nil {
		if len(p) > maxMembers {
			return
		}
		p[member] = &use{}
	}
	p[member].add(more)
}

func (p period) merge(other period) {
	for member, u := range other {
		p.add(member, u)
	}
}

func (p period) names() []string { return slices.Sorted(maps.Keys(p)) }
