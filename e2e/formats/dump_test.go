//go:build linux

package formats

import (
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// withoutDumps is the one fixture that is older than layers, and that has no process dump.
const withoutDumps = "1"

// dumped reads its layer only after it has been resumed.
const dumped = `echo begun; until test -e go; do sleep 0.1; done; echo "ended with $(cat words/first)"`

// restAsDump leaves a task of alice's paused as a live process, with a data set for its layer.
func restAsDump(t *testing.T, alice *harness.Fleet) {
	harness.NeedCRIU(t)
	alice.InProject("")
	alice.Write("words/first", "layered")
	alice.Run("data", "push", "words", alice.Path("words"))
	alice.Run("run", "--detach", "--name", "dumped", "--cpu", "0.01", "--data", "words:words", "--", "sh", "-c", dumped)
	alice.AwaitOutput("it moves live", "why", "dumped")
	alice.AwaitOutput("begun", "logs", "dumped")
	alice.Run("pause", "dumped")
	alice.AwaitPlacement("dumped", "to have its dump stored",
		func(p *pb.PlacementView) bool { return p.GetSnapshot().GetImage() != "" })
}

// checkDump does not ask that the process be restored, which takes the processor and the system of the machine that
// dumped it. Elsewhere the task must start again.
func checkDump(t *testing.T, f *harness.Fleet) {
	alice := func(verb string, args ...string) string {
		return f.Run(append([]string{verb, "--keyspace", "alice", "dumped"}, args...)...)
	}
	if shown := alice("show", "--json"); !strings.Contains(shown, `"image": "`) {
		t.Errorf("the task has lost its dump: %s", shown)
	}
	alice("resume")
	f.Await("the task to run again", func() bool {
		_, _, code := f.Try("exec", "--keyspace", "alice", "dumped", "--", "touch", "go")
		return code == 0 || strings.Contains(alice("logs"), "ended")
	})
	alice("wait")
	if logs := alice("logs"); !strings.Contains(logs, "ended with layered") {
		t.Errorf("the task has lost its layer: %s", logs)
	} else {
		t.Logf("it has begun %d times", strings.Count(logs, "begun"))
	}
}
