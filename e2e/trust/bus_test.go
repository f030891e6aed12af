//go:build linux

package trust

import (
	"errors"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestNoCredentials(t *testing.T) {
	env, err := found(t, 0).Client().Env()
	must(t, err)
	dial := func(options ...nats.Option) error {
		nc, err := nats.Connect(env["NATS_URL"], append(options, nats.Timeout(patience))...)
		if err == nil {
			nc.Close()
		}
		return err
	}
	must(t, dial(nats.UserCredentials(env["NATS_CREDS"])))
	if err := dial(); err == nil {
		breach(t, "the bus took a connection with no credentials")
	} else if !bus.Refused(err) {
		t.Error(err)
	}
}

func TestAMemberSpeaksAndListensOnlyAsItself(t *testing.T) {
	f := found(t, 0)
	eve := enrolEve(t, f)

	t.Run("speaking", func(t *testing.T) {
		for _, subject := range []func(member string) string{
			bus.Beat, bus.Sample, bus.Span,
			func(member string) string { return bus.Log(member, "alice", "job", 1, "0") },
			func(member string) string { return bus.API(member, bus.Unseal) },
			func(member string) string { return bus.Blob(member, fleet.Store) },
			func(member string) string { return bus.BlobInbox("target", member) + ".1" },
		} {
			heard := asUser(t, f).listen(t, subject("victim"), subject("eve"))
			must(t, errors.Join(eve.Publish(subject("victim"), nil), eve.Publish(subject("eve"), nil)))
			for _, msg := range before(t, heard, subject("eve")) {
				breach(t, "eve published on %s", msg.Subject)
			}
		}
	})

	t.Run("listening", func(t *testing.T) {
		admin := asUser(t, f)
		for _, subject := range []func(member string) string{
			bus.Assign,
			func(member string) string { return bus.Inbox(member) + ".reply" },
			func(member string) string { return bus.Blob("target", member) },
			func(member string) string { return "sublet.stored." + member + ".job" },
		} {
			heard := eve.listen(t, subject("victim"), subject(bus.Any), subject("eve"))
			must(t, errors.Join(admin.Publish(subject("victim"), nil), admin.Publish(subject("eve"), nil)))
			for _, msg := range before(t, heard, subject("eve")) {
				breach(t, "eve heard %s", msg.Subject)
			}
		}
	})
}

func TestAMemberCannotAddToTheOutputOfWorkThatItWasNotGiven(t *testing.T) {
	f := found(t, 0)
	eve := enrolEve(t, f)
	f.Apply("{kind: program, name: service, command: ['true']}")
	f.Run("run", "--detach", "--no-ship", "--name", "job", "--", "true")
	for _, name := range []string{"service", "job"} {
		for guess := range 2*f.Status().GetVersion() + 2 {
			must(t, eve.Publish(bus.Log("eve", fleet.Admin, name, guess, "0"), []byte("guessed\n")))
		}
		// With the serial, as an order has it, the same means work. This line is stored after the others.
		work, err := f.Client().Show(within(t), name)
		must(t, err)
		must(t, eve.PublishMsg(&nats.Msg{
			Subject: bus.Log("eve", fleet.Admin, name, work.GetProgram().GetSerial(), "0"), Data: []byte("given\n"),
			Header: nats.Header{bus.LogRunHeader: {"given"}},
		}))
		if output := awaitLogs(t, f, name, "given"); strings.Contains(output, "guessed") {
			breach(t, "the output of %s is %q", name, output)
		}
	}
}

func TestUsersAndMembersCannotGoRoundTheServices(t *testing.T) {
	f := found(t, 0)
	for _, c := range []caller{asUser(t, login(t, f, "bob")), enrolEve(t, f)} {
		admin, own, inbox := asUser(t, f), bus.API(c.name, bus.Status), bus.Inbox(c.name)+".own"
		closed := []string{
			"$JS.API.DIRECT.GET." + bus.LogsStream, bus.Key("planted"), bus.Assign("victim"), bus.API(fleet.Admin, bus.Set),
		}
		heard := admin.listen(t, append(closed, own)...)
		for _, subject := range append(closed, own) {
			must(t, c.Publish(subject, nil))
		}
		for _, msg := range before(t, heard, own) {
			breach(t, "%s published on %s", c.name, msg.Subject)
		}

		closed = []string{
			bus.Log("victim", "alice", "job", 1, "0"), bus.Inbox("alice") + ".reply", bus.API("alice", bus.Apply),
		}
		heard = c.listen(t, append(closed, ">", inbox)...)
		for _, subject := range append(closed, inbox) {
			must(t, admin.Publish(subject, nil))
		}
		for _, msg := range before(t, heard, inbox) {
			breach(t, "%s heard %s", c.name, msg.Subject)
		}
	}
}

// The keys aimed at are new ones, so that a breach leaves a fleet which can still tell of it.
func TestAReplySubjectCannotReachTheDocument(t *testing.T) {
	f := found(t, 0)
	admin, bob, eve := asUser(t, f), asUser(t, login(t, f, "bob")), enrolEve(t, f)
	js, err := jetstream.New(admin.Conn)
	must(t, err)
	document, err := js.KeyValue(t.Context(), bus.FleetBucket)
	must(t, err)
	// A write of the admin's gets in by the same subjects, and is stored after whatever was sent before it.
	untouched := func(t *testing.T, key string) {
		t.Helper()
		must(t, admin.ask(t, bus.Status, &emptypb.Empty{}, &pb.Status{}))
		_, err := js.Publish(within(t), bus.Key("control"), nil)
		must(t, err)
		if entry, err := document.Get(within(t), key); err == nil {
			breach(t, "the document now holds %s = %.80q", key, entry.Value())
		} else if !errors.Is(err, jetstream.ErrKeyNotFound) {
			t.Error(err)
		}
	}

	t.Run("streams", func(t *testing.T) {
		for name, subject := range map[string]string{
			bus.SamplesStream: bus.Sample("eve"), bus.SpansStream: bus.Span("eve"),
			bus.LogsStream: bus.Log("eve", "bob", "job", 1, "0"),
		} {
			stream, err := js.Stream(t.Context(), name)
			must(t, err)
			must(t, errors.Join(eve.PublishRequest(subject, bus.Key(name), nil), eve.Publish(subject, []byte("{}"))))
			f.Await("both messages to be stored", func() bool {
				last, err := stream.GetLastMsgForSubject(t.Context(), subject)
				return err == nil && len(last.Data) > 0
			})
			untouched(t, name)
		}
	})

	t.Run("services", func(t *testing.T) {
		for key, c := range map[string]struct {
			caller
			subject string
		}{"user": {bob, bus.API("bob", bus.Status)}, "member": {eve, bus.API("eve", bus.Status)},
			"beat": {eve, bus.Beat("eve")}} {
			must(t, c.PublishRequest(c.subject, bus.Key(key), []byte("{}")))
			_, err := c.Request(c.subject, []byte("{}"), patience)
			must(t, err)
			untouched(t, key)
		}
	})

	// The server itself writes to the subject in this header.
	t.Run("tracing", func(t *testing.T) {
		for sender, key := range map[caller]string{eve: "traced", admin: "traced-by-admin"} {
			must(t, sender.PublishMsg(&nats.Msg{
				Subject: bus.Beat(sender.name), Header: nats.Header{"Nats-Trace-Dest": {bus.Key(key)}},
			}))
			must(t, sender.Flush())
		}
		f.Await("the admin's trace", func() bool {
			_, err := document.Get(t.Context(), "traced-by-admin")
			return err == nil
		})
		untouched(t, "traced")
	})
}
