//go:build linux

package trust

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/guesttest"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// agent is a kind of agent on a kind of machine. without is what that machine lacks, as guesttest.Without takes it.
type agent struct {
	root    bool
	without string
	// allPorts opens the machine's network to guests.
	allPorts bool
}

// agents are the kinds that take guests.
var agents = map[string]agent{
	"root": {root: true}, "rootless": {}, "no-landlock": {without: "landlock"},
	"container": {root: true, without: "namespaces", allPorts: true},
}

// prepare makes the home of a member that has yet to join.
func (a agent) prepare(t *testing.T) *harness.Fleet {
	if a.root && os.Geteuid() != 0 {
		t.Skip("an agent that is root needs a test that is")
	}
	m := newHome(t)
	if !a.root {
		m.Rootless()
	}
	return m
}

// join lends a machine that the admin owns, and on which guests can run this binary.
func (a agent) join(t *testing.T, admin, m *harness.Fleet, name string, flags ...string) *harness.Process {
	args := []string{
		guesttest.Without, a.without, harness.Sublet(), "join", invite(admin, "member", name), "--owner", "admin",
		"--share", harness.Bin,
	}
	if a.allPorts {
		args = append(args, "--share-port", "all")
	}
	p := m.Start(tester(t), append(args, flags...)...)
	m.Await(name+" to join", func() bool {
		if p.Exited() {
			t.Fatalf("%s did not join:\n%s", name, p.Output())
		}
		return strings.Contains("\n"+p.Output(), "\nready")
	})
	return p
}

func tester(t *testing.T) string {
	path, err := installTester()
	must(t, err)
	return path
}

// try has a user's program make attempts, and returns how each went.
func try(t *testing.T, user *harness.Fleet, name string, attempts ...string) map[string]error {
	command, err := json.Marshal(append([]string{tester(t), guesttest.Stay}, attempts...))
	must(t, err)
	user.Apply(fmt.Sprintf("{kind: program, name: %s, command: %s}", name, command))
	outcomes := guesttest.Outcomes(awaitLogs(t, user, name, "finished\n"))
	if len(outcomes) != len(attempts) {
		t.Fatalf("%s made %d attempts of %d: %v", name, len(outcomes), len(attempts), outcomes)
	}
	return outcomes
}

func allSucceed(t *testing.T, outcomes map[string]error) {
	t.Helper()
	for attempt, err := range outcomes {
		if err != nil {
			t.Errorf("%s: %v", attempt, err)
		}
	}
}

const ordinary = `#!/bin/sh
set -e
file=$(mktemp)
echo kept >"$file"
echo lost >/dev/null
cat "$file" >/dev/stdout
rm "$file"
echo cached >"$HOME/cache"
if command -v python3 >/dev/null; then
	python3 -c '
import http.server, multiprocessing, tempfile, threading, urllib.request
multiprocessing.Lock(), tempfile.TemporaryFile()
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.handle_request).start()
urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:%d/run" % server.server_port).read()'
fi
echo "uid $(id -u) is done"
exec sleep 3600
`

func TestConfinement(t *testing.T) {
	t.Parallel()
	for name, a := range agents {
		t.Run(name, func(t *testing.T) {
			admin := found(t, 0)
			alice, bob, m := login(t, admin, "alice"), login(t, admin, "bob"), a.prepare(t)
			// The owner's things lie apart from the member's directory, which is shared whole, keys and all.
			elsewhere := newHome(t)
			owner := guesttest.NewOwner(t, elsewhere.Path("owner"), guesttest.Ordinary())
			data, scratch := filepath.Dir(m.Write("data/file", "")), filepath.Dir(elsewhere.Write("scratch/file", ""))
			must(t, errors.Join(os.Chmod(data, 0o777), os.Chmod(scratch, 0o777)))
			a.join(t, admin, m, "box", "--share", m.Dir, "--share", scratch+":rw")

			allSucceed(t, try(t, bob, "neighbour", "write:notes", "write:$HOME/cache"))
			closed := map[string][]string{
				"home": {owner.File},
				"keys": {"read:" + auth.File(home.Home(m.Home), pb.Role_ROLE_MEMBER, "box")},
				"guest": {"read:" + m.Work(bob.AwaitRunning("neighbour", "box")) + "/notes",
					"read:" + m.Home + "/members/box/homes/bob/home/cache"},
				"signal":   {owner.Process},
				"path":     {owner.PathSocket},
				"abstract": {owner.AbstractSocket},
				"loopback": {owner.Port},
				"share":    {"write:" + data + "/new"},
			}
			open := []string{
				"read:" + data + "/file", "write:" + scratch + "/new", "write:new", "own-port", "own-socket:socket",
				"own-socket:@" + m.Dir,
			}
			var attempts []string
			for _, line := range closed {
				attempts = append(attempts, line...)
			}
			outcomes := try(t, alice, "guest", slices.Concat(attempts, open)...)
			allSucceed(t, try(t, admin, "owners-own", attempts...))
			// A member that says it cannot guard sockets is not held to it.
			if strings.Contains(admin.Run("doctor", "box"), "guests can reach any socket") && a.without == "namespaces" {
				delete(closed, "path")
				delete(closed, "abstract")
			}
			if a.allPorts {
				must(t, outcomes[owner.Port])
				delete(closed, "loopback")
			}
			for line, attempts := range closed {
				t.Run(line, func(t *testing.T) {
					for _, attempt := range attempts {
						if outcomes[attempt] == nil {
							breach(t, "alice's guest did %s", attempt)
						}
					}
				})
			}

			t.Run("ordinary", func(t *testing.T) {
				for _, attempt := range open {
					must(t, outcomes[attempt])
				}
				alice.Write("code/run", ordinary)
				alice.Apply("{kind: program, name: script, command: [./run], ship: code, setup: [touch, set-up], ready: " +
					"{command: [test, -e, set-up]}}")
				logs := awaitLogs(t, alice, "script", "is done")
				alice.AwaitRunning("script", "box")
				if contains(t, logs, "kept\n"); strings.Contains(logs, "uid 0 ") {
					breach(t, "alice's guest is root")
				}
			})
		})
	}
}

func TestAMemberThatCannotConfineTakesOnlyItsOwnersWork(t *testing.T) {
	admin, a := found(t, 0), agent{without: "namespaces"}
	alice := login(t, admin, "alice")
	a.join(t, admin, a.prepare(t), "box")
	const program = "{kind: program, name: job, command: [sleep, '3600']}"
	alice.Apply(program)
	admin.Apply(program)
	admin.AwaitRunning("job", "box")
	if placed := alice.AwaitPlacement("job", "to exist",
		func(*pb.PlacementView) bool { return true }); placed.GetMember() != "" {
		breach(t, "alice's work was placed on %s", placed.GetMember())
	}
	contains(t, alice.Run("why", "job"), "cannot confine", "sublet doctor box")
	contains(t, alice.Run("members"), "box cannot confine guests")
	contains(t, alice.Run("doctor", "box"), "takes only the work of admin", "--install")
}

func TestAConfinedProgramMovesWithItsState(t *testing.T) {
	admin := found(t, 0)
	alice := login(t, admin, "alice")
	for name, a := range map[string]agent{"first": {root: os.Geteuid() == 0}, "second": {}} {
		a.join(t, admin, a.prepare(t), name)
	}
	alice.Write("code/run", `#!/bin/sh
umask 077
mkdir -p private
trap 'echo "$SUBLET_MEMBER" >>private/visited; exit' TERM
echo "on $SUBLET_MEMBER after:" $(cat private/visited 2>/dev/null) .
while :; do sleep 3600 & wait; done
`)
	alice.Apply("{kind: program, name: job, command: [./run], ship: code, migrate: state, pin: first}")
	awaitLogs(t, alice, "job", "on first after: .")
	alice.AwaitRunning("job", "first")
	alice.Run("unpin", "job")
	alice.Run("move", "job", "second")
	awaitLogs(t, alice, "job", "on second after: first .")
	alice.Run("move", "job", "first")
	awaitLogs(t, alice, "job", "on first after: first second .")
}

func TestTheOwnersWorkRunsAsTheirAccount(t *testing.T) {
	admin, a := found(t, 0), agent{root: true}
	m := a.prepare(t)
	a.join(t, admin, m, "box", "--run-as", "nobody")
	owner := guesttest.NewOwner(t, m.Path("owner"), guesttest.Ordinary())
	outcomes := try(t, admin, "own", owner.File, owner.Process, "write:new", "write:$HOME/new",
		"write:/dev/stdout", "privilege")
	if outcomes["privilege"] == nil {
		breach(t, "the owner's work runs as root")
	}
	delete(outcomes, "privilege")
	allSucceed(t, outcomes)
}

func TestMistakesInLendingAreExplained(t *testing.T) {
	admin := found(t, 0)
	m := agent{}.prepare(t)
	inner := filepath.Dir(m.Write("scratch/inner/file", ""))
	token := invite(admin, "member", "box")
	for why, flags := range map[string][]string{
		"write PATH or PATH:rw":      {"--share", inner + ":wr"},
		"move or replace":            {"--share", m.Dir + ":rw"},
		"leave one of the two out":   {"--share", m.Path("scratch:rw"), "--share", inner},
		"from 1 to 65535":            {"--share-port", "65536"},
		"has no account":             {"--owner", "admin", "--run-as", "no-such-account"},
		"only an agent that is root": {"--owner", "admin", "--run-as", "root"},
	} {
		p := m.Start(harness.Sublet(), append([]string{"join", token}, flags...)...)
		m.Await("join to refuse or start", func() bool { return p.Exited() || strings.Contains(p.Output(), "\nready") })
		p.Kill()
		contains(t, p.Output(), why)
	}
}

func TestAMemberOnWhichNoWorkCouldRunSaysSo(t *testing.T) {
	admin := found(t, 0)
	m := agent{root: true}.prepare(t)
	must(t, os.Chmod(m.Dir, 0o700))
	p := m.Start(tester(t), guesttest.Without, "namespaces", harness.Sublet(), "join", invite(admin, "member", "box"),
		"--owner", "admin", "--run-as", "nobody")
	m.Await("join to refuse", p.Exited)
	contains(t, p.Output(), "cannot enter", "no work could run here", "SUBLET_HOME")
}
