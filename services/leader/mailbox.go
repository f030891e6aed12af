package leader

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// letter is a member's message, unread, and when it arrived.
type letter struct {
	*nats.Msg
	at time.Duration
}

// mailbox keeps only each member's latest letter, since that says all. A leader that falls behind then has at most one
// of each to read, and not a growing queue whose senders have given up and sent more.
type mailbox struct {
	mu      sync.Mutex
	latest  map[string]letter
	senders []waiting
}

type waiting struct {
	member string
	since  time.Duration
}

// put returns the message that this one replaces, or nil.
func (m *mailbox) put(l letter) *nats.Msg {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.latest == nil {
		m.latest = map[string]letter{}
	}
	member := bus.Sender(l.Subject)
	old := m.latest[member].Msg
	if m.latest[member] = l; old == nil {
		m.senders = append(m.senders, waiting{member, l.at})
	}
	return old
}

// take returns the letter of the member that has waited longest.
func (m *mailbox) take() (l letter, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.senders) == 0 {
		return l, false
	}
	member := m.senders[0].member
	l, m.senders = m.latest[member], m.senders[1:]
	delete(m.latest, member)
	return l, true
}

// lag is how long that member has waited.
func (m *mailbox) lag(now time.Duration) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.senders) == 0 {
		return 0
	}
	return now - m.senders[0].since
}

func (t *term) onBeat(msg *nats.Msg) {
	if !bus.OwnInbox(msg.Subject, msg.Reply) {
		return
	}
	if old := t.beats.put(letter{msg, time.Since(t.began)}); old != nil {
		// It only spares the member a wait.
		_ = bus.Answer(t.nc, old.Reply, nil, fleet.Refuse(fleet.Conflict, "a later beat has arrived"))
	}
	t.mail.Raise()
}

func (t *term) onSample(msg *nats.Msg) {
	t.samples.put(letter{msg, time.Since(t.began)})
	t.mail.Raise()
}

// keepReading decodes apart from the loop. Samples wait while there are beats, on which leases hang.
func (t *term) keepReading(ctx context.Context) {
	for ctx.Err() == nil {
		if l, ok := t.beats.take(); ok {
			in := control.Beat{Member: bus.Sender(l.Subject), Beat: &pb.Beat{}, At: l.at}
			t.fromMember(l, in.Beat, in)
		} else if l, ok := t.samples.take(); ok {
			in := control.Sample{Member: bus.Sender(l.Subject), Sample: &pb.Sample{}}
			t.fromMember(l, in.Sample, in)
		} else {
			select {
			case <-t.mail:
			case <-ctx.Done():
			}
		}
	}
}

// fromMember decodes a letter into its input's message.
// What a member sends beyond its share of the queue is dropped unread.
func (t *term) fromMember(l letter, message proto.Message, in control.Input) {
	member, replyTo := bus.Sender(l.Subject), l.Reply
	if t.quota.Take(member) != nil {
		return
	}
	if bus.DecodeCompact(l.Header, l.Data, message) != nil || !t.offer(pending{in, func(reply control.Reply) {
		// If an answer is lost, the member beats again.
		t.quota.Give(member)
		if answer, _ := reply.Message.(*pb.BeatReply); answer.GetCrowded() {
			_ = bus.PublishCompact(t.nc, replyTo, answer)
		} else if reply != (control.Reply{}) {
			_ = bus.Answer(t.nc, replyTo, reply.Message, reply.Err)
		}
	}}) {
		t.quota.Give(member)
	}
}
