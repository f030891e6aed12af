package control

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (l *lab) told() (events []string) {
	for _, n := range l.state.Doc.Notifications.All() {
		if !l.state.Grants.MayTell(n) {
			l.t.Fatalf("%v may not be sent", n)
		}
		l.wantCode(l.writeAs(fleet.Leader, &pb.NotificationRequest{Notification: n}), 0)
		events = append(events, n.GetName()+":"+n.GetEvent())
	}
	return events
}

func addingHook() *pb.ContactRequest {
	return &pb.ContactRequest{
		Address: "https://chat.example.org/hook", Sealed: &pb.SealedAddress{Digest: "hook", Host: "chat.example.org"},
	}
}

func TestEachOccurrenceIsToldOnce(t *testing.T) {
	l := newLab(t, "m1", "m2")
	add := addingHook()
	l.refused(add, "notify.hosts")
	l.do(&pb.SetRequest{Values: map[string]string{"notify.hosts": "chat.example.org"}})
	l.do(add)
	l.submit("name: t, notify: 'end,fail,lost'")
	l.members["m1"].silent = true
	l.pass(4 * time.Minute)
	l.submit("name: quiet")
	l.submit("name: good, notify: fail")
	l.submit("name: bad, notify: end")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "good" })
	l.end(exit(3), all)
	l.takeOver()
	l.same(strings.Join(slices.Sorted(slices.Values(l.told())), " "), "bad:fail t:fail t:lost")
	l.takeOver()
	l.do(asking("t", fleet.Retry))
	l.ask(fleet.Cancel)
	l.same(strings.Join(l.told(), " "), "t:end")
	l.refused(&pb.NotificationRequest{}, "may not send")
}

func TestANotificationStaysUntilItsLastTryIsOnRecord(t *testing.T) {
	l := newLab(t, "m1")
	l.do(&pb.SetRequest{Values: map[string]string{"notify.hosts": "chat.example.org"}})
	l.do(addingHook())
	l.submit("name: t, notify: end")
	l.end(exit(0), all)
	var last *pb.Notification
	tries := 0
	for ; l.state.Doc.Notifications.Len() > 0 && tries < 100; tries++ {
		last = l.state.Doc.Notifications.All()[0]
		failed := Write{fleet.Leader, &pb.NotificationRequest{Notification: last, Failure: "it is down", Again: true}}
		l.step(failed, failed)
		l.takeOver()
	}
	if tries != 13 {
		t.Errorf("it was tried %d times", tries)
	}
	remove := addingHook()
	remove.Remove = true
	if l.do(remove); l.state.Grants.MayTell(last) {
		t.Error("an address that was removed may still be told")
	}
}
