package control

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The agent finds out what a stop has cost. The leader keeps that, tells it, and gives the lost time back.

// These keep a page of results within one message.
const keptInterruptions, maxNamedFiles, maxFileName = 8, 3, 100

// interruption is that of the attempt which the report speaks of.
func (r report) interruption() *pb.Interruption {
	if i := r.GetInterruption(); i.GetAttempt() == r.GetAttempt() {
		return i
	}
	return nil
}

// latestOnly keeps listings small.
func latestOnly(all []*pb.Interruption) []*pb.Interruption { return all[max(len(all)-1, 0):] }

// noteLosses records what a report says of an interruption, and of failing snapshots.
func (s *State) noteLosses(p *pb.Placement, r report) *pb.Placement {
	if r.Report == nil {
		return p
	}
	if i := r.GetInterruption(); i != nil && i.GetAttempt() <= p.GetAttempt() {
		p = s.addInterruption(p, i)
	}
	if p.GetUnsaved() && r.ended() && r.GetRanFor().AsDuration() > 0 && r.interruption() == nil {
		p = s.edit(p, func(p *pb.Placement) { p.Unsaved = false })
	}
	if why := clip(r.GetSnapshotError()); why != p.GetSnapshotError() {
		// The cause often has figures in it, which differ each time.
		if p.GetSnapshotError() == "" {
			s.emitFor(p, "snapshot-failed", "could not be snapshotted on %s: %s", p.GetMember(), why)
		}
		p = s.edit(p, func(p *pb.Placement) { p.SnapshotError = why })
	}
	return p
}

func (s *State) addInterruption(p *pb.Placement, i *pb.Interruption) *pb.Placement {
	if last := latestOnly(p.GetInterruptions()); len(last) > 0 && last[0].GetAttempt() >= i.GetAttempt() {
		return p
	}
	kept := &pb.Interruption{
		Attempt: i.GetAttempt(), Member: clipTo(i.GetMember(), maxFileName), How: i.GetHow(), Cause: i.GetCause(),
		Lost: durationpb.New(max(i.GetLost().AsDuration(), 0)),
	}
	if fleet.IsManifest(i.GetOutput()) {
		kept.Output = i.GetOutput()
	}
	for _, name := range i.GetUnfinished()[:min(len(i.GetUnfinished()), maxNamedFiles)] {
		kept.Unfinished = append(kept.Unfinished, clipTo(name, maxFileName))
	}
	p = s.edit(p, func(p *pb.Placement) {
		p.Interruptions = append(p.Interruptions[max(len(p.Interruptions)+1-keptInterruptions, 0):], kept)
		if p.Unsaved = true; i.GetHow() == pb.How_HOW_FRESH {
			p.Snapshots = nil
		}
	})
	s.emitRoutine(p, "unsaved", "has lost work: %s", words.Interruption(s.doc.Label(p), kept))
	return p
}

// noteLost is for a placement that is given up with its member. What ran after its latest snapshot is refunded, and
// told to the user of a subtask that will run again.
func (s *State) noteLost(p *pb.Placement) *pb.Placement {
	member, snapshot, subtask, can := p.GetMember(), latestSnapshot(p), s.doc.Task(p) != nil, s.doc.Mobility(p)
	unsaved, silence := s.ranFor(p), s.silence(member)
	sinceSnapshot := s.now.Wall.Sub(snapshot.GetTakenAt().AsTime())
	if subtask || can.Carries {
		s.bill(p, -max(min(unsaved, sinceSnapshot)-max(silence-s.doc.Settings().Replace, 0), 0))
	}
	if !subtask || fleet.MobilityOf(s.doc.Spec(p)).Once || fleet.Resting(p) && snapshot.GetAttempt() == p.GetAttempt() {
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

// noteHow says in a move that is being edited what one of its legs carries on from. A unit's move gives the worst.
func noteHow(move *pb.Move, l leg) {
	how, lost := pb.How_HOW_STATE, time.Duration(0)
	switch i := l.source.interruption(); {
	case l.source.GetProcess().GetImaged():
		how = pb.How_HOW_PROCESS
	case !l.carries():
		how, lost = pb.How_HOW_FRESH, l.source.GetRanFor().AsDuration()
	case i != nil:
		how, lost = i.GetHow(), i.GetLost().AsDuration()
	default:
		lost = l.source.GetUnsaved().AsDuration()
	}
	move.How, move.LostMs = max(move.GetHow(), how), max(move.GetLostMs(), float64(lost.Milliseconds()))
}

// resumeFrom gives a retried subtask, whose record is being edited, what its last try has left.
func resumeFrom(p *pb.Placement, dir *pb.Directory, last *pb.Result) {
	dir.CarriedOver = cmp.Or(last.GetResume(), last.GetChanges(), last.GetOutput())
	if len(p.GetInterruptions()) == 0 {
		p.Interruptions, p.Unsaved = proto.CloneOf(cmp.Or(last, &pb.Result{})).GetInterruptions(), last.GetResume() != ""
	}
}

// lossNotes is for `why`.
func (s *State) lossNotes(p *pb.Placement) []string {
	notes := interruptionNotes(s.doc.Label(p), p.GetInterruptions())
	if why := p.GetSnapshotError(); why != "" {
		notes = append(notes, "the last snapshot of "+s.doc.Label(p)+" failed: "+why+"; if its member were lost, "+s.origin(p))
	}
	return notes
}

func interruptionNotes(label string, interruptions []*pb.Interruption) (notes []string) {
	for _, i := range interruptions {
		notes = append(notes, label+": "+words.Interruption(label, i))
	}
	return notes
}
