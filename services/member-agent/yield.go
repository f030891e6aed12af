//go:build linux

package agent

import (
	"cmp"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// passingFor is how long a guest waits for others to clear its card before the leader is asked to find it another.
const passingFor = 10 * time.Second

func (v view) allowance() *pb.Allowance {
	needs := v.spec.GetNeeds()
	return &pb.Allowance{
		User: v.spec.GetUser(), MemoryBytes: needs.GetMemoryBytes(),
		Gpus: v.order.GetGpus(), GpuMemoryBytes: needs.GetGpuMemoryBytes(), IdleTimeout: v.spec.GetIdleTimeout(),
		ManyFiles: needs.GetOpenFiles() > 0, Revocable: needs.GetRevocable(), Processes: enforce.ThreadsLimit(),
	}
}

// hold says what keeps a guest that is not running from starting.
func (w *worker) hold(v view) enforce.Hold {
	if v.facts.Alive || v.facts.Finished {
		return enforce.Hold{}
	}
	hold, goal := w.agent.warden.Hold(w.name, v.allowance()), v.order.GetGoal()
	switch {
	case hold.Evicted:
		// The leader can tell the rest from the member's facts, but only this keeps it from starting a stopped guest again.
		return hold
	case v.spec == nil || v.facts.Started || goal == pb.Goal_GOAL_STOP || goal == pb.Goal_GOAL_RECEIVE && hold.Passing:
		return enforce.Hold{}
	case hold.Why == "" && len(v.order.GetGpus()) < int(v.spec.GetNeeds().GetGpus()):
		return enforce.Hold{Why: w.agent.name + " has no GPU free for it"}
	}
	return hold
}

func (w *worker) yield(v view) *pb.Yield {
	for _, run := range v.Alive {
		if yield := w.agent.warden.Yield(run); yield != nil {
			// A process that can be dumped need not wake to leave.
			yield.Stuck = yield.GetStuck() && (!v.facts.Dumpable || v.trouble != "")
			return yield
		}
	}
	waited := time.Since(v.attempt.since)
	if !v.facts.Started && v.order.GetGoal() == pb.Goal_GOAL_RUN && time.Since(v.attempt.starvedAt) < 2*lookEvery {
		return &pb.Yield{Why: "the disk of " + w.agent.name + " has no room for it", Since: durationpb.New(waited)}
	}
	if v.hold.Why == "" || v.hold.Passing && waited < passingFor {
		return nil
	}
	return &pb.Yield{Why: brief(v.hold.Why), Since: durationpb.New(waited)}
}

// tryStop holds back the stop of a parked guest that could not wake, for as long as the owner might yet leave. Then it is killed as it is.
func (w *worker) tryStop(why string) (begun bool, err error) {
	v := w.ownView()
	if slices.ContainsFunc(v.Alive, func(run *pb.Run) bool { return run.GetParking() != nil }) {
		// Two guests must not both count on the same room.
		w.agent.waking.Lock()
		defer w.agent.waking.Unlock()
	}
	yield := w.yield(v)
	if yield.GetStuck() {
		w.mu.Lock()
		unwanted := w.latest == nil || w.latest.GetDiscard() || w.latest.GetCollect()
		w.mu.Unlock()
		w.agent.mu.Lock()
		parkFor := cmp.Or(w.agent.offered.GetParkFor(), durationpb.New(fleet.DefaultSettings().ParkFor)).AsDuration()
		w.agent.mu.Unlock()
		if !unwanted && yield.GetSince().AsDuration() < parkFor {
			w.files.Tick() // A move is not to time out meanwhile.
			w.say("is parked, and waits for room on its GPU to wake and save in")
			return false, nil
		}
		unsaved := durationpb.New(w.unsaved(v.LastGuest))
		w.update(func(s *state) { s.attempt.unsaved = unsaved })
	}
	for _, run := range v.Alive {
		err = cmp.Or(err, w.agent.keeper.End(&pb.StopRun{Key: run.GetLaunch().GetKey(), Why: why, Kill: yield.GetStuck()}))
	}
	return true, err
}

// passOnLimit gives a running subtask the memory that it has been modified to have.
func (w *worker) passOnLimit(v view) {
	limit := v.spec.GetNeeds().GetMemoryBytes()
	if v.facts.Alive && v.Guest != nil && v.spec != nil && v.Guest.GetLaunch().GetAllowance().GetMemoryBytes() != limit {
		_ = w.agent.keeper.Limit(v.Guest.GetLaunch().GetKey(), limit) // The next look tries again.
	}
}

// unsaved is how long a parked guest had run since it last wrote a file.
func (w *worker) unsaved(run *pb.Run) time.Duration {
	now := proc.Now()
	parkedAt, since := time.Now().Add(time.Duration(run.GetParkedAt())-now), supervisor.Ran(run, now)
	_ = filepath.WalkDir(w.files.Work, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				since = min(since, max(parkedAt.Sub(info.ModTime()), 0))
			}
		}
		return nil // What cannot be read is left out.
	})
	return since
}
