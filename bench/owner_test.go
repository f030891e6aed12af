//go:build linux

package bench

import (
	"crypto/sha256"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
)

// ownersJob hashes on some threads for a while. It returns the blocks hashed, and the threads' CPU time,
// each by the second.
func ownersJob(threads int, lasts time.Duration) (speed, cpu float64) {
	var blocks, spent atomic.Int64
	var running sync.WaitGroup
	began := time.Now()
	for range threads {
		running.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			before, block, done := threadTime(), make([]byte, 16<<10), int64(0)
			for ; time.Since(began) < lasts; done++ {
				block[0] = sha256.Sum256(block)[0]
			}
			blocks.Add(done)
			spent.Add(threadTime() - before)
		})
	}
	running.Wait()
	took := time.Since(began)
	return float64(blocks.Load()) / took.Seconds(), float64(spent.Load()) / float64(took)
}

func threadTime() int64 {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &ts)
	return ts.Nano()
}

// spinners fills every core of a new fleet with a guest, and returns the guests' process ids.
func spinners(b *testing.B, rootless bool, prefix string) (f *harness.Fleet, up *harness.Process, pids []int) {
	if f = harness.New(b); rootless {
		f.Rootless()
	} else if os.Geteuid() != 0 {
		b.Skip("this one needs root")
	}
	up = f.Up(1, append([]string{"reserve=0", "owner_for=1h"}, harness.Calm...)...)
	f.Apply(fmt.Sprintf("{kind: program, name: hog, replicas: %d, migrate: fresh, command: [%s$GUEST, -spin, -1]}",
		runtime.NumCPU(), prefix))
	f.AwaitSighting("spinning", runtime.NumCPU())
	f.AwaitRunning("hog", "m1")
	for _, guest := range f.Witnessed("spinning") {
		pids = append(pids, guest.PID)
	}
	return f, up, pids
}

// BenchmarkOwnersSpeed takes turns between the owner alone, with the fleet and its guests stopped by a signal,
// and the owner beside them. The job starts afresh in each turn, so the time that the agent takes to notice it counts.
func BenchmarkOwnersSpeed(b *testing.B) {
	const turns, turn, target = 3, 10 * time.Second, 98
	for _, agent := range []string{"root", "rootless"} {
		for _, guest := range [][2]string{{"plain", ""}, {"setsid", "setsid, -f, -w, "}} {
			for _, threads := range slices.Compact([]int{1, runtime.NumCPU()}) {
				b.Run(fmt.Sprintf("%s/%s/threads=%d", agent, guest[0], threads), func(b *testing.B) {
					_, up, pids := spinners(b, agent == "rootless", guest[1])
					signal := func(signal syscall.Signal) {
						for _, pid := range append(pids, up.PID()) {
							_ = syscall.Kill(pid, signal)
						}
					}
					var speeds, times []float64
					for range turns {
						signal(syscall.SIGSTOP)
						speedAlone, timeAlone := ownersJob(threads, turn/4)
						signal(syscall.SIGCONT)
						// What the fleet has put off meanwhile is no part of its usual cost.
						time.Sleep(2 * time.Second)
						speed, cpu := ownersJob(threads, turn)
						speeds, times = append(speeds, 100*speed/speedAlone), append(times, 100*cpu/timeAlone)
					}
					slices.Sort(speeds)
					slices.Sort(times)
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(speeds[turns/2], "speed-%")
					b.ReportMetric(times[turns/2], "cpu-time-%")
					b.ReportMetric(target, "target-%")
				})
			}
		}
	}
}

// BenchmarkReclaim times from starting the command until it has returned and every guest is seen to be stopped.
func BenchmarkReclaim(b *testing.B) {
	f, _, pids := spinners(b, true, "")
	var times []time.Duration
	for range 21 {
		began := time.Now()
		f.Run("reclaim")
		f.Await("the guests to stop", func() bool {
			return !slices.ContainsFunc(pids, func(pid int) bool { return !harness.Stopped(pid) })
		})
		times = append(times, time.Since(began))
		f.Run("lend")
		f.Await("the guests to carry on", func() bool { return !slices.ContainsFunc(pids, harness.Stopped) })
	}
	report(b, times, 100*time.Millisecond)
}

// BenchmarkNoticingTheOwner times from a process appearing on a stand-in card until the guest there is locked.
// The stand-in's calls take no time.
func BenchmarkNoticingTheOwner(b *testing.B) {
	f, m := harness.New(b), gputest.New(b, gputest.Card{})
	f.Env = m.Env()
	f.Up(1, append([]string{"owner_for=1h"}, harness.Calm...)...)
	f.Apply("{kind: program, name: trainer, needs: {gpus: 1}, command: [$GUEST, -gpu-dir, " + m.Root + ", -gpu, 100]}")
	guest, owner := f.AwaitSighting("started", 1).PID, f.Start("sleep", "600").PID()
	var times []time.Duration
	for i := range 21 {
		// The owner comes at every point between two readings.
		time.Sleep(time.Duration(i) * 5 * time.Millisecond)
		began := time.Now()
		m.Put(gputest.Process{PID: owner, MiB: 100, Busy: true})
		for m.State(guest) == gputest.Running && time.Since(began) < time.Minute {
			time.Sleep(time.Millisecond)
		}
		times = append(times, time.Since(began))
		m.Remove(owner)
		f.Await("the guest to resume", func() bool { return m.State(guest) == gputest.Running })
	}
	report(b, times, 500*time.Millisecond)
}
