//go:build linux

package network

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func (m *machine) checkLeft(agent *harness.Process) {
	m.t.Helper()
	m.Await("the agent to end", agent.Exited)
	if code := agent.End(syscall.SIGKILL); code != 0 {
		m.t.Errorf("the agent exited with %d:\n%s", code, agent.Output())
	}
	m.Await("the keeper to end", func() bool { return len(m.Keepers("")) == 0 })
}

func TestLeaveMovesGuestsFirst(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	m, agent := admin.addMember("m1")
	admin.startCounter("m1")
	admin.addMember("m2")
	admin.says(1, words("leave"), "no member")
	m.says(0, words("leave"), "m1 has left", "--purge")
	m.checkLeft(agent)
	admin.checkResumed("m2")
	admin.Await("m1 to be forgotten", func() bool { return admin.member("m1") == nil })
	contains(t, admin.run("events"), "m1 has left")

	kept := filepath.Join(m.Home, "members", "m1")
	if !exists(kept) {
		t.Errorf("%s is gone without --purge", kept)
	}
	if m.run("leave", "--purge"); exists(kept) {
		t.Errorf("%s is still there", kept)
	}
	other, _ := found(t)
	m.serve("join", other.invite("member", "m1"))
}

func TestLeaveWaitsForRoom(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	m, agent := admin.addMember("m1")
	guest := admin.startCounter("m1")
	m.says(1, words("leave", "--purge"), "nowhere else to go", "--force")
	if harness.Alive(guest.PID) {
		t.Error("the guest still runs on a drained member")
	}
	admin.addMember("m2")
	m.says(0, words("leave", "--purge"), "files are deleted")
	m.checkLeft(agent)
	admin.checkResumed("m2")
}

func TestLeaveByForce(t *testing.T) {
	t.Parallel()
	admin, _ := found(t, "--set", "lost_after=5s")
	m, agent := admin.addMember("m1")
	admin.Apply(counter + "migrate: never\n")
	admin.AwaitRunning("counter", "m1")
	m.says(1, words("leave"), "--force")
	m.says(0, words("leave", "--force", "--purge"), "m1 has left")
	m.checkLeft(agent)
	admin.addMember("m2")
	admin.AwaitRunning("counter", "m2")
}

func TestLeaveWithTheBusDown(t *testing.T) {
	t.Parallel()
	admin, up := found(t)
	m, agent := admin.addMember("m1")
	guest := admin.startCounter("m1")
	up.Kill()
	if m.says(1, words("leave"), "out of reach", "--force"); !harness.Alive(guest.PID) {
		t.Error("a leave that failed has stopped the guest")
	}
	m.says(0, words("leave", "--force"), "sublet revoke m1", "m1 has left")
	if m.checkLeft(agent); harness.Alive(guest.PID) || len(admin.Witnessed("saved")) != 1 {
		t.Errorf("the guest should have saved and stopped, and saw %+v", admin.Witnessed())
	}
}
