package faults

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// These are the leader service's.
const (
	silenceBeforeTakeover = time.Second
	stallAfter            = time.Second
	confirmedFor          = liveness.LeaseSlack / 2
)

// mishap is what befalls a leader at its next commit.
type mishap int

const (
	none mishap = iota
	diesBefore
	diesAfter
	// The commit is lost on its way, or its acknowledgement is.
	unsureLost
	unsureLanded
	freezesBefore
	freezesAfter
	mishaps
)

// leader does the leader service's part around control.Step.
type leader struct {
	*world
	name string
	// down and cut count the faults that keep it dead, and off the bus.
	down, cut   int
	frozenUntil time.Duration
	// wallError is how wrong its wall clock is.
	wallError time.Duration
	mishap    mishap
	// heardAt is when it last heard a leader announce itself, and claimed the epoch of its own last term.
	heardAt time.Duration
	claimed uint64
	term    *term
}

type term struct {
	state                         *control.State
	epoch, revision               uint64
	began, confirmedAt, steppedAt time.Duration
	inbox                         []request
	// decided is a step that has yet to be committed, or to be told of.
	decided   *control.Output
	committed bool
}

type request struct {
	control.Input
	answer func(*leader, control.Reply)
}

func (l *leader) connected() bool { return l.down == 0 && l.cut == 0 && l.bus.away == 0 }

func (l *leader) awake() bool { return l.now >= l.frozenUntil }

func (l *leader) clock() control.Clock {
	return control.Clock{
		Elapsed: l.now - l.term.began, Wall: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).Add(l.now + l.wallError),
	}
}

// ask sends an input to whoever takes itself for the leader.
func (w *world) ask(from peer, in control.Input, answer func(*leader, control.Reply)) {
	for _, l := range w.leaders {
		if l.term == nil {
			continue
		}
		w.send(from, l, func() {
			if l.term == nil {
				return
			}
			in := in
			if beat, ok := in.(control.Beat); ok {
				beat.At = max(l.now, l.frozenUntil) - l.term.began
				in = beat
			}
			l.term.inbox = append(l.term.inbox, request{in, answer})
		})
	}
}

// active returns the state of the leader of the latest epoch, or nil if that is out of reach.
func (w *world) active() *control.State {
	for _, l := range w.leaders {
		if l.term != nil && l.term.epoch == w.store.head().GetEpoch() && l.term.decided == nil && l.connected() && l.awake() {
			return l.term.state
		}
	}
	return nil
}

func (l *leader) tick() {
	if !l.connected() || !l.awake() {
		l.heardAt = l.now
		return
	}
	if l.term == nil {
		if l.store.head().GetEpoch() != l.claimed && l.now-l.heardAt < silenceBeforeTakeover {
			return
		}
		l.claim()
	}
	for _, other := range l.leaders {
		l.send(l, other, func() { other.heardAt = l.now })
	}
	// A step that it had begun is seen through, whatever has happened meanwhile.
	for more := true; more && l.term != nil && l.awake(); {
		if l.term.decided == nil && !l.decide() {
			return
		}
		more = l.conclude()
	}
}

func (l *leader) claim() {
	head := proto.CloneOf(l.store.head())
	head.Epoch, head.Version, head.Leader = head.GetEpoch()+1, head.GetVersion()+1, l.name
	l.commit(l.store.revision, []fleet.Change{{Key: fleet.HeadKey, Record: head}})
	l.claimed, l.term =
		head.GetEpoch(), &term{epoch: head.GetEpoch(), revision: l.store.revision, began: l.now, steppedAt: l.now}
	l.term.state = control.New(l.store.load(), l.clock())
	l.Takeovers++
}

func (l *leader) decide() bool {
	t := l.term
	// In bad weather its looks at the head go astray too.
	if l.bus.rough == 0 || l.chance(roughShare*2) {
		if t.confirmedAt = l.now; l.store.head().GetEpoch() != t.epoch {
			l.term = nil
			return false
		}
	}
	if l.now-t.confirmedAt >= confirmedFor {
		return false
	}
	if l.now-t.steppedAt > stallAfter {
		t.inbox = append([]request{{Input: control.Regrace{}}}, t.inbox...)
	}
	inputs := make([]control.Input, len(t.inbox))
	for i, r := range t.inbox {
		inputs[i] = r.Input
	}
	t.steppedAt, t.decided, t.committed = l.now, new(control.Step(t.state, inputs, l.clock())), false
	return true
}

// conclude commits a step and only then tells of it. It reports whether there is more to do.
func (l *leader) conclude() bool {
	t, out := l.term, l.term.decided
	if len(out.Changes) > 0 && !t.committed && !l.tryCommit() {
		return false
	}
	for _, delivery := range out.Deliveries {
		m := l.byName[delivery.Member]
		l.send(l, m, func() {
			m.agent.real.Push(delivery.Assignment)
			m.agent.heed(delivery.Assignment)
		})
	}
	for i, reply := range out.Replies {
		if beat, ok := t.inbox[i].Input.(control.Beat); ok && reply.Err == nil && t.epoch == l.store.head().GetEpoch() {
			l.byName[beat.Member].noteHeard()
		}
		if answer := t.inbox[i].answer; answer != nil {
			answer(l, reply)
		}
	}
	t.inbox, t.decided = t.inbox[len(out.Replies):], nil
	more := out.More || len(t.inbox) > 0
	if out.Outbox != nil {
		t.inbox = append(t.inbox, request{Input: control.Published{Version: out.Outbox.GetVersion()}})
	}
	return more
}

func (l *leader) tryCommit() (carryOn bool) {
	t, mishap := l.term, l.mishap
	if l.mishap = none; mishap != diesBefore && mishap != unsureLost && mishap != freezesBefore {
		l.decidedAt = t.steppedAt
		if t.committed = l.commit(t.revision, t.decided.Changes); !t.committed {
			l.term = nil
			return false
		}
		t.revision = l.store.revision
	}
	switch mishap {
	case diesBefore, diesAfter:
		l.lasting(l.kill())
	case unsureLost, unsureLanded:
		l.term = nil
	case freezesBefore, freezesAfter:
		l.freeze()
	default:
		return true
	}
	return false
}

func (l *leader) kill() (revive func()) {
	l.down, l.term, l.claimed = l.down+1, nil, 0
	return func() { l.down-- }
}

func (l *leader) freeze() { l.frozenUntil = l.now + l.spell() }

func beatReply(r control.Reply) *pb.BeatReply {
	reply, _ := r.Message.(*pb.BeatReply)
	return reply
}
