//go:build linux

package trust

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAUserReachesOnlyTheirKeyspaces(t *testing.T) {
	admin := found(t, 2)
	alice, bob := login(t, admin, "alice", "--keyspace", "lab"), login(t, admin, "bob", "--keyspace", "lab")
	alice.Write("code/run", "#!/bin/sh\necho results\nexec sleep 3600\n")
	alice.Apply("{kind: program, name: thesis, command: [./run], ship: code, pin: m1}")
	alice.AwaitRunning("thesis", "m1")
	alice.Run("unpin", "thesis")
	alice.Run("move", "thesis", "m2")
	awaitLogs(t, alice, "thesis", "results")
	work, err := alice.Client().Show(t.Context(), "thesis")
	must(t, err)
	rightful, other := asUser(t, alice), asUser(t, bob)

	t.Run("logs", func(t *testing.T) {
		req, page := &pb.LogsRequest{Keyspace: "alice", Name: "thesis", Serial: work.GetProgram().GetSerial()}, &pb.LogPage{}
		must(t, rightful.ask(t, bus.Logs, req, page))
		contains(t, page.String(), "results")
		forbidden(t, "bob read alice's output", other.ask(t, bus.Logs, req, page))
	})

	t.Run("chunks", func(t *testing.T) {
		fetch := func(c caller, keyspace string) error {
			store := remote.Client{
				Conn: c.Conn, Caller: c.name, Holder: fleet.Store, Keyspace: keyspace, Grant: work.GetSpec().GetShip(),
			}
			_, _, err := content.Fetch(within(t), store, store.Grant)
			return err
		}
		must(t, fetch(rightful, "alice"))
		forbidden(t, "bob read alice's files", fetch(other, "alice"))
		forbidden(t, "a member that runs nothing of hers read alice's files", fetch(enrolEve(t, admin), "alice"))
		if err := fetch(other, "bob"); !errors.Is(err, content.ErrGone) {
			breach(t, "bob asked for alice's files in his own keyspace, and got the error %v", err)
		}
	})

	t.Run("traces", func(t *testing.T) {
		move := alice.Moves()[0]
		req := &pb.TraceRequest{TraceId: move.GetTraceId(), Move: move.GetId()}
		alice.Await("the trace", func() bool { return rightful.ask(t, bus.Trace, req, &pb.Trace{}) == nil })
		if other.ask(t, bus.Trace, req, &pb.Trace{}) == nil {
			breach(t, "bob read the trace of alice's move")
		}
	})

	t.Run("lists", func(t *testing.T) {
		for _, args := range [][]string{{"events"}, {"moves"}, {"ps", "--all"}} {
			contains(t, alice.Run(args...), "thesis")
			if shown := bob.Run(args...); strings.Contains(shown, "thesis") {
				breach(t, "bob's %v shows alice's work:\n%s", args, shown)
			}
		}
	})

	t.Run("work", func(t *testing.T) {
		const planted = "{kind: program, name: planted, keyspace: alice, command: [sleep, '3600'], replicas: 0}"
		refuses(t, bob, "not one of bob's", "apply", "-f", bob.Write("planted.yaml", planted))
		alice.Apply(planted)
		for _, args := range [][]string{
			{"ps"}, {"show", "thesis"}, {"why", "thesis"}, {"secret", "set", "KEY", "--file", alice.Write("key", "value")},
			{"secret", "list"},
			{"pin", "thesis", "m2"}, {"delete", "planted"},
		} {
			args = append(args, "--keyspace", "alice")
			refuses(t, bob, "not one of bob's", args...)
			alice.Run(args...)
		}
	})

	t.Run("shared", func(t *testing.T) {
		alice.Apply("{kind: program, name: joint, keyspace: lab, command: [sleep, '3600'], replicas: 0}")
		contains(t, bob.Run("ps", "--keyspace", "lab"), "joint")
		contains(t, admin.Run("ps", "--keyspace", "alice"), "thesis")
	})
}

func TestOnlyAnAdminRunsTheFleetAndEventsSayWho(t *testing.T) {
	admin := found(t, 1)
	bob, root := login(t, admin, "bob"), login(t, admin, "ruth", "--admin")
	login(t, admin, "carol")
	bob.Apply("{kind: program, name: job, command: [sleep, '3600'], replicas: 0}")
	for _, args := range [][]string{
		{"settings", "set", "hold=11s"}, {"cordon", "m1"}, {"uncordon", "m1"}, {"drain", "m1"},
		{"invite", "member"}, {"invite", "user", "carol"}, {"invite", "user", "bob", "--admin"},
		{"invite", "user", "bob", "--keyspace", "lab"}, {"revoke", "carol"},
	} {
		refuses(t, bob, "only an admin may", args...)
		root.Run(args...)
	}
	bob.Run("invite", "user", "bob")
	root.Run("delete", "job", "--keyspace", "bob")

	events := admin.Events()
	for kind, actor := range map[string]string{
		"program.created": "bob", "program.deleting": "ruth", "settings.changed": "ruth", "member.cordoned": "ruth",
		"identity.revoked": "ruth", "invitation.made": "bob",
	} {
		if !slices.ContainsFunc(events, func(e *pb.Event) bool { return e.GetKind() == kind && e.GetActor() == actor }) {
			t.Errorf("no %s names %s", kind, actor)
		}
	}
	contains(t, bob.Run("events"), "by ruth")
}
