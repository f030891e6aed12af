package auth_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestBusIsClosedToOtherCredentials(t *testing.T) {
	ours, theirs := bustest.Start(t), bustest.Start(t)
	id, err := auth.User(theirs.Home)
	ours.Must(err)
	own, err := auth.User(ours.Home)
	ours.Must(err)
	id.Locator = own.Locator
	if _, err := bus.Connect(id); !errors.Is(err, nats.ErrAuthorization) {
		t.Errorf("another fleet's admin got %v", err)
	}
	addresses, err := own.Addresses()
	ours.Must(err)
	if _, err := nats.Connect(addresses[0]); !errors.Is(err, nats.ErrAuthorization) {
		t.Errorf("no credentials got %v", err)
	}
}

func TestMemberSpeaksAndListensOnlyAsItself(t *testing.T) {
	b := bustest.Start(t)
	refused := func(try func(*nats.Conn) error) bool {
		nc := b.Connect("m1").Conn()
		b.Must(errors.Join(try(nc), nc.Flush()))
		return errors.Is(nc.LastError(), nats.ErrPermissionViolation)
	}
	for subject, want := range map[string]bool{
		bus.Beat("m1"): false, bus.Beat("m2"): true, bus.Assign("m1"): true, bus.Key("head"): true,
		"$JS.API.STREAM.LIST":   true,
		bus.API("m1", bus.Spec): false, bus.API("m1", bus.Apply): true, bus.API(fleet.Admin, bus.Spec): true,
		bus.BlobInbox("m2", "m1") + ".x": false, bus.Inbox("m2") + ".x": true,
	} {
		if refused(func(nc *nats.Conn) error { return nc.Publish(subject, nil) }) != want {
			t.Errorf("publishing to %s: want refused=%v", subject, want)
		}
	}
	for subject, want := range map[string]bool{
		bus.Assign("m1"): false, bus.Assign("m2"): true, "sublet.>": true, bus.Inbox("m2") + ".>": true,
	} {
		if refused(func(nc *nats.Conn) error { _, err := nc.SubscribeSync(subject); return err }) != want {
			t.Errorf("subscribing to %s: want refused=%v", subject, want)
		}
	}
}

func TestReplySubjectCannotReachTheDocument(t *testing.T) {
	b := bustest.Start(t)
	admin, member, leader := b.Connect(fleet.Admin), b.Connect("m1").Conn(), b.Connect(fleet.Leader).Conn()
	handled := make(chan string, 2)
	stop, err := bus.Serve(t.Context(), leader, "test", "", []bus.Endpoint{
		bus.Handle(bus.Spec, "", func(_ context.Context, _ string, req *pb.NameRequest) (*pb.Spec, error) {
			handled <- req.GetName()
			return &pb.Spec{}, nil
		}),
	})
	b.Must(errors.Join(err, leader.Flush()))
	defer stop()
	for _, subject := range []string{
		bus.API("m1", bus.Spec), bus.Sample("m1"), bus.Span("m1"), bus.Log("m1", "k", "p", 1, "0"),
	} {
		b.Must(member.PublishRequest(subject, bus.Key("head"), []byte(`{"name":"aimed"}`)))
	}
	b.Must(bus.Request(t.Context(), member, bus.API("m1", bus.Spec), &pb.NameRequest{Name: "honest"}, &pb.Spec{}))
	if first := <-handled; first != "honest" {
		t.Errorf("the %s request was answered", first)
	}
	for _, name := range []string{bus.SamplesStream, bus.SpansStream, bus.LogsStream} {
		for stored := uint64(0); stored == 0; time.Sleep(time.Millisecond) {
			stream, err := admin.Stream(t.Context(), name)
			b.Must(err)
			if stored = stream.CachedInfo().State.Msgs; !stream.CachedInfo().Config.NoAck {
				t.Errorf("%s acknowledges", name)
			}
		}
	}
	bucket, err := admin.KeyValue(t.Context(), bus.FleetBucket)
	b.Must(err)
	if _, err := bucket.Get(t.Context(), "head"); !errors.Is(err, jetstream.ErrKeyNotFound) {
		t.Errorf("the head was written: %v", err)
	}
}
