package placement

import (
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// refundStop gives back what an attempt has lost by being cut short.
func (s *Lifecycle) refundStop(p *pb.Placement, r liveness.Report) {
	s.meter.Charge(p)
	lost := r.GetUnsaved().AsDuration()
	switch {
	case p.GetHalt() == pb.Halt_HALT_PAUSED || p.GetHalt() == pb.Halt_HALT_CANCELLED || fleet.Retired(p):
	case r.Interruption() != nil:
		lost = min(r.Interruption().GetLost().AsDuration(), s.RanFor(p))
	case s.Doc.Task(p) != nil && !s.Doc.Mobility(p).KeepsFiles:
		lost = min(r.GetRanFor().AsDuration(), s.RanFor(p))
	}
	s.meter.Bill(p, -max(lost, 0))
}

// The agent finds out what a stop has cost. The leader keeps that, tells it, and gives the lost time back.

// These keep a page of results within one message.
const keptInterruptions, maxNamedFiles, maxFileName = 8, 3, 100

// NoteLosses records what a report says of an interruption, and of failing snapshots.
func (s *Lifecycle) NoteLosses(p *pb.Placement, r liveness.Report) *pb.Placement {
	if r.Report == nil {
		return p
	}
	if i := r.GetInterruption(); i != nil && i.GetAttempt() <= p.GetAttempt() {
		p = s.addInterruption(p, i)
	}
	if p.GetUnsaved() && r.Ended() && r.GetRanFor().AsDuration() > 0 && r.Interruption() == nil {
		p = s.edit(p, func(p *pb.Placement) { p.Unsaved = false })
	}
	if why := commit.Clip(r.GetSnapshotError()); why != p.GetSnapshotError() {
		// The cause often has figures in it, which differ each time.
		if p.GetSnapshotError() == "" {
			s.EmitFor(p, "snapshot-failed", "could not be snapshotted on %s: %s", p.GetMember(), why)
		}
		p = s.edit(p, func(p *pb.Placement) { p.SnapshotError = why })
	}
	return p
}

func (s *Lifecycle) addInterruption(p *pb.Placement, i *pb.Interruption) *pb.Placement {
	if last := fleet.LatestOnly(p.GetInterruptions()); len(last) > 0 && last[0].GetAttempt() >= i.GetAttempt() {
		return p
	}
	kept := &pb.Interruption{
		Attempt: i.GetAttempt(), Member: commit.ClipTo(i.GetMember(), maxFileName), How: i.GetHow(), Cause: i.GetCause(),
		Lost: durationpb.New(max(i.GetLost().AsDuration(), 0)),
	}
	if fleet.IsManifest(i.GetOutput()) {
		kept.Output = i.GetOutput()
	}
	for _, name := range i.GetUnfinished()[:min(len(i.GetUnfinished()), maxNamedFiles)] {
		kept.Unfinished = append(kept.Unfinished, commit.ClipTo(name, maxFileName))
	}
	p = s.edit(p, func(p *pb.Placement) {
		p.Interruptions = append(p.Interruptions[max(len(p.Interruptions)+1-keptInterruptions, 0):], kept)
		if p.Unsaved = true; i.GetHow() == pb.How_HOW_FRESH {
			p.Snapshots = nil
		}
	})
	s.EmitRoutine(p, "unsaved", "has lost work: %s", words.Interruption(s.Doc.Label(p), kept))
	asked := p.GetHalt() == pb.Halt_HALT_CANCELLED || fleet.Retired(p)
	if t := s.Doc.Task(p); t != nil && !asked && kept.GetLost().AsDuration() > 0 {
		label := s.Doc.Label(p)
		s.Notify(t, notify.Lost, new(p.GetIndex()), label+" has lost work: "+words.Interruption(label, kept))
	}
	return p
}

// Lose is for a placement that is given up with its member. What ran after its latest snapshot is refunded, and
// told to the user of a subtask that will run again.
func (s *Lifecycle) Lose(p *pb.Placement) *pb.Placement {
	member, snapshot, subtask, can := p.GetMember(), fleet.LatestSnapshot(p), s.Doc.Task(p) != nil, s.Doc.Mobility(p)
	unsaved, silence := s.RanFor(p), s.members.Silence(member)
	sinceSnapshot := s.Now.Wall.Sub(snapshot.GetTakenAt().AsTime())
	if subtask || can.Carries {
		s.meter.Bill(p, -max(min(unsaved, sinceSnapshot)-max(silence-s.Doc.Settings().Replace, 0), 0))
	}
	if !subtask || fleet.MobilityOf(s.Doc.Spec(p)).Once || fleet.Resting(p) && snapshot.GetAttempt() == p.GetAttempt() {
		return p
	}
	how, lost := pb.How_HOW_FRESH, p.GetRanFor().AsDuration()+max(unsaved-silence, 0)
	if snapshot != nil && can.Carries {
		how, lost = pb.How_HOW_STATE, min(lost, max(sinceSnapshot-silence, 0))
	}
	return s.addInterruption(p, &pb.Interruption{
		Attempt: p.GetAttempt(), Member: member, How: how, Cause: pb.Interruption_CAUSE_MEMBER_LOST,
		Lost: durationpb.New(lost),
	})
}
