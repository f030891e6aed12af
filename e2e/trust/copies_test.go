//go:build linux

package trust

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// copyHome can leave out the keeper, for a copy that finds none of its processes, as on another machine.
func copyHome(t *testing.T, from *harness.Fleet, elsewhere bool) *harness.Fleet {
	to := newHome(t)
	// A file that the guest replaces meanwhile is missed, as it would be by anyone.
	_ = exec.CommandContext(t.Context(), "cp", "-a", from.Home, to.Home).Run()
	if elsewhere {
		must(t, os.RemoveAll(filepath.Join(to.Home, "members", "desk", "keeper")))
	}
	return to
}

func wantRefusedAsCopy(t *testing.T, f *harness.Fleet) {
	t.Helper()
	agent := f.Start(harness.Sublet(), "serve", "agent")
	f.Await("the copy to end or serve", func() bool {
		return agent.Exited() || strings.Contains("\n"+agent.Output(), "\nready")
	})
	if agent.End(syscall.SIGTERM) == 0 {
		breach(t, "a copy of the member is not refused:\n%s", agent.Output())
		t.FailNow()
	}
	contains(t, agent.Output(), "is a copy of the member desk", "sublet invite member")
}

func TestACopiedMemberIsRefusedAndItsWorkRunsOnce(t *testing.T) {
	admin, desk := found(t, 0), newHome(t)
	agent := desk.Serve("join", invite(admin, "member", "desk"), "--owner", "admin")
	admin.Apply("{kind: program, name: counter, command: [$GUEST]}")
	admin.AwaitRunning("counter", "desk")
	guest := admin.AwaitSighting("started", 1)
	here, far := copyHome(t, desk, false), copyHome(t, desk, true)
	wantRefusedAsCopy(t, far)
	wantRefusedAsCopy(t, here)

	// Neither slips in while the member's agent is away.
	agent.Kill()
	wantRefusedAsCopy(t, far)
	wantRefusedAsCopy(t, here)
	agent = desk.Serve("serve", "agent")
	far.Run("leave", "--purge")
	far.Serve("join", invite(admin, "member", "other"))
	admin.Run("cordon", "other")
	admin.Run("exec", "counter", "--", "true")
	if starts := admin.Witnessed("started"); len(starts) != 1 || !harness.Alive(guest.PID) {
		breach(t, "the work did not run once and undisturbed: %+v", starts)
	}

	// With the original gone, a copy is the member that has moved.
	agent.Kill()
	for _, pid := range desk.Keepers("desk") {
		must(t, syscall.Kill(pid, syscall.SIGTERM))
	}
	desk.Await("the keeper to leave", func() bool { return len(desk.Keepers("desk")) == 0 })
	must(t, os.RemoveAll(desk.Home))
	here.Serve("serve", "agent")
	admin.AwaitSighting("started", 2)
	admin.AwaitRunning("counter", "desk")
}
