//go:build linux

package warden

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// Describe adds what is lent at present to a member's facts.
func (w *Warden) Describe(facts *pb.Facts) {
	standing := w.Standing()
	facts.Withheld, facts.Users = standing.Withheld, standing.Users
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, c := range w.cards {
		if c.lent {
			facts.Gpus = append(facts.Gpus, &pb.Gpu{Uuid: c.UUID, Index: uint32(c.Index), Model: c.Model, MemoryBytes: c.MemoryBytes, Blocked: w.block(c)})
		}
	}
	if len(facts.GetGpus()) > 0 {
		if err := w.Driver.CanPark(); err != nil {
			facts.CannotPark = err.Error()
		}
	}
}

// Loads says how each lent card was last seen. ours tells this member's guests from a neighbour's.
func (w *Warden) Loads(ours proc.Tag) (loads []*pb.GpuLoad) {
	w.mu.Lock()
	defer w.mu.Unlock()
	guests := func(tag proc.Tag) bool { return tag.Guest() && tag.Keeper() == ours }
	for _, c := range w.cards {
		if c.lent && !c.silent() {
			loads = append(loads, &pb.GpuLoad{
				Uuid: c.UUID, Index: uint32(c.Index), MemoryBytes: c.MemoryBytes, Utilisation: c.reading.Utilisation,
				OwnerShare: c.shares.Of(c.isOwners), GuestsShare: c.shares.Of(func(pid int) bool { return guests(c.seen[pid].tag) }),
				OwnerMemoryBytes: c.MemoryBytes - c.free(guests) + w.Standing().GPUReserveBytes, GuestsMemoryBytes: c.bytes(guests),
			})
		}
	}
	return loads
}

// Indexes gives the numbers of these cards.
func (w *Warden) Indexes(uuids []string) (indexes []int) {
	for _, c := range w.cardsOf(uuids) {
		indexes = append(indexes, c.Index)
	}
	return indexes
}

// Model names these cards' models, each once.
func (w *Warden) Model(uuids []string) string {
	models := fleet.Set{}
	for _, c := range w.cardsOf(uuids) {
		models.Add(c.Model)
	}
	return strings.Join(models.Sorted(), "|")
}

// Devices lists the nodes that a sandbox must show for these cards.
func (w *Warden) Devices(uuids []string) (paths []string) {
	for _, c := range w.cardsOf(uuids) {
		paths = append(paths, c.Devices...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// Refresh reads cards now, for a guest that is about to start on them. It also loads the driver, which makes some of their nodes.
func (w *Warden) Refresh(ctx context.Context, uuids []string) error {
	cards := w.cardsOf(uuids)
	if len(cards) > 0 {
		loading, cancel := context.WithTimeout(ctx, lockWithin)
		defer cancel()
		_ = w.Driver.Prepare(loading) // A guest can run where it cannot be parked.
	}
	return w.read(ctx, cards...)
}

// Hold is why a guest may not start.
type Hold struct {
	Why string
	// Passing means that other guests are in the way, and are likely to be leaving. Evicted is a shortage that this guest was stopped for.
	Passing, Evicted bool
}

// Hold says what keeps a directory's guest from starting with an allowance.
func (w *Warden) Hold(directory string, wants *pb.Allowance) Hold {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e, ok := w.evicted[directory]; ok {
		return Hold{Why: e.why, Evicted: true}
	}
	if why := w.claim(wants); why != "" {
		return Hold{Why: why}
	}
	if w.overDisk.Has(wants.GetUser()) {
		return Hold{Why: w.shortOfDisk(wants.GetUser())}
	}
	cards := w.cardsOf(wants.GetGpus())
	if len(cards) < len(wants.GetGpus()) {
		return Hold{Why: w.Member + " no longer finds its GPU"}
	}
	for _, c := range cards {
		room := less(c.free(func(proc.Tag) bool { return false }), w.Standing().GPUReserveBytes)
		switch block := w.block(c); {
		case block != "":
			return Hold{Why: w.name(c) + " " + block}
		case wants.GetGpuMemoryBytes() == 0 && c.bytes(proc.Tag.Guest) > 0:
			return Hold{Why: w.name(c) + " still holds another guest's memory", Passing: true}
		case wants.GetGpuMemoryBytes() > room:
			return Hold{Why: w.name(c) + " has less than " + units.Size(wants.GetGpuMemoryBytes()) + " free", Passing: true}
		}
	}
	return Hold{}
}

// ownerLoadsWithin is how long a reclaimed card stays empty for its owner before a guest may wake on it to save.
const ownerLoadsWithin = 2 * time.Minute

// Yield returns nil unless a run is parked, or on its way there or back.
func (w *Warden) Yield(run *pb.Run) *pb.Yield {
	if run.GetParking().GetWhy() == "" {
		return nil
	}
	waking, _ := w.Keeper.Runs(func(other *pb.Run) bool { return living(other) && other.GetStopAt() != 0 })
	since, standing := proc.Now()-time.Duration(run.GetParkedAt()), w.Standing()
	reclaimed := standing.Withheld != "" || slices.ContainsFunc(w.Indexes(run.GetLaunch().GetAllowance().GetGpus()), func(i int) bool { return slices.Contains(standing.Cards, i) })
	// Until it is off its cards there is no telling, and what the owner of a reclaimed card is about to allocate does not show yet.
	unsure := len(run.GetParking().GetGpuBytes()) > 0 && (!run.GetParking().GetStill() || reclaimed && since < ownerLoadsWithin)
	w.mu.Lock()
	defer w.mu.Unlock()
	return &pb.Yield{Why: run.GetParking().GetWhy(), Since: durationpb.New(since), Stuck: unsure || !w.fits(run, true, waking...)}
}

// InTheWay lists what is not yet parked or gone on these cards, or with nil on the whole member.
func (w *Warden) InTheWay(indexes []int) (way []string) {
	runs, current := w.Keeper.Runs(living)
	if !current {
		return []string{"its keeper to answer"}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, run := range runs {
		_, name, _ := fleet.SplitReplicaID(run.GetLaunch().GetPlacement())
		has := w.Indexes(run.GetLaunch().GetAllowance().GetGpus())
		switch {
		case indexes != nil && !slices.ContainsFunc(has, func(index int) bool { return slices.Contains(indexes, index) }):
		case run.GetStopAt() != 0:
			way = append(way, name+" to save and stop")
		case !run.GetParking().GetStill() || len(w.unparked(run)) > 0:
			way = append(way, name+" to be parked")
		}
	}
	// The driver frees the memory of a guest that has ended a moment later.
	ours := supervisor.Tag(w.Keeper.Dir)
	ended := func(tag proc.Tag) bool {
		return tag.Guest() && tag.Keeper() == ours && !slices.ContainsFunc(runs, func(run *pb.Run) bool { return only(run)(tag) })
	}
	for _, c := range w.cards {
		if !c.silent() && (indexes == nil || slices.Contains(indexes, c.Index)) && c.bytes(ended) > 0 {
			way = append(way, fmt.Sprintf("GPU %d to be emptied", c.Index))
		}
	}
	slices.Sort(way)
	return slices.Compact(way)
}
