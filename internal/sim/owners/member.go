package owners

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const memoryBytes, diskBytes = 32 << 30, 1 << 40

// run is how far a task has come.
type run struct {
	task
	done time.Duration
	// Its latest start was this attempt in this directory. on is nil once that has been stopped.
	directory string
	attempt   uint32
	on        *member
}

// member models a machine whose guests are parked for as long as its owner's load is high, as by `sublet reclaim`.
type member struct {
	*world
	name    string
	load    []float32
	taken   bool
	takenAt time.Duration

	assignment *pb.Assignment
	beats      uint64
	// ordered is set from an assignment until the beat that answers it.
	ordered bool
}

// follow reports whether the owner has come or gone.
func (m *member) follow() bool {
	taken := m.load[m.now/tick] > takenAbove
	if taken == m.taken {
		return false
	}
	m.taken, m.takenAt = taken, m.now
	for _, r := range m.unfinished {
		if taken && r.on == m {
			m.outcome.Disturbed++
		}
	}
	return true
}

func (m *member) accept(a *pb.Assignment) {
	if a.GetMark().GetVersion() > m.assignment.GetMark().GetVersion() {
		m.assignment, m.ordered = a, true
	}
}

func (m *member) beat() control.Input {
	m.beats, m.ordered = m.beats+1, false
	beat := &pb.Beat{
		Run: "sim", Number: m.beats, Applied: m.assignment.GetMark(),
		Facts: &pb.Facts{Cores: memberCores, MemoryBytes: memoryBytes, Owner: fleet.Admin},
	}
	if m.taken {
		beat.Facts.Withheld = "is in use by its owner"
	}
	for _, order := range m.assignment.GetOrders() {
		beat.Reports = append(beat.Reports, m.obey(order, m.runs[order.GetName()]))
	}
	return control.Beat{Member: m.name, Beat: beat, At: m.now}
}

func (m *member) obey(order *pb.Order, r *run) *pb.Report {
	name := order.GetDirectory().GetName()
	report := &pb.Report{Directory: name, Attempt: order.GetAttempt(), Goal: order.GetGoal(), Phase: pb.Phase_PHASE_WARM}
	if order.GetGoal() == pb.Goal_GOAL_RECEIVE {
		return report
	}
	report.Filled, report.Whole, report.Begun = true, true, true
	started := r.directory == name && r.attempt == order.GetAttempt()
	switch {
	case started && r.done >= r.length:
		report.Phase, report.Proved = pb.Phase_PHASE_ENDED, true
		report.Outcome = &pb.Outcome{Succeeded: true, Exited: true}
		return report
	case order.GetGoal() == pb.Goal_GOAL_STOP:
		if r.directory == name {
			r.on = nil
		}
		report.Phase, report.Interrupted, report.SinceStop = pb.Phase_PHASE_ENDED, true, durationpb.New(0)
	case m.taken && !started:
		report.Phase = pb.Phase_PHASE_PREPARING
	default:
		if !started && r.mode != "state" {
			m.outcome.LostHours, r.done = m.outcome.LostHours+r.done.Hours(), 0
		}
		r.directory, r.attempt, r.on = name, order.GetAttempt(), m
		report.Phase, report.Proved, report.SinceUp = pb.Phase_PHASE_ALIVE, true, durationpb.New(0)
	}
	if m.taken {
		report.Yield = &pb.Yield{Why: m.name + " is in use by its owner", Since: durationpb.New(m.now - m.takenAt)}
	}
	return report
}

func (m *member) sample() control.Input {
	return control.Sample{Member: m.name, Sample: &pb.Sample{
		CpuOwner: float64(m.load[m.now/tick]), MemoryTotalBytes: memoryBytes, DiskRoomBytes: diskBytes,
	}}
}
