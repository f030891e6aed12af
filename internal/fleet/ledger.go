package fleet

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Bookings is what some placements have been promised.
type Bookings struct {
	Placements  int
	CPUMillis   uint32
	MemoryBytes uint64
	DiskBytes   uint64
}

// Book is what one placement with these needs books.
func Book(needs *pb.Needs) Bookings {
	return Bookings{1, needs.GetCpuMillis(), needs.GetMemoryBytes(), needs.GetDiskBytes()}
}

// Plus adds two bookings.
func (b Bookings) Plus(o Bookings) Bookings {
	return Bookings{b.Placements + o.Placements, b.CPUMillis + o.CPUMillis, b.MemoryBytes + o.MemoryBytes, b.DiskBytes + o.DiskBytes}
}

// Minus takes away a part of b.
func (b Bookings) Minus(o Bookings) Bookings {
	return Bookings{b.Placements - o.Placements, b.CPUMillis - o.CPUMillis, b.MemoryBytes - o.MemoryBytes, b.DiskBytes - o.DiskBytes}
}

// Booked is the ledger: everything promised on a member. A move books both of its ends until
// its verdict, and a stopped placement keeps its booking, so a revert or a resume always fits.
func (d *Document) Booked(member string) Bookings {
	total, ok := d.index.ledger[member]
	if ok {
		return total
	}
	for _, p := range d.On(member) {
		if p.GetMove() == "" {
			total = total.Plus(Book(d.Spec(p).GetNeeds()))
		}
	}
	for _, move := range d.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			booking := Book(d.Specs.Get(leg.GetSourceSpec()).GetNeeds())
			if member == move.GetTo() {
				booking = Book(d.Specs.Get(leg.GetTargetSpec()).GetNeeds())
				booking.DiskBytes = max(booking.DiskBytes, leg.GetDiskBytes())
			}
			total = total.Plus(booking)
		}
	}
	d.index.ledger[member] = total
	return total
}
