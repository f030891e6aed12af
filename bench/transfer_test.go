//go:build linux

package bench

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/content/remote"
)

func randomGiB(f *harness.Fleet, name string) string {
	file, err := os.Create(f.Write(name, ""))
	f.Must(err)
	_, err = io.CopyN(file, rand.Reader, 1<<30)
	f.Must(err)
	f.Must(file.Close())
	return file.Name()
}

// BenchmarkMoveGiB times a move from its start to its verdict, in turn with a copy of as much that is synced. A second
// of each move is the time for which the guest has to stay up.
func BenchmarkMoveGiB(b *testing.B) {
	for _, direct := range []string{"on", "off"} {
		b.Run("direct="+direct, func(b *testing.B) {
			b.Setenv(remote.DirectEnv, direct)
			f := harness.New(b)
			original := randomGiB(f, "original")
			f.Up(2, harness.Calm...)
			script := "[ -e data ] || cp " + original + " data; echo written; exec sleep 3600"
			f.Apply("{kind: program, name: mover, snapshot_every: 0, command: [sh, -c, '" + script + "']}")
			f.AwaitOutput("written", "logs", "mover")
			var moves, copies []time.Duration
			for i := 1; i <= 3; i++ {
				syscall.Sync()
				began := time.Now()
				f.Must(exec.CommandContext(b.Context(), "sh", "-c", `cp --reflink=never "$0" "$0.copy" && sync "$0.copy"`,
					original).Run())
				copies = append(copies, time.Since(began))
				f.Must(os.Remove(original + ".copy"))
				syscall.Sync()
				f.Run("move", "mover", map[string]string{"m1": "m2", "m2": "m1"}[f.AwaitRunning("mover", "").GetMember()])
				move := f.AwaitVerdict(fmt.Sprint("mv", i))
				moves = append(moves, move.GetEndedAt().AsTime().Sub(move.GetStartedAt().AsTime()))
			}
			report(b, moves, median(copies)*13/10)
			if b.ReportMetric(millis(median(copies)), "cp-ms"); testing.Verbose() {
				b.Log(moves, copies, "\n", f.Run("trace", "mv3"))
			}
		})
	}
}

// totalCPUSeconds adds up the time for which some processes have run.
func totalCPUSeconds(b *testing.B, pids []string) (seconds float64) {
	for _, pid := range pids {
		text, err := os.ReadFile("/proc/" + pid + "/stat")
		if err != nil {
			b.Fatal(err)
		}
		for _, field := range strings.Fields(string(text))[13:15] {
			ticks, _ := strconv.ParseFloat(field, 64) // The kernel writes numbers.
			seconds += ticks / 100
		}
	}
	return seconds
}

// BenchmarkEightAtOnce times 1 GiB of data from the member that has it to eight others, beside as much to one. It also
// gives the agents' CPU time, and how many copies the first member had to send.
func BenchmarkEightAtOnce(b *testing.B) {
	l := newLAN(b, 9)
	sent := func() (bytes float64) {
		_, row, _ := strings.Cut(l.hosts[0].run(l.members[0], "cat", "/proc/net/dev"), "lan:")
		bytes, err := strconv.ParseFloat(strings.Fields(row)[8], 64)
		l.alice.Must(err)
		return bytes
	}
	whole := func(member int) int {
		found, _ := filepath.Glob(l.members[member].Home + "/members/*/layers/*/whole") // The pattern is sound.
		return len(found)
	}
	to := func(count int) time.Duration {
		name := fmt.Sprint("to-", count)
		data := filepath.Dir(randomGiB(l.alice, name+"/data"))
		l.hold("--data", data)
		had := make([]int, count+1)
		for member := range had {
			had[member] = whole(member)
		}
		began, cpuBefore, sentBefore := time.Now(), totalCPUSeconds(b, l.agents), sent()
		for member := 1; member <= count; member++ {
			l.run(member, "--data", data, "--detach", "--name", fmt.Sprint(name, "-", member), "--", "sleep", "3600")
		}
		for member := 1; member <= count; member++ {
			l.alice.Await("the data to be whole", func() bool { return whole(member) > had[member] })
		}
		took := time.Since(began)
		b.ReportMetric(totalCPUSeconds(b, l.agents)-cpuBefore, name+"-cpu-s")
		b.ReportMetric((sent()-sentBefore)/(1<<30), name+"-copies")
		return took
	}
	one := to(1)
	beside(b, "eight", to(8), one, 2)
}
