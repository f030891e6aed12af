package leader

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
)

// followOnce does what a standby does between two announcements.
func followOnce(t *testing.T, b bustest.Bus, standby *store) {
	head, revision, err := currentHead(t.Context(), standby.js.Conn())
	b.Must(errors.Join(err, standby.replica.catchUp(t.Context(), standby.js, head, revision)))
	_, err = standby.replica.document()
	b.Must(err)
}

func takeOver(t *testing.T, b bustest.Bus, standby *store) []string {
	b.Must(errors.Join(standby.readHead(t.Context()), standby.claim(t.Context(), "standby")))
	doc, err := standby.load(t.Context())
	b.Must(err)
	return doc.Members.IDs()
}

// The standbys look at different intervals, so that some sleep through whole compactions and miss their markers.
func TestAStandbyThatFollowedLoadsWhatWasCommitted(t *testing.T) {
	b, random := bustest.Start(t), rand.New(rand.NewPCG(1, 2))
	leader, members := elect(t, b, "a"), fleet.Set{}
	standbys := map[int]*store{}
	for _, every := range []int{1, 4, 25} {
		standbys[every] = &store{js: b.Connect(fleet.Leader)}
	}
	for round := range 40 {
		var put, remove []string
		for _, n := range random.Perm(700)[:200] {
			if name := fmt.Sprint("m", n); random.IntN(2) == 0 {
				put, members[name] = append(put, name), struct{}{}
			} else {
				remove = append(remove, name)
				delete(members, name)
			}
		}
		b.Must(errors.Join(change(t, leader, put, remove), leader.compact(t.Context())))
		for every, standby := range standbys {
			if round%every == 0 {
				followOnce(t, b, standby)
			}
		}
	}
	if leader.head.GetFloor() == 0 {
		t.Fatal("nothing was compacted")
	}
	for every, standby := range standbys {
		if got := takeOver(t, b, standby); !slices.Equal(got, members.Sorted()) {
			t.Errorf("following every %d commits gave %d members, not %d", every, len(got), len(members))
		}
		if !reflect.DeepEqual(standby.compaction.live, leader.compaction.live) {
			t.Errorf("following every %d commits, a compaction would write other values", every)
		}
	}
}

func TestAStandbyForgetsAStoreThatHasBeenReplaced(t *testing.T) {
	b := bustest.Start(t)
	standby := &store{js: b.Connect(fleet.Leader)}
	b.Must(change(t, elect(t, b, "a"), []string{"old"}, nil))
	followOnce(t, b, standby)
	stream, err := standby.js.Stream(t.Context(), bus.FleetStream)
	b.Must(errors.Join(err, standby.js.DeleteStream(t.Context(), bus.FleetStream)))
	_, err = standby.js.CreateStream(t.Context(), stream.CachedInfo().Config)
	b.Must(errors.Join(err, change(t, elect(t, b, "b"), []string{"new1", "new2", "new3"}, nil)))
	if got := fmt.Sprint(takeOver(t, b, standby)); got != "[new1 new2 new3]" {
		t.Errorf("the document holds %s", got)
	}
}

func TestAKeyThatIsLostOnItsWayIsReadAgain(t *testing.T) {
	b := bustest.Start(t)
	leader, standby := elect(t, b, "a"), &store{js: b.Connect(fleet.Leader)}
	followOnce(t, b, standby)
	b.Must(change(t, leader, []string{"m1", "m2", "m3"}, nil))
	page, err := bus.Read(t.Context(), standby.js,
		bus.Page{Stream: bus.FleetStream, Subject: ">", Messages: 10, MaxBytes: 1 << 20})
	b.Must(err)
	page = slices.DeleteFunc(page, func(msg *jetstream.RawStreamMsg) bool { return msg.Subject == bus.Key("member.m2") })
	standby.replica.addPage(page, leader.revision)
	if got := fmt.Sprint(takeOver(t, b, standby)); got != "[m1 m2 m3]" {
		t.Errorf("the document holds %s", got)
	}
}
