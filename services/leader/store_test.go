package leader

import (
	"errors"
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func elect(t *testing.T, b bustest.Bus, name string) *store {
	s := &store{js: b.Connect(fleet.Leader)}
	b.Must(s.readHead(t.Context()))
	b.Must(s.claim(t.Context(), name))
	return s
}

// change commits some members, and removes others.
func change(t *testing.T, s *store, put, remove []string) error {
	var changes []fleet.Change
	for _, name := range put {
		changes = append(changes, fleet.Change{Key: "member." + name, Record: &pb.Member{Name: name}})
	}
	for _, name := range remove {
		changes = append(changes, fleet.Change{Key: "member." + name})
	}
	return s.commit(t.Context(), append(changes, fleet.Change{Key: fleet.HeadKey, Record: proto.CloneOf(s.head)}))
}

func TestCommitOfADeposedLeaderLeavesNothing(t *testing.T) {
	b := bustest.Start(t)
	old := elect(t, b, "old")
	b.Must(change(t, old, []string{"kept", "removed"}, nil))
	b.Must(change(t, old, nil, []string{"removed"}))
	elect(t, b, "new")
	if err := change(t, old, []string{"stale"}, []string{"kept"}); !errors.Is(err, errDeposed) {
		t.Errorf("its commit gave %v", err)
	}
	if _, err := old.load(t.Context()); !errors.Is(err, errDeposed) {
		t.Errorf("its load gave %v", err)
	}
	doc, err := elect(t, b, "newest").load(t.Context())
	b.Must(err)
	if got := fmt.Sprint(doc.Members.IDs(), doc.Head.GetEpoch()); got != "[kept] 3" {
		t.Errorf("the document holds %s", got)
	}
}

func TestCompactionDropsMarkersAndNothingElse(t *testing.T) {
	b := bustest.Start(t)
	s := elect(t, b, "a")
	names := func(prefix string) (list []string) {
		for i := range 600 {
			list = append(list, fmt.Sprint(prefix, i))
		}
		return list
	}
	b.Must(s.commit(t.Context(), []fleet.Change{
		{Key: "later.kind", Record: &pb.Head{Epoch: 7}}, {Key: fleet.HeadKey, Record: proto.CloneOf(s.head)},
	}))
	b.Must(errors.Join(change(t, s, names("kept"), nil), change(t, s, names("x"), nil), change(t, s, nil, names("x")),
		change(t, s, nil, names("y"))))

	// A successor takes it up, and commits go on in the middle of it.
	s = elect(t, b, "b")
	_, err := s.load(t.Context())
	b.Must(errors.Join(err, s.compact(t.Context()), change(t, s, []string{"new"}, names("kept")[:100]),
		s.compact(t.Context())))
	doc, err := elect(t, b, "c").load(t.Context())
	b.Must(err)
	stream, err := s.js.Stream(t.Context(), bus.FleetStream)
	b.Must(err)
	later := &pb.Head{}
	_, err = lastMessage(t.Context(), s.js.Conn(), bus.FleetStream, bus.Key("later.kind"), later)
	if got := fmt.Sprint(doc.Members.Len(), stream.CachedInfo().State.Msgs, later.GetEpoch(),
		err); got != "501 603 7 <nil>" {
		t.Errorf("members, messages and the unknown key: %s", got)
	}
}

func TestValueThatComesBackFromBelowTheFloorIsIgnored(t *testing.T) {
	b := bustest.Start(t)
	s := elect(t, b, "a")
	b.Must(change(t, s, []string{"ghost"}, nil))
	head := proto.CloneOf(s.head)
	head.Floor = s.revision + 1
	b.Must(errors.Join(s.publish(t.Context(), nil, head), change(t, s, []string{"real"}, nil)))
	doc, err := elect(t, b, "b").load(t.Context())
	if b.Must(err); fmt.Sprint(doc.Members.IDs()) != "[real]" {
		t.Errorf("the document holds %v", doc.Members.IDs())
	}
}

func TestOnlyOneOfTwoStandbysWins(t *testing.T) {
	b := bustest.Start(t)
	first, second := &store{js: b.Connect(fleet.Leader)}, &store{js: b.Connect(fleet.Leader)}
	b.Must(errors.Join(first.readHead(t.Context()), second.readHead(t.Context()), first.claim(t.Context(), "first")))
	if err := second.claim(t.Context(), "second"); !errors.Is(err, errDeposed) {
		t.Errorf("the second claim gave %v", err)
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	b := bustest.Start(t)
	s := elect(t, b, "future")
	b.Must(s.commitHead(t.Context(), func(head *pb.Head) { head.Format++ }))
	if err := s.readHead(t.Context()); !errors.Is(err, errNewerFormat) {
		t.Errorf("got %v", err)
	}
}

func TestEventsThatAPredecessorPublishedAreNotRepeated(t *testing.T) {
	b := bustest.Start(t)
	s := elect(t, b, "a")
	box := func(number uint64) *pb.Outbox {
		return &pb.Outbox{Version: number, Events: []*pb.Event{{Number: number, Version: number, Kind: "test"}}}
	}
	for _, stored := range [][]*pb.Outbox{{box(1), box(2)}, {box(3), box(2), box(1)}, {box(1)}} {
		b.Must(newOutbox(&term{candidate: &candidate{nc: s.js.Conn(), store: s}}, stored).publish(t.Context()))
	}
	msgs, err := bus.Read(t.Context(), s.js,
		bus.Page{Stream: bus.EventsStream, Subject: bus.Event(">"), Messages: 10, MaxBytes: 1 << 20})
	b.Must(err)
	var numbers []uint64
	for _, msg := range msgs {
		e := &pb.Event{}
		b.Must(bus.Decode(msg.Data, e))
		numbers = append(numbers, e.GetNumber())
	}
	if fmt.Sprint(numbers) != "[1 2 3]" {
		t.Errorf("the stream holds %v", numbers)
	}
}
