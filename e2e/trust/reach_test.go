//go:build linux

package trust

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestExecIsConfinedAsItsGuestIs(t *testing.T) {
	t.Parallel()
	for name, a := range agents {
		t.Run(name, func(t *testing.T) {
			admin := found(t, 0)
			alice, m := login(t, admin, "alice"), a.prepare(t)
			a.join(t, admin, m, "box")
			owners := m.Write("owners", "")
			alice.Run("secret", "set", "TOKEN", "--file", alice.Write("token", "open sesame"))
			alice.Apply(
				`{kind: program, name: idle, secrets: [TOKEN], command: [sh, -c, 'id -u >uid; echo up; exec sleep 600']}`)
			awaitLogs(t, alice, "idle", "up")
			alice.AwaitRunning("idle", "")

			alice.Run("exec", "idle", "--", "sh", "-ec",
				`test "$(id -u)" = "$(cat uid)"; test "$(id -u)" != 0; mktemp >/dev/stdout`)
			contains(t, alice.Run("exec", "idle", "--", "printenv", "TOKEN"), "open sesame")
			if a.without != "namespaces" &&
				strings.Contains(alice.Run("exec", "idle", "--", "sh", "-c", "cat /proc/[0-9]*/comm || :"), "sleep") {
				t.Error("the guest's processes are in view")
			}
			refuses(t, alice, "owners", "exec", "idle", "--", "cat", owners)
			if _, stderr, code := alice.Try("exec", "idle", "--", "no-such-program"); code != 127 {
				t.Errorf("a missing program gave %d: %s", code, stderr)
			}

			terminal := alice.OnTerminal(30, 90, "exec", "-it", "idle", "--", "sh", "-ec",
				`trap "exit 9" INT; file=$(mktemp); echo "$(tty) $(stty size </dev/tty)" >/dev/stdout; read line; test -e $file; echo "got $line"; while :; do sleep 0.05 || :; done`)
			terminal.Type("", " 30 90\r\n")
			terminal.Type("", "/dev/")
			// Another command must leave this one's temporary files alone.
			alice.Run("exec", "idle", "--", "true")
			terminal.Type("hello\r", "got hello")
			if terminal.Type("\x03", ""); terminal.Wait() != 9 {
				t.Error("Ctrl-C did not reach the command")
			}

			server := alice.Start(harness.Sublet(), "exec", "idle", "--", harness.Guest(), "-echo", ":0")
			_, address := alice.Forward("idle", server.AwaitOutput(`listening at .*:(\d+)\n`))
			if got, err := harness.Exchange(address, []byte("from ")); string(got) != "from box" {
				t.Errorf("got %q: %v", got, err)
			}
			server.End(syscall.SIGINT)
			m.Await("the commands' temporary files to go", func() bool {
				left, err := filepath.Glob(filepath.Join(m.Home, "members", "box", "directories", "*", "tmp.exec*"))
				return err == nil && len(left) == 0
			})
		})
	}
}

func TestWhoMayReachIntoAGuest(t *testing.T) {
	admin := found(t, 0)
	alice, bob, carol := login(t, admin, "alice", "--keyspace", "lab"), login(t, admin, "bob", "--keyspace", "lab"),
		login(t, admin, "carol")
	agent{root: os.Geteuid() == 0}.join(t, admin, newHome(t), "box", "--owner", "alice")
	const program = "{kind: program, name: %s, keyspace: lab, command: [sleep, '600'], needs: {ports: 1}}"
	alice.Apply(fmt.Sprintf(program, "owners"))
	bob.Apply(fmt.Sprintf(program, "guest"))
	for name, user := range map[string]*harness.Fleet{"owners": alice, "guest": bob} {
		user.Await(name+" to run a command", func() bool {
			_, _, code := user.Try("exec", "--keyspace", "lab", name, "--", "true")
			return code == 0
		})
	}

	t.Run("unconfined", func(t *testing.T) {
		for _, user := range []*harness.Fleet{bob, admin} {
			refuses(t, user, "only alice may", "exec", "--keyspace", "lab", "owners", "--", "true")
		}
		for _, user := range []*harness.Fleet{alice, admin} {
			user.Run("exec", "--keyspace", "lab", "guest", "--", "true")
		}
	})

	work := &pb.WorkDetail{}
	must(t, asUser(t, bob).ask(t, bus.Show, &pb.NameRequest{Keyspace: "lab", Name: "guest"}, work))
	dial := func(c caller, req *pb.ReachRequest) error {
		req.Directory = work.GetPlacements()[0].GetDirectory()
		request, err := bus.Encode(req)
		must(t, err)
		conn, err := tunnel.Dial(within(t), c.Conn, c.name, "box", request)
		if err == nil {
			conn.Close(nil)
		}
		return err
	}

	t.Run("strangers", func(t *testing.T) {
		for what, req := range map[string]*pb.ReachRequest{
			"ran a command":  {Purpose: &pb.ReachRequest_Exec{Exec: &pb.ExecRequest{Command: []string{"true"}}}},
			"reached a port": {Purpose: &pb.ReachRequest_Forward{Forward: &pb.ForwardRequest{Trial: true}}},
		} {
			must(t, dial(asUser(t, bob), req))
			forbidden(t, "carol "+what+" in another keyspace", dial(asUser(t, carol), req))
		}
	})

	t.Run("ports", func(t *testing.T) {
		owners, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		must(t, err)
		defer func() { _ = owners.Close() }()
		port := owners.Addr().(*net.TCPAddr).Port
		// The owner's work is in the machine's network. It has that port too, at another address.
		must(t, asUser(t, bob).ask(t, bus.Show, &pb.NameRequest{Keyspace: "lab", Name: "owners"}, work))
		alice.Start(harness.Sublet(), "exec", "--keyspace", "lab", "owners", "--", harness.Guest(), "-echo",
			fmt.Sprint("127.0.0.2:", port)).AwaitOutput("listening")
		err = dial(asUser(t, bob), &pb.ReachRequest{Purpose: &pb.ReachRequest_Forward{
			Forward: &pb.ForwardRequest{Port: &pb.ForwardRequest_Number{Number: uint32(port)}},
		}})
		if err == nil {
			breach(t, "bob reached the owner's service")
		} else if !strings.Contains(err.Error(), "no process of owners/0 listens") {
			t.Error(err)
		}

		// Nor is its allotted port its own for being allotted.
		allotted := fmt.Sprint("127.0.0.1:", work.GetPlacements()[0].GetPorts()[0])
		squatter, err := new(net.ListenConfig).Listen(t.Context(), "tcp", allotted)
		must(t, err)
		defer func() { _ = squatter.Close() }()
		err = dial(asUser(t, bob), &pb.ReachRequest{Purpose: &pb.ReachRequest_Forward{Forward: &pb.ForwardRequest{}}})
		if err == nil {
			breach(t, "bob reached another program on the allotted port")
		} else if !strings.Contains(err.Error(), "no process of owners/0 listens") {
			t.Error(err)
		}
	})

	t.Run("subjects", func(t *testing.T) {
		root, user, eve := asUser(t, admin), asUser(t, carol), enrolEve(t, admin)
		for _, c := range []struct {
			from, to       caller
			others, proper string
		}{
			{user, root, bus.Tunnel("bob", "eve", "1"), bus.Tunnel("carol", "eve", "1")},
			{eve, root, bus.TunnelInbox("bob", "box", "2"), bus.TunnelInbox("bob", "eve", "2")},
			{root, user, bus.TunnelInbox("bob", "box", "3"), bus.TunnelInbox("carol", "box", "3")},
			{root, user, bus.Tunnel("bob", "box", "4"), bus.TunnelInbox("carol", "box", "4")},
			{root, eve, bus.Tunnel("bob", "box", "5"), bus.Tunnel("bob", "eve", "5")},
			{user, root, bus.TunnelInbox("bob", "box", "6"), bus.Tunnel("carol", "eve", "6")},
		} {
			heard := c.to.listen(t, c.others, c.proper)
			must(t, errors.Join(c.from.Publish(c.others, nil), c.from.Publish(c.proper, nil)))
			for _, msg := range before(t, heard, c.proper) {
				breach(t, "%s passed from %s to %s", msg.Subject, c.from.name, c.to.name)
			}
		}
	})
}
