package commit

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxWaiting bounds one user's notifications that have yet to be sent. Losses may take only half, so that a sweep's do
// not crowd out its end.
const maxWaiting = 200

// Notify stores a message for each address of a task's user, if the task has asked for it. It is in the same commit as
// its cause, and so is made once.
func (s *Commit) Notify(t *pb.Task, event string, index *uint32, text string) {
	work, asked := t.GetWork(), s.Doc.Recipes.Get(fleet.TaskID(t)).GetNotify()
	failureEnds := event == notify.Fail && fleet.Ended(t) && slices.Contains(asked, notify.End)
	if !slices.Contains(asked, event) && !failureEnds || work.GetDeleting() {
		return
	}
	room := maxWaiting
	if event == notify.Lost {
		room /= 2
	}
	for _, n := range s.Doc.Notifications.All() {
		if n.GetUser() == work.GetUser() {
			room--
		}
	}
	addresses := s.Doc.Contacts.Get(work.GetUser()).GetSealed()
	if len(addresses) > max(room, 0) {
		s.EmitWork(work, "notification.dropped", "", "has a notification dropped, as too many of its user's are waiting")
		return
	}
	s.EmitWork(work, "notification.queued", "", "has its %s told to %s", event, units.Count(len(addresses), "contact"))
	for i, address := range addresses {
		s.Doc.Notifications.Put(&pb.Notification{
			Id:   fmt.Sprintf("%.8s-%012d-%d", s.Doc.Head.GetIncarnation(), s.Doc.Head.GetEvents(), i),
			User: work.GetUser(), To: address, Event: event, Text: Clip(text), At: s.Timestamp(),
			Keyspace: work.GetKeyspace(), Name: work.GetName(), Serial: work.GetSerial(), Index: index,
			ExitCode: t.GetError().GetExitCode(),
		})
	}
}
