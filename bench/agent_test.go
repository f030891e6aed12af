//go:build linux

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/e2e/harness"
)

// ranFor sums the time of some processes' threads. The clock ticks in their stat files are too coarse for an idle one.
func ranFor(pids []int) (total time.Duration) {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprint("/proc/", pid, "/task/*/schedstat")) // The pattern is sound.
		for _, thread := range threads {
			var ran time.Duration
			text, _ := os.ReadFile(thread) // It may have ended.
			_, _ = fmt.Sscan(string(text), &ran)
			total += ran
		}
	}
	return total
}

// BenchmarkIdleAgent watches an agent and its supervisor for 30 s, from 15 s after their last guest. They run a copy of
// the binary, so that they share its pages with each other and with no other service.
func BenchmarkIdleAgent(b *testing.B) {
	const settleFor, idleFor = 15 * time.Second, 30 * time.Second
	f := harness.New(b)
	f.Up(0, harness.Calm...)
	binary, err := os.ReadFile(harness.Sublet())
	f.Must(err)
	f.Must(os.Chmod(f.Dir, 0o755))
	agent := f.Start(f.Write("sublet", string(binary)), "serve", "agent", "--name", "m1")
	f.Await("the agent", func() bool { return strings.Contains("\n"+agent.Output(), "\nready") })
	f.Run("run", "--no-ship", "--", "true")
	time.Sleep(settleFor)
	pids := append(f.Keepers("m1"), agent.PID())
	before := ranFor(pids)
	time.Sleep(idleFor)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*float64(ranFor(pids)-before)/float64(idleFor), "%-of-a-core")
	var proportional, resident float64
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		f.Must(err)
		memory, err := process.ProcSMapsRollup()
		f.Must(err)
		proportional, resident = proportional+float64(memory.Pss)/(1<<20), resident+float64(memory.Rss)/(1<<20)
	}
	b.ReportMetric(proportional, "proportional-MiB")
	b.ReportMetric(resident, "resident-MiB")
}

// BenchmarkNoOps runs `true` eight at a time, and compares each of three runs with `xargs -P2` just before it.
// It also gives the CPU time that each service spends on one.
func BenchmarkNoOps(b *testing.B) {
	const subtasks, runs = 3000, 3
	f := harness.New(b)
	services := map[string]*harness.Process{}
	for _, name := range []string{"bus", "leader", "metrics"} {
		services[name] = f.Serve("serve", name)
	}
	f.Run(append([]string{"settings", "set"}, harness.Calm...)...)
	services["agent"] = f.Agent("m1")
	var rates, ratios []float64
	for range runs {
		xargs, began := floor(b), time.Now()
		f.Run("run", "--no-ship", "--array", fmt.Sprintf("1-%d%%8", subtasks), "--", "true")
		rate := subtasks / time.Since(began).Seconds()
		rates, ratios = append(rates, rate), append(ratios, rate/xargs)
	}
	perSecond(b, rates, noTarget)
	b.ReportMetric(slices.Sorted(slices.Values(ratios))[runs/2], "x-xargs")
	b.ReportMetric(1e6*cpuSeconds(b, f.Keepers("m1")[0])/(runs*subtasks), "supervisor-µs")
	for name, process := range services {
		b.ReportMetric(1e6*cpuSeconds(b, process.PID())/(runs*subtasks), name+"-µs")
	}
}
