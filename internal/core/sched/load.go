// Package sched holds the scheduling rules: the owner policy, the filter, the score, the strategies,
// reservations and the rebalancer.
//
// It does no I/O, reads no clock and never depends on map order. Times are elapsed times on the
// leader's own clock. It proposes; package control changes the document.
package sched

import (
	"time"

	"github.com/sublet/sublet/internal/core/availability"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// View is what the rules read.
type View struct {
	Doc *fleet.Document
	// Loads lacks a member that is down or has not reported lately.
	Loads map[string]*Load
	// Expected is by spec, for subtasks that name no cores.
	Expected map[string]Expectation
	// Stalls has the subtasks, by id, that do not save and that an owner has held up.
	Stalls map[string]Stall
	// Reservation is as the last pass through the queue left it.
	Reservation *Reservation
	// Outlook is nil where no time passes.
	Outlook *availability.Outlook
}

// Reservation is the members that the first task without room waits for.
type Reservation struct {
	Task     uint64
	Members  []string
	ChosenAt time.Duration
}

// Load is a member's recent load.
type Load struct {
	Sample *pb.Sample
	at     time.Duration
	// Owner and Pressure are smoothed, so that one odd second does not restart a move's hold.
	Owner, Pressure float64
}

// smoothing is the weight of the newest sample.
const smoothing = 0.5

// Next returns the load after one more sample. l may be nil.
func (l *Load) Next(sample *pb.Sample, now time.Duration) *Load {
	next := &Load{Sample: sample, at: now, Owner: Clamp(sample.GetCpuOwner()), Pressure: Clamp(sample.GetOwnerPressure())}
	if l != nil {
		next.Owner = smoothing*next.Owner + (1-smoothing)*l.Owner
		next.Pressure = smoothing*next.Pressure + (1-smoothing)*l.Pressure
	}
	return next
}

// Time returns when the load was reported, or 0 for none.
func (l *Load) Time() time.Duration {
	if l == nil {
		return 0
	}
	return l.at
}

// Use returns what one guest was last seen to use, or nil.
func (v View) Use(p *pb.Placement) *pb.GuestUse {
	if load := v.Loads[p.GetMember()]; load != nil {
		for _, use := range load.Sample.GetGuests() {
			if use.GetDirectory() == p.GetDirectory().GetName() {
				return use
			}
		}
	}
	return nil
}

// Clamp also turns NaN into 0, since samples come from outside.
func Clamp(fraction float64) float64 {
	if fraction > 0 {
		return min(fraction, 1)
	}
	return 0
}
