package sim

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// How long a modelled member's work takes.
const (
	copyBytesPerSecond = 100 << 20
	// dirtyShare of the state, as a divisor, is written after the warm copy and so travels in the gap.
	dirtyShare = 100
	stopTakes  = 500 * time.Millisecond
	startTakes = 500 * time.Millisecond
	proveTakes = time.Second
)

type action int

const (
	waiting action = iota
	warming
	filling
	starting
	proving
	stopping
)

// replica is the same thing wherever it runs.
type replica struct {
	program string
	index   uint32
}

// directory is what a member has of one replica. As in the agent, what happens next follows from
// the order and the facts alone, so an order may be lost, repeated or replaced at any moment.
type directory struct {
	name    string
	replica replica
	program program
	// order is nil once the leader no longer mentions the directory.
	order *pb.Order

	warm, whole   bool
	receivedBytes uint64

	// attempt is the latest that was started here.
	attempt         uint32
	alive, proved   bool
	upAt, stoppedAt time.Duration

	doing        action
	since, until time.Duration
}

func (d *directory) next() action {
	goal := d.order.GetGoal()
	switch {
	case d.alive && (goal != pb.Goal_GOAL_RUN || d.attempt != d.order.GetAttempt()):
		return stopping
	case goal == pb.Goal_GOAL_RECEIVE && !d.warm:
		return warming
	case !d.whole && (goal == pb.Goal_GOAL_RUN || d.order.GetReader() != ""):
		return filling
	case goal == pb.Goal_GOAL_RUN && d.attempt != d.order.GetAttempt():
		return starting
	case d.alive && !d.proved:
		return proving
	}
	return waiting
}

// bytesFor is how much an action has to fetch.
func (d *directory) bytesFor(a action) uint64 {
	switch from := d.order.GetDirectory(); {
	case a != warming && a != filling, from.GetFromHolder() == nil && from.GetFromManifest() == "":
		return 0
	case d.warm:
		return d.program.stateBytes / dirtyShare
	}
	return d.program.stateBytes
}

func (d *directory) takes(a action) time.Duration {
	switch a {
	case starting:
		return startTakes
	case proving:
		return proveTakes
	case stopping:
		return stopTakes
	default:
		return time.Duration(float64(d.bytesFor(a)) / copyBytesPerSecond * float64(time.Second))
	}
}

// advance does what is due, and reports whether any fact has changed.
func (d *directory) advance(now time.Duration) (changed bool) {
	for {
		// A signal cannot be taken back. Anything else is dropped when the order changes.
		if next := d.next(); d.doing != next && d.doing != stopping {
			d.doing, d.since, d.until = next, now, now+d.takes(next)
		}
		if d.doing == waiting || now < d.until {
			return changed
		}
		d.finish(now)
		changed = true
	}
}

func (d *directory) finish(now time.Duration) {
	d.receivedBytes += d.bytesFor(d.doing)
	switch d.doing {
	case warming:
		d.warm = true
	case filling:
		d.whole = true
	case starting:
		d.attempt, d.alive, d.proved, d.upAt = d.order.GetAttempt(), true, false, now
	case proving:
		d.proved = true
	case stopping:
		d.alive, d.stoppedAt = false, now
	case waiting:
	}
	d.doing = waiting
}

func (d *directory) report(now time.Duration) *pb.Report {
	r := &pb.Report{
		Directory: d.name, Attempt: d.order.GetAttempt(), Goal: d.order.GetGoal(), Phase: pb.Phase_PHASE_ENDED,
		Filled: d.whole, Whole: d.whole, ReceivedBytes: d.receivedBytes,
	}
	started := d.attempt != 0 && d.attempt == d.order.GetAttempt()
	switch {
	case d.alive && started:
		r.Phase = pb.Phase_PHASE_ALIVE
	case d.doing != waiting:
		r.Phase, r.Progress = pb.Phase_PHASE_PREPARING, uint64(now-d.since)
	case r.GetGoal() == pb.Goal_GOAL_RECEIVE:
		r.Phase = pb.Phase_PHASE_WARM
	case started:
		r.SinceStop, r.Interrupted = durationpb.New(now-d.stoppedAt), true
	}
	if started && d.proved {
		r.Proved, r.SinceUp = true, durationpb.New(now-d.upAt)
	}
	return r
}
