//go:build linux

package e2e

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// held is a shell loop that lasts for as long as the test's gate does.
func held(f *harness.Fleet) (loop string, open func()) {
	gate := f.Write("gate-held", "")
	return "while [ -e " + gate + " ]; do sleep 0.02; done", func() { f.Must(os.Remove(gate)) }
}

func runIn(f *harness.Fleet, script string, flags ...string) *harness.Process {
	p := f.Start(harness.Sublet(),
		append(append([]string{"run", "--name", "t"}, flags...), "--", "sh", "-c", "echo begun; "+script)...)
	f.Await("it to begin", func() bool { return strings.Contains(p.Output(), "begun\n") })
	return p
}

func TestOutputIsByteExactEvenPastWhatAMemberSpools(t *testing.T) {
	f := calmFleet(t, 1)
	f.InProject("")
	data := make([]byte, 1<<20)
	_, _ = rand.Read(data)
	f.Write("project/data", string(data))
	stdout, stderr, code := f.Try("run", "-q", "--", "sh", "-c",
		"for i in $(seq 40); do cat data; done; head -c 70000 data >&2; exit 42")
	if stdout != strings.Repeat(string(data), 40) || stderr != string(data[:70000]) || code != 42 {
		t.Errorf("it gave %d bytes, %d of stderr, and the code %d", len(stdout), len(stderr), code)
	}
}

func TestFilesComeBackButNeverOverALocalEdit(t *testing.T) {
	f := calmFleet(t, 1)
	f.InProject("")
	for _, name := range []string{"changed", "edited", "removed", "untouched", "ignored", ".git/config"} {
		f.Write("project/"+name, "old\n")
	}
	f.Write("project/.gitignore", "ignored\n")
	loop, open := held(f)
	run := runIn(f, "mkdir -p new/deep .git; for f in changed edited removed ignored both new/deep/file .git/hook; "+
		"do echo task >$f; done; ln -s changed link; ln -s .. sublet-out; "+loop)
	f.Write("project/edited", "mine\n")
	f.Write("project/both", "mine\n")
	f.Must(os.Remove(f.Path("project/removed")))
	if open(); run.Wait() != 0 {
		t.Fatal(run.Output())
	}
	for name, want := range map[string]string{"changed": "task", "link": "task", "new/deep/file": "task",
		"untouched": "old", "edited": "mine", "both": "mine", "ignored": "old"} {
		contains(t, name+": "+f.Read(name), want)
	}
	for _, name := range []string{"edited", "both", "removed", "ignored", ".git/hook"} {
		contains(t, f.Read("sublet-out/t/0/"+name), "task")
	}
	contains(t, run.Output(), "brought back 3 files", "kept your own", "sublet-out/t/0")
	for _, pattern := range []string{"removed", ".git/hook", ".sublet-*"} {
		if found, _ := filepath.Glob(f.Path("project/" + pattern)); len(found) > 0 {
			t.Errorf("there is %v", found)
		}
	}
}

func TestCtrlCCancelsAndBringsBackWhatWasSaved(t *testing.T) {
	f := calmFleet(t, 1)
	f.InProject("")
	run := f.Start(harness.Sublet(), "run", "--name", "t", "--", "sh", "-c",
		"trap 'echo saved >state; exit' TERM; echo begun; sleep 600 & wait")
	f.Await("it to begin", func() bool { return strings.Contains(run.Output(), "begun\n") })
	if code := run.End(syscall.SIGINT); code != 130 || f.AwaitTask("t").GetResult() != "cancelled" ||
		f.Read("state") != "saved\n" {
		t.Errorf("it exited with %d:\n%s", code, run.Output())
	}
}

func TestALostTerminalDetaches(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			f := calmFleet(t, 1)
			f.InProject("")
			loop, open := held(f)
			runIn(f, loop+"; echo ended; echo so far >file").End(signal)
			follower := f.Start(harness.Sublet(), "logs", "-f", "t")
			if open(); follower.Wait() != 0 || follower.Output() != "begun\nended\n" || f.Run("wait", "t") != "t: ok\n" {
				t.Errorf("logs -f gave %q", follower.Output())
			}
		})
	}
}

func TestAPausedTaskGivesItsFilesAndResumesWhereThereIsRoom(t *testing.T) {
	f := calmFleet(t, 2)
	f.InProject("")
	loop, open := held(f)
	run := f.Start(harness.Sublet(), "run", "--name", "t", "--cpu", "1", "--", "sh", "-c",
		"trap 'echo saved >>trail; exit' TERM; echo $SUBLET_MEMBER >>trail; echo begun; "+loop)
	first := f.AwaitRunning("t", "").GetMember()
	f.Await("it to begin", func() bool { return strings.Contains(run.Output(), "begun\n") })
	f.Run("get", "t", "live")
	contains(t, f.Run("pause", "t"), "t paused")
	f.AwaitPlacement("t", "to have a snapshot", func(p *pb.PlacementView) bool { return p.GetSnapshot() != nil })
	f.Run("get", "t", "paused")
	f.Run("run", "--detach", "--no-ship", "--cpu", "1", "--on", first, "--", "sleep", "600")
	open()
	f.Run("resume", "t")
	second := map[string]string{"m1": "m2", "m2": "m1"}[first]
	if run.Wait() != 0 || f.Read("live/0/trail") != first+"\n" || f.Read("paused/0/trail") != first+"\nsaved\n" ||
		f.Read("trail") != first+"\nsaved\n"+second+"\n" {
		t.Errorf("its trail is %q:\n%s", f.Read("trail"), run.Output())
	}
}

func TestASubtaskThatEndsWithNoAgentAndNoLeaderRunsOnce(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart()
	f.InProject("")
	loop, open := held(f)
	ended := f.Path("ended")
	run := runIn(f, loop+"; echo result >file; echo last words; echo >>"+ended+"; exit 5",
		"--on", "m1", "--idempotent=false")
	for _, name := range []string{"m1", "a", "b"} {
		services[name].Kill()
	}
	open()
	f.Await("it to end", func() bool { _, err := os.Stat(ended); return err == nil })
	f.Serve("serve", "leader")
	f.Agent("m1")
	if code := run.Wait(); code != 5 || f.Read("file") != "result\n" || f.Read("../ended") != "\n" ||
		!strings.Contains(run.Output(), "last words") {
		t.Errorf("it exited with %d:\n%s", code, run.Output())
	}
}

func TestUpResumesTasksButNotThoseThatMayNotRunTwice(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(1, harness.Calm...)
	f.InProject("")
	loop, open := held(f)
	for _, name := range []string{"true", "false"} {
		f.Run("run", "-d", "--name", name, "--idempotent="+name, "--", "sh", "-c",
			"cat starts 2>&-; echo started >>starts; echo begun; "+loop)
		f.Await("it to begin", func() bool { return f.Run("logs", name) != "" })
	}
	up.End(syscall.SIGINT)
	open()
	f.Up(1)
	contains(t, f.AwaitTask("false").GetSummary().GetError().GetText(), "not idempotent")
	f.Run("wait", "true")
	f.Run("get", "true")
	f.Run("get", "false")
	if got := f.Read("sublet-out/true/0/starts") + "|" +
		f.Read("sublet-out/false/0/starts"); got != "started\nstarted\n|started\n" {
		t.Errorf("they started so: %q", got)
	}
}

func TestSetupRunsOncePerMemberAndContent(t *testing.T) {
	f := calmFleet(t, 2)
	f.InProject("")
	f.Write("project/source", "one\n")
	sweep := func() string {
		return f.Run("run", "--array", "1-12", "--setup",
			"echo $SUBLET_MEMBER >>"+f.Path("setups")+"; echo noise; cp source built; touch $HOME/cached", "--",
			"sh", "-c", "test -e $HOME/cached && cat built")
	}
	for _, output := range []string{sweep(), sweep()} {
		if strings.Count(output, "| one\n") != 12 || strings.Contains(output, "noise") {
			t.Errorf("stdout is:\n%s", output)
		}
	}
	if setups := f.Read("../setups"); setups != "m1\nm2\n" && setups != "m2\nm1\n" {
		t.Errorf("the setup ran on %q", setups)
	}
	f.Write("project/source", "two\n")
	contains(t, sweep(), "| two\n")
	if _, err := os.Stat(f.Path("project/sublet-out")); err == nil {
		t.Error("what the setup made was taken for output")
	}
}

func TestNeedsPathFindsTheMemberWhoseGuestsCanReadIt(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Rootless()
	f.Up(0, harness.Calm...)
	data := filepath.Dir(f.Write("data/set", "the data\n"))
	// With no owner, even the admin's work is confined.
	f.Serve("serve", "agent", "--name", "bare", "--owner", "")
	f.Serve("serve", "agent", "--name", "sharing", "--owner", "", "--share", data)
	output := f.Run("run", "--no-ship", "--array", "1-4", "--needs-path", data, "--setup", "true", "--", "sh", "-c",
		"echo $SUBLET_MEMBER $(cat "+data+"/set) | tee file")
	if strings.Count(output, "sharing the data\n") != 4 {
		t.Errorf("it printed:\n%s", output)
	}
	_, stderr, _ := f.Try("run", "--no-ship", "--needs-path", f.Home+"/auth", "--", "true")
	contains(t, stderr, "it needs to read "+f.Home)
}
