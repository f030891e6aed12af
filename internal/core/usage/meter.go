// Package usage charges users for what their work books.
package usage

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Meter gathers charges between events. A takeover loses what it holds, so nothing is ever counted twice.
type Meter struct {
	*commit.Commit

	charges map[payer]*pb.Charge
	// Everything has been charged up to at, and the placements in ahead further.
	at    time.Duration
	ahead map[string]time.Duration
	// round is the members whose placements are yet to be charged up to roundAt.
	round   []string
	roundAt time.Duration
	// sent is what has been published, and the priority service may not have counted.
	sent []sentRound
}

// NewMeter starts charging now.
func NewMeter(c *commit.Commit) *Meter {
	return &Meter{Commit: c, charges: map[payer]*pb.Charge{}, at: c.Now.Elapsed, ahead: map[string]time.Duration{}}
}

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

// Bill charges for a placement's bookings over some time. A negative one is a refund.
func (s *Meter) Bill(p *pb.Placement, length time.Duration) { s.billTo(s.charges, p, length) }

func (s *Meter) billTo(charges map[payer]*pb.Charge, p *pb.Placement, length time.Duration) {
	work, member := s.Doc.Program(p), s.Doc.Members.Get(p.GetMember())
	if length == 0 || member == nil {
		return
	}
	who := payer{work.GetUser(), s.Doc.Accounts.Charged(work), member.GetFacts().GetOwner()}
	if charges[who] == nil {
		charges[who] = &pb.Charge{User: who.user, Account: who.account, Lender: who.lender}
	}
	c, needs, seconds := charges[who], s.Doc.Spec(p).GetNeeds(), length.Seconds()
	c.CoreSeconds += seconds * float64(needs.GetCpuMillis()) / 1000
	if p.GetCpuMeasured() {
		c.CoreSeconds += seconds * float64(fleet.BookFor(s.Doc.Spec(p), p.GetCpuMillis()).MeasuredMillis) / 1000
	}
	c.MemoryGibSeconds += seconds * float64(needs.GetMemoryBytes()) / units.GiB
	for _, card := range member.GetFacts().GetGpus() {
		if size := max(card.GetMemoryBytes(), 1); slices.Contains(p.GetGpus(), card.GetUuid()) {
			c.GpuSeconds += seconds * float64(cmp.Or(needs.GetGpuMemoryBytes(), size)) / float64(size)
		}
	}
}

// Charge bills a placement up to now. Time on a member that is down, and parked time, are free,
// so call it before either begins or ends.
func (s *Meter) Charge(p *pb.Placement) {
	if s.billable(p) {
		s.Bill(p, s.unbilled(p))
	}
	s.ahead[fleet.PlacementID(p)] = s.Now.Elapsed
}

func (s *Meter) billable(p *pb.Placement) bool {
	return p.GetParked() == "" && s.Doc.Up(p.GetMember()) && p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING
}

func (s *Meter) unbilled(p *pb.Placement) time.Duration {
	return min(s.RanFor(p), s.Now.Elapsed-max(s.at, s.ahead[fleet.PlacementID(p)]))
}

// RefundOverhead gives back the time that it took to start a subtask and to hear of its end, which would otherwise
// make many short ones cost more than one long one. Beyond a second, that time goes on the work's own files and setup.
func (s *Meter) RefundOverhead(p *pb.Placement, ran time.Duration) {
	if s.billable(p) {
		s.Bill(p, -min(max(s.RanFor(p)-ran, 0), time.Second))
	}
}

// ChargeMember bills all of a member's guests up to now.
func (s *Meter) ChargeMember(member string) {
	for _, p := range s.Doc.Ledger.Guests(member) {
		s.Charge(p)
	}
}

// chargeRound goes on with charging every placement, if that is due, and reports whether it has come to the end.
func (s *Meter) chargeRound(contended bool) bool {
	every := chargeSeldom
	if contended || len(s.charges) > 0 {
		every = chargeOften
	}
	if len(s.round) == 0 {
		if s.Now.Elapsed-s.at < every {
			return false
		}
		s.round, s.roundAt = s.Doc.Members.IDs(), s.Now.Elapsed
	}
	for charged := 0; len(s.round) > 0 && charged < chargedAtOnce; s.round = s.round[1:] {
		for _, p := range s.Doc.On(s.round[0]) {
			s.Charge(p)
			charged++
		}
	}
	if len(s.round) > 0 {
		return false
	}
	s.at = s.roundAt
	maps.DeleteFunc(s.ahead, func(_ string, to time.Duration) bool { return to <= s.at })
	return true
}

// Publish emits what is due. contended says that tasks are waiting.
func (s *Meter) Publish(contended bool) {
	if !s.HasRoom() || !s.chargeRound(contended) {
		return
	}
	payers := slices.SortedFunc(maps.Keys(s.charges), func(a, b payer) int {
		return cmp.Or(cmp.Compare(a.user, b.user), cmp.Compare(a.account, b.account), cmp.Compare(a.lender, b.lender))
	})
	for some := range slices.Chunk(payers, chargesPerEvent) {
		if !s.HasRoom() {
			return
		}
		e, sent := &pb.Event{Kind: ChargeEvent}, map[payer]*pb.Charge{}
		for _, who := range some {
			e.Charges, sent[who] = append(e.Charges, s.charges[who]), s.charges[who]
			delete(s.charges, who)
		}
		s.noteSent(sent)
		s.Emit(e, "%s", units.Count(len(some), "charge"))
	}
}
