package faults

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const shortOfMemory = "its member is short of memory"

// run is a command, and its supervisor's record of it.
type run struct {
	*pb.Run
	duty duty
	dir  *directory
	spec *pb.Spec
	// saves is how many a guest's work has in all. A program never ends.
	saves int
	// These are on its member's clock.
	leaseUntil, endsAt time.Duration
}

func (r *run) isGuest() bool { return r.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST }

// working is false of a process that is kept frozen, which counts as stopped.
func (r *run) working() bool { return r.isGuest() && !r.GetEnded() && !r.GetHold().GetKept() }

// change replaces a run's record, since an agent's views hold on to the old one, and tells the agent.
func (m *member) change(r *run, edit func()) {
	r.Run = proto.CloneOf(r.Run)
	if edit(); m.agent != nil {
		m.agent.real.RunsChanged([]string{r.dir.name}, false)
	}
}

// supervise is a tick of a run's life. A guest saves in each.
func (m *member) supervise(r *run) {
	if r.leaseUntil != 0 && m.clock() >= r.leaseUntil {
		m.stop(r, "was stopped, as its lease ran out", r.leaseUntil)
	}
	// A live process is left to its agent, which dumps it first.
	if m.evicted.Has(r.dir.name) && r.isGuest() && r.GetUpAt() == 0 {
		m.stop(r, "was stopped, as "+shortOfMemory, m.clock())
	}
	switch stopping, parked := r.GetStopAt() != 0, r.GetParking() != nil; {
	case stopping && m.clock() >= r.endsAt:
		m.end(r)
	case r.GetHold() != nil:
	case !stopping && m.reclaimed > 0 && !parked:
		m.change(r, func() { r.Parking, r.ParkedAt = &pb.Parking{Why: reclaimed, Still: true}, int64(m.clock()) })
	case parked && m.reclaimed == 0:
		m.change(r, func() { r.Parking, r.ParkedAt = nil, 0 })
	case parked:
	case !r.isGuest():
		if !stopping && m.clock() >= r.endsAt {
			m.exit(r, 0)
		}
	case !stopping && r.dir.state.saves >= r.saves:
		m.exit(r, 0)
	case m.full == 0:
		r.dir.state.saves++
	}
}

// stop counts the grace from when it was due. Some guests take all of it, and one that is kept gets none.
func (m *member) stop(r *run, why string, due time.Duration) {
	if r.GetEnded() || r.GetStopAt() != 0 {
		return
	}
	m.change(r, func() {
		r.StopAt, r.Interrupted, r.Detail, r.Parking, r.ParkedAt, r.endsAt = int64(m.clock()), true, why, nil, 0, 0
		if grace := r.spec.GetStop().GetGrace().AsDuration(); !r.GetHold().GetKept() {
			r.Hold, r.endsAt = nil, due+oneOf(m.world, 0, 0, m.upTo(grace), grace)
			r.SignalledUnix = r.GetStopAt()
		}
	})
}

func (m *member) exit(r *run, code uint32) {
	m.change(r, func() {
		r.Succeeded, r.Exited, r.ExitCode, r.Detail = code == 0, true, code, fmt.Sprint("exited with code ", code)
	})
	switch l := r.GetLaunch(); {
	case code != 0 || l.GetKind() == pb.RunKind_RUN_KIND_CHECK:
	case r.isGuest():
		m.successes = append(m.successes, r)
	case l.GetPath() != "":
		m.setups.Add(l.GetPath())
	default:
		r.dir.setUpFor = r.spec.GetId()
	}
	m.end(r)
}

func (m *member) end(r *run) {
	m.change(r, func() { r.Ended, r.EndedAt, r.Parking = true, int64(m.clock()), nil })
	m.say("%s: the %s of attempt %d in %s %s, at save %d",
		m.name, fleet.Word(r.GetLaunch().GetKind()), r.GetLaunch().GetAttempt(), r.dir.name, r.GetDetail(), r.dir.state.saves)
}

func (m *member) living() []*run {
	return slices.DeleteFunc(slices.Clone(m.runs), func(r *run) bool { return r.GetEnded() })
}

// drawGuest returns one that is running freely, or nil.
func (m *member) drawGuest() *run {
	free := slices.DeleteFunc(m.living(),
		func(r *run) bool { return !r.isGuest() || r.GetStopAt() != 0 || r.GetHold() != nil })
	if len(free) == 0 || !m.running() {
		return nil
	}
	return oneOf(m.world, free...)
}

func (m *member) loseSupervisor() {
	for _, r := range m.living() {
		due := m.clock()
		if r.leaseUntil != 0 {
			due = 0
		}
		m.stop(r, "was stopped, as its supervisor had died", due)
	}
}

func (m *member) find(key string) *run {
	if i := slices.IndexFunc(m.runs, func(r *run) bool { return r.GetLaunch().GetKey() == key }); i >= 0 {
		return m.runs[i]
	}
	return nil
}

func (m *member) Runs(keep func(*pb.Run) bool) (runs []*pb.Run, current bool) {
	for _, r := range m.runs {
		if keep(r.Run) {
			runs = append(runs, r.Run)
		}
	}
	return runs, true
}

func (m *member) RunsOf(directory, placement string) (runs []*pb.Run, current bool) {
	return m.Runs(func(run *pb.Run) bool {
		return run.GetLaunch().GetDirectory() == directory || !run.GetEnded() && run.GetLaunch().GetPlacement() == placement
	})
}

func (m *member) Renew(keys []string, until time.Duration) error {
	for _, key := range keys {
		m.find(key).leaseUntil = until
	}
	return nil
}

func (*member) Limit(string, uint64) error { return nil }

func (m *member) Forget(keys ...string) error {
	m.runs = slices.DeleteFunc(m.runs,
		func(r *run) bool { return r.GetEnded() && slices.Contains(keys, reconcile.KeyOf(r.Run)) })
	return nil
}
