// Package restore has a document from a backup catch up with its members.
package restore

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Restorer compares what members hold with the document.
type Restorer struct {
	*commit.Commit
	members    *liveness.Tracker
	placements *placement.Lifecycle
	moves      *move.Moves
	work       *work.Work
	dispatcher *dispatch.Dispatcher
}

// NewRestorer keeps nothing outside the document.
func NewRestorer(c *commit.Commit, members *liveness.Tracker, placements *placement.Lifecycle, moves *move.Moves,
	work *work.Work, dispatcher *dispatch.Dispatcher,
) *Restorer {
	return &Restorer{c, members, placements, moves, work, dispatcher}
}

// A document that comes from a backup is behind its members. It decides nothing until they have said what they hold,
// and then follows them: attempts only go up, so the highest is the true copy.
// A guest of which it has no record is a stray, and is left to run.

const maxHoldingBytes = 2 << 10

// AwaitHoldings reports whether decisions must still wait.
func (s *Restorer) AwaitHoldings() bool {
	if !s.Doc.Head.GetRestored() {
		return false
	}
	if s.moves.AbandonAll(); !s.HasRoom() {
		return true
	}
	unheard := slices.DeleteFunc(s.Doc.Members.IDs(), func(name string) bool {
		return s.knowsHoldings(name) || !s.Doc.IsMember(name) || !s.Doc.Up(name) && len(s.Doc.On(name)) == 0
	})
	if len(unheard) > 0 && s.members.Listened() < s.Doc.Settings().LostAfter {
		return true
	}
	if s.pauseUnrepeatable(); !s.HasRoom() {
		return true
	}
	s.Doc.Head.Restored = false
	note := ""
	if len(unheard) > 0 {
		note = ", except for " + strings.Join(unheard, ", ")
	}
	s.Emit(&pb.Event{Kind: "fleet.restored"},
		"the fleet carries on from its backup, having heard what every member holds%s", note)
	return false
}

func (s *Restorer) knowsHoldings(member string) bool {
	beat := s.members.LastBeat(member)
	return beat != nil && slices.Contains([]string{
		"", s.Doc.Head.GetIncarnation(), s.Doc.Members.Get(member).GetAdopted(),
	}, beat.GetIncarnation())
}

// pauseUnrepeatable is for what had yet to start at the backup, and may have run since.
func (s *Restorer) pauseUnrepeatable() {
	for _, t := range s.Doc.Tasks.Active() {
		_, pausable := fleet.Next(t, fleet.Pause)
		more := len(fleet.Current(t).GetPending()) > 0 || int(t.GetStep()) < len(s.Doc.Recipe(t).GetSteps())
		if pausable && more && t.GetRunner() == nil &&
			fleet.MobilityOf(s.Doc.Specs.Get(t.GetWork().GetSpec())).Once && s.HasRoom() {
			s.work.Records.Turn(t, fleet.Pause, "",
				"is pausing: it is not idempotent, and may have got further than the backup shows")
		}
	}
}

// TakeHoldings compares what a member's latest beat says that it holds with the document.
func (s *Restorer) TakeHoldings(name string) {
	beat := s.members.LastBeat(name)
	member, from := s.Doc.Members.Get(name), beat.GetIncarnation()
	held := beat.GetHoldings().GetDirectories()
	switch {
	case beat.GetHoldings() == nil || len(from) > maxHoldingBytes:
		return
	case s.knowsHoldings(name):
		s.Doc.Members.Edit(member, func(m *pb.Member) {
			m.Strays = slices.DeleteFunc(m.Strays, func(stray string) bool {
				return !slices.ContainsFunc(held, func(h *pb.Holding) bool { return h.GetDirectory() == stray && h.GetAlive() })
			})
		})
		return
	case s.Doc.Head.GetRestored() && s.Doc.Moves.Len() > 0:
		return
	}
	var strays, names []string
	for _, h := range held[:min(len(held), 2*fleet.MaxPerMember)] {
		// What is left over is taken from its next beat.
		if !s.HasRoom() {
			return
		}
		if proto.Size(h) <= maxHoldingBytes && !s.adopt(name, h) && h.GetAlive() && len(strays) < fleet.MaxPerMember {
			strays, names = append(strays, h.GetDirectory()), append(names, h.GetPlacement())
		}
	}
	s.Doc.Members.Edit(s.Doc.Members.Get(name), func(m *pb.Member) {
		// Strays book nothing, so new work could be given their cores and cards.
		m.Adopted, m.Strays, m.Cordoned = from, strays, m.GetCordoned() || len(strays) > 0
	})
	if len(strays) > 0 {
		s.Emit(&pb.Event{Kind: "member.cordoned", Member: name, Keyspace: fleet.Admin},
			"%s is cordoned, as it runs %s that the backup does not have; a drain would stop them: %s",
			name, units.Count(len(strays), "guest"), strings.Join(names, ", "))
	}
}

// adopt reports whether the document accounts for a holding: it follows it, or knows of a later attempt.
func (s *Restorer) adopt(member string, h *pb.Holding) bool {
	dot := strings.LastIndexByte(h.GetPlacement(), '.')
	index, err := strconv.ParseUint(h.GetPlacement()[dot+1:], 10, 32)
	id := h.GetPlacement()[:max(dot, 0)]
	work, t, p := s.Doc.Work(id), s.Doc.Tasks.Get(id), s.Doc.Placements.Get(h.GetPlacement())
	switch {
	case err != nil || work == nil || work.GetSerial() != h.GetSerial():
		return false
	case t != nil && h.GetSpec() != work.GetSpec() && h.GetSpec() != p.GetSpec():
		// It is of a later step.
		return false
	case p != nil && h.GetAttempt() <= p.GetAttempt():
		return true
	case !s.Doc.Head.GetRestored() && p.GetMember() != member, p.GetMove() != "", fleet.Retired(p),
		work.GetPin() != "" && work.GetPin() != member && p.GetMember() != member:
		// Once the fleet is running, no member may claim work, and with it its secrets, that was not placed there.
		return false
	case t == nil && p == nil:
		return false
	}
	if t != nil && !s.adoptSubtask(t, uint32(index)) {
		return false
	}
	p = s.placements.Follow(cmp.Or(p, fleet.NewReplica(work, uint32(index))), member, h)
	s.EmitRoutine(p, "adopted", "is adopted on %s (attempt %d)", member, p.GetAttempt())
	return true
}

func (s *Restorer) adoptSubtask(t *pb.Task, index uint32) bool {
	current := fleet.Current(t)
	if fleet.In(current, fleet.SubRunning).Has(index) {
		return true
	}
	if !fleet.WantsRoom(t) || !fleet.In(current, fleet.SubPending).Has(index) {
		return false
	}
	s.dispatcher.NoteStarted(t, fleet.One(index))
	return true
}
