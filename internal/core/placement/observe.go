package placement

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A guest that ran this long was healthy, and its back-off starts afresh.
	healthyAfter  = time.Minute
	keptSnapshots = 2
	// keptFailedOn bounds the members that a subtask remembers having failed on.
	keptFailedOn = 8
)

// Observe copies what its member says of a placement into the document.
func (s *Lifecycle) Observe(p *pb.Placement) *pb.Placement {
	r, subtask := s.members.ReportOf(p), s.Doc.Task(p) != nil
	// Most subtasks of a large step are over before there is anything else to record.
	if r.Report == nil || subtask && !r.GetWhole() && !r.GetProved() && !r.Stopped() {
		return p
	}
	before, dir, rank := p.GetState(), p.GetDirectory(), !subtask && s.Doc.Program(p).GetLockstep()
	if subtask && r.Stopped() && before != stopped {
		s.refundStop(p, r)
	} else if !subtask && !rank && r.Ended() {
		s.meter.Charge(p)
	}
	p = s.edit(s.NoteLosses(p, r), func(p *pb.Placement) {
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
		s.EmitFor(p, "running", "is running on %s (attempt %d)", p.GetMember(), p.GetAttempt())
	case p.GetState() == stopped:
		if subtask {
			s.Agenda.RoomFreed = true
		}
		s.EmitRoutine(p, "stopped", "has stopped on %s, and its directory is kept%s",
			p.GetMember(), reason.Aside(r.KilledNote()))
	}
	return p
}

// Fail has a subtask that has failed wait for its retry.
func (s *Lifecycle) Fail(p *pb.Placement, r liveness.Report) *pb.Placement {
	s.meter.Charge(p)
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, r)
		transition(p, onEnded)
		p.LastEnd, p.LastExit = r.GetEnd(), commit.Clip(r.GetDetail())
		p.Consumed = fleet.AddConsumed(p.GetConsumed(), r.GetConsumed())
		p.FailedOn = append(p.FailedOn[max(0, len(p.FailedOn)+1-keptFailedOn):], p.GetMember())
	})
}

// SpendRetry counts a failure. One that goes elsewhere takes what it left at its end, which is newer than its
// snapshots. A group's time limit is for all its tries.
func (s *Lifecycle) SpendRetry(p *pb.Placement, elsewhere bool) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		if p.Failures++; !s.Doc.Program(p).GetLockstep() {
			p.RanFor = nil
		}
		if elsewhere {
			p.Snapshots = nil
		}
	})
}

// Interrupt records that sublet, or a restart of its machine, has cut a subtask short.
func (s *Lifecycle) Interrupt(p *pb.Placement, r liveness.Report) *pb.Placement {
	s.refundStop(p, r)
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, r)
		if p.LastEnd, p.LastExit = r.GetEnd(), commit.Clip(r.GetDetail()); r.GetLost() {
			p.Reseeds++
		}
		addRunTime(p, r)
	})
}

// LoseDirectory has a rank whose directory or snapshot is gone start from whatever else there is.
func (s *Lifecycle) LoseDirectory(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		dropOrigin(p)
		if p.Directory.Established = false; s.Doc.Task(p) != nil {
			p.Reseeds++
		}
	})
}

// BookCPU records what a guest that names no cores has been seen to want.
func (s *Lifecycle) BookCPU(p *pb.Placement, millis uint32) *pb.Placement {
	s.meter.Charge(p)
	return s.edit(p, func(p *pb.Placement) { p.CpuMillis, p.CpuMeasured = millis, true })
}

// FillFor records the tasks for which a subtask has to give way.
func (s *Lifecycle) FillFor(p *pb.Placement, tasks []uint64) {
	if !slices.Equal(tasks, p.GetFillsFor()) {
		s.edit(p, func(p *pb.Placement) { p.FillsFor = tasks })
	}
}

func absorb(p *pb.Placement, r liveness.Report) {
	absorbDirectory(p, r)
	absorbProcess(p, r)
	halted := p.GetHalt() != pb.Halt_HALT_UNSPECIFIED
	if r.Ended() || r.GetProved() && !halted {
		p.EarlierGrace = nil
	}
	if snapshot := r.GetSnapshot(); snapshot != nil && snapshot.GetAttempt() == p.GetAttempt() {
		older := slices.DeleteFunc(p.GetSnapshots(), func(o *pb.Snapshot) bool {
			return o.GetManifest() == snapshot.GetManifest()
		})
		p.Snapshots = append([]*pb.Snapshot{snapshot}, older[:min(len(older), keptSnapshots-1)]...)
	}
	switch {
	case halted && r.Stopped():
		if r.GetUnsaved() != nil && p.GetState() != stopped {
			p.Reason = commit.Clip("it " + r.KilledNote() + "; " + p.GetReason())
		}
		transition(p, onStopped)
	case halted:
	case r.Ended():
		if p.GetState() != restarting && !r.GetInterrupted() {
			if p.Failures++; r.GetRanFor().AsDuration() >= healthyAfter {
				p.Failures = 1
			}
		}
		transition(p, onEnded)
		p.LastEnd, p.LastExit = r.GetEnd(), commit.Clip(r.GetDetail())
	case r.GetProved():
		transition(p, onProved)
		p.Ports = r.GetPorts()
	}
}

func absorbDirectory(p *pb.Placement, r liveness.Report) {
	if r.GetWhole() {
		p.Directory = &pb.Directory{Name: p.GetDirectory().GetName(), Established: true, Shipped: r.GetShipped()}
		p.Directory.KeptFiles = r.GetKeptFiles()
	}
}

// NoteParking copies into the document what members say of a unit's parking, and returns the unit as it then is.
func (s *Lifecycle) NoteParking(unit fleet.Unit) fleet.Unit {
	for i, p := range unit {
		r := s.members.ReportOf(p)
		why := commit.Clip(r.GetYield().GetWhy())
		if why != "" {
			s.Agenda.Revisit(p)
		}
		if r.Report == nil || why == p.GetParked() {
			continue
		}
		s.meter.Charge(p)
		switch unit[i] = s.edit(p, func(p *pb.Placement) { p.Parked = why }); {
		case why == "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && !r.Ended():
			s.EmitRoutine(p, "unparked", "carries on where it is, on %s", p.GetMember())
		case p.GetParked() == "" && r.GetPhase() == pb.Phase_PHASE_ALIVE:
			s.EmitRoutine(p, "parked", "is parked, as %s", why)
		}
	}
	return unit
}

// absorbProcess and noteMisfit change a record that is being edited.
func absorbProcess(p *pb.Placement, r liveness.Report) {
	if news := r.GetProcess(); news.GetPlatform() != nil {
		has := max(news.GetPrivilege(), pb.Privilege_PRIVILEGE_CONFINED)
		p.Process = &pb.Process{
			Platform: news.GetPlatform(), Misfits: p.GetProcess().GetMisfits(), Trouble: commit.Clip(news.GetTrouble()),
			Stays:     news.GetStays(),
			Privilege: min(has, cmp.Or(p.GetProcess().GetPrivilege(), has)), Dumped: news.GetImaged(),
		}
	} else if r.GetProved() && r.GetPhase() == pb.Phase_PHASE_ALIVE {
		// It was started anew, where it cannot be dumped.
		p.Process = nil
	}
}

// tellOfKept makes an event of files that an update has left alone, once for each shipment.
func (s *Lifecycle) tellOfKept(p *pb.Placement, before *pb.Directory) {
	now := p.GetDirectory()
	known := now.GetShipped() == before.GetShipped() && slices.Equal(now.GetKeptFiles(), before.GetKeptFiles())
	if len(now.GetKeptFiles()) > 0 && !known {
		s.EmitFor(p, "kept", "%s", words.Kept(now.GetKeptFiles()))
	}
}

// addRunTime leaves out what has to be repeated, which must not count against a time limit.
func addRunTime(p *pb.Placement, r liveness.Report) {
	ran := max(r.GetRanFor().AsDuration(), 0) - max(r.Interruption().GetLost().AsDuration(), 0)
	p.RanFor = durationpb.New(max(p.GetRanFor().AsDuration()+ran, 0))
	p.Consumed = fleet.AddConsumed(p.GetConsumed(), r.GetConsumed())
}
