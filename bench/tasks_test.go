//go:build linux

package bench

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// start times from just before the CLI is started until its command, `date`, reads the same clock on the member.
func start(b *testing.B, edit bool, flags ...string) {
	f := harness.New(b)
	f.Up(1, harness.Calm...)
	f.InProject("../examples/train")
	var starts, wholes []time.Duration
	for i := range 51 {
		if edit {
			f.Write("project/edited", fmt.Sprint(i))
		}
		cmd := f.Command(append(append([]string{"run"}, flags...), "--", "date", "+%s%N")...)
		began := time.Now()
		output, err := cmd.Output()
		wholes = append(wholes, time.Since(began))
		f.Must(err)
		at, err := strconv.ParseInt(string(bytes.TrimSpace(output)), 10, 64)
		f.Must(err)
		starts = append(starts, time.Unix(0, at).Sub(began))
	}
	report(b, starts, 30*time.Millisecond)
	b.ReportMetric(millis(median(wholes)), "whole-run-ms")
	b.ReportMetric(floor(b), "xargs/s")
}

func BenchmarkStart(b *testing.B)            { start(b, false) }
func BenchmarkStartAfterAnEdit(b *testing.B) { start(b, true) }
func BenchmarkStartWithoutShipping(b *testing.B) {
	start(b, false, "--no-ship")
}

// floor is how many processes the machine starts a second just now. On a shared host that varies threefold.
func floor(b *testing.B) float64 {
	const processes = 2000
	began := time.Now()
	if err := exec.CommandContext(b.Context(), "sh", "-c",
		fmt.Sprint("seq ", processes, " | xargs -P2 -n1 true")).Run(); err != nil {
		b.Fatal(err)
	}
	return processes / time.Since(began).Seconds()
}

// BenchmarkArray times an attached run from the start of the CLI to its exit.
func BenchmarkArray(b *testing.B) {
	const subtasks, target = 10_000, 500
	for name, flags := range map[string][]string{"empty": {"--no-ship"}, "shipped": nil} {
		b.Run(name, func(b *testing.B) {
			f := harness.New(b)
			f.Up(1, harness.Calm...)
			f.InProject("../examples/train")
			b.ReportMetric(floor(b), "xargs/s")
			began := time.Now()
			f.Run(append(append([]string{"run", "--name", "array", "--array", fmt.Sprint("1-", subtasks)}, flags...),
				"--", "true")...)
			rate := subtasks / time.Since(began).Seconds()
			if summary := f.AwaitTask("array").GetSummary(); summary.GetSucceed() != subtasks {
				b.Fatal(summary)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(rate, "subtasks/s")
			if b.ReportMetric(target, "target/s"); rate < target {
				b.Log("the target is missed")
			}
		})
	}
}

func memoryMiB(b *testing.B, p *harness.Process, field string) float64 {
	status, err := os.ReadFile(fmt.Sprint("/proc/", p.PID(), "/status"))
	_, row, _ := strings.Cut(string(status), field+":")
	var kib float64
	if _, errScan := fmt.Sscan(row, &kib); err != nil || errScan != nil {
		b.Fatal(err, errScan)
	}
	return kib / 1024
}

// BenchmarkMillion compares the leader's peak memory, once the first 5,000 subtasks have run, with what it had before.
func BenchmarkMillion(b *testing.B) {
	f := harness.New(b)
	services := f.Apart()
	leader := services[f.Status().GetLeader()]
	before, began := memoryMiB(b, leader, "VmRSS"), time.Now()
	f.Run("run", "--name", "million", "--no-ship", "--detach", "--array", "1-1000000", "--", "true")
	report(b, []time.Duration{time.Since(began)}, time.Second)
	f.Await("some to have run", func() bool {
		task, err := f.Client().Progress(b.Context(), "million")
		return err == nil && task.GetSummary().GetSucceed() >= 5000
	})
	b.ReportMetric(memoryMiB(b, leader, "VmHWM")-before, "leader-added-MiB")
	b.ReportMetric(50, "target-MiB")
}
