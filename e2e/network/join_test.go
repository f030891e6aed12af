//go:build linux

package network

import (
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMistakesInJoiningLeaveTheTokenGood(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	admin.addMember("taken")
	m, token := newMachine(t), admin.invite("member")
	m.says(1, words("serve", "agent"), "sublet join TOKEN")
	m.says(1, words("join", "hello"), "not a token")
	m.says(1, words("join", token[:len(token)-9]), "cut short")
	m.says(1, words("login", token), "sublet join")
	m.says(1, words("join", admin.invite("user")), "sublet login")
	m.says(2, words("join", token, "--cpus", "1000"), "--cpus")
	m.says(2, words("join", token, "--share", m.Path("missing")), "--share")
	m.says(2, words("join", token, "--peers", "a,b"), "--peers")
	m.says(1, words("join", token, "--name", "taken"), "is taken", "still good")

	agent := m.serve("join", token, "--name", "lab", "--label", "room=4")
	newMachine(t).says(1, words("join", token, "--name", "second"), "already been used")
	m.says(1, words("ps"), "sublet login TOKEN")
	m.says(1, words("up"), "sublet serve agent")
	other, _ := found(t)
	m.says(1, words("join", other.invite("member", "lab")), "another fleet")

	// The flags are remembered, and the same command again changes only those that it names.
	for _, again := range [][]string{{"serve", "agent"}, {"join", token, "--memory", "64MiB"}} {
		agent.End(syscall.SIGTERM)
		agent = m.serve(again...)
	}
	if facts := admin.member("lab").GetFacts(); facts.GetLabels()["room"] != "4" || facts.GetMemoryBytes() != 64<<20 {
		t.Errorf("it lends as %v", facts)
	}
}

func TestUserLogsInOnTwoMachines(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	desk, laptop := admin.addUser("alice", "--keyspace", "vision"), newMachine(t)
	desk.says(1, words("invite", "user", "bob"), "only an admin")
	desk.says(1, words("login", admin.invite("user", "bob")), "alice is logged in")
	token := laptop.Write("token", desk.invite("user", "alice"))
	contains(t, laptop.must("sh", "-c", `"$0" login - <"$1"`, harness.Sublet(), token), "logged in as alice", "vision")

	// Whoever has logged in owns a machine that joins from the same home.
	laptop.serve("join", admin.invite("member", "laptop"))
	if owner := admin.member("laptop").GetFacts().GetOwner(); owner != "alice" {
		t.Errorf("its owner is %q", owner)
	}
	all := []*machine{admin, desk, laptop}
	for _, m := range all {
		m.checkKeysStayed(all)
	}
}
