//go:build linux

package formats

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// installEarlier puts the program that SUBLET_TEST_EARLIER names in the place of this one,
// and returns what undoes that.
func installEarlier(f *harness.Fleet) (upgrade func()) {
	earlier := os.Getenv("SUBLET_TEST_EARLIER")
	if earlier == "" {
		return func() {}
	}
	program, err := os.ReadFile(earlier)
	f.Must(err)
	f.Must(os.Rename(harness.Sublet(), harness.Sublet()+".new"))
	f.Must(os.WriteFile(harness.Sublet(), program, 0o755))
	return func() { f.Must(os.Rename(harness.Sublet()+".new", harness.Sublet())) }
}

// It is not parallel, since it may swap the program under test.
func TestServicesUpgradeOneAtATime(t *testing.T) {
	f := harness.New(t)
	upgrade := installEarlier(f)
	services := f.Apart()
	f.Apply("{kind: program, name: steady, pin: m1, exclusive: true, command: [$GUEST]}")
	steady := f.AwaitSighting("started", 1)
	upgrade()
	replace := func(name string, args ...string) {
		services[name].End(syscall.SIGTERM)
		f.Serve(append([]string{"serve"}, args...)...)
	}
	replace("bus", "bus")
	replace("a", "leader", "--name", "a")
	replace("b", "leader", "--name", "b")
	replace("metrics", "metrics")
	replace("m1", "agent", "--name", "m1")

	// m2 is still a release behind.
	f.Apply("{kind: program, name: mover, pin: m2, command: [$GUEST]}")
	f.AwaitRunning("mover", "m2")
	f.Run("run", "--no-ship", "--on", "m2", "--", "true")
	replace("m2", "agent", "--name", "m2")
	// Files move only between programs that send them alike.
	f.Run("unpin", "mover")
	f.Run("move", "mover", "m1")
	f.Run("move", "mover", "m2")
	f.Run("run", "--no-ship", "--on", "m2", "--", "true")
	if last := f.AwaitSighting("started", 4); len(f.Witnessed("started")) != 4 || !harness.Alive(steady.PID) ||
		!harness.Alive(last.PID) || last.Count == 0 {
		t.Errorf("a guest was disturbed: %+v", f.Witnessed())
	}
}

func TestDamagedRecordsAreSetAsideAndNewerOnesRefused(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	f.Apply("{kind: program, name: counter, command: [$GUEST]}")
	member, directory := f.Home+"/members/m1/member.json", f.Work(f.AwaitRunning("counter", "m1"))+"/../directory.json"
	agent.Kill()

	f.Must(os.WriteFile(member, []byte(`{"format": 99}`), 0o600))
	if _, stderr, code := f.Try("serve", "agent", "--name", "m1"); code != 1 || !strings.Contains(stderr, "format 99") ||
		!strings.Contains(stderr, "upgrade sublet") {
		t.Fatalf("it exited with %d: %s", code, stderr)
	}

	// This is what a power cut leaves.
	f.Must(os.WriteFile(member, make([]byte, 4096), 0o600))
	f.Must(os.WriteFile(directory, nil, 0o600))
	f.Agent("m1").AwaitOutput(`(?s)damaged record.*damaged record`)
	f.Agent("m2")
	f.Run("move", "counter", "m2")
	if moved := f.AwaitSighting("started", 2); moved.Count == 0 {
		t.Errorf("it lost its state: %+v", moved)
	}
}
