//go:build linux

package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// holder fills 1 GiB with noise, and then changes a page of it and notes the time of day every 5 ms.
const holder = `
import os, sys, time
memory = [bytearray(os.urandom(1 << 20)) for _ in range(1024)]
with open(sys.argv[1], "a", buffering=1) as ticks:
    for i in range(1 << 40):
        memory[i % 16][i % (1 << 20)] ^= 1
        ticks.write(f"{time.time_ns()}\n")
        time.sleep(0.005)
`

// BenchmarkGapLiveProcess takes as the gap the longest time in a move that the process stood still. It also stands still for the
// image that is sent ahead, and the sum is given too.
func BenchmarkGapLiveProcess(b *testing.B) {
	harness.NeedCRIU(b)
	f := harness.New(b)
	f.Up(2, harness.Calm...)
	f.Apply(fmt.Sprintf("{kind: program, name: holder, migrate: process, snapshot_every: 0, command: [python3, -c, %q, ticks]}", holder))
	ticks := func() (times []time.Time) {
		text, _ := os.ReadFile(f.Work(f.AwaitRunning("holder", "")) + "/ticks") // It is still filling its memory.
		for line := range strings.Lines(string(text[:strings.LastIndexByte(string(text), '\n')+1])) {
			nanos, err := strconv.ParseInt(strings.TrimSpace(line), 10, 64)
			f.Must(err)
			times = append(times, time.Unix(0, nanos))
		}
		return times
	}
	var gaps, sums []time.Duration
	for range 5 {
		f.Await("it to tick", func() bool { return len(ticks()) > 0 })
		before := len(ticks())
		f.Run("move", "holder", map[string]string{"m1": "m2", "m2": "m1"}[f.AwaitRunning("holder", "").GetMember()])
		var pauses []time.Duration
		for times := ticks()[before-1:]; len(times) > 1; times = times[1:] {
			pauses = append(pauses, times[1].Sub(times[0]))
		}
		slices.Sort(pauses)
		slices.Reverse(pauses)
		gaps, sums = append(gaps, pauses[0]), append(sums, pauses[0]+pauses[1])
	}
	report(b, gaps, 5*time.Second)
	if b.ReportMetric(millis(median(sums)), "both-pauses-ms"); testing.Verbose() {
		b.Log(gaps, "\n", f.Run("trace", "mv5"))
	}
}
