//go:build linux

package e2e

import (
	"archive/zip"
	"bytes"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestARestoredFleetAdoptsWhatRunsAndStopsNothing(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(0, harness.Calm...)
	f.Agent("m1")
	f.Agent("m2")
	f.Apply("{kind: program, name: counter, pin: m1, command: [$GUEST]}")
	f.AwaitRunning("counter", "m1")
	f.Run("unpin", "counter")
	f.InProject("")
	f.Run("run", "--name", "early", "--", "sh", "-c", "echo said; echo kept > out.txt")
	contains(t, f.Run("backup", f.Path("fleet.backup")), "holds the fleet at version")

	f.Run("move", "counter", "m2")
	f.Apply("{kind: program, name: late, pin: m1, command: [$GUEST]}")
	moved, stray := f.AwaitSighting("started", 2), f.AwaitSighting("started", 3)
	wantRefusal(t, f, "a fleet is running", "restore", f.Path("fleet.backup"))
	up.Kill()
	wantRefusal(t, f, "--replace", "restore", f.Path("fleet.backup"))
	f.Run("restore", "--replace", f.Path("fleet.backup"))

	f.Up(0)
	f.AwaitOutput("carries on from its backup", "events")
	if p := f.AwaitRunning("counter", "m2"); p.GetAttempt() != moved.Attempt {
		t.Errorf("it ran as attempt %d, and is now %v", moved.Attempt, p)
	}
	f.Run("get", "early", f.Path("fetched"))
	contains(t, f.Run("logs", "early")+read(f.Path("fetched/0/out.txt"))+f.Run("run", "--", "echo", "afresh"), "said",
		"kept", "afresh")
	if started := f.Witnessed("started"); len(started) != 3 || !harness.Alive(moved.PID) || !harness.Alive(stray.PID) {
		t.Fatalf("a guest was stopped or started: %+v", f.Witnessed())
	}

	contains(t, f.Run("events"), "m1 is cordoned, as it runs 1 guest that the backup does not have")
	f.Run("drain", "m1")
	f.Await("the stray to be stopped", func() bool { return !harness.Alive(stray.PID) })
	f.Run("uncordon", "m1")
	f.Run("move", "counter", "m1")
	if back := f.AwaitSighting("started", 4); back.Count == 0 {
		t.Errorf("it lost its state: %+v", back)
	}
	f.CheckEachEventOnce()
}

func TestGuestsThatUpStoppedResumeAfterARestore(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(2, harness.Calm...)
	f.Apply("{kind: program, name: counter, pin: m1, command: [$GUEST]}")
	f.AwaitRunning("counter", "m1")
	f.Run("unpin", "counter")
	f.Run("backup", f.Path("fleet.backup"))
	f.Run("move", "counter", "m2")
	f.AwaitSighting("started", 2)
	up.End(syscall.SIGINT)

	f.Run("restore", "--replace", f.Path("fleet.backup"))
	f.Serve("up")
	if saved, resumed := f.AwaitSighting("saved", 2), f.AwaitSighting("started", 3); resumed.Count != saved.Count ||
		resumed.Member != "m2" {
		t.Errorf("it saved %+v, and resumed %+v", saved, resumed)
	}
}

func TestABadBackupChangesNothing(t *testing.T) {
	f := calmFleet(t, 0)
	notes := f.Write("notes.txt", "precious")
	wantRefusal(t, f, "name another file", "backup", notes)
	wantRefusal(t, f, "cannot write", "backup", f.Path("nowhere/fleet.backup"))
	f.Run("backup", f.Path("fleet.backup"))
	f.Run("backup", f.Path("fleet.backup"))
	if info, err := os.Stat(f.Path("fleet.backup")); err != nil || info.Mode().Perm() != 0o600 ||
		read(notes) != "precious" {
		t.Fatalf("the backup is %v (%v)", info, err)
	}

	whole := read(f.Path("fleet.backup"))
	key := strings.Index(whole, "BEGIN NATS USER JWT")
	var later bytes.Buffer
	archive := zip.NewWriter(&later)
	manifest, err := archive.Create("backup.json")
	f.Must(err)
	_, err = manifest.Write([]byte(`{"format": 99}`))
	f.Must(err)
	f.Must(archive.Close())

	empty := harness.New(t)
	for text, says := range map[string]string{
		"precious":                        "is no backup",
		whole[:len(whole)/2]:              "cut short",
		whole[:key] + "b" + whole[key+1:]: "nothing has changed",
		later.String():                    "upgrade sublet",
	} {
		wantRefusal(t, empty, says, "restore", f.Write("bad.backup", text))
	}
	wantRefusal(t, empty, "no fleet was founded", "backup", f.Path("other.backup"))
	empty.Run("restore", f.Path("fleet.backup"))
}

func wantRefusal(t *testing.T, f *harness.Fleet, says string, args ...string) {
	t.Helper()
	if _, stderr, code := f.Try(args...); code != 1 || !strings.Contains(stderr, says) {
		t.Fatalf("sublet %v exited with %d, and did not say %q: %s", args, code, says, stderr)
	}
}
