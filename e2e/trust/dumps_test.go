//go:build linux

package trust

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAStoredDumpShowsNoSecret(t *testing.T) {
	harness.NeedCRIU(t)
	t.Parallel()
	admin := newHome(t)
	admin.Env = append(admin.Env, "PATH="+os.Getenv("PATH"))
	admin.Up(2, harness.Calm...)
	alice, tap := login(t, admin, "alice"), asUser(t, admin)
	heard := tap.listen(t, "$O."+bus.BlobsBucket+".>", "end")
	secret, plain := rand.Text(), rand.Text()
	alice.Run("secret", "set", "TOKEN", "--file", alice.Write("value", secret))
	alice.Apply("{kind: task, name: job, migrate: process, snapshot_every: 10s, secrets: [TOKEN], pin: m1, " +
		"command: [sh, -c, 'echo " + plain + " > file; exec sleep 3600']}")
	placed := alice.AwaitPlacement("job", "to have a dump", func(p *pb.PlacementView) bool {
		return p.GetSnapshot().GetImage() != ""
	})

	// A backup has these same messages. The guest's file shows that a search would find a value in them.
	must(t, tap.Publish("end", nil))
	var stored strings.Builder
	for _, msg := range before(t, heard, "end") {
		stored.Write(msg.Data)
	}
	if strings.Contains(stored.String(), secret) {
		breach(t, "the store has the secret in the clear")
	}
	if !strings.Contains(stored.String(), plain) {
		t.Error("the guest's file is not among what was stored")
	}

	req := &pb.UnsealRequest{Directory: placed.GetDirectory(), BoxKey: seal.NewKey().Public()}
	must(t, asMember(t, admin, "m1").ask(t, bus.Unseal, req, &pb.UnsealReply{}))
	for _, c := range []caller{asMember(t, admin, "m2"), asUser(t, alice), tap} {
		forbidden(t, c.name+", which does not run the work, was given its key", c.ask(t, bus.Unseal, req, &pb.UnsealReply{}))
	}
}
