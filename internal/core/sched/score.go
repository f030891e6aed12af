package sched

import (
	"cmp"
	"math"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	minScore = 0.001
	// The pressures and the round trip at which their terms reach zero.
	fullCPUPressure    = 0.25
	fullMemoryPressure = 0.1
	fullRTT            = 2 * time.Millisecond
	// Without PSI, a CPU this full is taken to halve a guest's speed.
	saturatedCPU = 0.98
)

// Conditions are what a unit would meet on one member. Fractions are clamped when scored.
type Conditions struct {
	// Lag is the part of the fleet's best speed that its cores or cards there would lack.
	Share, Lag                 float64
	CPUUse, CPUPressure        float64
	MemoryFree, MemoryPressure float64
	Fill                       float64
	// RTT is zero when there is no figure.
	RTT     time.Duration
	Prefers int
	// Lacks is the part of its layers that the member would have to fetch.
	Lacks            float64
	Pack, Here, Busy bool
}

// Terms are the weighted parts of a score.
type Terms fleet.Weights

// Terms weighs the conditions.
func (c Conditions) Terms(w fleet.Weights) Terms {
	t := Terms{
		Perf:   w.Perf * Clamp(1-c.Lag) * Clamp(c.Share),
		Load:   w.Load * Clamp(1-c.CPUUse) * Clamp(1-c.CPUPressure/fullCPUPressure),
		Mem:    w.Mem * Clamp(c.MemoryFree) * Clamp(1-c.MemoryPressure/fullMemoryPressure),
		Spread: w.Spread * Clamp(1-c.Fill),
		Prefer: w.Prefer * float64(c.Prefers),
	}
	if c.Pack {
		t.Spread = w.Spread * Clamp(c.Fill)
	}
	if c.RTT > 0 {
		t.RTT = w.RTT * Clamp(1-float64(c.RTT)/float64(fullRTT))
	}
	if c.Here {
		t.Sticky = w.Sticky
	}
	if c.Lacks > 0 {
		t.Layers = -w.Layers * c.Lacks
	}
	if c.Busy {
		t.Owner = -w.Owner
	}
	return t
}

// Score is the sum of the terms, to three decimals so that rounding noise cannot break a tie.
func (t Terms) Score() float64 {
	return max(minScore, round(t.Perf+t.Load+t.Mem+t.Spread+t.RTT+t.Prefer+t.Sticky+t.Layers+t.Owner))
}

// Map names the terms as the weight settings do.
func (t Terms) Map() map[string]float64 {
	return map[string]float64{
		"perf": round(t.Perf), "load": round(t.Load), "mem": round(t.Mem), "spread": round(t.Spread),
		"rtt": round(t.RTT), "prefer": round(t.Prefer), "sticky": round(t.Sticky), "owner": round(t.Owner),
		"layers": round(t.Layers),
	}
}

func round(x float64) float64 { return math.Round(x*1000) / 1000 }

// calm is what a member's owner leaves of it, whatever guests it has.
func (v View) calm(m *pb.Member) Conditions {
	load := cmp.Or(v.Loads[m.GetName()], noLoad)
	c := Conditions{
		Share: 1 - load.Pressure, CPUUse: load.Owner, CPUPressure: load.Pressure,
		MemoryPressure: load.Sample.GetMemoryPressure(),
		MemoryFree:     memoryFree(m, load, 0), RTT: load.Sample.GetRtt().AsDuration(), Busy: m.GetBusy(),
	}
	if load.Sample.OwnerPressure == nil && load.Sample.GetCpuOwner() >= saturatedCPU {
		c.Share = 0.5
	}
	return c
}

// foresee adds the pressure that a unit would meet by filling a member's cores. An owner causes none until something
// waits for them, so without this two half-used members would each look better than the other for ever.
func (v View) foresee(c *Conditions, d Demand, m *pb.Member) {
	load := v.Loads[m.GetName()]
	if load == nil || load.Sample.OwnerPressure == nil {
		return
	}
	cores := float64(max(1, m.GetFacts().GetCores()))
	guests := max(Clamp(load.Sample.GetCpuGuests()), float64(v.others(d, m.GetName()).CPUMillis)/1000/cores)
	if load.Owner+guests+max(float64(d.Wants.CPUMillis)/1000, d.Cores)/cores >= saturatedCPU &&
		load.Owner > c.CPUPressure {
		c.Share, c.CPUPressure, c.Busy = 1-load.Owner, load.Owner, c.Busy || load.Owner > v.Doc.Settings().OwnerPSI
	}
}

var noLoad = &Load{Sample: &pb.Sample{}}

func memoryFree(m *pb.Member, load *Load, guestBytes uint64) float64 {
	lent := max(1, m.GetFacts().GetMemoryBytes())
	available := lent
	if total := load.Sample.GetMemoryTotalBytes(); total > 0 {
		available = min(lent, room(total, load.Sample.GetMemoryOwnerBytes()))
	}
	return float64(room(available, guestBytes)) / float64(lent)
}

// conditions works out what a unit would meet on a member. most is the most placements on any member.
//
// What guests really use counts against going to a member, but only their bookings count against
// staying on one. So guests that saturate a member keep new work away and push nothing off it.
func (v View) conditions(d Demand, m *pb.Member, most int) Conditions {
	c := v.calm(m)
	c.Here, c.Lacks = m.GetName() == d.Here, d.lackedPart(m)
	if !c.Here {
		v.foresee(&c, d, m)
	}
	if d.Wants.GPUs > 0 {
		c.Share, c.Lag = v.onCards(d, m)
	} else {
		c.Lag = v.Doc.Speeds().CoresLag(m)
	}
	for _, term := range d.Programs[0].GetPrefer() {
		if fleet.Matches(term, m) {
			c.Prefers++
		}
	}
	// How subtasks share members is their strategy's business, which the rebalancer must not undo.
	if d.Task != nil && !d.Programs[0].GetLockstep() {
		return c
	}
	others, load := v.others(d, m.GetName()), cmp.Or(v.Loads[m.GetName()], noLoad)
	if c.Pack, c.Fill = d.Programs[0].GetPack(), float64(others.Placements)/float64(most+1); c.Pack {
		return c
	}
	cores, wanted := float64(max(1, m.GetFacts().GetCores())), float64(d.Wants.CPUMillis)/1000
	guestCores, guestBytes := float64(others.CPUMillis)/1000+wanted, others.MemoryBytes+d.Wants.MemoryBytes
	if !c.Here {
		guestCores = max(float64(others.CPUMillis)/1000, Clamp(load.Sample.GetCpuGuests())*cores) + max(wanted, d.Cores)
		guestBytes = max(others.MemoryBytes, load.Sample.GetMemoryGuestsBytes()) + max(d.Wants.MemoryBytes, d.MemoryBytes)
	}
	c.CPUUse, c.MemoryFree = load.Owner+guestCores/cores, memoryFree(m, load, guestBytes)
	return c
}
