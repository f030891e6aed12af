//go:build linux

package trust

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// holds also finds a value in base64, as JSON carries bytes, at each of its three alignments.
func holds(data []byte, value string) bool {
	forms := []string{value}
	for skip := range 3 {
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(value[skip:skip+(len(value)-skip)/3*3])))
	}
	return slices.ContainsFunc(forms, func(form string) bool { return bytes.Contains(data, []byte(form)) })
}

func TestSecrets(t *testing.T) {
	admin := found(t, 2)
	alice, tap := login(t, admin, "alice"), asUser(t, admin)
	heard := tap.listen(t, ">")
	secret, plain := rand.Text(), rand.Text()
	alice.Run("secret", "set", "TOKEN", "--file", alice.Write("value", secret))
	_, warning, _ := alice.Try("secret", "set", "SHORT", "--file", alice.Write("short", "abc"))
	contains(t, warning, "not masked")
	// The guest prints the value in two writes, and the second only once the first has been read.
	alice.Write("code/run", `#!/bin/sh
printf %s "$TOKEN" | sha256sum
printf 'plain=%s secret=%.10s' "$PLAIN" "$TOKEN"
until [ -e go-on ]; do sleep 0.02; done
echo "${TOKEN#??????????} end on $SUBLET_MEMBER"
exec sleep 3600
`)
	alice.Apply("{kind: program, name: job, command: [./run], ship: code, secrets: [TOKEN], env: {PLAIN: " + plain +
		"}, pin: m1}")
	awaitLogs(t, alice, "job", "secret=")
	must(t, os.WriteFile(filepath.Join(admin.Work(alice.AwaitRunning("job", "m1")), "go-on"), nil, 0o644))
	awaitLogs(t, alice, "job", "end on m1")

	t.Run("members", func(t *testing.T) {
		work, err := alice.Client().Show(t.Context(), "job")
		must(t, err)
		key, reply, opened := seal.NewKey(), &pb.UnsealReply{}, &pb.SecretValues{}
		req := &pb.UnsealRequest{Spec: work.GetProgram().GetSpec(), BoxKey: key.Public()}
		must(t, asMember(t, admin, "m1").ask(t, bus.Unseal, req, reply))
		if must(t, key.Open(reply.GetSealed(), opened)); string(opened.GetValues()["TOKEN"]) != secret {
			t.Errorf("m1 was given %v", opened)
		}
		for _, c := range []caller{asMember(t, admin, "m2"), asUser(t, alice), tap} {
			forbidden(t, c.name+", which does not run the work, was given its secret", c.ask(t, bus.Unseal, req, reply))
		}
	})

	alice.Run("unpin", "job")
	alice.Run("move", "job", "m2")
	logs := awaitLogs(t, alice, "job", "end on m2")

	t.Run("logs", func(t *testing.T) {
		if strings.Count(logs, fmt.Sprintf("%x", sha256.Sum256([]byte(secret)))) != 2 {
			t.Errorf("the guest did not have the value on both members:\n%s", logs)
		}
		if strings.Count(logs, "plain="+plain+" secret=*** end") != 2 {
			breach(t, "the value is not masked:\n%s", logs)
		}
	})

	// The bucket, the events, the logs and the spans all pass over the bus.
	// The plain variable shows that a search would find a value.
	t.Run("bus", func(t *testing.T) {
		alice.Run("trace", alice.Moves()[0].GetId())
		must(t, tap.Publish("end", nil))
		var withPlain, all string
		for _, msg := range before(t, heard, "end") {
			data := fmt.Append(msg.Data, msg.Subject, msg.Header)
			if holds(data, secret) {
				breach(t, "the value passed in the clear on %s", msg.Subject)
			}
			if all += " " + msg.Subject; holds(data, plain) {
				withPlain += " " + msg.Subject
			}
		}
		contains(t, withPlain, bus.Key("spec."), "sublet.log.")
		contains(t, all, bus.Key("secret."), bus.Event("secret.set"), bus.Span("m2"))
	})

	t.Run("disk", func(t *testing.T) {
		var withPlain string
		must(t, filepath.WalkDir(admin.Dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				data, _ := os.ReadFile(path) // The fleet is running, and has just removed it.
				if holds(data, secret) {
					breach(t, "the value is in %s", path)
				}
				if holds(data, plain) {
					withPlain += " " + path
				}
			}
			return nil
		}))
		contains(t, withPlain, bus.FleetStream)
	})
}
