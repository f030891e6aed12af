package fleet

import (
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// CardBooking is what has been promised of one GPU.
type CardBooking struct {
	Whole bool
	Bytes uint64
	Users []string
}

// CardBookings are a member's, by UUID.
type CardBookings map[string]CardBooking

// Add books cards for one placement.
func (b CardBookings) Add(uuids []string, spec *pb.Spec) {
	share := spec.GetNeeds().GetGpuMemoryBytes()
	for _, uuid := range uuids {
		card := b[uuid]
		if card.Whole, card.Bytes = card.Whole || share == 0, card.Bytes+share; !slices.Contains(card.Users, spec.GetUser()) {
			card.Users = append(card.Users, spec.GetUser())
			slices.Sort(card.Users)
		}
		b[uuid] = card
	}
}

// Cards is the ledger of a member's GPUs, by the same rules as Booked. It leaves out the placements that are asking.
func (d *Document) Cards(member string, asking Unit) CardBookings {
	booked := CardBookings{}
	for id := range d.index.onMember[member] {
		if p := d.Placements.Get(id); len(p.GetGpus()) > 0 && p.GetMove() == "" && !asking.Has(p) && d.Holds(p).Placements > 0 {
			booked.Add(p.GetGpus(), d.Spec(p))
		}
	}
	for _, move := range d.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			if asking.Has(d.Placements.Get(leg.GetPlacement())) {
				continue
			}
			if member == move.GetTo() {
				booked.Add(leg.GetTargetGpus(), d.Specs.Get(leg.GetTargetSpec()))
			} else if move.GetCause() != pb.MoveCause_MOVE_CAUSE_RESUME {
				booked.Add(leg.GetSourceGpus(), d.Specs.Get(leg.GetSourceSpec()))
			}
		}
	}
	return booked
}

// InCardOrder sorts UUIDs as a member lists them.
func InCardOrder(m *pb.Member, uuids []string) (sorted []string) {
	for _, card := range m.GetFacts().GetGpus() {
		if slices.Contains(uuids, card.GetUuid()) {
			sorted = append(sorted, card.GetUuid())
		}
	}
	return sorted
}

// CardIndexes gives the numbers by which people know a member's cards.
func CardIndexes(m *pb.Member, uuids []string) (indexes []uint32) {
	for _, card := range m.GetFacts().GetGpus() {
		if slices.Contains(uuids, card.GetUuid()) {
			indexes = append(indexes, card.GetIndex())
		}
	}
	return indexes
}
