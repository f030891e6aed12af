//go:build linux

package processes

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func (u user) moveFiveTimes(name, member string) {
	u.t.Helper()
	for range 5 {
		member = other(member)
		u.Run("move", name, member)
		u.awaitProgress(name)
	}
}

func TestAComputationIsMovedFiveTimes(t *testing.T) {
	l, _ := newLab(t, 2)
	l.alice.moveFiveTimes("sum", l.alice.run("sum", "--", python, "compute.py"))
	l.alice.contains(l.alice.Run("trace", "mv5"), "dump", "copy the rest of the process", "restore")
	l.alice.finishComputing("sum", false)
}

func TestXzIsMovedFiveTimes(t *testing.T) {
	l, _ := newLab(t, 2)
	var text strings.Builder
	for random := rand.New(rand.NewPCG(1, 2)); text.Len() < 16<<20; {
		fmt.Fprintln(&text, random.IntN(1<<20))
	}
	large := l.admin.Write("large", text.String())
	// Its output is taken slowly until the test says otherwise, so that on no machine does it end too soon.
	const script = `echo started; xz -0 -T2 --block-size=1MiB -c "$0" | {
		until [ -e finish ]; do dd bs=4k count=1 status=none; echo step . >&2; sleep 0.05; done; cat; } >large.xz`
	l.admin.Run("run", "--detach", "--name", "xz", "--migrate", "process", "--", "sh", "-c", "exec 2>&1; "+script, large)
	l.admin.moveFiveTimes("xz", l.admin.AwaitRunning("xz", "").GetMember())
	l.admin.finish("xz")
	l.admin.Run("get", "xz", l.admin.Path("got"))

	want, err := exec.CommandContext(t.Context(), "xz", "-0", "-T2", "--block-size=1MiB", "-c", large).Output()
	l.admin.Must(err)
	l.admin.Must(os.WriteFile(l.admin.Path("want.xz"), want, 0o600))
	l.admin.sameBytes(l.admin.Path("got/large.xz"), l.admin.Path("want.xz"))
	if starts := strings.Count(l.admin.Run("logs", "xz"), "started"); starts != 1 {
		t.Errorf("it started %d times", starts)
	}
}
