package fleet

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Bookings is what some placements have been promised.
type Bookings struct {
	// Placements leaves out those that are Resting: stopped, and with no right to start again.
	Placements, Resting int
	CPUMillis, GPUs     uint32
	MemoryBytes         uint64
	DiskBytes           uint64
	// Revocable is the part that revocable work has. Its CPU is no part of CPUMillis.
	Revocable Revocable
	// MeasuredMillis is the CPU that work which names no cores books beyond CPUMillis, by what it is seen to want.
	MeasuredMillis uint32
}

// Revocable is what revocable work has been promised.
type Revocable struct {
	Placements             int
	CPUMillis              uint32
	MemoryBytes, DiskBytes uint64
}

// Book is what one placement with these needs books. A share of a GPU books as much memory again, to be parked in.
func Book(needs *pb.Needs) Bookings {
	b := Bookings{
		Placements: 1, CPUMillis: needs.GetCpuMillis(), GPUs: needs.GetGpus(), DiskBytes: needs.GetDiskBytes(),
		MemoryBytes: needs.GetMemoryBytes() + uint64(needs.GetGpus())*needs.GetGpuMemoryBytes(),
	}
	if needs.GetRevocable() {
		b.CPUMillis, b.Revocable = 0, Revocable{1, b.CPUMillis, b.MemoryBytes, b.DiskBytes}
	}
	return b
}

// BookFor is Book for a placement that is known or expected to want some CPU, which counts if it is booked by use.
func BookFor(spec *pb.Spec, wantedMillis uint32) Bookings {
	b := Book(spec.GetNeeds())
	if wantedMillis > b.CPUMillis && BookedByUse(spec) {
		b.MeasuredMillis = wantedMillis - b.CPUMillis
	}
	return b
}

// Plus adds two bookings.
func (b Bookings) Plus(o Bookings) Bookings {
	return Bookings{
		b.Placements + o.Placements, b.Resting + o.Resting, b.CPUMillis + o.CPUMillis, b.GPUs + o.GPUs, b.MemoryBytes + o.MemoryBytes, b.DiskBytes + o.DiskBytes,
		Revocable{b.Revocable.Placements + o.Revocable.Placements, b.Revocable.CPUMillis + o.Revocable.CPUMillis, b.Revocable.MemoryBytes + o.Revocable.MemoryBytes, b.Revocable.DiskBytes + o.Revocable.DiskBytes},
		b.MeasuredMillis + o.MeasuredMillis,
	}
}

// Minus takes away a part of b.
func (b Bookings) Minus(o Bookings) Bookings {
	return Bookings{
		b.Placements - o.Placements, b.Resting - o.Resting, b.CPUMillis - o.CPUMillis, b.GPUs - o.GPUs, b.MemoryBytes - o.MemoryBytes, b.DiskBytes - o.DiskBytes,
		Revocable{b.Revocable.Placements - o.Revocable.Placements, b.Revocable.CPUMillis - o.Revocable.CPUMillis, b.Revocable.MemoryBytes - o.Revocable.MemoryBytes, b.Revocable.DiskBytes - o.Revocable.DiskBytes},
		b.MeasuredMillis - o.MeasuredMillis,
	}
}

// Holds is what a placement that is in no move books.
func (d *Document) Holds(p *pb.Placement) Bookings {
	if p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF {
		return Bookings{Resting: 1, DiskBytes: d.Spec(p).GetNeeds().GetDiskBytes()}
	}
	return BookFor(d.Spec(p), p.GetCpuMillis())
}

// Booked is the ledger: everything promised on a member. A move books both of its ends until
// its verdict, and one that is forced off keeps its booking, so a revert or a resume always fits.
func (d *Document) Booked(member string) Bookings {
	total, ok := d.index.ledger[member]
	if ok {
		return total
	}
	for id := range d.index.onMember[member] {
		if p := d.Placements.Get(id); p.GetMove() == "" {
			total = total.Plus(d.Holds(p))
		}
	}
	for _, move := range d.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			wanted := d.Placements.Get(leg.GetPlacement()).GetCpuMillis()
			booking := BookFor(d.Specs.Get(leg.GetSourceSpec()), wanted)
			if member == move.GetTo() {
				booking = BookFor(d.Specs.Get(leg.GetTargetSpec()), wanted)
				booking.DiskBytes = max(booking.DiskBytes, leg.GetDiskBytes())
			} else if move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME {
				booking = Bookings{Resting: 1, DiskBytes: booking.DiskBytes}
			}
			total = total.Plus(booking)
		}
	}
	d.index.ledger[member] = total
	return total
}

// Guests returns the placements that book room on a member, those on their way there included, in no order.
func (d *Document) Guests(member string) (guests []*pb.Placement) {
	for id := range d.index.onMember[member] {
		if p := d.Placements.Get(id); d.Holds(p).Placements > 0 {
			guests = append(guests, p)
		}
	}
	for _, move := range d.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			if p := d.Placements.Get(leg.GetPlacement()); p.GetMember() != member && member == move.GetTo() {
				guests = append(guests, p)
			}
		}
	}
	return guests
}

// Holders returns the members that have a directory made from a shipment.
func (d *Document) Holders(ship string) Set {
	members := Set{}
	for member := range d.index.shipped[ship] {
		members.Add(member)
	}
	return members
}
