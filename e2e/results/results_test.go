//go:build linux

// Package results checks that the files which reach a user are the right ones.
package results

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

func want(t *testing.T, f *harness.Fleet, files map[string]string) {
	t.Helper()
	for name, text := range files {
		if got := f.Read(name); got != text {
			t.Errorf("%s holds %q, not %q", name, got, text)
		}
	}
}

func TestGetReplacesOnlyWhatItHasFetched(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(1, harness.Calm...)
	f.InProject("")
	runAndGet := func(word string) (stderr string) {
		f.Run("run", "--detach", "--name", "job", "--", "sh", "-c",
			"mkdir -p .git; echo "+word+" | tee own edited removed untouched .git/HEAD")
		f.Run("wait", "job")
		_, stderr, code := f.Try("get", "job", "got")
		if code != 0 {
			t.Fatal(stderr)
		}
		f.Run("delete", "job")
		return stderr
	}
	f.Write("project/got/0/own", "mine\n")
	runAndGet("first")
	f.Write("project/got/0/edited", "mine!\n")
	f.Must(os.Remove(f.Path("project/got/0/removed")))
	if told := runAndGet("later"); !strings.Contains(told, "edited") || !strings.Contains(told, "got/0/sublet-new") {
		t.Errorf("it said: %s", told)
	}
	want(t, f, map[string]string{
		"got/0/own": "mine\n", "got/0/sublet-new/own": "later\n",
		"got/0/edited": "mine!\n", "got/0/sublet-new/edited": "later\n",
		"got/0/removed": "later\n", "got/0/untouched": "later\n", "got/0/.git/HEAD": "later\n",
	})
}

// steps saves its second step of four, and waits for a directory before that and after it.
const steps = `gate() { echo "at $1"; [ $SUBLET_ATTEMPT != 1 ] || until [ -d $1 ]; do sleep 0.2; done; }
from=$(cat checkpoint || echo 0)
exec 3>>rows.csv
for i in $(seq $((from + 1)) 4); do
	[ $i != 2 ] || gate save
	[ $i != 3 ] || { gate log; exec 4>>later.csv; }
	[ $i != 4 ] || gate end
	echo $i >&3
	[ $i -lt 3 ] || echo $i >&4
	[ $i != 2 ] || echo $i >checkpoint
done`

func TestRowsAfterTheLastCheckpointComeOnce(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.WithoutCRIU()
	f.Up(0, append([]string{"lost_after=6s"}, harness.Calm...)...)
	agent := f.Agent("m1")
	f.InProject("")
	names := []string{"paused", "adopted", "lost"}
	start := func(name string) {
		f.Run("run", "--detach", "--name", name, "--cpu", "0.1", "--snapshot-every", "1s", "--", "sh", "-c", steps)
		f.AwaitOutput("at save", "logs", name)
	}
	snapshotted := func(gate string) {
		for _, name := range names {
			f.AwaitOutput("at "+gate, "logs", name)
		}
		now := time.Now()
		for _, name := range names {
			f.AwaitPlacement(name, "to have a later snapshot",
				func(p *pb.PlacementView) bool { return p.GetSnapshot().GetTakenAt().AsTime().After(now) })
		}
	}
	open := func(gate string) {
		for _, name := range names {
			f.Run("exec", name, "--", "mkdir", gate)
		}
	}
	start("paused")
	start("adopted")
	agent.Kill()
	agent = f.Agent("m1")
	start("lost")
	// The new agent begins to watch when it first has nothing else to do, which is between two snapshots at the latest.
	snapshotted("save")
	snapshotted("save")
	began := time.Now()
	open("save")
	snapshotted("log")
	// A row counts as the saved step's if it follows within a sixth of the time between the last row and the checkpoint.
	time.Sleep(time.Since(began) / 6)
	open("log")
	snapshotted("end")
	f.Run("pause", "paused")
	f.Run("resume", "paused")
	f.Run("wait", "paused")
	f.Agent("m2")
	agent.Kill()
	for _, pid := range f.Keepers("m1") {
		f.Must(syscall.Kill(pid, syscall.SIGTERM))
	}
	for _, name := range names {
		f.Run("wait", name)
		f.Run("get", name, name)
		want(t, f, map[string]string{name + "/0/rows.csv": "1\n2\n3\n4\n", name + "/0/later.csv": "3\n4\n"})
	}
}
