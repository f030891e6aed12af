//go:build linux

package network

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// asUser makes an ordinary user of whoever is root in the namespaces entered so far.
var asUser = words("unshare", "--user", "--map-user=1000", "--map-group=1000")

// isolate has the machine's commands run as root in new namespaces, and returns the id of the process that holds those.
// A user namespace makes that possible for anyone. Whoever was entered before stays entered.
func (m *machine) isolate(kinds ...string) string {
	m.t.Helper()
	need(m.t, "unshare", "nsenter")
	unshare, enter := append(words("unshare"), kinds...), append(words("nsenter"), kinds...)
	if os.Geteuid() != 0 {
		if enter = append(enter, "--user", "--preserve-credentials"); m.enter == nil {
			unshare = append(unshare, "--user", "--map-root-user")
		}
	}
	if _, stderr, code := m.exec(slices.Concat(unshare, asUser, words("true"))...); code != 0 {
		m.t.Skipf("this user may not make namespaces; run the test as root: %s", stderr)
	}
	holder := m.awaitOutput(m.start(append(unshare, "sh", "-c", "echo $$ holds; exec sleep 600")...), "holds")
	pid := strings.Fields(holder.Output())[0]
	m.enter = slices.Concat(enter, words("--target", pid))
	return pid
}

func (m *machine) ip(commands ...string) {
	m.t.Helper()
	for _, command := range commands {
		m.must(append(words("ip"), strings.Fields(command)...)...)
	}
}

// dials reports whether a TCP connection can be made. Every port that it is asked about has a listener.
func (m *machine) dials(host, port string) bool {
	_, _, code := m.exec("timeout", "20", "bash", "-c", ": </dev/tcp/"+host+"/"+port)
	return code == 0
}

func TestMembersMoveStateOverTheBusUntilTheyCanReachEachOther(t *testing.T) {
	t.Parallel()
	need(t, "ip", "bash")
	const busHost, healthPort = "192.0.2.1", "8080"
	hub := newMachine(t)
	hub.isolate("--net")
	hub.ip("link set lo up", "address add "+busHost+" dev lo")
	var members [2]*machine
	var holders [2]string
	address := func(i int) string { return fmt.Sprintf("198.51.100.%d", i+1) }
	for i := range members {
		m := newMachine(t)
		m.enter, members[i] = hub.enter, m
		link := fmt.Sprint("member", i)
		holders[i] = m.isolate("--net")
		hub.ip("link add "+link+" type veth peer name uplink netns "+holders[i], "link set "+link+" up",
			"route add "+address(i)+" dev "+link)
		m.ip("link set lo up", "address add "+address(i)+" dev uplink", "link set uplink up",
			"route add "+busHost+" dev uplink")
	}
	privileged := [2]machine{*members[0], *members[1]}
	for _, m := range append(members[:], hub) {
		m.enter = slices.Concat(m.enter, asUser)
	}

	contains(t, hub.up("--advertise", busHost).Output(), "tls://"+busHost+":4222")
	token := hub.invite("member", "--uses", "2")
	for i, m := range members {
		m.serve("join", token, "--name", fmt.Sprint("m", i+1), "--owner", "admin", "--http", "0.0.0.0:"+healthPort)
	}
	for i, m := range members {
		if fromHub, fromOther := hub.dials(address(i), healthPort), members[1-i].dials(address(i), healthPort); !fromHub ||
			fromOther {
			t.Fatalf("m%d can be reached from the bus's machine: %t, and from the other member: %t", i+1, fromHub, fromOther)
		}
		contains(t, m.run("doctor"), busHost+":4222 over TLS 1.3")
	}
	contains(t, members[0].must("bash", "-c", "head -n 1 </dev/tcp/"+busHost+"/4222"), `"tls_required":true`)

	hub.run("cordon", "m2")
	guest := harness.Guest() + ", -witness, " + hub.Path("witness")
	hub.run("apply", "-f", hub.Write("counter.yaml",
		strings.Replace(counter, "$GUEST, -payload, 2", guest+", -payload, 64", 1)))
	if first := hub.AwaitSighting("started", 1); first.Member != "m1" {
		t.Fatalf("it started as %+v", first)
	}
	hub.Await("the counter to run", func() bool { return strings.Contains(hub.run("ps"), "running") })
	hub.run("uncordon", "m2")
	hub.run("move", "counter", "m2")
	hub.checkResumed("m2")

	hub.Await("the source's copy to go", func() bool {
		left, _ := filepath.Glob(members[0].Home + "/members/m1/directories/*") // The pattern is sound.
		return len(left) == 0
	})
	privileged[0].ip("link add peer type veth peer name peer netns " + holders[1])
	for i := range privileged {
		privileged[i].ip("link set peer up", "route add "+address(1-i)+" dev peer src "+address(i))
	}
	hub.run("move", "counter", "m1")
	_, row, _ := strings.Cut(members[0].must("cat", "/proc/net/dev"), "peer:")
	if received, _ := strconv.Atoi(strings.Fields(row)[0]); received < 32<<20 {
		t.Errorf("only %d bytes of 64 MiB have come over the link between the members", received)
	}
}
