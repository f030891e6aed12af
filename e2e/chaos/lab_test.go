//go:build linux

package chaos

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/chaos/audit"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// patience is only ever used up by a run that fails.
	patience  = 2 * time.Minute
	pollEvery = 200 * time.Millisecond
	lostAfter = 15 * time.Second
	// notesDir is shared with confined guests.
	notesDir = "notes"
)

var (
	servers = []string{"s1", "s2", "s3"}
	members = []string{"m1", "m2", "m3", "m4"}
)

// lab is three servers and four members. Only the test's own goroutine may use it.
type lab struct {
	t *testing.T
	// dir has the logs, and stays if the run fails.
	dir      string
	machines map[string]*machine
	// client is the owner's, and confined that of another user.
	client, confined *client.Client
	outages          []audit.Outage
}

func newLab(t *testing.T) *lab {
	dir, err := os.MkdirTemp("", "sublet-chaos-")
	l := &lab{t: t, dir: dir, machines: map[string]*machine{}}
	l.must(err)
	t.Cleanup(l.close)
	l.ip("link set lo up", "link add lab type bridge", "address add 192.0.2.254/24 dev lab", "link set lab up")
	for _, name := range slices.Concat(servers, members) {
		l.addMachine(name)
	}
	l.startBus()
	home := l.machines["s1"]
	l.must(errors.Join(os.Mkdir(l.path(notesDir), 0o700), os.Chmod(l.path(notesDir), 0o777)))
	for _, name := range members {
		l.machines[name].serve("agent", "join", home.sublet("invite", "member", name), "--owner", "admin",
			"--share", harness.Bin, "--share", l.path(notesDir)+":rw")
	}
	for _, name := range members {
		agent := l.machines[name].services[0]
		agent.awaitReady(1)
		agent.args = []string{"serve", "agent"}
	}
	l.client, err = client.Connect(client.Options{Home: home.home})
	l.must(err)
	l.awaitReplicated()
	l.execute("env", "SUBLET_HOME="+l.path("ann"), harness.Sublet(), "login", home.sublet("invite", "user", "ann"))
	l.confined, err = client.Connect(client.Options{Home: l.path("ann")})
	l.must(err)
	return l
}

// startBus follows docs/fleet.md. On s3 the server and the leader then run apart, so that either can fail alone.
func (l *lab) startBus() {
	flags := func(name string) []string {
		var peers []string
		for _, other := range servers {
			if other != name {
				peers = append(peers, l.machines[other].address)
			}
		}
		return []string{"--listen", l.machines[name].address + ":4222", "--peers", strings.Join(peers, ",")}
	}
	up := append([]string{"up", "--members", "0"}, flags("s1")[:2]...)
	for _, setting := range append(slices.Clone(harness.Calm), fmt.Sprint("lost_after=", lostAfter), "move_timeout=20s") {
		up = append(up, "--set", setting)
	}
	first := l.machines["s1"].serve("up", up...)
	first.awaitReady(1)
	join := func(name, role string) *service {
		return l.machines[name].serve(role,
			append([]string{"join", first.sublet("invite", "server", name)}, flags(name)...)...)
	}
	second, third := join("s2", "up"), join("s3", "bus")
	second.awaitReady(1)
	third.awaitReady(1)
	third.end(syscall.SIGINT)
	first.end(syscall.SIGINT)
	first.args, second.args, third.args = append([]string{"up"}, flags("s1")...), []string{"up"}, []string{"serve", "bus"}
	third.start()
	first.start()
	first.awaitReady(2)
	third.serve("leader", "serve", "leader")
}

func (l *lab) awaitReplicated() {
	l.await("every store to be on three servers", func() bool {
		checkup, err := l.client.Doctor(l.t.Context(), client.DoctorOptions{})
		return err == nil && slices.ContainsFunc(checkup.GetFindings(), func(f *pb.Finding) bool {
			return f.GetCheck() == "stores" && f.GetVerdict() == pb.Verdict_VERDICT_OK &&
				strings.Contains(f.GetDetail(), "3 servers")
		})
	})
}

func (l *lab) close() {
	if l.t.Failed() {
		for _, view := range [][]string{{"events"}, {"ps", "--all"}, {"members"}, {"doctor"}} {
			output, _ := l.machines["s1"].command(view...).CombinedOutput() // What it says is all that is wanted.
			_ = os.WriteFile(l.path(view[0]+".txt"), output, 0o644)
		}
	}
	for _, c := range []*client.Client{l.client, l.confined} {
		if c != nil {
			c.Close()
		}
	}
	for _, m := range l.machines {
		m.signalAll(syscall.SIGKILL)
		if said, err := os.ReadFile(filepath.Join(m.home, "members", m.name, "keeper", "keeper.log")); err == nil {
			l.must(os.WriteFile(l.path(m.name+".keeper.log"), said, 0o644))
		}
		// Then they cannot be removed either.
		_, _ = syscall.Unmount(m.home, syscall.MNT_DETACH), syscall.Unmount(m.network, syscall.MNT_DETACH)
	}
	logs, _ := filepath.Glob(l.path("*.log")) // The pattern is sound.
	for _, log := range logs {
		if said, _ := os.ReadFile(log); strings.Contains(string(said), "DATA RACE") ||
			strings.Contains(string(said), "\ngoroutine ") {
			l.t.Errorf("%s shows a crash or a race", log)
		}
	}
	if l.t.Failed() {
		l.t.Logf("the logs, events and guests' notes are in %s\nreplay the same faults with: make chaos SEED=%d DURATION=%s",
			l.dir, *seed, *duration)
	} else {
		l.must(os.RemoveAll(l.dir))
	}
}

func (l *lab) path(names ...string) string { return filepath.Join(l.dir, filepath.Join(names...)) }

func (l *lab) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l *lab) execute(program string, args ...string) {
	if output, err := exec.CommandContext(l.t.Context(), program, args...).CombinedOutput(); err != nil {
		l.t.Fatalf("%s %v: %v\n%s", program, args, err, output)
	}
}

func (l *lab) ip(commands ...string) {
	for _, command := range commands {
		l.execute("ip", strings.Fields(command)...)
	}
}

func (l *lab) services() (all []*service) {
	for _, name := range slices.Concat(servers, members) {
		all = append(all, l.machines[name].services...)
	}
	return all
}

// pause also looks for services that have ended by themselves.
func (l *lab) pause(d time.Duration) {
	time.Sleep(d)
	for _, s := range l.services() {
		s.supervise()
	}
}

// reaches reports whether a condition came to hold.
func (l *lab) reaches(done func() bool) bool { return l.reachesWithin(patience, done) }

func (l *lab) reachesWithin(limit time.Duration, done func() bool) bool {
	for deadline := time.Now().Add(limit); !done(); l.pause(pollEvery) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func (l *lab) await(what string, done func() bool) {
	l.t.Helper()
	if !l.reaches(done) {
		l.t.Fatalf("gave up waiting for %s", what)
	}
}
