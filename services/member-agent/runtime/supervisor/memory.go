//go:build linux

package supervisor

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// The kernel kills one process when memory runs out. The rest of the run would then carry on as if it had finished, or
// wait for it for ever, so the whole run ends with it.

// killFollowsWithin is how long after its warning the kernel is expected to have chosen a victim.
const killFollowsWithin = time.Second

// criuBytes is what a run may have beyond its limit while CRIU works beside it. A snapshot must not kill a guest.
const criuBytes = 128 * units.MiB

// memoryLimit is 0 for none. A parked guest takes its GPU memory into its own, which a cgroup would kill it for.
func (r *run) memoryLimit() uint64 {
	if len(r.GetLaunch().GetAllowance().GetGpus()) > 0 {
		return 0
	}
	limit := r.GetLaunch().GetAllowance().GetMemoryBytes()
	if limit > 0 && InCRIU(r.Run) {
		return limit + criuBytes
	}
	return limit
}

// renewLimit leaves one that is below what the run holds to the agent's watch.
func (r *run) renewLimit() {
	for _, dir := range r.cgroups() {
		_ = proc.SetLimit(dir, r.memoryLimit())
	}
}

// cgroups lists those that it has. Pages stay charged to the one in which they were first touched.
func (r *run) cgroups() []string {
	return slices.DeleteFunc([]string{r.GetCgroup(), string(r.groups.saving)}, func(dir string) bool { return dir == "" })
}

// limit puts a run that has just been forked into a cgroup of its own, if that can be done.
func (s *supervisor) limit(r *run) {
	if r.groups.idle != "" {
		r.renewLimit()
		_ = r.groups.idle.Gather([]int{r.pid}) // The second look tries again, and says what is wrong.
		return
	}
	if r.memoryLimit() == 0 {
		return
	}
	if r.Cgroup = s.cgroups().Limit(r.tag(), r.pid, r.memoryLimit()); r.GetCgroup() == "" {
		return
	}
	proc.OnOOM(r.GetCgroup(), func() {
		r.warnedUntil.Store(int64(proc.Now() + killFollowsWithin))
		s.wake.Raise()
	})
}

// watchMemory looks at every run if all is set, and otherwise at those that the kernel has warned of.
// It returns how soon it needs another look.
func (s *supervisor) watchMemory(now time.Duration, all bool) time.Duration {
	if all {
		s.findVictims()
	}
	sleep := restTick
	for _, r := range s.runs {
		warned := !r.GetEnded() && now < time.Duration(r.warnedUntil.Load())
		if warned {
			sleep = eagerTick
		}
		if warned || all && !r.GetEnded() {
			r.checkCgroup()
		}
	}
	return sleep
}

// settleMemory is the last look at a run that has no process left, which may yet turn its success into a failure.
func (s *supervisor) settleMemory(r *run) {
	if r.GetCgroup() != "" {
		r.checkCgroup()
		for _, dir := range r.cgroups() {
			proc.Dissolve(dir)
		}
	} else if s.oom.Risen() {
		s.findVictims()
	}
}

func (r *run) checkCgroup() {
	if !slices.ContainsFunc(r.cgroups(), func(dir string) bool {
		kills, _ := proc.OOMKills(dir)
		return kills > 0
	}) {
		return
	}
	if limit := r.GetLaunch().GetAllowance().GetMemoryBytes(); r.memoryLimit() > 0 {
		r.endForMemory("was killed, having run out of the " + units.Size(limit) + " of memory that it booked")
	} else {
		r.endForMemory(killedByKernel)
	}
}

const killedByKernel = "was killed by the kernel, as its member ran out of memory"

func (s *supervisor) findVictims() {
	peaks := map[proc.Tag]uint64{}
	for _, r := range s.runs {
		if r.peakBytes > 0 && !r.GetEnded() && r.GetCgroup() == "" {
			peaks[r.tag()], r.peakBytes = r.peakBytes, 0
		}
	}
	victims := s.oom.Look(s.unlimited, peaks)
	for _, r := range s.runs {
		if !r.GetEnded() && slices.Contains(victims, r.tag()) {
			r.endForMemory(killedByKernel)
		}
	}
}

// unlimited lists the machine's guests, but for those that have a cgroup to speak for them or that we have killed.
func (s *supervisor) unlimited() map[proc.Tag][]int {
	if s.living.Load() == 0 {
		return nil
	}
	found, _ := s.finder.Find() // Then only runs that have ended can be told of.
	for _, r := range s.runs {
		if r.GetCgroup() != "" || r.GetKilled() {
			delete(found, r.tag())
		}
	}
	return found
}

// endForMemory overrules how a run has exited, but not the reason for which sublet was already stopping it.
func (r *run) endForMemory(why string) {
	// The process that was killed may have been saving.
	if r.catching, r.Caught = false, false; r.stopping() && !r.GetExited() {
		return
	}
	if !r.stopping() {
		r.beginStop(proc.Now())
	}
	r.Succeeded, r.Exited, r.ExitCode, r.Detail, r.killAt = false, false, ExitOverLimit, why, 0
}
