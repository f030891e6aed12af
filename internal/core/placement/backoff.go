package placement

import (
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const firstBackOff, maxBackOff = time.Second, time.Minute

// RestartDelay is the wait before the start that follows so many failures.
func RestartDelay(failures uint32) time.Duration {
	return fleet.Doubling(failures, firstBackOff, maxBackOff)
}

// Backoff times the restarts of placements and groups, and the next tries of moves that have failed. A takeover
// forgets both.
type Backoff struct {
	now     *commit.Clock
	due     map[string]time.Duration
	targets map[string]map[string]failedTarget
}

type failedTarget struct {
	failures uint32
	until    time.Duration
	outcome  string
}

// Start sets a timer unless it is set already, and returns what is left of it. That goes on below zero.
func (b *Backoff) Start(id string, wait time.Duration) time.Duration {
	if _, set := b.due[id]; !set {
		b.due[id] = b.now.Elapsed + wait
	}
	return b.due[id] - b.now.Elapsed
}

// Reset sets a timer afresh.
func (b *Backoff) Reset(id string, wait time.Duration) { b.due[id] = b.now.Elapsed + wait }

// Left is negative for a timer that has run out, or is not set.
func (b *Backoff) Left(id string) (left time.Duration, set bool) {
	due, set := b.due[id]
	return due - b.now.Elapsed, set
}

// Clear drops a timer.
func (b *Backoff) Clear(id string) { delete(b.due, id) }

// TargetFailed keeps a placement away from a member, for twice as long each time.
func (b *Backoff) TargetFailed(id, member, outcome string, first time.Duration) {
	if b.targets[id] == nil {
		b.targets[id] = map[string]failedTarget{}
	}
	failures := b.targets[id][member].failures + 1
	b.targets[id][member] = failedTarget{failures, b.now.Elapsed + fleet.Doubling(failures, first, time.Hour), outcome}
}

// Target says for how much longer a placement is kept from a member, and how its last move there ended.
func (b *Backoff) Target(p *pb.Placement, member string) (left time.Duration, outcome string) {
	target := b.targets[fleet.PlacementID(p)][member]
	return max(target.until-b.now.Elapsed, 0), target.outcome
}

// Allows reports whether a placement may try a member now.
func (b *Backoff) Allows(p *pb.Placement, member string) bool {
	left, _ := b.Target(p, member)
	return left == 0
}

// ClearTargets lets a placement try any member at once.
func (b *Backoff) ClearTargets(id string) { delete(b.targets, id) }
