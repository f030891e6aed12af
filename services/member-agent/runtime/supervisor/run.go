//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// SaveWithin is the most of its grace that a guest may spend at its host's cost, whatever it has asked for.
const SaveWithin = 5 * time.Minute

// freezeWithin is short, since the loop enforces no lease meanwhile.
const freezeWithin = 300 * time.Millisecond

// The exit codes of shells.
const (
	ExitOverLimit                = exitSignalled + 9
	exitUnstarted, exitSignalled = 127, 128
)

// run is one launch and all its descendants.
type run struct {
	*pb.Run
	finder *proc.Finder
	// tell sends its record to the agent.
	tell func()
	// pid is the first process until it has been reaped, and first for good.
	pid, first int
	// confined says that the first process is a sandbox's, which tells how the command ended.
	confined bool
	spool    *spool
	input    *input
	tripwire *os.File
	// network is nil for the machine's own.
	network       *sharedNetwork
	withdrawPorts func()
	// reaped is of the first process, and caughtUp says that whatever that forked at once has been made to die first too.
	reaped, caughtUp bool
	groups           groups
	// spared is how many of its cores it was last kept off.
	spared int
	// unheld asks for its priority to be set again soon.
	unheld                          bool
	leaseUntil, pausedUntil, killAt time.Duration
	// frozen says that all its processes have stood still since its pause began. A throttling promises no such thing.
	frozen bool
	stopper
	// peakBytes is the most that any of its processes held, from when the first is reaped until that has been weighed.
	peakBytes uint64
	// warnedUntil is set from another goroutine, when the kernel says that its cgroup is out of memory.
	warnedUntil atomic.Int64
	// attached are the runs that end with this one, and caller is the agent that an attached run ends with.
	attached []*run
	caller   *link
}

// track makes a record one of the supervisor's runs.
func (s *supervisor) track(record *pb.Run) *run {
	r := &run{Run: record, finder: &s.finder}
	r.tell = func() { s.agent.send(&pb.KeeperUpdate{Runs: []*pb.Run{r.record()}}) }
	s.runs[record.GetLaunch().GetKey()] = r
	return r
}

// processes searches the machine anew.
func (r *run) processes() ([]int, error) {
	found, err := r.finder.Find()
	return r.groups.withGrouped(found[r.tag()]), err
}

func (r *run) tag() proc.Tag { return proc.Tag(r.GetTag()) }

func (r *run) isEnded() bool { return r != nil && r.GetEnded() }

func (r *run) stopping() bool { return r.GetStopAt() != 0 }

func (r *run) neverStarted(why string) {
	r.Unstarted, r.ExitCode, r.Detail = true, exitUnstarted, "could not start: "+why
}

func (r *run) record() *pb.Run {
	record := proto.CloneOf(r.Run)
	record.OutputBytes = max(record.GetOutputBytes(), r.spool.size())
	return record
}

// looker returns a function that lists a run's processes, and searches the machine only once however often it is
// called. A failed search is not taken for an empty one.
func (s *supervisor) looker() func(*run) ([]int, error) {
	find := sync.OnceValues(s.finder.Find)
	return func(r *run) ([]int, error) {
		found, err := find()
		return r.groups.withGrouped(found[r.tag()]), err
	}
}

func (s *supervisor) reap() {
	for {
		var status syscall.WaitStatus
		var usage syscall.Rusage
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, &usage)
		if errors.Is(err, syscall.EINTR) {
			continue
		}
		if pid <= 0 {
			return
		}
		for _, r := range s.runs {
			if r.first == pid {
				r.peakBytes = uint64(usage.Maxrss) * units.KiB
				spent := time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
				r.Consumed = &pb.Consumed{PeakMemoryBytes: r.peakBytes, CpuSeconds: spent.Seconds()}
				// A child starts out with its parent's peak, so one that is no higher says nothing.
				var own syscall.Rusage
				if syscall.Getrusage(syscall.RUSAGE_SELF, &own) == nil && usage.Maxrss <= own.Maxrss {
					r.Consumed.PeakMemoryBytes = 0
				}
			}
			if r.reaped = r.reaped || r.first == pid; r.pid == pid && r.confined {
				r.pid = 0
			} else if r.pid == pid {
				s.exited(r, status)
			}
		}
	}
}

type sandboxNews struct {
	run *run
	*pb.SandboxNews
}

func (s *supervisor) hear(r *run, news *pb.SandboxNews) {
	switch {
	case r.GetEnded():
	case news.GetStarted():
		// Building the sandbox is no more the command's own time than being parked is. For a short subtask it would be
		// a tenth of what its user is charged.
		if r.GetParkedAt() == 0 {
			r.ParkedFor = int64(proc.Now()) - r.GetStartedAt()
		}
		// A stop may have begun before there was a command to signal.
		if r.sweep, r.unheld = true, true; r.GetLaunch().GetPortable() != nil {
			s.up(r, news.GetPid())
		}
	case news.GetFailure() != "" && !r.stopping():
		r.neverStarted(news.GetFailure())
		r.beginStop(proc.Now())
	default:
		s.exited(r, syscall.WaitStatus(news.GetStatus()))
	}
}

// exited ends a run with its first process: whatever that leaves behind is stopped.
func (s *supervisor) exited(r *run, status syscall.WaitStatus) {
	r.pid, r.sweep = 0, true
	s.workdirs.remove(r)
	if r.stopping() {
		return
	}
	r.Succeeded, r.Detail = status.ExitStatus() == 0, fmt.Sprint("exited with code ", status.ExitStatus())
	if r.ExitCode, r.Exited = uint32(status.ExitStatus()), true; status.Signaled() {
		r.ExitCode, r.Detail = exitSignalled+uint32(status.Signal()), "was killed by "+unix.SignalName(status.Signal())
	}
	r.beginStop(proc.Now())
	// A subtask has no proof to be kept from giving, and the news of its end follows at once.
	if !r.GetLaunch().GetPatient() {
		r.tell()
	}
}

// stop ends a run on sublet's behalf, so whatever code it exits with is no failure.
func (r *run) stop(why string) { r.interrupt(why, proc.Now()) }

func (r *run) interrupt(why string, due time.Duration) {
	if r == nil || r.GetEnded() || r.stopping() {
		return
	}
	r.Interrupted, r.Detail = true, why
	r.beginStop(due)
	r.asked = r.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST
}

// beginStop counts the grace from when the stop was due, which after a sleep may be long ago.
func (r *run) beginStop(due time.Duration) {
	r.StopAt, r.killAt = int64(proc.Now()), due+r.GetLaunch().GetStop().GetGrace().AsDuration()
	if r.GetHold().GetKept() || Restoring(r.Run) {
		r.killAt = 0
	} else {
		r.Hold = nil
	}
	r.stopper, r.unheld = stopper{signalled: map[int]bool{}, sweep: true}, true
	if r.GetParking() != nil {
		r.setParking(r.GetParking())
		r.tell()
	}
}

// end carries out the agent's request for a stop.
func (r *run) end(req *pb.StopRun) {
	if r == nil || r.GetEnded() {
		return
	}
	if !r.stopping() {
		r.stop(req.GetWhy())
		r.Interrupted, r.ExitCode = req.GetExitCode() == 0, req.GetExitCode()
	}
	if req.GetKill() {
		r.killAt = 0
	}
}

// tendRun returns how soon the run needs another look.
func (s *supervisor) tendRun(r *run, now time.Duration, holdBack bool, look func(*run) ([]int, error)) time.Duration {
	if r.leaseUntil != 0 && now >= r.leaseUntil {
		r.interrupt("was stopped, as its lease ran out with no leader in reach", r.leaseUntil)
	}
	r.tendAttached(s.agent)
	if r.pausedUntil != 0 && (now >= r.pausedUntil || r.stopping()) {
		r.endPause(look)
	}
	age := now - time.Duration(r.GetStartedAt())
	if r.stopping() && r.pid == 0 && r.reaped && len(r.attached) == 0 && proc.SurelyAlone(r.first, r.tag(), age) {
		s.finish(r)
		return restTick
	}
	if holdBack || r.unheld && s.mayLook && age > watchTick/2 || r.stopping() {
		pids, err := look(r)
		if err != nil {
			s.log.Error("cannot list processes", "error", err)
			return watchTick
		}
		if holdBack || r.unheld {
			r.unheld = !s.holdBack(r, pids, now)
		}
		if r.tendInput(pids, now); !r.stopping() && !r.caughtUp {
			r.catchUp(pids, age)
		}
		if r.GetParking().GetStill() && !InCRIU(r.Run) {
			// Something may have continued it, such as a timer of its own.
			_ = r.signalAll(look, syscall.SIGSTOP) // The look has just succeeded.
		}
		if r.stopping() {
			return s.pressOn(r, pids, now)
		}
	}
	switch {
	case r.unheld || r.leaseUntil != 0:
		return watchTick
	case r.pausedUntil != 0:
		return min(max(r.pausedUntil-now, eagerTick), restTick)
	}
	return restTick
}

// saving covers a dump, part of which runs in the guest's own threads.
func (r *run) saving(now time.Duration) bool {
	if hold := r.GetHold(); hold != nil && !hold.GetKept() {
		return now-time.Duration(hold.GetSince()) < SaveWithin
	}
	return r.stopping() && now-time.Duration(r.GetStopAt()) < SaveWithin
}

// catchUp sees to what a new run forked before its first process had been seen to.
func (r *run) catchUp(pids []int, age time.Duration) {
	r.caughtUp = age >= watchTick
	r.unheld = r.unheld || !r.caughtUp
	for _, pid := range pids {
		if proc.DieFirst(pid); r.GetCgroup() != "" && r.groups.idle == "" && pid != r.first {
			_ = proc.Enter(r.GetCgroup(), pid) // The agent watches what is left outside.
		}
	}
}

// signal needs no tag for the first process: until we reap it, its id cannot be anyone else's.
func (r *run) signal(pid int, signal syscall.Signal) {
	if pid == r.pid {
		_ = syscall.Kill(pid, signal) // It has just ended.
		return
	}
	proc.Signal(pid, r.tag(), signal)
}

func (s *supervisor) finish(r *run) {
	r.spool.close()
	r.input.close()
	if r.tripwire != nil {
		_ = r.tripwire.Close() // Nothing was ever written to it.
	}
	s.networks.leave(r)
	s.workdirs.remove(r)
	s.settleMemory(r)
	r.noteSaved()
	r.setParking(nil)
	r.Ended, r.EndedAt, r.OutputBytes = true, int64(proc.Now()), max(r.GetOutputBytes(), r.spool.size())
	s.living.Add(-1)
	r.tell()
	if err := s.journal.add(r.Run); err != nil {
		s.log.Error("cannot record the end of a run", "error", err)
	}
}

func (s *supervisor) freeze(r *run, until time.Duration) error {
	if r == nil || r.GetEnded() || r.stopping() || r.GetParking() != nil {
		return errors.New("the guest is not running")
	}
	// A process has to run in order to stop, which beside a busy owner an idle one would not in time.
	if err := s.regroup(r, r.groups.idle.Processes(), true); err != nil {
		return err
	}
	r.pausedUntil, r.frozen = until, true
	for deadline := proc.Now() + freezeWithin; proc.Now() < deadline; time.Sleep(time.Millisecond) {
		if pids, err := r.processes(); err != nil {
			break
		} else if r.stillNow(pids) {
			return nil
		}
	}
	r.endPause((*run).processes)
	return errors.New("the guest could not be frozen in time")
}

// stillNow reports whether a run's processes all stand still, and has those that do not stop.
func (r *run) stillNow(pids []int) bool {
	if group := r.groups.current(); group != "" && group.Gather(pids) == nil && group.Freeze() == nil {
		return group.Frozen()
	}
	pids = slices.DeleteFunc(pids, proc.Frozen)
	r.signalEach(pids, syscall.SIGSTOP)
	return len(pids) == 0
}

// endPause reports whether the run was still frozen.
func (r *run) endPause(look func(*run) ([]int, error)) (wasFrozen bool) {
	r.thaw()
	if r.signalAll(look, syscall.SIGCONT) != nil {
		r.pausedUntil = proc.Now() // The next tick tries again.
		return false
	}
	wasFrozen, r.frozen, r.pausedUntil = r.frozen, false, 0
	return wasFrozen
}
