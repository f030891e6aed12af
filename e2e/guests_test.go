//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const counter = "{kind: program, name: counter, command: [$GUEST, -gate, $DIR/gate-stop]}"

func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

// awaitPIDs waits for a guest to have written this many process ids to a file.
func awaitPIDs(f *harness.Fleet, count int) (pids []int) {
	f.Await("the guest's processes", func() bool { return strings.Count(read(f.Path("pids")), "\n") >= count })
	for field := range strings.FieldsSeq(read(f.Path("pids"))) {
		pid, err := strconv.Atoi(field)
		f.Must(err)
		pids = append(pids, pid)
	}
	return pids
}

func TestGuestOutlivesItsAgentAndIsAdopted(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	f.Apply(counter)
	f.AwaitRunning("counter", "m1")
	guest := f.AwaitSighting("started", 1)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		agent.End(signal)
		// As a power cut may leave it.
		f.Must(os.WriteFile(f.Home+"/members/m1/member.json", make([]byte, 64), 0o600))
		agent = f.Agent("m1")
		if p := f.AwaitRunning("counter", "m1"); p.GetAttempt() != 1 || !harness.Alive(guest.PID) {
			t.Fatalf("the guest did not outlive %v: %v", signal, p)
		}
	}
	contains(t, agent.Output(), "setting aside a damaged record")
	f.Run("delete", "counter")
	if harness.Alive(guest.PID) || len(f.Witnessed("saved")) != 1 {
		t.Errorf("the adopted guest was not stopped cleanly: %+v", f.Witnessed())
	}
	f.Await("its directory to go", func() bool {
		left, _ := filepath.Glob(f.Home + "/members/m1/directories/*")
		return len(left) == 0
	})
}

func TestExitWhileTheAgentIsDownIsNotLost(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	gate := f.Write("gate-exit", "")
	f.Apply(`{kind: program, name: brief, command: [sh, -c, "echo $$ >> $DIR/pids; while test -e $DIR/gate-exit; do sleep 0.05; done; echo last words; exit 7"]}`)
	f.AwaitRunning("brief", "m1")
	pid := awaitPIDs(f, 1)[0]
	agent.Kill()
	f.Must(os.Remove(gate))
	f.Await("the guest and its keeper to end", func() bool { return !harness.Alive(pid) && len(f.Keepers("m1")) == 0 })
	f.Write("gate-exit", "")
	f.Agent("m1")
	p := f.AwaitPlacement("brief", "to be restarted", func(p *pb.PlacementView) bool { return p.GetAttempt() == 2 })
	contains(t, p.GetLastExit()+f.Run("logs", "brief"), "exited with code 7", "last words")
}

func TestStopEndsEveryDescendantAndNothingElse(t *testing.T) {
	f := calmFleet(t, 1)
	bystander := f.Start("sleep", "600")
	f.Write("launcher.sh", `#!/bin/sh
cd `+f.Dir+`
# Detached, orphaned, with an empty environment, and deaf to the stop signal.
(env -i setsid /bin/sh -c 'trap "" TERM; echo $$ >> pids; exec /bin/sleep 600' &)
sleep 600 & echo $! >> pids
echo $$ >> pids
wait
`)
	f.Apply("{kind: program, name: launcher, command: [$DIR/launcher.sh], stop: {grace: 1s}}")
	pids := awaitPIDs(f, 3)
	f.Run("delete", "launcher")
	if alive := slices.DeleteFunc(pids, func(pid int) bool { return !harness.Alive(pid) }); len(alive) > 0 ||
		bystander.Exited() {
		t.Errorf("still alive: %v; the bystander ended: %v", alive, bystander.Exited())
	}
}

func TestGuestIsIdleExceptWhileItSaves(t *testing.T) {
	if _, err := os.Stat("/proc/self/autogroup"); err != nil {
		t.Skip("this kernel has no autogroup")
	}
	for _, rootless := range []bool{false, true} {
		t.Run(fmt.Sprint("rootless=", rootless), func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			if rootless {
				f.Rootless()
			}
			f.Up(2, harness.Calm...)
			// A session of its own would give it half of the owner's core.
			f.Apply("{kind: program, name: counter, pin: m1, command: [setsid, --wait, $GUEST, -gate, $DIR/gate-stop]}")
			pid := f.AwaitSighting("started", 1).PID
			has := func(policy uint32, nice string) bool {
				attr, err := unix.SchedGetAttr(pid, 0)
				return err == nil && attr.Policy == policy &&
					strings.HasSuffix(read(fmt.Sprintf("/proc/%d/autogroup", pid)), " nice "+nice+"\n")
			}
			f.Await("idle priority", func() bool { return has(unix.SCHED_IDLE, "19") })
			members, err := f.Client().Members(t.Context(), client.MemberOptions{})
			f.Must(err)
			contains(t, read(fmt.Sprintf("/proc/%d/status", pid)), "Cpus_allowed_list:\t"+members[0].GetFacts().GetCpus()+"\n")
			contains(t, read(fmt.Sprintf("/proc/%d/oom_score_adj", pid)), "1000")

			gate := f.Write("gate-stop", "")
			f.Run("pin", "counter", "m2")
			f.Await("normal priority", func() bool {
				// Only root may leave SCHED_IDLE, but alone in its session the guest has the session's whole weight.
				return has(unix.SCHED_NORMAL, "0") || (rootless || os.Geteuid() != 0) && has(unix.SCHED_IDLE, "0")
			})
			f.Must(os.Remove(gate))
			f.AwaitRunning("counter", "m2")
		})
	}
}

func TestExclusiveGuestDiesWithItsKeeper(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	f.Apply(`{kind: program, name: only, exclusive: true, command: [sh, -c, "sleep 600 & echo $! >> $DIR/pids; echo $$ >> $DIR/pids; wait"]}`)
	f.AwaitRunning("only", "m1")
	pids := awaitPIDs(f, 2)
	agent.Kill()
	f.Must(syscall.Kill(f.Keepers("m1")[0], syscall.SIGKILL))
	f.Await("the guest and its child to die", func() bool { return !slices.ContainsFunc(pids, harness.Alive) })
}

func TestNewKeeperStopsItsPredecessorsGuests(t *testing.T) {
	f := calmFleet(t, 1)
	f.Apply(`{kind: program, name: quiet, command: [sh, -c, "echo $$ >> $DIR/pids; exec sleep 600"]}`)
	f.AwaitRunning("quiet", "m1")
	f.Must(syscall.Kill(f.Keepers("m1")[0], syscall.SIGKILL))
	if pids := awaitPIDs(f, 2); harness.Alive(pids[0]) {
		t.Error("two copies run")
	}
	contains(t, f.AwaitRunning("quiet", "m1").GetLastExit(), "its supervisor died")
}

func TestCtrlCSavesAndTheNextUpResumes(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(2, harness.Calm...)
	f.Apply(counter)
	before := f.AwaitRunning("counter", "")
	if code := up.End(syscall.SIGINT); code != 0 {
		t.Errorf("up exited with %d", code)
	}
	saved := f.Witnessed("saved")
	if len(saved) != 1 || harness.Alive(saved[0].PID) {
		t.Fatalf("the guest had not saved and gone: %+v", f.Witnessed())
	}
	f.Await("the keepers to leave", func() bool { return len(f.Keepers("")) == 0 })
	contains(t, f.Serve("up").Output(), "ready: 2 members")
	if resumed := f.AwaitSighting("started", 2); resumed.Count != saved[0].Count || resumed.Member != before.GetMember() {
		t.Errorf("saved %+v, resumed %+v", saved[0], resumed)
	}
	contains(t, f.Run("logs", "counter"), "saved counter")
}

func TestLostDirectoryIsReportedAndRestored(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(1, harness.Calm...)
	f.Apply("{kind: program, name: counter, command: [$GUEST, -save-every, 5], snapshot_every: 1s}")
	p := f.AwaitPlacement("counter", "to have a snapshot",
		func(p *pb.PlacementView) bool { return p.GetSnapshot() != nil })
	up.End(syscall.SIGINT)
	f.Must(os.RemoveAll(f.Work(p)))
	f.Up(1)
	if resumed := f.AwaitSighting("started", 2); resumed.Count == 0 {
		t.Errorf("it started from nothing: %+v", resumed)
	}
	contains(t, f.Run("why", "counter"), "lost its directory", "resumes from the snapshot")
}

func TestSnapshotKeepsThePreviousVersionOfAnOpenFile(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart("lost_after=3s")
	f.Write("code/run.sh", `#!/bin/sh
if test -e closed; then echo "found $(cat closed), $(cat open)"; exec sleep 600; fi
echo whole > open
while test ! -e `+f.Path("go")+`; do sleep 0.05; done
exec 3> open
echo torn >&3
echo new > closed
exec sleep 600
`)
	f.Apply("{kind: program, name: writer, command: [./run.sh], ship: code, snapshot_every: 1s}")
	p := f.AwaitPlacement("writer", "to have a snapshot", func(p *pb.PlacementView) bool { return p.GetSnapshot() != nil })
	f.Write("go", "")
	f.Await("the second file", func() bool { return read(f.Work(p)+"/closed") == "new\n" })
	written, err := os.Stat(f.Work(p) + "/closed")
	f.Must(err)
	f.AwaitPlacement("writer", "to have a later snapshot", func(p *pb.PlacementView) bool {
		return p.GetSnapshot().GetTakenAt().AsTime().Sub(written.ModTime()).Seconds() > 0.1
	})
	contains(t, f.Run("show", "writer"), "open for writing")
	services[p.GetMember()].Kill()
	f.Await("it to resume", func() bool { return f.Run("logs", "writer") != "" })
	contains(t, f.Run("logs", "writer"), "found new, whole\n")
}

func TestFloodOfOutputIsCappedAndMarked(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	gate := f.Write("gate-flood", "")
	f.Apply(`{kind: program, name: loud, command: [sh, -c, "echo first; while test -e $DIR/gate-flood; do sleep 0.05; done; head -c 50000000 /dev/zero; echo last; touch $DIR/done; exec sleep 600"]}`)
	f.Await("its first line", func() bool { return f.Run("logs", "loud") == "first\n" })
	agent.Kill()
	f.Must(os.Remove(gate))
	f.Await("the flood to end", func() bool { _, err := os.Stat(f.Path("done")); return err == nil })
	f.Agent("m1")
	f.Await("its last line", func() bool {
		stdout, stderr, _ := f.Try("logs", "loud")
		if !strings.HasSuffix(stdout, "last\n") {
			return false
		}
		if contains(t, stderr, "of output was dropped here"); len(stdout) > 34<<20 {
			t.Errorf("%d bytes were kept", len(stdout))
		}
		return true
	})
}
