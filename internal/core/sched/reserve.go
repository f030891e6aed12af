package sched

import (
	"cmp"
	"math"
	"slices"
	"sort"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/mix"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Unknown is the time left to a guest that nothing limits.
const Unknown = time.Duration(math.MaxInt64)

// maxReserveCandidates bounds the search for a member to wait for, and maxReserveLooks that for such candidates.
const maxReserveCandidates, maxReserveLooks = 64, 4096

// Leaver is a subtask that will give its room back.
type Leaver struct {
	*pb.Placement
	// By is how soon that is sure to be, and Likely how soon it is expected.
	By, Likely time.Duration
}

// Leavers are those of one member.
type Leavers []Leaver

// Gone lists those that pass.
func (ls Leavers) Gone(by func(Leaver) bool) (gone fleet.Unit) {
	for _, l := range ls {
		if by(l) {
			gone = append(gone, l.Placement)
		}
	}
	return gone
}

func (q Query) fitsWithout(gone fleet.Unit) bool {
	q.d.Without = gone
	return q.Fits(q.d, q.m) == nil
}

// Earliest says how soon a demand fits a member, if each subtask there leaves at the time that when gives.
// ok is false if that is not enough.
func (q Query) Earliest(leavers Leavers, when func(Leaver) time.Duration) (at time.Duration, ok bool) {
	times := []time.Duration{0}
	for _, l := range leavers {
		times = append(times, when(l))
	}
	slices.Sort(times)
	times = slices.Compact(times)
	i := sort.Search(len(times), func(i int) bool {
		return q.fitsWithout(leavers.Gone(func(l Leaver) bool { return when(l) <= times[i] }))
	})
	return times[min(i, len(times)-1)], i < len(times)
}

// Spares reports whether a demand would still fit a member, once some subtasks have gone,
// beside one more that has these needs.
func (q Query) Spares(gone fleet.Unit, other *pb.Needs) bool {
	if q.d.Wants.GPUs > 0 && other.GetGpus() > 0 {
		// Which cards each would get is not known, so every one that either touches counts as taken whole.
		if other.GetGpuModel() != q.d.needs().GetGpuModel() && q.d.needs().GetGpuModel() == "" {
			return false
		}
		both := proto.CloneOf(q.d.specs[0])
		both.Needs.Gpus, both.Needs.GpuMemoryBytes = both.GetNeeds().GetGpus()+other.GetGpus(), 0
		q.d.specs = []*pb.Spec{both}
	}
	q.d.beside = fleet.Book(other)
	return q.fitsWithout(gone)
}

// fitsOnceStopped leaves a subtask that is stopped to carry on later what it still books then: its disk,
// and its place in the count.
func (q Query) fitsOnceStopped(stopped fleet.Unit) bool {
	for _, p := range stopped {
		halt := p.GetHalt()
		if ends := halt == pb.Halt_HALT_CANCELLED || halt == pb.Halt_HALT_SPOILT || fleet.Retired(p) ||
			q.Doc.Task(p).GetRunner() != nil; !ends {
			q.d.beside = q.d.beside.Plus(fleet.Bookings{Resting: 1, DiskBytes: q.Doc.Ledger.Holds(p).DiskBytes})
		}
	}
	return q.fitsWithout(stopped)
}

// Victims returns the subtasks to stop so that a demand fits: none unless that is enough,
// and none that it can do without. candidates are in order of what stopping them costs, least first.
func (q Query) Victims(candidates fleet.Unit) (victims fleet.Unit, enough bool) {
	n := sort.Search(len(candidates)+1, func(n int) bool { return q.fitsOnceStopped(candidates[:n]) })
	if n > len(candidates) {
		return nil, false
	}
	victims = slices.Clone(candidates[:n])
	for i := n - 2; i >= 0; i-- {
		if fewer := slices.Delete(slices.Clone(victims), i, i+1); q.fitsOnceStopped(fewer) {
			victims = fewer
		}
	}
	return victims, true
}

// Promising lists some members that could take a demand once empty, those with most room first.
func (p *Planner) Promising(d Demand) (members []*pb.Member) {
	p.refresh()
	hosts := slices.DeleteFunc(slices.Clone(p.hosts), func(h *Host) bool {
		pin := d.Programs[0].GetPin()
		return !h.open || pin != "" && pin != h.member.GetName() || h.Cores*1000 < float64(d.Wants.CPUMillis) ||
			len(h.member.GetFacts().GetGpus()) < int(d.Wants.GPUs)
	})
	slices.SortStableFunc(hosts, func(a, b *Host) int {
		if d.Wants.GPUs > 0 && a.GPU != b.GPU {
			return cmp.Compare(b.GPU, a.GPU)
		}
		return cmp.Compare(b.CPU, a.CPU)
	})
	most := max(maxReserveCandidates, 2*int(d.Programs[0].GetReplicas()))
	for _, h := range hosts[:min(len(hosts), maxReserveLooks)] {
		if len(members) < most && p.view.ask(ever, d, h.member) == nil && p.view.On(d, h.member).anchor() == nil {
			members = append(members, h.member)
		}
	}
	return members
}

// Roomless reports whether no member has the bare room for some needs, whoever asks.
func (p *Planner) Roomless(needs *pb.Needs) bool {
	p.refresh()
	booking := fleet.Book(needs)
	s := &Search{
		CPU: float64(booking.CPUMillis), Memory: float64(booking.MemoryBytes), GPUs: int(needs.GetGpus()),
		gpuBytes: needs.GetGpuMemoryBytes(), suits: p.suiting(needs.GetGpuModel()),
	}
	cards := make([]*Slot, 0, 8)
	return !slices.ContainsFunc(p.hosts, func(h *Host) bool { _, roomy := s.roomy(h, cards); return roomy })
}

// Width is the larger of the parts of the fleet's cores and of its cards that some needs take.
func (p *Planner) Width(needs *pb.Needs) float64 {
	p.refresh()
	cards := float64(needs.GetGpus()) * float64(mix.Thousandths(needs.GetGpuMemoryBytes(), mix.UsualCard)) / wholeCard
	return max(float64(needs.GetCpuMillis())/1000/max(p.cores, 1), cards/max(p.cards, 1))
}
