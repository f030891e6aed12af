//go:build linux

package pools

import (
	"bytes"
	"encoding/base64"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var base64Word = regexp.MustCompile(`[A-Za-z0-9+/]{8,}=*`)

// readable adds to a payload what its bytes fields hold, which JSON shows in base64.
func readable(payload []byte) []byte {
	text := bytes.Clone(payload)
	for _, word := range base64Word.FindAll(payload, -1) {
		text, _ = base64.StdEncoding.AppendDecode(text, word) // Other words are already there as they are.
	}
	return text
}

func TestSecretsCrossTheBusSealedAndOnlyToTheirAsker(t *testing.T) {
	l := newLab(t, github.Options{})
	admin := l.Bus()
	everything, err := admin.SubscribeSync(">")
	l.Must(err)
	l.Must(admin.Flush())
	l.apply("ci")
	l.awaitBegun(l.hub.Run(repository, "CI", held(1)), 1)
	runner := l.awaitCalm("ci", 0, 1).GetRunners()[0].GetName()

	l.Must(admin.Flush())
	pending, _, err := everything.Pending()
	l.Must(err)
	sealedFor := fleet.Set{}
	for range pending {
		msg, err := everything.NextMsgWithContext(t.Context())
		l.Must(err)
		text := readable(msg.Data)
		for _, secret := range append(l.hub.Configs(), github.Token, hookSecret) {
			if bytes.Contains(text, []byte(secret)) {
				t.Fatalf("%s carried the secret %q", msg.Subject, secret)
			}
		}
		if bytes.Contains(msg.Data, []byte(`"sealed"`)) {
			sealedFor.Add(strings.Split(msg.Subject, ".")[1])
		}
	}
	if !sealedFor.Has(fleet.WarmPool) || !sealedFor.Has("m1") {
		t.Errorf("the answers to the service and to its member were not both seen, only %v", sealedFor.Sorted())
	}

	ask := func(caller, verb string, req, reply proto.Message) error {
		id, err := auth.Issue(home.Home(l.Home), caller)
		l.Must(err)
		nc, err := bus.Connect(id)
		l.Must(err)
		defer nc.Close()
		return bus.Call(t.Context(), nc, bus.API(caller, verb), req, reply)
	}
	again := &pb.JitRequest{Keyspace: fleet.Admin, Name: runner, BoxKey: seal.NewKey().Public()}
	for _, c := range []struct {
		caller, verb string
		code         uint32
	}{{fleet.Admin, bus.Runners, fleet.Forbidden}, {fleet.Admin, bus.Jit, fleet.Forbidden},
		{"m2", bus.Jit, fleet.Forbidden}, {"m1", bus.Jit, fleet.Conflict}} {
		if err := ask(c.caller, c.verb, again, &pb.JitReply{}); fleet.CodeOf(err) != c.code {
			t.Errorf("%s asked for %s and got %v, want code %d", c.caller, c.verb, err, c.code)
		}
	}
	page := &pb.PoolPage{}
	if err := ask(fleet.Metrics, bus.Pools, &pb.ListRequest{}, page); err != nil || len(page.GetPools()) != 1 {
		t.Errorf("the metrics collector sees %v, %v", page, err)
	}
}
