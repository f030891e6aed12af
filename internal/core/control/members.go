package control

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// loadLasts is how long a sample is believed.
	loadLasts = 3*fleet.BeatEvery + fleet.BeatEvery/2
	// LeaseSlack covers a deposed leader that has yet to notice, and a keeper's delay in killing.
	LeaseSlack = 2 * time.Second
	// maxReleases bounds what is kept for a member that is away. It deletes the rest after a day.
	maxReleases  = 1000
	maxFactBytes = 32 << 10
)

// contact is what a leader has heard from one member.
type contact struct {
	// heardAt starts at the takeover, so a new leader judges nobody by silence that it did not witness.
	heardAt time.Duration
	// listened is how long the leader had listened when it last heard the member.
	listened time.Duration
	// awaited is set until it is heard after a takeover or an outage.
	awaited bool
	// lateAt is when it was last heard after missing a beat.
	lateAt *time.Duration
	// beat is the latest that came in full, and number that of the latest of all.
	beat   *pb.Beat
	number uint64
	// beatAt is when that one came. rivals has, by run, since when other instances have asked to be the member.
	beatAt, tellOfCopyAt time.Duration
	rivals               map[string]time.Duration
	// shown counts its placements by the state in which they are shown. It is nil once that may have changed.
	shown      map[pb.PlacementState]uint32
	reports    map[string]report
	owner      sched.OwnerWatch
	assignment *pb.Assignment
	// orders are those that follow from a placement's record alone, which is never changed in place.
	orders map[*pb.Placement]*pb.Order
	// squeezedAt is set while its revocable guests are in others' way.
	squeezedAt *time.Duration
	// reportedAt is when the reports came. lighterAt has, by directory, since when a guest wants less than it books.
	reportedAt time.Duration
	lighterAt  map[string]time.Duration
}

// report adds the times at which a guest stopped and came up, on the leader's clock.
type report struct {
	*pb.Report
	stoppedAt, upAt *time.Duration
}

func (s *State) contact(member string) *contact {
	if s.contacts[member] == nil {
		s.contacts[member] = &contact{heardAt: s.now.Elapsed, listened: s.listened(), awaited: s.doc.Up(member)}
	}
	return s.contacts[member]
}

func (s *State) silence(member string) time.Duration {
	return s.now.Elapsed - s.contact(member).heardAt
}

// report returns what a member says of a directory, if it speaks of this attempt. Otherwise all its getters give zero.
func (s *State) report(member string, dir *pb.Directory, attempt uint32) report {
	if r := s.contact(member).reports[dir.GetName()]; r.GetAttempt() == attempt {
		return r
	}
	return report{}
}

func (s *State) reportOf(p *pb.Placement) report {
	return s.report(p.GetMember(), p.GetDirectory(), p.GetAttempt())
}

func (r report) ended() bool { return r.GetPhase() == pb.Phase_PHASE_ENDED }

func (r report) killedNote() string {
	if r.GetUnsaved() != nil {
		return "could not wake to save, and lost the " + units.Seconds(r.GetUnsaved().AsDuration()) + " that it had run since it last wrote a file"
	}
	if !r.GetKilled() {
		return ""
	}
	return "did not stop within its grace and was killed, so it may not have saved"
}

// stopped needs the answer to an order to stop: under any other, a restarted agent could still start the guest.
func (r report) stopped() bool { return r.ended() && r.GetGoal() == pb.Goal_GOAL_STOP }

func (s *State) takeBeat(in Beat) Reply {
	if err := fleet.CheckIdentityName(in.Member); err != nil {
		return Reply{Err: fleet.Refuse(fleet.Invalid, "%v", err)}
	}
	number, repeats := in.Beat.GetNumber(), in.Beat.GetRepeats()
	if repeats != 0 {
		c := s.contacts[in.Member]
		if c == nil || c.beat.GetRun() != in.Beat.GetRun() || c.beat.GetNumber() != repeats {
			return Reply{Err: fleet.Refuse(fleet.Conflict, "beat %d is not the latest that came in full", repeats)}
		}
		in.Beat = c.beat
	} else if proto.Size(in.Beat.GetFacts()) > maxFactBytes {
		return Reply{Err: fleet.Refuse(fleet.Invalid, "the labels and shares of %s are over %s; give it fewer", in.Member, units.Size(maxFactBytes))}
	}
	if err := s.checkBeat(in); err != nil {
		return Reply{Err: err}
	}
	if err := s.checkInstance(in); err != nil {
		return Reply{Err: err}
	}
	c := s.contact(in.Member)
	if c.beat != nil && in.Beat.GetRun() == c.beat.GetRun() && number <= c.number {
		return Reply{Err: fleet.Refuse(fleet.Conflict, "a later beat has arrived")}
	}
	s.noteReturn(c, in.At)
	c.beatAt = in.At
	if c.heardAt, c.beat, c.number = max(c.heardAt, in.At), in.Beat, number; repeats == 0 {
		s.recordReports(in, c)
	}

	member := s.doc.Members.Get(in.Member)
	switch {
	case member == nil:
		member = &pb.Member{Name: in.Member}
		s.doc.Members.Put(member)
		s.emit(&pb.Event{Kind: "member.joined", Member: in.Member}, "%s joined, lending %s and %s",
			in.Member, units.Count(in.Beat.GetFacts().GetCores(), "core"), units.Size(in.Beat.GetFacts().GetMemoryBytes()))
	case !s.doc.Up(in.Member):
		s.chargeMember(in.Member)
		s.emit(&pb.Event{Kind: "member.up", Member: in.Member}, "%s is back", in.Member)
	}
	// A lowered setting does not shorten a lease that is already out.
	lease := s.doc.Settings().Lease()
	if longest := max(lease, in.Beat.GetLease().AsDuration()); repeats == 0 || !s.doc.Up(in.Member) || member.GetRemoved() || member.GetLease().AsDuration() != longest {
		s.recordMember(member, in.Beat, longest)
	}
	s.takeHoldings(in)
	return Reply{Message: &pb.BeatReply{Lease: durationpb.New(lease)}}
}

func (s *State) recordMember(member *pb.Member, beat *pb.Beat, lease time.Duration) {
	s.noteOwner(member, beat.GetFacts())
	applied := beat.GetApplied()
	s.doc.Members.Edit(member, func(m *pb.Member) {
		m.State, m.Facts, m.Removed, m.Lease = pb.MemberState_MEMBER_STATE_UP, beat.GetFacts(), false, durationpb.New(lease)
		m.Releases = slices.DeleteFunc(m.Releases, func(r *pb.Release) bool {
			return applied.GetIncarnation() == s.doc.Head.GetIncarnation() && r.GetVersion() <= applied.GetVersion()
		})
	})
}

func (s *State) recordReports(in Beat, c *contact) {
	before := c.reports
	c.reportedAt = in.At
	c.reports, c.shown = make(map[string]report, len(in.Beat.GetReports())), nil
	for _, r := range in.Beat.GetReports() {
		if !sound(r) {
			continue
		}
		old := before[r.GetDirectory()]
		if old.GetAttempt() != r.GetAttempt() {
			old = report{}
		}
		c.reports[r.GetDirectory()] = report{r, earliest(old.stoppedAt, in.At, r.GetSinceStop()), earliest(old.upAt, in.At, r.GetSinceUp())}
	}
	for _, p := range s.doc.On(in.Member) {
		if name := p.GetDirectory().GetName(); !sameNews(before[name].Report, c.reports[name].Report) {
			s.doc.Touch(p)
		}
	}
}

// sound bounds what a report can put into the document, since a record that outgrew a message would stop every commit.
func sound(r *pb.Report) bool {
	const maxSnapshotBytes, maxIDBytes = 4 << 10, 64
	if kept := r.GetKeptFiles(); len(kept) > fleet.MaxKeptFiles || len(strings.Join(kept, "")) > len(kept)*fleet.MaxKeptBytes {
		return false
	}
	return max(proto.Size(r.GetSnapshot()), proto.Size(r.GetProcess())) <= maxSnapshotBytes && len(r.GetPorts()) <= fleet.MaxPorts && max(len(r.GetShipped()), len(r.GetSetUpFor())) <= maxIDBytes
}

// earliest places a moment on the leader's clock. A beat's travel can only make it seem later, so the earliest estimate is the best.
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
		a.GetYield().GetWhy() == b.GetYield().GetWhy() && (a.GetOutcome() == nil) == (b.GetOutcome() == nil) && proto.Equal(a.GetSnapshot(), b.GetSnapshot()) &&
		proto.Equal(a.GetProcess(), b.GetProcess()) && a.GetSnapshotError() == b.GetSnapshotError() &&
		a.GetInterruption().GetAttempt() == b.GetInterruption().GetAttempt()
}

func (s *State) finishBeatReply(reply *pb.BeatReply, in Input, committed bool) {
	beat, _ := in.(Beat)
	if !s.isMember(beat.Member) {
		return
	}
	c := s.contact(beat.Member)
	assignment := c.assignment
	reply.Mark = cmp.Or(assignment.GetMark(), &pb.Mark{Incarnation: s.doc.Head.GetIncarnation()})
	// One that this very commit has changed is on its way already. If that is lost, the next beat gets it.
	applied, mark := c.beat.GetApplied(), reply.GetMark()
	underWay := committed && mark.GetVersion() == s.doc.Head.GetVersion() && mark.GetEpoch() == applied.GetEpoch()
	if !underWay && !proto.Equal(applied, mark) {
		reply.Assignment = assignment
	}
}

func (s *State) takeSample(in Sample) {
	if !s.doc.Up(in.Member) || !s.isMember(in.Member) {
		return
	}
	member := s.doc.Members.Get(in.Member)
	before := s.view.Loads[in.Member]
	s.view.Loads[in.Member] = before.Next(in.Sample, s.now.Elapsed)
	s.takeUses(member, before)
	s.planner.Touch(in.Member)
	busy := s.contact(in.Member).owner.Observe(member.GetBusy(), in.Sample, s.doc.Settings(), s.listened())
	if busy != member.GetBusy() {
		s.setBusy(member, busy, "its owner uses "+percent(in.Sample.GetCpuOwner())+" of its cores and causes "+
			percent(in.Sample.GetOwnerPressure())+" pressure")
	}
}

func (s *State) setBusy(member *pb.Member, busy bool, why string) {
	if member.GetBusy() == busy {
		return
	}
	s.doc.Members.Edit(member, func(m *pb.Member) { m.Busy = busy })
	s.rebalancer.Wake()
	if busy {
		s.emit(&pb.Event{Kind: "member.busy", Member: member.GetName()}, "%s is busy: %s", member.GetName(), why)
	} else {
		s.emit(&pb.Event{Kind: "member.free", Member: member.GetName()}, "%s is no longer busy: %s", member.GetName(), why)
	}
}

func (s *State) sweepMembers() {
	downAfter := s.downAfter()
	if s.returning(downAfter) {
		downAfter = max(downAfter, s.doc.Settings().LostAfter)
	}
	for _, member := range s.doc.Members.All() {
		name := member.GetName()
		if s.room() {
			s.readmit(member)
			s.forget(member)
		}
		if !s.doc.Up(name) || !s.room() {
			continue
		}
		c := s.contact(name)
		switch {
		case s.silence(name) >= downAfter:
			s.chargeMember(name)
			s.doc.Members.Edit(member, func(m *pb.Member) { m.State, m.Busy = pb.MemberState_MEMBER_STATE_DOWN, false })
			s.emit(&pb.Event{Kind: "member.down", Member: name}, "%s is down: silent for %s", name, units.Seconds(s.silence(name)))
		case s.now.Elapsed-max(s.gracedAt, s.view.Loads[name].Time()) >= loadLasts:
			s.setBusy(member, false, "it reports no load")
		default:
			continue
		}
		if s.view.Loads[name] != nil {
			delete(s.view.Loads, name)
			s.planner.Touch(name)
		}
		c.owner = sched.OwnerWatch{}
	}
}

// release lets a member delete a directory.
func (s *State) release(member string, dir *pb.Directory) {
	s.doc.Members.Edit(s.doc.Members.Get(member), func(m *pb.Member) {
		m.Releases = append(m.Releases, &pb.Release{Directory: dir.GetName(), Version: s.version()})
		m.Releases = m.Releases[max(0, len(m.Releases)-maxReleases):]
	})
}
