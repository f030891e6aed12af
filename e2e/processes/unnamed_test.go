//go:build linux

package processes

import (
	"fmt"
	"io"
	"net"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// These are for work that names no mode.

const (
	// saver carries on from its file, which it writes only on its stop signal.
	saver = `echo started $(cat saved 2>/dev/null); trap 'echo again > saved; exit 143' TERM; ` + stepper
	// stepper saves nothing.
	stepper = `until [ -e finish ]; do echo step .; sleep 0.05; done`
)

// start is run with no mode. It returns once the leader knows that the guest can be dumped.
func (u user) start(name string, args ...string) string {
	u.t.Helper()
	u.Run(append([]string{"run", "--detach", "--name", name}, args...)...)
	u.awaitProgress(name)
	u.AwaitOutput("it moves live", "why", name)
	return u.AwaitRunning(name, "").GetMember()
}

func (u user) move(name, to string, how pb.How) *pb.Move {
	u.t.Helper()
	u.Run("move", name, to)
	move := u.lastMove()
	if move.GetHow() != how {
		u.t.Fatalf("want %v, got %v", how, move)
	}
	u.awaitProgress(name)
	return move
}

func (u user) wantStarts(name string, want ...string) {
	u.t.Helper()
	starts := regexp.MustCompile(`(?m)^started.*`).FindAllString(u.Run("logs", name), -1)
	if fmt.Sprint(starts) != fmt.Sprint(want) {
		u.t.Errorf("want the starts %q, got %q", want, starts)
	}
}

// echoServer returns its port on loopback.
func echoServer(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() { _, _ = io.Copy(conn, conn); _ = conn.Close() }()
		}
	}()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

func TestWhatAJobHoldsTravelsWithIt(t *testing.T) {
	l, _ := newLab(t, 0)
	port := echoServer(t)
	for _, name := range []string{"m1", "m2"} {
		l.admin.Serve("serve", "agent", "--name", name, "--share-port", port)
	}
	member := l.alice.start("holder", "--", python, "holder.py", port)
	for range 3 {
		member = other(member)
		l.alice.move("holder", member, pb.How_HOW_PROCESS)
	}
	l.alice.finish("holder")
	l.alice.wantStarts("holder", "started")

	logs := l.alice.Run("logs", "holder")
	steps := regexp.MustCompile(`ended (\d+) \w+ b'last words'\n$`).FindStringSubmatch(logs)
	if steps == nil || strings.Count(logs, "reconnects") != 3 {
		t.Fatalf("want three resets and a good end, got:\n%s", logs)
	}
	undisturbed := exec.CommandContext(t.Context(), python, l.alice.Path("project/holder.py"), port, steps[1])
	undisturbed.Dir, undisturbed.Env = t.TempDir(), []string{"HOME=" + t.TempDir(), "TMPDIR=" + t.TempDir()}
	if want, err := undisturbed.CombinedOutput(); string(want) != strings.ReplaceAll(logs, "reconnects\n", "") {
		t.Errorf("it printed\n%s\nand an undisturbed run (%v)\n%s", logs, err, want)
	}

	// The same without CRIU at the target.
	l.admin.WithoutCRIU()
	l.admin.Serve("serve", "agent", "--name", "m3", "--share-port", port)
	// Placement only prefers the others, which the load of the moment can outweigh.
	l.admin.Run("cordon", "m3")
	l.alice.start("again", "--", python, "holder.py", port)
	l.admin.Run("uncordon", "m3")
	l.alice.contains(l.alice.Run("why", "again"), "elsewhere it gets its stop signal", "m3 cannot restore its process")
	l.alice.Run("move", "again", "m3")
	l.alice.contains(l.alice.lastMove().GetOutcome(), "did not save", "and lost")
	l.alice.awaitProgress("again")
	l.alice.wantStarts("again", "started", "started")
	l.alice.contains(l.alice.Run("why", "again"), "it gets its stop signal, since m3 cannot dump it")
}

func TestAFailedRestoreEndsWithTheStopSignalAtTheSource(t *testing.T) {
	l, _ := newLab(t, 1, "owner_for=1s")
	l.alice.start("asked", "--", "sh", "-c", saver)
	l.alice.start("ousted", "--", "sh", "-c", saver)
	l.agentWithCRIU("m2", failsForGuests)
	l.alice.contains(l.alice.move("asked", "m2", pb.How_HOW_STATE).GetOutcome(), "could not be restored")
	l.admin.Run("reclaim", "m1")
	l.alice.AwaitRunning("ousted", "m2")
	l.alice.awaitProgress("ousted")
	for _, name := range []string{"asked", "ousted"} {
		l.alice.wantStarts(name, "started", "started again")
	}
	// Nor can it be dumped there.
	l.admin.Run("lend", "m1")
	l.alice.contains(l.alice.move("asked", "m1", pb.How_HOW_STATE).GetOutcome(), "could not be dumped")
}

func TestFilesThatItHasClosedInHomeAreThereAfterAMove(t *testing.T) {
	l, _ := newLab(t, 2)
	// After this read, most file systems would note no other for a day.
	l.alice.Run("run", "--on", "m1", "--", "sh", "-c", "echo cached > ~/cache; sleep 0.1; cat ~/cache")
	l.admin.Run("cordon", "m2")
	l.alice.start("user", "--", "sh", "-c", `cat ~/cache; mkdir ~/new; echo made > ~/new/file; `+stepper+
		`; echo found $(cat ~/cache ~/new/file)`)
	l.admin.Run("uncordon", "m2")
	l.alice.move("user", "m2", pb.How_HOW_PROCESS)
	l.alice.finish("user")
	l.alice.contains(l.alice.Run("logs", "user"), "found cached made")
}

func TestAnotherGuestsFileInHomeIsNotReplaced(t *testing.T) {
	l, _ := newLab(t, 2)
	member := l.alice.start("opener", "--", "sh", "-c", `echo mine >> ~/file; exec 3<~/file; `+saver)
	l.alice.Run("run", "--on", other(member), "--", "sh", "-c", "echo theirs > ~/file")
	l.alice.contains(l.alice.move("opener", other(member), pb.How_HOW_STATE).GetOutcome(), "another file of that name")
	l.alice.contains(l.alice.Run("exec", "opener", "--", "sh", "-c", "cat ~/file"), "theirs\nmine\n")
}

func TestItRestsAsADumpAndLeavesParked(t *testing.T) {
	l, _ := newLab(t, 2, "owner_for=1s")
	member := l.alice.start("sum", "--", python, "compute.py")
	l.alice.Run("pause", "sum")
	l.alice.AwaitOutput("rests as a dump", "why", "sum")
	l.alice.Await("its process to be gone", func() bool { return l.alice.pid(l.admin, "sum", member) == 0 })
	l.admin.Run("cordon", member)
	l.alice.Run("resume", "sum")
	l.alice.AwaitRunning("sum", other(member))
	l.admin.Run("uncordon", member)
	l.admin.Run("reclaim", other(member))
	l.alice.AwaitRunning("sum", member)
	l.alice.finishComputing(false)
}

func TestAModeThatIsNamedLaterHoldsFromThenOn(t *testing.T) {
	l, _ := newLab(t, 2)
	member := l.alice.start("loop", "--", "sh", "-c", `echo started $(cat log); exec 3>log; echo kept >&3; `+stepper)
	l.alice.move("loop", other(member), pb.How_HOW_PROCESS)
	l.alice.Run("modify", "loop", "--migrate", "state")
	l.alice.move("loop", member, pb.How_HOW_STATE)
	l.alice.wantStarts("loop", "started", "started kept")
}

func TestWhatSavesNothingStartsFromItsCodeAfterALiveMove(t *testing.T) {
	l, _ := newLab(t, 2)
	member := l.alice.start("loop", "--", "sh", "-c", `echo started $(cat log); exec 3>>log; echo row >&3; `+stepper)
	l.alice.move("loop", other(member), pb.How_HOW_PROCESS)
	l.admin.WithoutCRIU()
	l.admin.Agent("m3")
	l.alice.move("loop", "m3", pb.How_HOW_FRESH)
	l.alice.wantStarts("loop", "started", "started")
}

func TestAProgramMovesLiveWithItsPortAndRestartsForAChange(t *testing.T) {
	l, _ := newLab(t, 2)
	apply := func(memory string) {
		l.alice.Run("apply", "-f", l.alice.Write("web.yaml", fmt.Sprintf(`{kind: program, name: web, ready: {port: 0},
			needs: {ports: 1, memory: %s}, command: [sh, -c, %q]}`,
			memory, "echo started; "+python+" -m http.server $SUBLET_PORT >&2 & "+stepper)))
	}
	apply("200MiB")
	member := l.alice.AwaitRunning("web", "").GetMember()
	l.alice.move("web", other(member), pb.How_HOW_PROCESS)
	l.alice.wantStarts("web", "started")
	apply("300MiB")
	l.alice.AwaitOutput(`(?s)started.*started`, "logs", "web")
}
