package liveness

import (
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Interruption is that of the attempt which the report speaks of.
func (r Report) Interruption() *pb.Interruption {
	if i := r.GetInterruption(); i.GetAttempt() == r.GetAttempt() {
		return i
	}
	return nil
}

// Report is what a member says of one directory.
type Report struct {
	*pb.Report
	// At is when it came. That and the times at which the guest stopped and came up are on the leader's clock.
	At              time.Duration
	StoppedAt, UpAt *time.Duration
}

// Report returns what a member says of a directory, if it speaks of this attempt. Otherwise all its getters give zero.
func (s *Tracker) Report(member string, dir *pb.Directory, attempt uint32) Report {
	if r := s.contact(member).reports[dir.GetName()]; r.GetAttempt() == attempt {
		return r
	}
	return Report{}
}

// ReportOf returns what its member says of a placement's present attempt.
func (s *Tracker) ReportOf(p *pb.Placement) Report {
	return s.Report(p.GetMember(), p.GetDirectory(), p.GetAttempt())
}

// Ended reports whether nothing of the attempt runs.
func (r Report) Ended() bool { return r.GetPhase() == pb.Phase_PHASE_ENDED }

// KilledNote says what a stop has cost, if the guest had no chance to save. It reads after the guest's name.
func (r Report) KilledNote() string {
	if r.GetUnsaved() != nil {
		return "could not wake to save, and lost the " + units.Seconds(r.GetUnsaved().AsDuration()) +
			" that it had run since it last wrote a file"
	}
	if !r.GetKilled() {
		return ""
	}
	return "did not stop within its grace and was killed, so it may not have saved"
}

// Stopped needs the answer to an order to stop: under any other, a restarted agent could still start the guest.
func (r Report) Stopped() bool { return r.Ended() && r.GetGoal() == pb.Goal_GOAL_STOP }

func (s *Tracker) recordReports(in Beat, c *contact) {
	before := c.reports
	c.reports, c.shown = make(map[string]Report, len(in.Beat.GetReports())), nil
	for _, r := range in.Beat.GetReports() {
		if !sound(r) {
			continue
		}
		old := before[r.GetDirectory()]
		if old.GetAttempt() != r.GetAttempt() {
			old = Report{}
		}
		c.reports[r.GetDirectory()] = Report{
			r, in.At, earliest(old.StoppedAt, in.At, r.GetSinceStop()), earliest(old.UpAt, in.At, r.GetSinceUp()),
		}
	}
	for p := range s.Doc.Ledger.Placed(in.Member) {
		if name := p.GetDirectory().GetName(); !sameNews(before[name].Report, c.reports[name].Report) {
			s.Doc.Touch(p)
		}
	}
}

// sound bounds what a report can put into the document, since a record that outgrew a message would stop every commit.
func sound(r *pb.Report) bool {
	const maxSnapshotBytes, maxIDBytes = 4 << 10, 64
	if kept := r.GetKeptFiles(); len(kept) > definition.MaxKeptFiles ||
		len(strings.Join(kept, "")) > len(kept)*definition.MaxKeptBytes {
		return false
	}
	return max(proto.Size(r.GetSnapshot()), proto.Size(r.GetProcess())) <= maxSnapshotBytes &&
		len(r.GetPorts()) <= definition.MaxPorts && max(len(r.GetShipped()), len(r.GetSetUpFor())) <= maxIDBytes
}

// earliest places a moment on the leader's clock. A beat's travel can only make it seem later,
// so the earliest estimate is the best.
func earliest(known *time.Duration, arrived time.Duration, ago *durationpb.Duration) *time.Duration {
	if ago == nil {
		return known
	}
	if at := arrived - ago.AsDuration(); known == nil || at < *known {
		return &at
	}
	return known
}

// sameNews leaves out the elapsed times and counters, which differ in every beat.
func sameNews(a, b *pb.Report) bool {
	return a.GetAttempt() == b.GetAttempt() && a.GetGoal() == b.GetGoal() && a.GetPhase() == b.GetPhase() &&
		a.GetWhole() == b.GetWhole() && a.GetProved() == b.GetProved() && a.GetShipped() == b.GetShipped() &&
		slices.Equal(a.GetKeptFiles(), b.GetKeptFiles()) &&
		a.GetYield().GetWhy() == b.GetYield().GetWhy() && (a.GetOutcome() == nil) == (b.GetOutcome() == nil) &&
		proto.Equal(a.GetSnapshot(), b.GetSnapshot()) &&
		proto.Equal(a.GetProcess(), b.GetProcess()) && a.GetSnapshotError() == b.GetSnapshotError() &&
		a.GetInterruption().GetAttempt() == b.GetInterruption().GetAttempt()
}

// Changed says that a member's record or its placements may have.
func (s *Tracker) Changed(member string) {
	if s.Doc.Members.Get(member) == nil {
		delete(s.contacts, member)
	} else {
		s.contact(member).shown = nil
	}
}

// ShownOn counts a member's placements by state.
// While a fleet is being restored, no assignment marks the counts as stale.
func (s *Tracker) ShownOn(member string) map[pb.PlacementState]uint32 {
	c := s.contact(member)
	if c.shown == nil || s.Doc.Head.GetRestored() {
		c.shown = map[pb.PlacementState]uint32{}
		for p := range s.Doc.Ledger.Placed(member) {
			c.shown[s.ShownState(p)]++
		}
	}
	return c.shown
}

// ShownState adds to a placement's state what is known of it and never stored.
func (s *Tracker) ShownState(p *pb.Placement) pb.PlacementState {
	switch {
	case p.GetMember() != "" && !s.Doc.Up(p.GetMember()):
		return pb.PlacementState_PLACEMENT_STATE_LOST
	case s.ReportOf(p).GetYield() != nil && s.ReportOf(p).GetPhase() == pb.Phase_PHASE_ALIVE:
		return pb.PlacementState_PLACEMENT_STATE_PARKED
	// A subtask has nothing to prove, and its start is not worth a commit.
	case p.GetState() == pb.PlacementState_PLACEMENT_STATE_STARTING && s.Doc.Task(p) != nil &&
		s.ReportOf(p).GetPhase() == pb.Phase_PHASE_ALIVE:
		return pb.PlacementState_PLACEMENT_STATE_RUNNING
	}
	return p.GetState()
}
