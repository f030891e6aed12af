//go:build linux

package supervisor

import (
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// pipelineWithin is how long the rest of a pipeline has to take in a saver's last output.
	pipelineWithin = time.Second
	maxOpenFiles   = 256
)

// stopper is how far a run's stop has got. It goes in rounds: those that catch the signal get it and are waited for,
// while their helpers run on. When none is left that would catch it, all the rest get it.
type stopper struct {
	// asked says that sublet is stopping a guest, which may have something to save.
	asked bool
	// sweep asks for another round, among the processes that have not had the signal.
	sweep     bool
	signalled map[int]bool
	round     proc.Savers
	// catching says that the first round found savers, and no reason to doubt them.
	catching bool
	// pausedAt is when all were paused for the first round, on the clock that stamps files.
	pausedAt      int64
	pipelineUntil time.Duration
}

// pressOn carries a stop forward, and returns how soon it needs another look.
func (s *supervisor) pressOn(r *run, pids []int, now time.Duration) time.Duration {
	pids = slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return !proc.Living(pid) })
	if r.pid != 0 {
		pids = append([]int{r.pid}, slices.DeleteFunc(pids, func(pid int) bool { return pid == r.pid })...)
	}
	if r.asked && r.GetSignalledUnix() == 0 && r.pause(pids) {
		return time.Millisecond
	}
	if len(pids) == 0 && r.killAttached(now) {
		return eagerTick
	}
	if len(pids) == 0 {
		// One search can miss a process that forks and exits while it is under way.
		if again, err := r.processes(); err == nil && !slices.ContainsFunc(again, proc.Living) {
			s.finish(r)
			return restTick
		}
	}
	switch {
	case now >= r.killAt:
		r.Killed, r.catching = r.GetKilled() || len(pids) > 0, r.catching && len(pids) == 0
		r.terminate(pids, syscall.SIGKILL)
		r.groups.idle.Kill()
		r.groups.saving.Kill()
	case !r.awaitSavers(pids, now) && r.sweep:
		r.nextRound(pids)
	}
	young := now-time.Duration(r.GetStopAt()) < restTick
	// A launcher would soon signal the other ranks' helpers, once one rank has ended.
	if young && (r.pid == 0 || r.unheld || len(r.round.Callers) > 0) || len(r.round.Launchers) > 0 {
		return eagerTick
	}
	return watchTick
}

// pause holds a guest still, so that no process or open file escapes the first round. It reports whether to wait:
// only once the clock has ticked does a file's stamp tell whether it was written before the signal or after.
func (r *run) pause(pids []int) (wait bool) {
	if r.pausedAt == 0 && r.killAt != 0 {
		r.pausedAt = time.Now().UnixNano()
		r.signalEach(pids, syscall.SIGSTOP)
	}
	now := proc.FileClock()
	if early := time.Duration(r.pausedAt - now); r.GetLaunch().GetRewinds() && early >= 0 && early < watchTick {
		return true
	}
	if r.SignalledUnix = now; r.GetLaunch().GetRewinds() {
		r.OpenAtSignal = addOpenFiles(nil, pids)
	}
	return false
}

// awaitSavers reports whether the last round is still going on.
func (r *run) awaitSavers(pids []int, now time.Duration) bool {
	before := len(r.round.Savers)
	r.round.Savers = slices.DeleteFunc(r.round.Savers, func(pid int) bool { return !slices.Contains(pids, pid) })
	if left := len(r.round.Savers); left < before {
		r.signalEach(r.round.Launchers, syscall.SIGSTOP)
		if r.round.Callers, r.round.Launchers = append(r.round.Callers, r.round.Launchers...), nil; left == 0 {
			r.noteSaved()
			r.sweep, r.pipelineUntil = true, now+pipelineWithin
		}
	}
	return len(r.round.Savers) > 0 || now < r.pipelineUntil && slices.ContainsFunc(pids, func(pid int) bool {
		return !r.signalled[pid] && !slices.Contains(r.round.Callers, pid) && proc.ReadsPipe(pid)
	})
}

// noteSaved is called once no saver is left.
func (r *run) noteSaved() { r.Caught = r.GetCaught() || r.catching }

func (r *run) nextRound(pids []int) {
	stop, first := r.GetLaunch().GetStop(), len(r.signalled) == 0
	signal := unix.SignalNum("SIG" + stop.GetSignal())
	pids = slices.DeleteFunc(pids, func(pid int) bool { return r.signalled[pid] })
	if r.sweep, r.round = false, (proc.Savers{}); r.asked {
		// A sandbox's first process catches every signal, and is no part of the guest.
		own := slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return r.confined && pid == r.first })
		r.round = proc.FindSavers(own, signal)
		if first {
			r.catching = len(r.round.Savers) > 0 && !r.round.Doubtful
		}
	}
	if len(r.round.Savers) == 0 || stop.GetTo() == definition.StopAll {
		r.round = proc.Savers{}
		r.terminate(pids, signal)
	} else {
		r.signalEach(r.round.Callers, syscall.SIGSTOP)
		r.terminate(slices.Concat(r.round.Savers, r.round.Foreground), signal)
	}
	r.signalEach(slices.DeleteFunc(pids, func(pid int) bool { return slices.Contains(r.round.Callers, pid) }),
		syscall.SIGCONT)
}

// terminate signals processes, having noted the files that those which do not catch it will leave unfinished.
func (r *run) terminate(pids []int, signal syscall.Signal) {
	if r.asked && r.GetHold() == nil {
		doomed := slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return proc.Survives(pid, signal) })
		r.signalEach(doomed, syscall.SIGSTOP)
		r.OpenFiles = addOpenFiles(r.GetOpenFiles(), doomed)
	}
	for _, pid := range pids {
		r.signalled[pid] = true
	}
	r.signalEach(pids, signal)
}

func addOpenFiles(list []*pb.OpenFile, pids []int) []*pb.OpenFile {
	files, _ := proc.Writing(pids) // What cannot be seen is left as it is.
	for _, known := range list {
		delete(files, content.FileID{Device: known.GetDevice(), Inode: known.GetInode()})
	}
	for id, mode := range files {
		list = append(list, &pb.OpenFile{Device: id.Device, Inode: id.Inode, Mode: mode})
	}
	return list[:min(len(list), maxOpenFiles)]
}

func (r *run) signalEach(pids []int, signal syscall.Signal) {
	for _, pid := range pids {
		r.signal(pid, signal)
	}
}
