// Package placement is the only writer of placements, and takes each through one table of transitions. It is told
// what is to happen: packages work and move decide that, and package sched where.
package placement

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/usage"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Lifecycle changes placements. Each method returns the record as it then is.
type Lifecycle struct {
	*commit.Commit
	view    sched.View
	meter   *usage.Meter
	members *liveness.Tracker

	Backoff Backoff
}

// NewLifecycle starts with no timer set.
func NewLifecycle(c *commit.Commit, view sched.View, meter *usage.Meter, members *liveness.Tracker) *Lifecycle {
	return &Lifecycle{
		Commit: c, view: view, meter: meter, members: members,
		Backoff: Backoff{&c.Now, map[string]time.Duration{}, map[string]map[string]failedTarget{}},
	}
}

const (
	pending    = pb.PlacementState_PLACEMENT_STATE_PENDING
	starting   = pb.PlacementState_PLACEMENT_STATE_STARTING
	running    = pb.PlacementState_PLACEMENT_STATE_RUNNING
	restarting = pb.PlacementState_PLACEMENT_STATE_RESTARTING
	stopping   = pb.PlacementState_PLACEMENT_STATE_STOPPING
	stopped    = pb.PlacementState_PLACEMENT_STATE_STOPPED
)

// event is what can happen to a placement.
type event int

const (
	// The leader orders the next attempt, or a stop.
	onStart event = iota
	onHalt
	// The member says that the guest has proved ok, has ended unasked, or has stopped as it was told.
	onProved
	onEnded
	onStopped
	// Nothing runs, so the leader need not ask: it has the placement wait on its member, or parts the two.
	onRest
	onRequeue
)

// transitions serves replicas, subtasks, ranks and runners alike. An event that a state lacks leaves it as it is.
var transitions = map[pb.PlacementState]map[event]pb.PlacementState{
	pending: {onStart: starting, onHalt: stopping, onRest: stopped},
	starting: {
		onStart: starting, onHalt: stopping, onRest: stopped, onRequeue: pending, onProved: running, onEnded: restarting,
	},
	running:    {onStart: starting, onHalt: stopping, onRest: stopped, onRequeue: pending, onEnded: restarting},
	restarting: {onStart: starting, onHalt: stopping, onRest: stopped, onRequeue: pending, onProved: running},
	// A move that is given up in its stop step leaves a guest that nothing halts, and that may go either way.
	stopping: {
		onStart: starting, onStopped: stopped, onRest: stopped, onRequeue: pending, onProved: running, onEnded: restarting,
	},
	stopped: {onStart: starting, onRequeue: pending},
}

// transition takes a record that is being edited through the table, and drops what the event has made untrue.
func transition(p *pb.Placement, e event) {
	p.State = cmp.Or(transitions[p.GetState()][e], p.GetState())
	switch e {
	case onStart:
		p.Attempt, p.Halt, p.Ports, p.Parked = p.GetAttempt()+1, pb.Halt_HALT_UNSPECIFIED, nil, ""
		p.RestsAsDump = false
	case onEnded:
		p.Ports = nil
	case onStopped:
		p.Ports, p.Parked = nil, ""
	case onRequeue:
		p.Member, p.Directory, p.Gpus, p.Halt, p.Ports, p.Parked = "", nil, nil, pb.Halt_HALT_UNSPECIFIED, nil, ""
	case onHalt, onProved, onRest:
	}
}

// edit stores a changed copy of a placement. Most subtasks are placed once and end soon, so theirs is first stored
// when it has a member.
func (s *Lifecycle) edit(p *pb.Placement, change func(*pb.Placement)) *pb.Placement {
	p = proto.CloneOf(cmp.Or(s.Doc.Placements.Get(fleet.PlacementID(p)), p))
	change(p)
	s.Doc.Placements.Put(p)
	return p
}
