// Package commit gathers the changes and events of one step, and says when there is room for no more.
package commit

import (
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Commit is the one that is being built. Every package that decides has it.
type Commit struct {
	Doc    *fleet.Document
	Now    Clock
	Agenda Agenda
	// Published is the version up to which all events are in the stream.
	Published uint64
	// NewSerial numbers a new program or task. A real leader puts a source that members cannot predict in its place.
	NewSerial  func() uint64
	events     []*pb.Event
	eventBytes int
	// While a takeover is settling, looks counts the placements that this step has gone through.
	settlesAt time.Duration
	looks     int
}

// New begins a leader's first commit.
func New(doc *fleet.Document, now Clock) *Commit {
	s := &Commit{Doc: doc, Now: now, Agenda: Agenda{Due: fleet.Set{}, Unsettled: fleet.Set{}, revisits: fleet.Set{}}}
	s.NewSerial = s.Version
	if doc.Placements.Len() > MaxLooks {
		s.settlesAt = now.Elapsed + settleWithin
	}
	return s
}

const maxText = 1000

// Emit numbers an event and adds it to the commit being built.
func (s *Commit) Emit(e *pb.Event, format string, args ...any) {
	s.Doc.Head.Events++
	e.Number, e.Version, e.At = s.Doc.Head.GetEvents(), s.Version(), s.Timestamp()
	e.Text = Clip(fmt.Sprintf(format, args...))
	s.events = append(s.events, e)
	s.eventBytes += proto.Size(e)
}

// EmitFor emits an event about a placement. Its text follows the placement's name.
func (s *Commit) EmitFor(p *pb.Placement, kind, format string, args ...any) {
	e := &pb.Event{
		Kind: "placement." + kind, Keyspace: p.GetKeyspace(), Name: p.GetProgram(), Member: p.GetMember(),
		Index: p.GetIndex(),
	}
	s.Emit(e, "%s %s", s.Doc.Label(p), fmt.Sprintf(format, args...))
}

// Timestamp labels a record with the step's time.
func (s *Commit) Timestamp() *timestamppb.Timestamp { return timestamppb.New(s.Now.Wall) }

// Clip bounds text that members or users had a hand in.
func Clip(text string) string { return ClipTo(text, maxText) }

// ClipTo cuts text to so many bytes.
func ClipTo(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "…"
}

// EmitWork emits an event about a program, task or group. Its text follows the name.
func (s *Commit) EmitWork(work *pb.Program, kind, actor, format string, args ...any) {
	e := &pb.Event{Kind: kind, Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor}
	s.Emit(e, "%s %s", work.GetName(), fmt.Sprintf(format, args...))
}

// A decision starts only while the commit is under these, which leaves room for the largest one
// within the bus's limits of 1,000 messages a batch and 1 MiB a message.
const (
	maxPendingKeys       = 500
	maxPendingEventBytes = 100 << 10
)

// Clock is the time of a step. Whatever safety hangs on is timed by Elapsed.
// Wall labels records, and gives the ages of stored ones.
type Clock struct {
	Elapsed time.Duration
	Wall    time.Time
}

// HasRoom reports whether another decision may start in this commit.
func (s *Commit) HasRoom() bool {
	return s.Doc.Pending() < maxPendingKeys && s.eventBytes < maxPendingEventBytes && s.looks < MaxLooks
}

// Version is the version of the commit being built.
func (s *Commit) Version() uint64 { return s.Doc.Head.GetVersion() + 1 }

// HalfEmpty is for clearing up, which leaves half of each commit for everyone's new work.
func (s *Commit) HalfEmpty() bool { return s.Doc.Pending() < maxPendingKeys/2 }

// Events counts those of the commit being built.
func (s *Commit) Events() int { return len(s.events) }

// Seal turns what has changed into a commit, which ends with the head.
func (s *Commit) Seal() ([]fleet.Change, *pb.Outbox) {
	// Published outboxes go with the next commit; one of their own could hold up a move.
	for _, outbox := range s.Doc.Outboxes.All() {
		if outbox.GetVersion() <= s.Published && s.HasRoom() {
			s.Doc.Outboxes.Delete(fleet.OutboxID(outbox))
		}
	}
	var outbox *pb.Outbox
	if len(s.events) > 0 {
		outbox = &pb.Outbox{Version: s.Version(), Events: s.events}
		s.Doc.Outboxes.Put(outbox)
		s.events, s.eventBytes = nil, 0
	}
	s.Doc.Head.Version++
	return append(s.Doc.Flush(), fleet.Change{Key: fleet.HeadKey, Record: proto.CloneOf(s.Doc.Head)}), outbox
}

// RanFor is how long a placement's present attempt has run.
func (s *Commit) RanFor(p *pb.Placement) time.Duration {
	if p.GetStartedAt() == nil || p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED {
		return 0
	}
	return max(s.Now.Wall.Sub(p.GetStartedAt().AsTime()), 0)
}

// EmitRoutine keeps a sweep from pushing everything else out of the event stream.
func (s *Commit) EmitRoutine(p *pb.Placement, kind, format string, args ...any) {
	if t := s.Doc.Task(p); t == nil || fleet.Narrow(t) {
		s.EmitFor(p, kind, format, args...)
	}
}

// Effect is the answer to a write that changes one thing.
func Effect(name, result, note string) *pb.WriteReply {
	return &pb.WriteReply{Effects: []*pb.Effect{{Name: name, Result: result, Note: note}}}
}
