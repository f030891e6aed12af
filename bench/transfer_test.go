//go:build linux

package bench

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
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

// BenchmarkMoveGiB times a move from its start to its verdict, in turn with a copy of as much that is synced. A second of
// each move is the time for which the guest has to stay up.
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
				f.Must(exec.CommandContext(b.Context(), "sh", "-c", `cp --reflink=never "$0" "$0.copy" && sync "$0.copy"`, original).Run())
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
