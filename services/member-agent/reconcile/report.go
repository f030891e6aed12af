package reconcile

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxDetail = 400
	// occupiedFor is how long a guest waits for others to clear its card before the leader is asked for another.
	occupiedFor = 10 * time.Second
)

// ending is how a subtask's attempt ended.
type ending struct {
	*pb.Outcome
	Detail string
}

// report returns nil for a directory that has no order.
func (r *Reconciler) report() *pb.Report {
	v := r.fullView()
	if v.Order == nil {
		return nil
	}
	f, goal := v.Facts, v.Order.GetGoal()
	report := &pb.Report{
		Directory: r.Name, Attempt: v.Order.GetAttempt(), Goal: goal, Phase: Phase(v.Order, f),
		Filled: f.Filled, Whole: f.Whole, Proved: f.Proved, Begun: f.Begun, Lost: errors.Is(v.attempt.failure, ErrLost),
		Shipped: v.Shipped(), SetUpFor: v.Record.GetSetUpFor(), KeptFiles: v.Record.GetKeptFiles(),
		Interruption: v.Record.GetInterruption(), Snapshot: v.attempt.snapshot, SnapshotError: Brief(v.snapshotError),
		Ports: v.Guest.GetLaunch().GetPorts(), Killed: v.Guest.GetKilled() && v.Guest.GetHold() == nil,
		Detail: v.attempt.waiting, Yield: r.yield(v), Unsaved: v.attempt.unsaved, Process: processReport(r, v),
	}
	r.store.Describe(v, report)
	report.Progress += r.progress.Load() + v.Setup.GetOutputBytes()
	if !v.Current || v.Spec == nil && !f.Failed && goal != pb.Goal_GOAL_STOP {
		report.Phase = min(report.GetPhase(), pb.Phase_PHASE_PREPARING)
	}
	if report.GetPhase() == pb.Phase_PHASE_ENDED {
		v.addEnding(report, r.host.BootID)
	} else if !f.Started {
		report.Detail = cmp.Or(report.GetDetail(), v.blockedBy)
	}
	stopAt := cmp.Or(v.LastGuest.GetHold().GetSince(), v.LastGuest.GetStopAt())
	if stopAt != 0 && v.LastGuest.GetBootId() == r.host.BootID && goal == pb.Goal_GOAL_STOP {
		report.SinceStop = durationpb.New(v.now - time.Duration(stopAt))
	}
	if v.attempt.upAt != 0 && v.Order.GetMove() != "" {
		report.SinceUp = durationpb.New(v.now - v.attempt.upAt)
	}
	report.Detail = Brief(report.GetDetail())
	return report
}

// addEnding completes the report of a directory that has no process left.
func (v *View) addEnding(r *pb.Report, bootID string) {
	f := v.Facts
	if r.Detail, r.Interrupted = v.Guest.GetDetail(), v.Guest.GetInterrupted() && !f.Failed; f.Failed {
		r.Detail, r.Interrupted = v.attempt.failure.Error(), errors.Is(v.attempt.failure, ErrPortTaken)
	}
	if f.Failed && !errors.Is(v.attempt.failure, ErrSetup) || v.Guest.GetUnstarted() {
		r.End = pb.End_END_UNSTARTED
	} else if v.Guest.GetSucceeded() {
		r.End = pb.End_END_CLEAN
	}
	if v.Guest.GetBootId() == bootID {
		r.RanFor = durationpb.New(Ran(v.Guest, v.now))
	}
	if !f.Subtask {
		return
	}
	if v.Guest != nil && r.GetRanFor() != nil && !v.Guest.GetUnstarted() {
		r.Consumed = v.consumed(r.GetRanFor().AsDuration())
	}
	switch end := v.attempt.ending; {
	case end != nil:
		r.Outcome, r.Detail, r.Interrupted = end.Outcome, end.Detail, v.Interrupted
	case f.Failed && !f.Started && !r.GetLost() && !r.GetInterrupted() && r.GetGoal() == pb.Goal_GOAL_RUN:
		r.Outcome = &pb.Outcome{ExitCode: 1, Unstarted: true, SetupFailed: errors.Is(v.attempt.failure, ErrSetup)}
	case v.Interrupted && !v.Guest.GetInterrupted():
		r.Detail, r.Interrupted = "had ended when its machine restarted, but its files may not have reached the disk", true
	}
	if v.Guest != nil && v.Record.GetVoidAttempt() == v.Order.GetAttempt() {
		r.Detail = beganAgain
	}
	r.Detail = cmp.Or(r.GetDetail(), "was stopped")
}

// yield tells the leader that a guest would be better off elsewhere, or returns nil.
func (r *Reconciler) yield(v View) *pb.Yield {
	for _, run := range v.Alive {
		if yield := r.host.Owner.Yield(run); yield != nil {
			// A process that can be dumped need not wake to leave.
			yield.Stuck = yield.GetStuck() && (!v.Facts.Dumpable || v.trouble != nil)
			return yield
		}
	}
	switch waited := v.now - v.attempt.since; {
	case !v.Facts.Started && v.Order.GetGoal() == pb.Goal_GOAL_RUN && v.starving():
		return &pb.Yield{Why: "the disk of " + r.host.Name + " has no room for it", Since: durationpb.New(waited)}
	case v.hold.Kind == NotHeld || v.hold.Kind == Occupied && waited < occupiedFor:
		return nil
	default:
		return &pb.Yield{Why: Brief(v.hold.Why), Since: durationpb.New(waited)}
	}
}

// Brief makes text fit for a message: file names need not be UTF-8, and a beat has a bound.
func Brief(text string) string {
	if len(text) > maxDetail {
		text = text[:maxDetail] + "…"
	}
	return strings.ToValidUTF8(text, "?")
}

// Use is what a guest was seen to use over about a second.
type Use struct {
	Cores float64
	// GPUs is the share of the time for which each of its cards was busy with it, summed.
	GPUs                  float64
	Bytes, GPUMemoryBytes uint64
}

// sampled sums the cores and GPUs of an attempt's samples, and holds the peaks of their memory.
type sampled struct {
	Use
	count float64
}

// NoteUse takes a sample of the guest of an attempt.
func (r *Reconciler) NoteUse(attempt uint32, use Use) {
	r.update(func(s *state) {
		if sum := &s.attempt.sampled; s.Order.GetAttempt() == attempt {
			sum.count, sum.Cores, sum.GPUs = sum.count+1, sum.Cores+use.Cores, sum.GPUs+use.GPUs
			sum.Bytes, sum.GPUMemoryBytes = max(sum.Bytes, use.Bytes), max(sum.GPUMemoryBytes, use.GPUMemoryBytes)
		}
	})
}

// consumed takes the larger of two measures. The kernel's misses no brief peak, but knows only the largest process, and
// not those that were never waited for.
func (v *View) consumed(ran time.Duration) *pb.Consumed {
	counted, seen := v.Guest.GetConsumed(), v.attempt.sampled
	perSample := min(ran.Seconds()/max(seen.count, 1), fleet.BeatEvery.Seconds())
	consumed := &pb.Consumed{
		Attempt: v.Order.GetAttempt(), Over: durationpb.New(ran), PeakGpuMemoryBytes: seen.GPUMemoryBytes,
		PeakMemoryBytes: max(counted.GetPeakMemoryBytes(), seen.Bytes),
		CpuSeconds:      max(counted.GetCpuSeconds(), seen.Cores*perSample),
	}
	if seen.count > 0 && len(v.Order.GetGpus()) > 0 {
		consumed.GpuSeconds = new(seen.GPUs / seen.count * ran.Seconds())
	}
	return consumed
}
