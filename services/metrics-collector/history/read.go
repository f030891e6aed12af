package history

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// linesPerPage counts members and cards, which take under 700 bytes each as JSON.
const linesPerPage = 1000

// look shows the state, which is brought up to date for a list's first page.
func (b *Book) look(ctx context.Context, first bool, see func(*state)) error {
	return b.locked(ctx, func() error {
		if first || b.state == nil {
			if err := b.round(ctx); err != nil {
				return err
			}
		}
		see(b.state)
		return nil
	})
}

// place orders rows. It does not change when a period is stored.
type place struct {
	start  int64
	member string
}

func (p place) compare(q place) int {
	return cmp.Or(cmp.Compare(p.start, q.start), cmp.Compare(p.member, q.member))
}

// usePage is a page being filled.
type usePage struct {
	*pb.UsePage
	window
	// members is sorted. With none, all are wanted but the whole.
	members []string
	after   place
	lines   int
}

func newUsePage(req *pb.UseRequest) (*usePage, error) {
	p := &usePage{
		UsePage: &pb.UsePage{}, window: windowOf(req.GetSince(), req.GetUntil()),
		members: slices.Sorted(slices.Values(req.GetMembers())),
	}
	for _, member := range p.members {
		if err := fleet.CheckName(member); err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "members: %v", err)
		}
	}
	if req.GetFleet() {
		if len(p.members) > 0 {
			return nil, fleet.Refuse(fleet.Invalid, "ask for the fleet's sum or for some members, not both")
		}
		p.members = []string{whole}
	}
	start, member, _ := strings.Cut(req.GetAfter(), "/")
	seconds, err := strconv.ParseInt("0"+start, 10, 64)
	if err != nil {
		return nil, errBadCursor
	}
	p.after = place{seconds, member}
	return p, nil
}

func (p *usePage) wantsAny(first, last string) bool {
	i, _ := slices.BinarySearch(p.members, first)
	return len(p.members) == 0 && last != whole || i < len(p.members) && p.members[i] <= last
}

func (p *usePage) wants(l label, length time.Duration) bool {
	start := time.Unix(l.from, 0)
	return start.Add(length).After(p.since) && !start.After(p.until) && p.after.compare(place{l.from, l.last}) < 0 &&
		p.wantsAny(l.first, l.last)
}

func (p *usePage) add(start int64, length time.Duration, member string, u func() *use) (more bool) {
	if p.GetNext() == "" && p.wants(label{from: start, first: member, last: member}, length) {
		row := u().row(member, time.Unix(start, 0), length)
		p.Rows = append(p.Rows, row)
		if p.lines += 1 + len(row.GetCards()); p.lines >= linesPerPage {
			p.Next = fmt.Sprint(start, "/", member)
		}
	}
	return p.GetNext() == ""
}

// Use returns a page of use.
func (b *Book) Use(ctx context.Context, req *pb.UseRequest) (*pb.UsePage, error) {
	page, err := newUsePage(req)
	if err != nil {
		return nil, err
	}
	finest := 0
	for finest+1 < len(tiers) && tiers[finest+1].length <= req.GetStep().AsDuration() {
		finest++
	}
	var stored [len(tiers)][]entry
	var open period
	var openAt int64
	if err := b.look(ctx, req.GetAfter() == "", func(s *state) {
		stored, open, openAt = s.choose(page, finest), s.underWay(page, finest), s.start(finest).Unix()
	}); err != nil {
		return nil, err
	}
	for i := len(tiers) - 1; i >= finest && page.GetNext() == ""; i-- {
		if err := fetch(ctx, b.js, tiers[i].name, stored[i], func(e entry, piece *pb.HistoryPiece) bool {
			return !slices.ContainsFunc(piece.GetUse(), func(row *pb.StoredUse) bool {
				return !page.add(e.from, tiers[i].length, row.GetMember(), func() *use { return loaded(row) })
			})
		}); err != nil {
			return nil, err
		}
	}
	for _, member := range open.names() {
		page.add(openAt, tiers[finest].length, member, func() *use { return open[member] })
	}
	return page.UsePage, nil
}

// choose gives each time to one tier: the finest that was asked for and is whole there.
// Tiers meet where the coarser one's periods do.
func (s *state) choose(page *usePage, finest int) (chosen [len(tiers)][]entry) {
	var from int64
	for i := len(tiers) - 1; i >= finest; i-- {
		until := page.until.Unix() + 1
		if i > finest {
			until = from
			if thinned := s.head.GetWholeFrom()[tiers[i-1].name]; thinned != nil {
				until = max(from, min(thinned.AsTime().Add(tiers[i].length-1).Truncate(tiers[i].length).Unix(), s.start(i).Unix()))
			}
		}
		for _, e := range s.index[tiers[i].name] {
			if e.from >= from && e.from < until && page.wants(e.label, tiers[i].length) {
				chosen[i] = append(chosen[i], e)
			}
		}
		// They are in order already, unless a clock was set back.
		slices.SortStableFunc(chosen[i], func(a, b entry) int { return cmp.Compare(a.from, b.from) })
		from = until
	}
	return chosen
}

// underWay copies what a page wants of a tier's open period.
func (s *state) underWay(page *usePage, tier int) period {
	sum, start := period{}, s.start(tier).Unix()
	for _, open := range s.open[:tier+1] {
		for member, u := range open {
			if page.wants(label{from: start, first: member, last: member}, tiers[tier].length) {
				sum.add(member, u)
			}
		}
	}
	return sum
}
