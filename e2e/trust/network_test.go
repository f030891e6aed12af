//go:build linux

package trust

import (
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestEachGuestHasANetworkOfItsOwn(t *testing.T) {
	t.Parallel()
	for name, a := range map[string]agent{"root": {root: true}, "rootless": {}} {
		t.Run(name, func(t *testing.T) {
			admin := found(t, 0)
			alice, bob, m := login(t, admin, "alice"), login(t, admin, "bob"), a.prepare(t)
			service, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
			must(t, err)
			defer func() { _ = service.Close() }()
			shared := service.Addr().String()
			running := a.join(t, admin, m, "box", "--share-port", strings.TrimPrefix(shared, "127.0.0.1:"))

			for _, user := range []*harness.Fleet{alice, bob} {
				user.Apply("{kind: program, name: master, command: [$GUEST, -echo, '127.0.0.1:29500']}")
				awaitLogs(t, user, "master", "listening")
				user.AwaitRunning("master", "box")
			}
			const master = "connect:127.0.0.1:29500"
			if try(t, alice, "stranger", master)[master] == nil {
				breach(t, "a guest reached another's loopback")
			}
			for name, link := range map[string]string{"companion": "colocate_with: master", "producer": "feeds: [master]"} {
				alice.Apply(fmt.Sprintf("{kind: program, name: %s, %s, command: [%s, --try-and-stay, '%s']}",
					name, link, tester(t), master))
				contains(t, awaitLogs(t, alice, name, "finished"), master+"\tok")
			}

			alice.Apply(`{kind: program, name: echo, command: [$GUEST, -echo, ":${SUBLET_PORT}"], needs: {ports: 1},
				ready: {port: 0}}`)
			alice.Apply(`{kind: program, name: mute, command: [sleep, '600'], needs: {ports: 1}, ready: {port: 0}}`)
			alice.Apply(`{kind: program, name: checked, command: [$GUEST, -echo, '127.0.0.1:29500'],
				ready: {command: [bash, -c, ': </dev/tcp/127.0.0.1/29500']}}`)
			alice.AwaitRunning("checked", "box")
			alice.AwaitOutput("does not yet accept", "why", "mute")
			published := fmt.Sprint("127.0.0.1:", alice.AwaitRunning("echo", "box").GetPorts()[0])
			incoming, err := new(net.Dialer).DialContext(t.Context(), "tcp", published)
			must(t, err)
			defer incoming.Close()
			alice.Apply(fmt.Sprintf("{kind: program, name: caller, command: [bash, -c, 'cat <>/dev/tcp/%s >&0']}",
				strings.Replace(shared, ":", "/", 1)))
			must(t, service.(*net.TCPListener).SetDeadline(time.Now().Add(patience)))
			outgoing, err := service.Accept()
			must(t, err)
			defer outgoing.Close()

			running.End(syscall.SIGKILL)
			for _, conn := range []net.Conn{incoming, outgoing} {
				must(t, conn.SetDeadline(time.Now().Add(patience)))
				_, err = conn.Write([]byte{1})
				must(t, err)
				_, err = io.ReadFull(conn, make([]byte, 1))
				must(t, err)
			}
			if got, err := harness.Exchange(published, []byte("from ")); string(got) != "from box" {
				t.Errorf("without an agent, its port answered %q: %v", got, err)
			}

			m.Agent("box")
			allSucceed(t, try(t, bob, "later", "connect:"+shared))
			bob.Run("exec", "master", "--", "bash", "-c", ": </dev/tcp/127.0.0.1/29500")
			for _, args := range [][]string{{"master", "29500", "--local", "0"}, {"echo"}} {
				_, address := alice.Forward(args...)
				if got, err := harness.Exchange(address, []byte("from ")); string(got) != "from box" {
					t.Errorf("forward %v answered %q: %v", args, got, err)
				}
			}
		})
	}
}

func TestAMemberThatCanMakeNoNetworksTakesNoGuestsUnasked(t *testing.T) {
	admin, a := found(t, 0), agent{root: true, without: "namespaces"}
	alice := login(t, admin, "alice")
	a.join(t, admin, a.prepare(t), "box")
	alice.Apply("{kind: program, name: job, command: [sleep, '3600']}")
	placed := alice.AwaitPlacement("job", "to exist", func(*pb.PlacementView) bool { return true })
	if placed.GetMember() != "" {
		breach(t, "alice's work was placed on %s", placed.GetMember())
	}
	contains(t, alice.Run("doctor", "box"), "takes only the work of admin", "loopback", "--share-port all")
}
