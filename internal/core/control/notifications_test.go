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
		take := Write{fleet.Leader, &pb.NotificationRequest{Notification: n}}
		if replies := l.step(take, take); replies[0].Err != nil || replies[1].Err == nil {
			l.t.Fatalf("taking a notification twice gave %v", replies)
		}
		events = append(events, n.GetName()+":"+n.GetEvent())
	}
	return events
}

func TestEachOccurrenceIsToldOnce(t *testing.T) {
	l := newLab(t, "m1", "m2")
	add := &pb.ContactRequest{Address: "https://chat.example.org/hook"}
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
