package control

import (
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A guest that ran this long was healthy, and its back-off starts afresh.
	healthyAfter  = time.Minute
	keptSnapshots = 2
	// keptFailedOn bounds the members that a subtask remembers having failed on.
	keptFailedOn = 8
)

// observe copies what its member says of a placement into the document.
func (s *State) observe(p *pb.Placement) *pb.Placement {
	r, subtask := s.reportOf(p), s.doc.Task(p) != nil
	// Most subtasks of a large step are over before there is anything else to record.
	if r.Report == nil || subtask && !r.GetWhole() && !r.GetProved() && !r.stopped() {
		return p
	}
	before, dir, rank := p.GetState(), p.GetDirectory(), !subtask && s.doc.Program(p).GetLockstep()
	if subtask && r.stopped() && before != stopped {
		s.refundStop(p, r)
	} else if !subtask && !rank && r.ended() {
		s.charge(p)
	}
	p = s.edit(s.noteLosses(p, r), func(p *pb.Placement) {
		if absorb(p, r); subtask && p.GetState() == stopped && before != stopped {
			addRunTime(p, r)
		}
	})
	// A group tells of its own starts and stops.
	if rank {
		return p
	}
	switch s.tellOfKept(p, dir); {
	case p.GetState() == before:
	case p.GetState() == running && !subtask:
		s.emitFor(p, "running", "is running on %s (attempt %d)", p.GetMember(), p.GetAttempt())
	case p.GetState() == stopped:
		if subtask {
			s.stir()
		}
		s.emitRoutine(p, "stopped", "has stopped on %s, and its directory is kept%s", p.GetMember(), aside(r.killedNote()))
	}
	return p
}

// fail has a subtask that has failed wait for its retry.
func (s *State) fail(p *pb.Placement, r report) *pb.Placement {
	s.charge(p)
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, r)
		transition(p, onEnded)
		p.LastExit = clip(r.GetDetail())
		p.FailedOn = append(p.FailedOn[max(0, len(p.FailedOn)+1-keptFailedOn):], p.GetMember())
	})
}

// spendRetry counts a failure. One that goes elsewhere takes what it left at its end, which is newer than its
// snapshots. A group's time limit is for all its tries.
func (s *State) spendRetry(p *pb.Placement, elsewhere bool) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		if p.Failures++; !s.doc.Program(p).GetLockstep() {
			p.RanFor = nil
		}
		if elsewhere {
			p.Snapshots = nil
		}
	})
}

// interrupt records that sublet, or a restart of its machine, has cut a subtask short.
func (s *State) interrupt(p *pb.Placement, r report) *pb.Placement {
	s.refundStop(p, r)
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, r)
		if p.LastExit = clip(r.GetDetail()); r.GetLost() {
			p.Reseeds++
		}
		addRunTime(p, r)
	})
}

// loseDirectory has a rank whose directory or snapshot is gone start from whatever else there is.
func (s *State) loseDirectory(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		dropOrigin(p)
		if p.Directory.Established = false; s.doc.Task(p) != nil {
			p.Reseeds++
		}
	})
}

// bookCPU records what a guest that names no cores has been seen to want.
func (s *State) bookCPU(p *pb.Placement, millis uint32) *pb.Placement {
	s.charge(p)
	return s.edit(p, func(p *pb.Placement) { p.CpuMillis, p.CpuMeasured = millis, true })
}

// fillFor records the tasks for which a subtask has to give way.
func (s *State) fillFor(p *pb.Placement, tasks []uint64) {
	if !slices.Equal(tasks, p.GetFillsFor()) {
		s.edit(p, func(p *pb.Placement) { p.FillsFor = tasks })
	}
}

func absorb(p *pb.Placement, r report) {
	absorbDirectory(p, r)
	absorbProcess(p, r)
	halted := p.GetHalt() != pb.Halt_HALT_UNSPECIFIED
	if r.ended() || r.GetProved() && !halted {
		p.EarlierGrace = nil
	}
	if snapshot := r.GetSnapshot(); snapshot != nil && snapshot.GetAttempt() == p.GetAttempt() {
		older := slices.DeleteFunc(p.GetSnapshots(), func(o *pb.Snapshot) bool {
			return o.GetManifest() == snapshot.GetManifest()
		})
		p.Snapshots = append([]*pb.Snapshot{snapshot}, older[:min(len(older), keptSnapshots-1)]...)
	}
	switch {
	case halted && r.stopped():
		if r.GetUnsaved() != nil && p.GetState() != stopped {
			p.Reason = clip("it " + r.killedNote() + "; " + p.GetReason())
		}
		transition(p, onStopped)
	case halted:
	case r.ended():
		if p.GetState() != restarting && !r.GetInterrupted() {
			if p.Failures++; r.GetRanFor().AsDuration() >= healthyAfter {
				p.Failures = 1
			}
		}
		transition(p, onEnded)
		p.LastExit = clip(r.GetDetail())
	case r.GetProved():
		transition(p, onProved)
		p.Ports = r.GetPorts()
	}
}

func absorbDirectory(p *pb.Placement, r report) {
	if r.GetWhole() {
		p.Directory = &pb.Directory{Name: p.GetDirectory().GetName(), Established: true, Shipped: r.GetShipped()}
		p.Directory.KeptFiles = r.GetKeptFiles()
	}
}

// newDirectory names a directory that starts from the shipped code. The version and incarnation keep
// it apart from any that a member still holds from an earlier life of the placement.
func (s *State) newDirectory(p *pb.Placement, spec *pb.Spec) *pb.Directory {
	return &pb.Directory{
		Name:         fmt.Sprintf("%s.%.8s%d-%d", fleet.PlacementID(p), s.doc.Head.GetIncarnation(), s.version(), p.GetAttempt()),
		FromManifest: spec.GetShip(), Shipped: spec.GetShip(),
	}
}
