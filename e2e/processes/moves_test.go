//go:build linux

package processes

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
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
	trace := l.alice.Run("trace", "mv5")
	l.alice.contains(trace, "pre-dump", "copy the rest of the process", "restore")
	if strings.Contains(trace, "dump ahead") {
		t.Errorf("it stood still twice:\n%s", trace)
	}
	l.alice.finishComputing(false)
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
	l.admin.sameBytes(l.admin.Path("got/0/large.xz"), l.admin.Path("want.xz"))
	if starts := strings.Count(l.admin.Run("logs", "xz"), "started"); starts != 1 {
		t.Errorf("it started %d times", starts)
	}
}

func TestAPausedProcessResumesElsewhereAndOutlastsItsMember(t *testing.T) {
	l, up := newLab(t, 2)
	member := l.alice.run("sum", "--", python, "compute.py")
	l.alice.Run("pause", "sum")
	l.alice.Await("its process to be gone", func() bool { return l.alice.pid(l.admin, "sum", member) == 0 })
	l.admin.Run("cordon", member)
	l.alice.Run("resume", "sum")
	l.alice.AwaitRunning("sum", other(member))
	l.alice.awaitProgress("sum")

	up.End(syscall.SIGINT)
	l.admin.Serve("up")
	l.alice.finishComputing(false)
}

func TestAParkedProcessLeavesWithoutWaking(t *testing.T) {
	l, _ := newLab(t, 2, "owner_for=1s")
	member := l.alice.run("sum", "--", python, "compute.py")
	l.admin.Run("reclaim", member)
	l.alice.AwaitRunning("sum", other(member))
	l.alice.finishComputing(false)
}

func TestARestoredProcessIsAsConfinedAsBefore(t *testing.T) {
	l, _ := newLab(t, 2)
	secret, socket := l.admin.Write("owners", "private"), fmt.Sprint("@sublet-test-", os.Getpid())
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	l.admin.Must(err)
	defer func() { _ = listener.Close() }()
	member := l.alice.run("probe", "--", python, "probe.py", secret, socket[1:])
	l.alice.Run("move", "probe", other(member))
	l.alice.awaitProgress("probe")

	const confined = "root=False capabilities=0 no_new_privs=1 seccomp=2 file=refused socket=refused " +
		"first=refused rename=done"
	for line := range strings.Lines(l.alice.Run("logs", "probe")) {
		if line != "step "+confined+"\n" {
			t.Fatalf("it found %s", line)
		}
	}
	images, _ := filepath.Glob(filepath.Join(l.admin.Home, "members", other(member), "directories",
		"*.probe.*", "process"))
	if info, err := os.Stat(strings.Join(images, "")); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("its images lie in %v: %v", info, err)
	}
}

func TestAProcessWithSignalsWaitingIsDumpedAndLosesNone(t *testing.T) {
	l, _ := newLab(t, 2)
	member := l.alice.run("loop", "--", "sh", "-c",
		`echo started; trap "echo signalled" USR1; while :; do echo step .; sleep 0.05; done`)
	pid := l.alice.pid(l.admin, "loop", member)
	l.admin.Must(syscall.Kill(pid, syscall.SIGSTOP))
	l.admin.Await("it to stop", func() bool { return proc.Frozen(pid) })
	l.admin.Must(syscall.Kill(pid, syscall.SIGUSR1))

	l.alice.Run("pause", "loop")
	l.alice.Await("its process to be gone", func() bool { return !proc.Living(pid) })
	l.alice.Run("resume", "loop")
	l.alice.awaitProgress("loop")
	if logs := l.alice.Run("logs", "loop"); strings.Count(logs, "started") != 1 || strings.Count(logs, "signalled") != 1 {
		t.Errorf("want one start and one signal, got:\n%s", logs)
	}
}
