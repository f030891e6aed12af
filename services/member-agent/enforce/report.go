//go:build linux

package enforce

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// Describe adds what is lent at present to a member's facts.
func (e *Enforcer) Describe(facts *pb.Facts) {
	standing := e.Standing()
	facts.Withheld, facts.Users, facts.Evicted = standing.Withheld, standing.Users, standing.Evicted
	if facts.NoGpus = *e.failure.Load(); !standing.NextBooked().IsZero() {
		facts.ReclaimedFrom = timestamppb.New(standing.NextBooked())
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range e.cards() {
		if c.lent {
			facts.Gpus = append(facts.Gpus, &pb.Gpu{
				Uuid: c.UUID, Index: uint32(c.Index), Model: c.Model, MemoryBytes: c.MemoryBytes,
				Blocked: e.block(c), OwnerHas: c.claim(standing) != "", OnlyShares: c.onlyShares(),
			})
		}
	}
	if len(facts.GetGpus()) > 0 {
		if err := e.driver.CanPark(); err != nil {
			facts.CannotPark = err.Error()
		}
	}
}

// Loads says how each lent card was last seen. ours tells this member's guests from a neighbour's.
func (e *Enforcer) Loads(ours proc.Tag) (loads []*pb.GpuLoad) {
	e.mu.Lock()
	defer e.mu.Unlock()
	guests := func(tag proc.Tag) bool { return tag.Guest() && tag.Supervisor() == ours }
	for _, c := range e.cards() {
		if c.lent && !c.silent() {
			loads = append(loads, &pb.GpuLoad{
				Uuid: c.UUID, Index: uint32(c.Index), MemoryBytes: c.MemoryBytes, Utilisation: c.reading.Utilisation,
				OwnerShare:       c.shares.Of(c.isOwners),
				GuestsShare:      c.shares.Of(func(pid int) bool { return guests(c.seen[pid].tag) }),
				OwnerMemoryBytes: c.MemoryBytes - c.free(guests) + e.Standing().GPUReserveBytes, GuestsMemoryBytes: c.bytes(guests),
			})
		}
	}
	return loads
}

// DescribeCards tells the owner what keeps their cards from being lent.
func (e *Enforcer) DescribeCards(loan *pb.Loan) {
	if failure := *e.failure.Load(); failure != "" {
		loan.GpuNotes = append(loan.GpuNotes, "it lends no GPU: "+failure)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range e.cards() {
		if !c.lent {
			continue
		}
		if block := e.block(c); block != "" {
			loan.GpuNotes = append(loan.GpuNotes, fmt.Sprintf("GPU %d %s", c.Index, block))
		}
		loan.GpuProcesses = append(loan.GpuProcesses, c.blockers()...)
	}
}

// Refresh reads cards now, for a guest that is about to start on them.
// It also loads the driver, which makes some of their nodes.
func (e *Enforcer) Refresh(ctx context.Context, uuids []string) error {
	cards := e.cardsOf(uuids)
	if len(cards) > 0 {
		loading, cancel := context.WithTimeout(ctx, lockWithin)
		defer cancel()
		_ = e.driver.Prepare(loading) // A guest can run where it cannot be parked.
	}
	return e.read(ctx, cards...)
}

// Hold says what keeps a directory's guest from starting with an allowance.
func (e *Enforcer) Hold(directory string, wants *pb.Allowance) reconcile.Hold {
	e.mu.Lock()
	defer e.mu.Unlock()
	short := e.Shortages.hold(directory, wants.GetUser())
	if short.Kind == reconcile.Evicted {
		return short
	}
	if why := e.claim(directory, wants); why != "" {
		return withheld(why)
	}
	if short.Kind != reconcile.NotHeld {
		return short
	}
	cards := e.cardsOf(wants.GetGpus())
	if len(cards) < len(wants.GetGpus()) {
		return withheld(e.Member + " no longer finds its GPU")
	}
	for _, c := range cards {
		room := less(c.free(func(proc.Tag) bool { return false }), e.Standing().GPUReserveBytes)
		switch block := e.block(c); {
		case block != "":
			return withheld(e.name(c) + " " + block)
		case wants.GetGpuMemoryBytes() == 0 && c.onlyShares():
			return withheld(e.name(c) + " is partly filled by its owner's idle processes")
		case wants.GetGpuMemoryBytes() == 0 && c.bytes(proc.Tag.Guest) > 0:
			return occupied(e.name(c) + " still holds another guest's memory")
		case wants.GetGpuMemoryBytes() > room:
			return occupied(e.name(c) + " has less than " + units.Size(wants.GetGpuMemoryBytes()) + " free")
		}
	}
	return reconcile.Hold{}
}

func withheld(why string) reconcile.Hold { return reconcile.Hold{Kind: reconcile.Withheld, Why: why} }

func occupied(why string) reconcile.Hold { return reconcile.Hold{Kind: reconcile.Occupied, Why: why} }

// ownerLoadsWithin is how long a card that was reclaimed or has just been opened stays empty for its owner, before a
// guest may wake on it to save.
const ownerLoadsWithin = 2 * time.Minute

// Yield returns nil unless a run is parked, or on its way there or back.
func (e *Enforcer) Yield(run *pb.Run) *pb.Yield {
	if run.GetParking().GetWhy() == "" {
		return nil
	}
	waking, _ := e.Supervisor.Runs(func(other *pb.Run) bool { return reconcile.Living(other) && other.GetStopAt() != 0 })
	since, standing := proc.Now()-time.Duration(run.GetParkedAt()), e.Standing()
	reclaimed := standing.Withheld != "" || slices.ContainsFunc(e.Indexes(run.GetLaunch().GetAllowance().GetGpus()),
		func(i int) bool { return slices.Contains(standing.Cards, i) })
	e.mu.Lock()
	defer e.mu.Unlock()
	opened := slices.ContainsFunc(e.cardsOf(run.GetLaunch().GetAllowance().GetGpus()),
		func(c *card) bool { return c.arrivedAt != 0 && proc.Now()-c.arrivedAt < ownerLoadsWithin })
	// Until it is off its cards there is no telling, and what the owner is about to allocate does not show yet.
	unsure := len(run.GetParking().GetGpuBytes()) > 0 &&
		(!run.GetParking().GetStill() || (reclaimed || opened) && since < ownerLoadsWithin)
	return &pb.Yield{
		Why: run.GetParking().GetWhy(), Since: durationpb.New(since), Stuck: unsure || !e.fits(run, true, waking...),
	}
}

// InTheWay lists what is not yet parked or gone on these cards, or with nil on the whole member.
func (e *Enforcer) InTheWay(indexes []int) (way []string) {
	runs, current := e.Supervisor.Runs(reconcile.Living)
	if !current {
		return []string{"its supervisor to answer"}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, run := range runs {
		_, name, _ := fleet.SplitReplicaID(run.GetLaunch().GetPlacement())
		has := e.Indexes(run.GetLaunch().GetAllowance().GetGpus())
		switch {
		case indexes != nil && !slices.ContainsFunc(has, func(index int) bool { return slices.Contains(indexes, index) }):
		case run.GetStopAt() != 0:
			way = append(way, name+" to save and stop")
		case !run.GetParking().GetStill() || len(e.unparked(run)) > 0:
			way = append(way, name+" to be parked")
		}
	}
	// The driver frees the memory of a guest that has ended a moment later.
	ours := supervisor.Tag(e.Supervisor.Dir)
	ended := func(tag proc.Tag) bool {
		return tag.Guest() && tag.Supervisor() == ours &&
			!slices.ContainsFunc(runs, func(run *pb.Run) bool { return only(run)(tag) })
	}
	for _, c := range e.cards() {
		if !c.silent() && (indexes == nil || slices.Contains(indexes, c.Index)) && c.bytes(ended) > 0 {
			way = append(way, fmt.Sprintf("GPU %d to be emptied", c.Index))
		}
	}
	slices.Sort(way)
	return slices.Compact(way)
}
