package control

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A document that comes from a backup is behind its members. It decides nothing until they have said what they hold, and then
// follows them: attempts only go up, so the highest is the true copy. A guest of which it has no record is a stray, and is left to run.

const maxHoldingBytes = 2 << 10

// awaitHoldings reports whether decisions must still wait.
func (s *State) awaitHoldings() bool {
	if !s.doc.Head.GetRestored() {
		return false
	}
	if s.rewind(); !s.room() {
		return true
	}
	unheard := slices.DeleteFunc(s.doc.Members.IDs(), func(name string) bool {
		return s.knowsHoldings(name) || !s.isMember(name) || !s.doc.Up(name) && len(s.doc.On(name)) == 0
	})
	if len(unheard) > 0 && s.listened() < s.doc.Settings().LostAfter {
		return true
	}
	if s.pauseUnrepeatable(); !s.room() {
		return true
	}
	s.doc.Head.Restored = false
	note := ""
	if len(unheard) > 0 {
		note = ", except for " + strings.Join(unheard, ", ")
	}
	s.emit(&pb.Event{Kind: "fleet.restored"}, "the fleet carries on from its backup, having heard what every member holds%s", note)
	return false
}

func (s *State) knowsHoldings(member string) bool {
	beat := s.contact(member).beat
	return beat != nil && slices.Contains([]string{"", s.doc.Head.GetIncarnation(), s.doc.Members.Get(member).GetAdopted()}, beat.GetIncarnation())
}

// rewind gives back to their sources the moves that were under way. If one went on to succeed, its target says so.
func (s *State) rewind() {
	for _, move := range s.doc.Moves.All() {
		if !s.room() {
			return
		}
		ls := s.legs(move)
		for _, l := range ls {
			s.goBack(l.placement, move, l.Leg, report{}, report{}, move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME)
		}
		s.emitMove(s.end(move, ls, pb.MoveState_MOVE_STATE_REVERTED, "the fleet was restored from a backup taken while it ran"), "reverted", "", "is given up, as the fleet was restored")
	}
}

// pauseUnrepeatable is for what had yet to start at the backup, and may have run since.
func (s *State) pauseUnrepeatable() {
	for _, t := range s.doc.ActiveTasks() {
		_, pausable := fleet.Next(t, fleet.Pause)
		more := len(fleet.Current(t).GetPending()) > 0 || int(t.GetStep()) < len(s.doc.Recipe(t).GetSteps())
		if pausable && more && t.GetRunner() == nil && fleet.MobilityOf(s.doc.Specs.Get(t.GetWork().GetSpec())).Once && s.room() {
			s.turn(t, fleet.Pause, "", "is pausing: it is not idempotent, and may have got further than the backup shows")
		}
	}
}

func (s *State) takeHoldings(in Beat) {
	member, from := s.doc.Members.Get(in.Member), in.Beat.GetIncarnation()
	held := in.Beat.GetHoldings().GetDirectories()
	switch {
	case in.Beat.GetHoldings() == nil || len(from) > maxHoldingBytes:
		return
	case s.knowsHoldings(in.Member):
		s.doc.Members.Edit(member, func(m *pb.Member) {
			m.Strays = slices.DeleteFunc(m.Strays, func(name string) bool {
				return !slices.ContainsFunc(held, func(h *pb.Holding) bool { return h.GetDirectory() == name && h.GetAlive() })
			})
		})
		return
	case s.doc.Head.GetRestored() && s.doc.Moves.Len() > 0:
		return
	}
	var strays, names []string
	for _, h := range held[:min(len(held), 2*fleet.MaxPerMember)] {
		// What is left over is taken from its next beat.
		if !s.room() {
			return
		}
		if proto.Size(h) <= maxHoldingBytes && !s.adopt(in.Member, h) && h.GetAlive() && len(strays) < fleet.MaxPerMember {
			strays, names = append(strays, h.GetDirectory()), append(names, h.GetPlacement())
		}
	}
	s.doc.Members.Edit(s.doc.Members.Get(in.Member), func(m *pb.Member) {
		// Strays book nothing, so new work could be given their cores and cards.
		m.Adopted, m.Strays, m.Cordoned = from, strays, m.GetCordoned() || len(strays) > 0
	})
	if len(strays) > 0 {
		s.emit(&pb.Event{Kind: "member.cordoned", Member: in.Member, Keyspace: fleet.Admin},
			"%s is cordoned, as it runs %s that the backup does not have; a drain would stop them: %s", in.Member, units.Count(len(strays), "guest"), strings.Join(names, ", "))
	}
}

// adopt reports whether the document accounts for a holding: it follows it, or knows of a later attempt.
func (s *State) adopt(member string, h *pb.Holding) bool {
	dot := strings.LastIndexByte(h.GetPlacement(), '.')
	index, err := strconv.ParseUint(h.GetPlacement()[dot+1:], 10, 32)
	id := h.GetPlacement()[:max(dot, 0)]
	work, t, p := s.doc.Work(id), s.doc.Tasks.Get(id), s.doc.Placements.Get(h.GetPlacement())
	switch {
	case err != nil || work == nil || work.GetSerial() != h.GetSerial():
		return false
	case t != nil && h.GetSpec() != work.GetSpec() && h.GetSpec() != p.GetSpec():
		// It is of a later step.
		return false
	case p != nil && h.GetAttempt() <= p.GetAttempt():
		return true
	case !s.doc.Head.GetRestored() && p.GetMember() != member, p.GetMove() != "", fleet.Retired(p), work.GetPin() != "" && work.GetPin() != member && p.GetMember() != member:
		// Once the fleet is running, no member may claim work, and with it its secrets, that was not placed there.
		return false
	case t == nil && p == nil:
		return false
	}
	if t != nil && !s.adoptSubtask(t, uint32(index)) {
		return false
	}
	p = s.follow(cmp.Or(p, newReplica(work, uint32(index))), member, h)
	s.emitRoutine(p, "adopted", "is adopted on %s (attempt %d)", member, p.GetAttempt())
	return true
}

func (s *State) adoptSubtask(t *pb.Task, index uint32) bool {
	current := fleet.Current(t)
	if fleet.In(current, fleet.SubRunning).Has(index) {
		return true
	}
	if !wantsRoom(t) || !fleet.In(current, fleet.SubPending).Has(index) {
		return false
	}
	s.noteStarted(t, fleet.One(index))
	return true
}
