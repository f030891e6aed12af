package forecast

import (
	"cmp"
	"slices"
	"time"
)

// State is how far a runner has come.
type State int

// A runner goes through these in order, and ends after one job.
const (
	WaitingForRoom State = iota
	Starting
	Idle
	Busy
)

// Runner is one of a pool's runners that has not ended and is not being stopped.
type Runner struct {
	Name      string
	State     State
	IdleSince time.Time // Only read if it is Idle.
}

// Demand is one pool as Decide sees it.
type Demand struct {
	Queued  int // Jobs that no runner has taken.
	Runners []Runner
	Target  int
	Max     int  // The most runners in all states together. Zero allows none.
	Held    bool // It gets no new runner, as when it is paused or its runners keep failing.
}

// Decision is what to do about one pool.
type Decision struct {
	Start       int       // How many runners to start.
	StartWanted int       // How many of those a queued job waits for. The rest are only warm.
	Wanted      []string  // The existing runners that queued jobs count on.
	Stop        []string  // Idle ones that have timed out, and spare ones that still wait for room.
	Next        time.Time // When the next spare runner times out, or zero.
}

// Decide keeps a free runner for each queued job and Target more, within Max. Room, and the order between pools, are
// left to the caller. The order of the runners does not matter.
//
// Warm runners start together, since one at a time would not be ready for a burst. They take no room from jobs as long
// as the caller ranks those that are not Wanted last.
func Decide(d Demand, now time.Time) Decision {
	free := slices.DeleteFunc(slices.Clone(d.Runners), func(r Runner) bool { return r.State == Busy })
	slices.SortFunc(free, worthKeeping)
	room := max(d.Max-(len(d.Runners)-len(free)), 0)
	forJobs := min(max(d.Queued, 0), room)
	needed := forJobs + min(max(d.Target, 0), room-forJobs)

	var decision Decision
	if !d.Held {
		decision.Start, decision.StartWanted = max(needed-len(free), 0), max(forJobs-len(free), 0)
	}
	for i, r := range free {
		timeout := r.IdleSince.Add(IdleTimeout)
		switch {
		case i < forJobs:
			decision.Wanted = append(decision.Wanted, r.Name)
		case i < needed || r.State == Starting:
			// One that is starting has paid most of its price, and gets its turn at being idle.
		case r.State == WaitingForRoom || !now.Before(timeout):
			decision.Stop = append(decision.Stop, r.Name)
		default:
			decision.Next = timeout // They come newest first, so the last is the soonest.
		}
	}
	return decision
}

// worthKeeping puts the readiest first, so that an idle runner is never given up for one that cannot take a job yet.
func worthKeeping(a, b Runner) int {
	if a.State == Idle && b.State == Idle && !a.IdleSince.Equal(b.IdleSince) {
		return b.IdleSince.Compare(a.IdleSince)
	}
	return cmp.Or(cmp.Compare(b.State, a.State), cmp.Compare(a.Name, b.Name))
}
