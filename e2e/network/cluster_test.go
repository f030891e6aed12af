//go:build linux

package network

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// trio is the machines of a bus that starts as one server and grows to three.
type trio struct {
	machines  [3]*machine
	hosts     [3]string
	processes [3]*harness.Process
}

func newTrio(t *testing.T) *trio {
	c := &trio{}
	// The first is then cleaned up first, while there still is a bus from which to show a failed test's events.
	for i := range slices.Backward(c.hosts[:]) {
		c.machines[i], c.hosts[i] = newMachine(t), newHost()
	}
	return c
}

// foundTrio starts a calm fleet, grows its bus to three servers with these flags, and also returns the first machine.
func foundTrio(t *testing.T, flags ...string) (*trio, *machine) {
	c := newTrio(t)
	c.processes[0] = c.machines[0].up("--listen", c.hosts[0]+clientPort)
	c.grow(words("up"), flags...)
	return c, c.machines[0]
}

func (c *trio) peerFlags(i int) []string {
	return words("--peer-listen", c.hosts[i]+peerPort, "--peers", c.hosts[(i+1)%3]+peerPort+","+c.hosts[(i+2)%3]+peerPort)
}

// grow follows docs/fleet.md. The first server is running, and starts again with this command.
func (c *trio) grow(command []string, flags ...string) {
	first := c.machines[0]
	for i := 1; i < 3; i++ {
		token := first.invite("server", fmt.Sprint("s", i+1))
		c.processes[i] = c.machines[i].serve(slices.Concat(words("join", token, "--listen", c.hosts[i]+clientPort),
			c.peerFlags(i), flags)...)
	}
	if code := c.processes[0].End(syscall.SIGINT); code != 0 {
		first.t.Fatalf("the first server exited with %d", code)
	}
	c.processes[0] = first.serve(slices.Concat(command, c.peerFlags(0), flags)...)
}

// awaitReplicated waits until every store has a current copy on each of three servers.
func (m *machine) awaitReplicated() {
	m.t.Helper()
	m.Await("every store to be on three servers", func() bool {
		checkup, err := m.Client().Doctor(m.t.Context(), client.DoctorOptions{})
		return err == nil && slices.ContainsFunc(checkup.GetFindings(), func(f *pb.Finding) bool {
			return f.GetCheck() == "stores" && f.GetVerdict() == pb.Verdict_VERDICT_OK &&
				strings.Contains(f.GetDetail(), "3 servers")
		})
	})
}

// writer sets one new secret after another, and remembers those that were accepted.
type writer struct {
	mu       sync.Mutex
	accepted []string
	failures []error
	longest  time.Duration
}

func (w *writer) run(ctx context.Context, c *client.Client) {
	for n := 0; bus.Pause(ctx, 100*time.Millisecond); n++ {
		name, began := fmt.Sprint("W", n), time.Now()
		_, err := c.SetSecret(ctx, name, []byte("x"))
		w.mu.Lock()
		if w.longest = max(w.longest, time.Since(began)); err == nil {
			w.accepted = append(w.accepted, name)
		} else if ctx.Err() == nil {
			w.failures = append(w.failures, err)
		}
		w.mu.Unlock()
	}
}

func (w *writer) count() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.accepted)
}

// talkers number their lines, and note each start and their latest line outside their directories.
const talkers = `
kind: program
name: plain
command: [sh, -c, 'echo "$SUBLET_NAME" >>$DIR/starts; n=0; while sleep 0.1; do n=$((n+1)); echo $n; echo $n >>$DIR/$SUBLET_NAME.said; done']
migrate: fresh
require: [member=m1]
---
kind: program
name: leased
command: [sh, -c, 'echo "$SUBLET_NAME" >>$DIR/starts; n=0; while sleep 0.1; do n=$((n+1)); echo $n; echo $n >>$DIR/$SUBLET_NAME.said; done']
exclusive: true
require: [member=m2]
`

func (m *machine) read(name string) string {
	text, err := os.ReadFile(m.Path(name))
	m.Must(err)
	return string(text)
}

func TestAnyOneServerMayBeKilled(t *testing.T) {
	t.Parallel()
	c := newTrio(t)
	admin := c.machines[0]
	// Each server has a leader in its process, so some of the kills take the active one along.
	c.processes[0] = admin.up("--listen", c.hosts[0]+clientPort)
	// One member has to learn of the new servers, and the other has them in its token.
	admin.addMember("m1")
	c.grow(words("up"))
	admin.addMember("m2")
	admin.awaitReplicated()
	admin.Apply(talkers)
	admin.AwaitRunning("plain", "m1")
	admin.AwaitRunning("leased", "m2")
	before, epoch := admin.Events(), admin.Status().GetEpoch()

	var w writer
	var writing sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer writing.Wait()
	defer stop()
	writing.Go(func() { w.run(ctx, admin.Client()) })
	awaitWrites := func() {
		// One write may have been under way.
		enough := w.count() + 4
		admin.Await("writes to be accepted", func() bool { return w.count() >= enough })
	}
	for i, m := range c.machines {
		awaitWrites()
		c.processes[i].Kill()
		awaitWrites()
		m.serve("up")
		admin.awaitReplicated()
	}
	awaitWrites()
	stop()
	writing.Wait()

	t.Logf("%d writes, of which the slowest took %s", len(w.accepted), w.longest)
	if len(w.failures) > 0 {
		t.Errorf("writes failed: %v", w.failures)
	}
	secrets, err := admin.Client().Secrets(t.Context())
	admin.Must(err)
	for _, name := range w.accepted {
		if !slices.ContainsFunc(secrets, func(s *pb.Secret) bool { return s.GetName() == name }) {
			t.Errorf("the write of %s was accepted, and is lost", name)
		}
	}
	if after := admin.Status().GetEpoch(); after == epoch {
		t.Errorf("no leader was killed: it is still epoch %d", epoch)
	}
	admin.CheckEachEventOnce()
	for i, e := range admin.Events() {
		if i >= len(before) && e.GetKind() == "member.down" {
			t.Errorf("event %d: %s", i+1, e.GetText())
		}
	}
	if starts := strings.Fields(admin.read("starts")); len(starts) != 2 {
		t.Errorf("guests started as %v", starts)
	}
	for _, name := range words("plain", "leased") {
		said, logged := admin.read(name+".said"), ""
		admin.Await("the log of "+name+" to catch up",
			func() bool { logged = admin.run("logs", name); return len(logged) >= len(said) })
		if !strings.HasPrefix(logged, said) {
			t.Errorf("the log of %s has a gap: %s", name, strings.Join(strings.Fields(logged), " "))
		}
	}
}

// A machine that loses power closes no connection, and neither does a frozen process.
func TestWritesResumeWhenTheLeadersServerFreezes(t *testing.T) {
	t.Parallel()
	c, admin := foundTrio(t)
	admin.awaitReplicated()
	leading := fmt.Sprintf("name=%s epoch=", admin.Status().GetLeader())
	c.processes[slices.IndexFunc(c.processes[:], func(p *harness.Process) bool {
		return strings.Contains(p.Output(), leading)
	})].Signal(syscall.SIGSTOP)
	frozen := time.Now()
	_, err := admin.Client().SetSecret(t.Context(), "WRITTEN", []byte("x"))
	admin.Must(err)
	t.Logf("the write took %s", time.Since(frozen))
}

func TestThoseOnAServerThatIsCutOffTurnToAnother(t *testing.T) {
	t.Parallel()
	c, admin := foundTrio(t)
	admin.awaitReplicated()
	member, agent := admin.addMember("m1")
	agent.End(syscall.SIGINT)

	// Everyone dials the first server first. On another port for peers it takes clients, and neither finds the others nor
	// is found.
	c.processes[0].End(syscall.SIGINT)
	admin.start(harness.Sublet(), "up", "--members", "0", "--peer-listen", c.hosts[0]+":16223", "--peers",
		c.hosts[1]+":1,"+c.hosts[2]+":1")
	admin.Await("it to take clients", func() bool {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", c.hosts[0]+clientPort)
		return err == nil && conn.Close() == nil
	})
	member.serve("serve", "agent")
	admin.Apply(counter)
	admin.AwaitRunning("counter", "m1")
}

func TestOneServerGrowsToThree(t *testing.T) {
	t.Parallel()
	c := newTrio(t)
	admin := c.machines[0]
	c.processes[0] = admin.serve("up", "--members", "1", "--listen", c.hosts[0]+clientPort)
	admin.run(append(words("settings", "set"), harness.Calm...)...)
	alice := admin.addUser("alice")
	admin.startCounter("m1")
	admin.Write("code/show", "#!/bin/sh\necho shipped to $SUBLET_MEMBER\nexec sleep 600\n")
	admin.Apply("{kind: program, name: shipped, command: [./show], ship: code, migrate: fresh}")
	admin.Await("its output", func() bool { return strings.Contains(admin.run("logs", "shipped"), "shipped to m1") })
	before := admin.Events()

	c.grow(words("up"))
	contains(t, c.processes[0].Output(), "the fleet's data is now on the cluster")
	admin.Must(os.RemoveAll(filepath.Join(admin.Home, "store", "single.copied")))
	admin.awaitReplicated()
	admin.checkResumed("m1")
	admin.AwaitOutput(`(?s)started counter m1 1 .*saved counter m1 1 `, "logs", "counter")
	contains(t, alice.run("users"), "you are alice")
	after := admin.Events()
	if len(after) <= len(before) ||
		!slices.EqualFunc(before, after[:len(before)], func(a, b *pb.Event) bool { return a.GetText() == b.GetText() }) {
		t.Errorf("the events were\n%v\nand are\n%v", before, after)
	}
	// A new member can get the code only from the store.
	admin.addMember("m2")
	admin.AwaitRunning("shipped", "m1")
	admin.run("move", "shipped", "m2")
	admin.Await("its output", func() bool { return strings.Contains(admin.run("logs", "shipped"), "shipped to m2") })
}

func TestPeersNeedAFleetThatHasRunAlone(t *testing.T) {
	t.Parallel()
	c := newTrio(t)
	m := c.machines[0]
	m.says(1, slices.Concat(words("serve", "bus", "--listen", c.hosts[0]+clientPort), c.peerFlags(0)), "without --peers",
		"sublet invite server")
	m.up()
	m.says(2, words("join", m.invite("server", "s2")), "--peers")
	m.says(1, words("join", m.invite("server", "sublet")), "another name")
}
