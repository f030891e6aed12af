//go:build linux

package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// holder fills 1 GiB with noise, and then keeps changing every page of as many MiB of it as its argument says. Twice a
// second it prints how long it has stood still in all, in pauses of over 100 ms, and how many those were.
const holder = `
import os, sys, time
memory = [bytearray(os.urandom(1 << 20)) for _ in range(1024)]
still, pauses, last, told = 0, 0, time.time_ns(), 0
while True:
    for block in memory[:int(sys.argv[1])]:
        block[::4096] = os.urandom(256)
        now = time.time_ns()
        if now - last > 100_000_000:
            still, pauses = still + now - last, pauses + 1
        last = now
    if now - told > 500_000_000:
        told = now
        print("still", still, pauses, flush=True)
    time.sleep(0.005)
`

// timePauses moves a holder back and forth between two members, and reports how long each move held it in all.
func timePauses(b *testing.B, f *harness.Fleet, members [2]string, changingMiB, moves int, target time.Duration) {
	f.Apply(fmt.Sprintf("{kind: program, name: holder, migrate: process, snapshot_every: 0, "+
		"command: [/usr/bin/python3, -c, %q, '%d']}", holder, changingMiB))
	latest := func() (still time.Duration, pauses int) {
		told := func() []string { return strings.Split(f.Run("logs", "holder"), "still ") }
		before := len(told())
		f.Await("it to tell of its pauses", func() bool { return len(told()) > before+1 })
		lines := told()
		_, err := fmt.Sscan(lines[len(lines)-1], &still, &pauses)
		f.Must(err)
		return still, pauses
	}
	var sums []time.Duration
	var pauses int
	for range moves {
		to := members[0]
		if f.AwaitRunning("holder", "").GetMember() == to {
			to = members[1]
		}
		stillBefore, pausesBefore := latest()
		f.Run("move", "holder", to)
		still, pausesAfter := latest()
		sums, pauses = append(sums, still-stillBefore), pauses+pausesAfter-pausesBefore
	}
	report(b, sums, target)
	if b.ReportMetric(float64(pauses)/float64(moves), "pauses/move"); testing.Verbose() {
		b.Log(sums, "\n", f.Run("trace", fmt.Sprint("mv", moves)))
	}
}

// BenchmarkGapLiveProcess moves 1 GiB, of which 16 MiB keep changing, over loopback.
func BenchmarkGapLiveProcess(b *testing.B) {
	harness.NeedCRIU(b)
	f := harness.New(b)
	f.Up(2, harness.Calm...)
	timePauses(b, f, [2]string{"m1", "m2"}, 16, 5, 2*time.Second)
}

// BenchmarkGapLiveProcessOnALink moves 1 GiB, all of which keeps changing, at 1 Gb/s. The target is 1.2 times the time
// that those bytes take on the wire.
func BenchmarkGapLiveProcessOnALink(b *testing.B) {
	harness.NeedCRIU(b)
	const bitsPerSecond, wireTime = 1e9, 8 << 30 * time.Second / 1e9
	d := newDistant(b, bitsPerSecond, time.Millisecond)
	d.Run("uncordon", "m1")
	timePauses(b, d.user, [2]string{"m1", "far"}, 1024, 3, wireTime*12/10)
}
