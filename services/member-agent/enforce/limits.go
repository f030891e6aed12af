//go:build linux

package enforce

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// offence returns the stop that a run has earned or that its member needs, or nil.
// One without an exit code is no fault of the run's.
func (e *Enforcer) offence(run *pb.Run, state *runState, all []*pb.Run) *pb.StopRun {
	if stop := cmp.Or(e.misuseOfCards(run), e.idleness(run, state, all)); stop != nil {
		return stop
	}
	measured := e.Shortages.latest()
	if why := measured.overThreads[reconcile.KeyOf(run)]; why != "" {
		return &pb.StopRun{Why: why, ExitCode: supervisor.ExitOverLimit, Kill: true}
	}
	// A parked guest's GPU memory is in its own, so a measurement from then does not count.
	limit, used := run.GetLaunch().GetAllowance().GetMemoryBytes(), measured.memory[proc.Tag(run.GetTag())]
	if limit > 0 && used > limit && run.GetParking() == nil && measured.at > state.actedAt {
		return &pb.StopRun{
			Why:      fmt.Sprintf("was killed, as it used %s of memory and had booked %s", units.Size(used), units.Size(limit)),
			ExitCode: supervisor.ExitOverLimit, Kill: true,
		}
	}
	// A live process is left to its reconciler, which dumps it first.
	undumpable := run.GetUpAt() == 0 || run.GetHold() != nil || run.GetLaunch().GetKind() != pb.RunKind_RUN_KIND_GUEST
	if hold := e.Shortages.hold(run.GetLaunch().GetDirectory(), ""); hold.Kind == reconcile.Evicted && undumpable {
		return &pb.StopRun{Why: "was stopped, as " + hold.Why}
	}
	return nil
}

func (e *Enforcer) misuseOfCards(run *pb.Run) *pb.StopRun {
	has := run.GetLaunch().GetAllowance()
	if len(e.cardsOf(has.GetGpus())) < len(has.GetGpus()) {
		return &pb.StopRun{Why: "was stopped, as " + e.Member + " no longer finds its GPU"}
	}
	for _, c := range e.cards() {
		given, used := slices.Contains(has.GetGpus(), c.UUID), c.bytes(only(run))
		switch limit := cmp.Or(has.GetGpuMemoryBytes(), less(c.MemoryBytes, e.Standing().GPUReserveBytes)); {
		case !given && len(c.processes(proc.Tag(run.GetTag()))) > 0:
			// The card may be the owner's, who is not to wait out a grace.
			return &pb.StopRun{
				Why: "was killed, as it used " + e.name(c) + ", which it was not given; " +
					"use only those in CUDA_VISIBLE_DEVICES",
				ExitCode: supervisor.ExitOverLimit, Kill: true,
			}
		case !given:
		case used > limit && limit > 0:
			return &pb.StopRun{
				Why: fmt.Sprintf("was stopped, as it used %s of %s and was given %s",
					units.Size(used), e.name(c), units.Size(limit)), ExitCode: supervisor.ExitOverLimit,
			}
		case !c.lent || limit == 0 || c.reading.Fault != "":
			return &pb.StopRun{Why: "was stopped, as " + e.name(c) + " " + e.block(c)}
		}
	}
	return nil
}

// idleness counts whatever runs in the guest's directory, such as a shell beside it. In doubt, a card is in use.
func (e *Enforcer) idleness(run *pb.Run, state *runState, all []*pb.Run) *pb.StopRun {
	has, now := run.GetLaunch().GetAllowance(), proc.Now()
	timeout := has.GetIdleTimeout().AsDuration()
	if timeout == 0 || run.GetLaunch().GetKind() != pb.RunKind_RUN_KIND_GUEST {
		return nil
	}
	beside := func(tag proc.Tag) bool {
		return slices.ContainsFunc(all, func(other *pb.Run) bool {
			return only(other)(tag) && other.GetLaunch().GetDirectory() == run.GetLaunch().GetDirectory()
		})
	}
	for _, c := range e.cardsOf(has.GetGpus()) {
		// Some cards do not say which process is busy.
		unexplained := c.reading.Utilisation > 0 && c.bytes(beside) > 0 && c.shares.Of(func(int) bool { return true }) == 0
		if run.GetParking() != nil || c.silent() || unexplained ||
			c.shares.Of(func(pid int) bool { return beside(c.seen[pid].tag) }) > 0 {
			state.usedAt = now
		}
	}
	if now-state.usedAt < timeout {
		return nil
	}
	return &pb.StopRun{
		Why:      "was stopped, as it left its GPU unused for its idle timeout of " + units.Duration(timeout),
		ExitCode: reconcile.ExitOverdue,
	}
}
