//go:build linux

package processes

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (u user) wantRevert(name, to string, says ...string) {
	u.t.Helper()
	_, stderr, code := u.Try("move", name, to)
	if u.contains(stderr, says...); code != 1 {
		u.t.Fatalf("the move exited with %d", code)
	}
}

func (l lab) wantOriginal(u user, name, member string, pid int) {
	u.t.Helper()
	u.AwaitRunning(name, member)
	if u.awaitProgress(name); pid == 0 || u.pid(l.admin, name, member) != pid {
		u.t.Errorf("it was process %d, and is now %d", pid, u.pid(l.admin, name, member))
	}
}

// failsForGuests is a script for agentWithCRIU.
const failsForGuests = "exit 1"

// agentWithCRIU runs a member whose CRIU is a script, which ends by running the real one. Its trial passes.
func (l lab) agentWithCRIU(name, script string) *harness.Process {
	program, err := exec.LookPath("criu")
	l.admin.Must(err)
	dir := l.admin.Path("criu-" + name)
	// A sandbox shows a CRIU only with the directory beside it.
	l.admin.Must(os.MkdirAll(dir+"/criu.d", 0o755))
	l.admin.Must(exec.CommandContext(l.admin.t.Context(), "sh", "-c",
		`cp -a "$0" "$1/real" && { [ ! -d "$0.d" ] || cp -a "$0.d" "$1/real.d"; }`, program, dir+"/criu.d").Run())
	const passes = `[ "$1" = --version ] || [ -e /run/sublet-guest/work/criu-trial ]`
	l.admin.Write("criu-"+name+"/criu", "#!/bin/sh\n"+passes+" || { "+script+"; }\nexec \"$0.d/real\" \"$@\"\n")
	l.admin.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH")}
	defer func() { l.admin.Env = nil }()
	return l.admin.Agent(name)
}

func TestAFailedRestoreThawsTheOriginal(t *testing.T) {
	l, _ := newLab(t, 1)
	l.alice.run("sum", "--", python, "compute.py")
	pid := l.alice.pid(l.admin, "sum", "m1")
	l.agentWithCRIU("m2", "exit 1")
	l.alice.wantRevert("sum", "m2", "could not be restored")
	l.wantOriginal(l.alice, "sum", "m1", pid)
	l.alice.finishComputing(false)
}

func TestATargetKilledHalfwayLeavesTheOriginal(t *testing.T) {
	l, _ := newLab(t, 1, "lost_after=6s")
	l.admin.run("sum", "--", python, "compute.py")
	pid, restoring := l.admin.pid(l.admin, "sum", "m1"), l.admin.Path("restoring")
	agent := l.agentWithCRIU("m2", "touch "+restoring+"; sleep 600")
	moving := l.admin.Start(harness.Sublet(), "move", "sum", "m2")
	l.admin.Await("the restore to begin", func() bool { _, err := os.Stat(restoring); return err == nil })
	if !harness.Stopped(pid) {
		t.Errorf("process %d was not frozen meanwhile", pid)
	}
	agent.Kill()
	for _, keeper := range l.admin.Keepers("m2") {
		for _, sandbox := range harness.Children(keeper) {
			l.admin.Must(syscall.Kill(sandbox, syscall.SIGKILL))
		}
		l.admin.Must(syscall.Kill(keeper, syscall.SIGKILL))
	}
	if moving.Wait() != 1 {
		t.Fatal(moving.Output())
	}
	l.wantOriginal(l.admin, "sum", "m1", pid)
	l.admin.finishComputing(false)
}

func TestAnObstacleIsNamedAndTheUserChooses(t *testing.T) {
	l, _ := newLab(t, 2)
	const script, obstacle = "(sleep 600 &); echo started; " + stepper, "sleep has outlived the one that started it"
	member := l.alice.run("stays", "--", "sh", "-c", script)
	pid := l.alice.pid(l.admin, "stays", member)
	l.alice.wantRevert("stays", other(member), obstacle)
	l.wantOriginal(l.alice, "stays", member, pid)
	l.alice.contains(l.alice.Run("why", "stays"), obstacle, "fallback restart")

	l.alice.Run("modify", "stays", "--fallback", "restart")
	l.alice.Run("move", "stays", other(member))
	l.alice.contains(l.alice.lastMove().GetOutcome(), "restarts from its directory", obstacle)
	l.alice.AwaitOutput(`(?s)started.*started`, "logs", "stays")
}

func TestALostMemberCostsOnlyTheTimeSinceTheSnapshot(t *testing.T) {
	l, _ := newLab(t, 0, "lost_after=6s")
	agent := l.admin.Agent("m1")
	l.alice.Run("apply", "-f", l.alice.Write("project/sum.yaml",
		"{kind: task, name: sum, ship: ., migrate: process, snapshot_every: 10s, command: ["+python+", compute.py]}"))
	l.alice.AwaitPlacement("sum", "to have a snapshot",
		func(p *pb.PlacementView) bool { return p.GetSnapshot().GetImage() != "" })
	l.admin.Agent("m2")
	agent.Kill()
	l.admin.Must(syscall.Kill(l.alice.pid(l.admin, "sum", "m1"), syscall.SIGKILL))
	l.alice.AwaitRunning("sum", "m2")
	l.alice.finishComputing(true)
}

func TestADumpLeavesTheStoresLastRoomToResults(t *testing.T) {
	l, _ := newLab(t, 1)
	// A dump would fit into this.
	l.admin.SetCap("OBJ_blobs", 60<<20)
	l.alice.Run("run", "--detach", "--name", "sum", "--snapshot-every", "10s", "--", python, "compute.py")
	taken := l.alice.AwaitPlacement("sum", "to have a snapshot",
		func(p *pb.PlacementView) bool { return p.GetSnapshot().GetManifest() != "" })
	if taken.GetSnapshot().GetImage() != "" {
		t.Error("its snapshot has a dump")
	}
	l.alice.finishComputing(false)
}

func TestWhatCannotRestoreSaysSo(t *testing.T) {
	t.Parallel()
	u := user{harness.New(t), t}
	u.Rootless()
	u.Up(1, harness.Calm...)
	_, stderr, code := u.Try("run", "--no-ship", "--migrate", "process", "--", "true")
	if u.contains(stderr, "migrate: process", "is not root", "sublet doctor m1"); code == 0 {
		t.Error("it was accepted")
	}
	stdout, _, _ := u.Try("doctor", "m1")
	u.contains(stdout, "takes no work with migrate: process", "--install")
}

func TestATrialDecidesWhatAMemberTakes(t *testing.T) {
	l, _ := newLab(t, 1)
	awaitDoctor := func(member, words string) (said string) {
		l.admin.Await("doctor to say "+words, func() bool {
			said, _, _ = l.admin.Try("doctor", member)
			return strings.Contains(said, words)
		})
		return said
	}
	awaitDoctor("m1", "it takes work with migrate: process")
	boaster := l.admin.Write("boaster/criu", "#!/bin/sh\necho Version: 9.0\n")
	l.admin.Env = []string{"PATH=" + filepath.Dir(boaster) + ":" + os.Getenv("PATH")}
	l.admin.Agent("m2")
	l.admin.contains(awaitDoctor("m2", "takes no work with migrate: process"), "a trial dump failed", "criu.org")
}
