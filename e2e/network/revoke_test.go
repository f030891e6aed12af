//go:build linux

package network

import (
	"errors"
	"syscall"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
)

func (m *machine) checkRefused(member string) {
	m.t.Helper()
	c, err := client.Connect(client.Options{Home: m.Home, Member: member})
	if err == nil {
		c.Close()
	}
	if !errors.Is(err, client.ErrRevoked) {
		m.t.Errorf("connecting from %s gives %v", m.Home, err)
	}
}

func TestRevokedAreCutOffForGood(t *testing.T) {
	t.Parallel()
	admin, up := found(t)
	member, agent := admin.addMember("m1")
	alice, bob := admin.addUser("alice"), admin.addUser("bob")
	guest := admin.startCounter("m1")
	following := alice.awaitOutput(alice.start(harness.Sublet(), "events", "-f"), "bob has enrolled")
	unused := admin.invite("user", "alice")

	bob.says(1, words("revoke", "alice"), "only an admin")
	admin.says(1, words("revoke", "alise"), "alice")
	admin.run("revoke", "alice")
	alice.checkRefused("")
	admin.run("revoke", "m1")
	member.checkRefused("m1")
	for _, p := range []*harness.Process{following, agent} {
		admin.Await("a revoked process to end", p.Exited)
		contains(t, p.Output(), "revoked")
	}
	if harness.Alive(guest.PID) {
		t.Error("the guest of a revoked member still runs")
	}
	newMachine(t).says(1, words("login", unused), "withdrawn")

	// With no leader, the bus has only what it kept itself.
	up.Kill()
	admin.serve("serve", "bus")
	alice.checkRefused("")
	member.checkRefused("m1")
	admin.serve("serve", "leader")
	alice.says(1, words("ps"), "revoked")
	bob.run("ps")

	alice.run("login", admin.invite("user", "alice"))
	alice.run("ps")
	member.serve("join", admin.invite("member", "m1"))
	admin.checkResumed("m1")
}

func TestMemberRevokedWhileAwayIsTold(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	member, agent := admin.addMember("m1")
	guest := admin.startCounter("m1")
	agent.End(syscall.SIGTERM)
	admin.run("revoke", "m1")
	member.awaitOutput(member.start(harness.Sublet(), "serve", "agent"), "revoked")
	member.run("leave", "--purge")
	if harness.Alive(guest.PID) {
		t.Error("the guest outlived its member")
	}
}
