package control

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Charges go out often only while they could change who is next, or once something has ended.
	chargeOften, chargeSeldom = 2 * time.Second, time.Minute
	chargesPerEvent           = 400
	// chargedAtOnce spreads a large fleet's round over several sweeps.
	chargedAtOnce = 1000
)

// ChargeEvent is the kind of the events that carry charges.
const ChargeEvent = "usage.charged"

type payer struct{ user, account, lender string }

// meter gathers charges between events. A takeover loses what it holds, so nothing is ever counted twice.
type meter struct {
	charges map[payer]*pb.Charge
	// Everything has been charged up to at, and the placements in ahead further.
	at    time.Duration
	ahead map[string]time.Duration
	// round is the members whose placements are yet to be charged up to roundAt.
	round   []string
	roundAt time.Duration
}

func newMeter(now time.Duration) meter {
	return meter{charges: map[payer]*pb.Charge{}, at: now, ahead: map[string]time.Duration{}}
}

// bill charges for a placement's bookings over some time. A negative one is a refund.
func (s *State) bill(p *pb.Placement, length time.Duration) {
	work, member := s.doc.Program(p), s.doc.Members.Get(p.GetMember())
	if length == 0 || member == nil {
		return
	}
	who := payer{work.GetUser(), s.doc.AccountOf(work), member.GetFacts().GetOwner()}
	if s.meter.charges[who] == nil {
		s.meter.charges[who] = &pb.Charge{User: who.user, Account: who.account, Lender: who.lender}
	}
	c, needs, seconds := s.meter.charges[who], s.doc.Spec(p).GetNeeds(), length.Seconds()
	c.CoreSeconds += seconds * float64(needs.GetCpuMillis()) / 1000
	if p.GetCpuMeasured() {
		c.CoreSeconds += seconds * float64(fleet.BookFor(s.doc.Spec(p), p.GetCpuMillis()).MeasuredMillis) / 1000
	}
	c.MemoryGibSeconds += seconds * float64(needs.GetMemoryBytes()) / units.GiB
	for _, card := range member.GetFacts().GetGpus() {
		if size := max(card.GetMemoryBytes(), 1); slices.Contains(p.GetGpus(), card.GetUuid()) {
			c.GpuSeconds += seconds * float64(cmp.Or(needs.GetGpuMemoryBytes(), size)) / float64(size)
		}
	}
}

// charge bills a placement up to now. Time on a member that is down, and parked time, are free, so call it before either begins or ends.
func (s *State) charge(p *pb.Placement) {
	id := fleet.PlacementID(p)
	if p.GetParked() == "" && s.doc.Up(p.GetMember()) && p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		s.bill(p, min(s.ranFor(p), s.now.Elapsed-max(s.meter.at, s.meter.ahead[id])))
	}
	s.meter.ahead[id] = s.now.Elapsed
}

func (s *State) chargeMember(member string) {
	for _, p := range s.doc.Guests(member) {
		s.charge(p)
	}
}

// refundStop gives back what an attempt has lost by being cut short.
func (s *State) refundStop(p *pb.Placement, r report) {
	s.charge(p)
	lost := r.GetUnsaved().AsDuration()
	switch {
	case p.GetHalt() == pb.Halt_HALT_PAUSED || p.GetHalt() == pb.Halt_HALT_CANCELLED || fleet.Retired(p):
	case r.interruption() != nil:
		lost = min(r.interruption().GetLost().AsDuration(), s.ranFor(p))
	case s.doc.Task(p) != nil && !s.doc.Mobility(p).KeepsFiles:
		lost = min(r.GetRanFor().AsDuration(), s.ranFor(p))
	}
	s.bill(p, -max(lost, 0))
}

// chargeRound goes on with charging every placement, if that is due, and reports whether it has come to the end.
func (s *State) chargeRound() bool {
	m, every := &s.meter, chargeSeldom
	if s.queue.Len() > 0 || len(m.charges) > 0 {
		every = chargeOften
	}
	if len(m.round) == 0 {
		if s.now.Elapsed-m.at < every {
			return false
		}
		m.round, m.roundAt = s.doc.Members.IDs(), s.now.Elapsed
	}
	for charged := 0; len(m.round) > 0 && charged < chargedAtOnce; m.round = m.round[1:] {
		for _, p := range s.doc.On(m.round[0]) {
			s.charge(p)
			charged++
		}
	}
	if len(m.round) > 0 {
		return false
	}
	m.at = m.roundAt
	maps.DeleteFunc(m.ahead, func(_ string, to time.Duration) bool { return to <= m.at })
	return true
}

func (s *State) publishCharges() {
	if !s.room() || !s.chargeRound() {
		return
	}
	payers := slices.SortedFunc(maps.Keys(s.meter.charges), func(a, b payer) int {
		return cmp.Or(cmp.Compare(a.user, b.user), cmp.Compare(a.account, b.account), cmp.Compare(a.lender, b.lender))
	})
	for some := range slices.Chunk(payers, chargesPerEvent) {
		if !s.room() {
			return
		}
		e := &pb.Event{Kind: ChargeEvent}
		for _, who := range some {
			e.Charges = append(e.Charges, s.meter.charges[who])
			delete(s.meter.charges, who)
		}
		s.emit(e, "%s", units.Count(len(some), "charge"))
	}
}

// Accounting is what the priority service needs to know.
func (s *State) Accounting() *pb.Accounting {
	usage := s.doc.Settings().Usage
	a := &pb.Accounting{
		Accounts: s.doc.Accounts.All(), Users: []string{fleet.Admin}, HalfLife: durationpb.New(usage.HalfLife),
		GpuWeight: usage.GPU, CoreWeight: usage.Core, MemoryGibWeight: usage.MemoryGiB, Incarnation: s.doc.Head.GetIncarnation(), Digest: s.shares.GetDigest(),
	}
	for _, name := range s.doc.Identities.IDs() {
		if s.doc.Rights(name).User {
			a.Users = append(a.Users, name)
		}
	}
	return a
}
