package fleet

import (
	"cmp"
	"iter"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Ledger adds up what each member has promised. All that asks about room reads it.
type Ledger struct {
	doc *Document
	// booked lacks a member whose entry may be stale.
	booked map[string]Bookings
	// shipped counts directories by shipment and member.
	shipped map[string]map[string]int
	changed func(member string)
}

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
	Ports          uint32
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
		Ports:       needs.GetPorts(),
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
		b.Placements + o.Placements, b.Resting + o.Resting, b.CPUMillis + o.CPUMillis, b.GPUs + o.GPUs,
		b.MemoryBytes + o.MemoryBytes, b.DiskBytes + o.DiskBytes,
		Revocable{
			b.Revocable.Placements + o.Revocable.Placements, b.Revocable.CPUMillis + o.Revocable.CPUMillis,
			b.Revocable.MemoryBytes + o.Revocable.MemoryBytes, b.Revocable.DiskBytes + o.Revocable.DiskBytes,
		},
		b.MeasuredMillis + o.MeasuredMillis, b.Ports + o.Ports,
	}
}

// Minus takes away a part of b.
func (b Bookings) Minus(o Bookings) Bookings {
	return Bookings{
		b.Placements - o.Placements, b.Resting - o.Resting, b.CPUMillis - o.CPUMillis, b.GPUs - o.GPUs,
		b.MemoryBytes - o.MemoryBytes, b.DiskBytes - o.DiskBytes,
		Revocable{
			b.Revocable.Placements - o.Revocable.Placements, b.Revocable.CPUMillis - o.Revocable.CPUMillis,
			b.Revocable.MemoryBytes - o.Revocable.MemoryBytes, b.Revocable.DiskBytes - o.Revocable.DiskBytes,
		},
		b.MeasuredMillis - o.MeasuredMillis, b.Ports - o.Ports,
	}
}

// Holds is what a placement that is in no move books.
func (l *Ledger) Holds(p *pb.Placement) Bookings {
	if p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF {
		return Bookings{Resting: 1, DiskBytes: l.doc.Spec(p).GetNeeds().GetDiskBytes()}
	}
	b := BookFor(l.doc.Spec(p), p.GetCpuMillis())
	b.Ports += RendezvousPorts(p)
	return b
}

// Booked is everything promised on a member. A move books both of its ends until
// its verdict, and one that is forced off keeps its booking, so a revert or a resume always fits.
func (l *Ledger) Booked(member string) Bookings {
	total, ok := l.booked[member]
	if ok {
		return total
	}
	for id := range l.doc.index.onMember[member] {
		if p := l.doc.Placements.Get(id); p.GetMove() == "" {
			total = total.Plus(l.Holds(p))
		}
	}
	for _, move := range l.doc.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			p := l.doc.Placements.Get(leg.GetPlacement())
			wanted := p.GetCpuMillis()
			booking := BookFor(l.doc.Specs.Get(leg.GetSourceSpec()), wanted)
			if member == move.GetTo() {
				booking = BookFor(l.doc.Specs.Get(leg.GetTargetSpec()), wanted)
				// A rank moves only while its group is at rest, so its source has no port to meet at.
				booking.DiskBytes, booking.Ports = max(booking.DiskBytes, leg.GetDiskBytes()), booking.Ports+RendezvousPorts(p)
			} else if move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME {
				booking = Bookings{Resting: 1, DiskBytes: booking.DiskBytes}
			}
			total = total.Plus(booking)
		}
	}
	l.booked[member] = total
	return total
}

// Guests returns the placements that book room on a member, those on their way there included, in no order.
func (l *Ledger) Guests(member string) (guests []*pb.Placement) {
	for id := range l.doc.index.onMember[member] {
		if p := l.doc.Placements.Get(id); l.Holds(p).Placements > 0 {
			guests = append(guests, p)
		}
	}
	for _, move := range l.doc.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			if p := l.doc.Placements.Get(leg.GetPlacement()); p.GetMember() != member && member == move.GetTo() {
				guests = append(guests, p)
			}
		}
	}
	return guests
}

// Placed goes through a member's placements in no order, which spares the sorting that Document.On does.
func (l *Ledger) Placed(member string) iter.Seq[*pb.Placement] {
	return func(yield func(*pb.Placement) bool) {
		for id := range l.doc.index.onMember[member] {
			if !yield(l.doc.Placements.Get(id)) {
				return
			}
		}
	}
}

// Holders returns the members that have a directory made from a shipment.
func (l *Ledger) Holders(ship string) Set {
	members := Set{}
	for member := range l.shipped[ship] {
		members.Add(member)
	}
	return members
}

// MaxPerMember keeps a member's assignment within one message.
const MaxPerMember = 400

// The usual ports lie below the kernel's ephemeral ones, where no outgoing connection can take one before a guest binds
// it.
var (
	usualGuestPorts  = &pb.PortRange{First: 20000, Count: 10000}
	usualMasterPorts = &pb.PortRange{First: 30000, Count: 2700}
)

// GuestPorts are those that a member's guests are given. own is the range that its owner has set, if any.
func GuestPorts(own *pb.PortRange) *pb.PortRange { return cmp.Or(own, usualGuestPorts) }

// MasterPorts are those at which groups meet there.
func MasterPorts(own *pb.PortRange) *pb.PortRange { return cmp.Or(own, usualMasterPorts) }

const (
	// PortSets is how many groups on one machine can be told apart by the ports from which their ranks call.
	PortSets = 32
	// MaxAddresses bounds those of a member's machine that a group knows.
	MaxAddresses = 32
)

// RendezvousPorts is how many ports a placement books for its group.
func RendezvousPorts(p *pb.Placement) uint32 {
	if p.GetRendezvous() {
		return 1
	}
	return 0
}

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
func (l *Ledger) Cards(member string, asking Unit) CardBookings {
	booked := CardBookings{}
	for id := range l.doc.index.onMember[member] {
		if p := l.doc.Placements.Get(id); len(p.GetGpus()) > 0 && p.GetMove() == "" && !asking.Has(p) &&
			l.Holds(p).Placements > 0 {
			booked.Add(p.GetGpus(), l.doc.Spec(p))
		}
	}
	for _, move := range l.doc.MovesOf(member) {
		for _, leg := range move.GetLegs() {
			if asking.Has(l.doc.Placements.Get(leg.GetPlacement())) {
				continue
			}
			if member == move.GetTo() {
				booked.Add(leg.GetTargetGpus(), l.doc.Specs.Get(leg.GetTargetSpec()))
			} else if move.GetCause() != pb.MoveCause_MOVE_CAUSE_RESUME {
				booked.Add(leg.GetSourceGpus(), l.doc.Specs.Get(leg.GetSourceSpec()))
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

// DefaultCPUMillis is what work books that names no cores.
const DefaultCPUMillis = 100

// NamesCores reports whether work has said how many cores it needs. A runner has its pool's needs with the defaults
// already in them, so there the default is never taken as named.
func NamesCores(spec *pb.Spec) bool {
	needs := spec.GetNeeds()
	return needs.GetCpuMillis() != DefaultCPUMillis || needs.GetCpuNamed() && spec.GetPool() == ""
}

// NameCores sets the cores that a user has given. Only the default needs a mark, so no other spec's id depends on it.
func NameCores(needs *pb.Needs, millis uint32) {
	needs.CpuMillis, needs.CpuNamed = millis, millis == DefaultCPUMillis
}

// BookedByUse reports whether the CPU that work books follows what it is seen to want.
func BookedByUse(spec *pb.Spec) bool { return !NamesCores(spec) && !spec.GetNeeds().GetRevocable() }

// OnChange has changed called with each member whose facts or bookings change.
func (l *Ledger) OnChange(changed func(member string)) { l.changed = changed }

// rebook keeps the ledger, and the count of each shipment's directories, in step with one placement.
func (l *Ledger) rebook(p *pb.Placement, linked bool) {
	member, ship := p.GetMember(), p.GetDirectory().GetShipped()
	l.doc.index.touchMember(member)
	switch total, known := l.booked[member]; {
	case !known || p.GetMove() != "":
	case linked:
		l.booked[member] = total.Plus(l.Holds(p))
	default:
		l.booked[member] = total.Minus(l.Holds(p))
	}
	if ship == "" {
		return
	}
	if l.shipped[ship] == nil {
		l.shipped[ship] = map[string]int{}
	}
	if counts := l.shipped[ship]; linked {
		counts[member]++
	} else if counts[member]--; counts[member] == 0 {
		if delete(counts, member); len(counts) == 0 {
			delete(l.shipped, ship)
		}
	}
}
