// Package liveness keeps what members have said, and judges from it which are up, busy or failing.
package liveness

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/usage"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Tracker has what this leader has heard from each member.
type Tracker struct {
	*commit.Commit
	view       sched.View
	planner    *sched.Planner
	rebalancer *sched.Rebalancer
	meter      *usage.Meter

	contacts map[string]*contact
	// returnedAt is when the latest member that was awaited was heard.
	returnedAt *time.Duration
	// unheard is the part of the elapsed time in which the leader could hear nobody.
	unheard           time.Duration
	sweptAt, gracedAt time.Duration
	// blackout is set while most members are newly silent.
	blackout bool
}

// NewTracker gives every member a full grace period from now.
func NewTracker(c *commit.Commit, view sched.View, planner *sched.Planner, rebalancer *sched.Rebalancer,
	meter *usage.Meter,
) *Tracker {
	s := &Tracker{
		Commit: c, view: view, planner: planner, rebalancer: rebalancer, meter: meter, contacts: map[string]*contact{},
		unheard: c.Now.Elapsed, gracedAt: c.Now.Elapsed,
	}
	for _, name := range c.Doc.Members.IDs() {
		s.contact(name)
	}
	return s
}

// checkBeat keeps out a member that was revoked, before the bus has heard so, and a second machine under one name.
func (s *Tracker) checkBeat(in Beat) error {
	switch identity := s.Doc.Identities.Get(in.Member); {
	case fleet.Revoked(identity):
		return fleet.Refuse(fleet.Forbidden,
			"%s has been revoked; to lend again, join with a token from `sublet invite member %s`", in.Member, in.Member)
	case identity != nil && (identity.GetRole() != pb.Role_ROLE_MEMBER || !in.Beat.GetFacts().GetEnrolled()):
		return fleet.Refuse(fleet.Forbidden, "the name %s belongs to a %s that has enrolled; give this agent another --name",
			in.Member, fleet.Word(identity.GetRole()))
	}
	return nil
}

const (
	// loadLasts is how long a sample is believed.
	loadLasts = 3*fleet.BeatEvery + fleet.BeatEvery/2
	// LeaseSlack covers a deposed leader that has yet to notice, and a supervisor's delay in killing.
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
	shown   map[pb.PlacementState]uint32
	reports map[string]Report
	owner   ownerWatch
}

func (s *Tracker) contact(member string) *contact {
	if s.contacts[member] == nil {
		s.contacts[member] = &contact{heardAt: s.Now.Elapsed, listened: s.Listened(), awaited: s.Doc.Up(member)}
	}
	return s.contacts[member]
}

// Silence is how long ago a member was last heard.
func (s *Tracker) Silence(member string) time.Duration {
	return s.Now.Elapsed - s.contact(member).heardAt
}

// TakeBeat records what a member says, and grants its lease.
func (s *Tracker) TakeBeat(in Beat) (*pb.BeatReply, error) {
	if err := fleet.CheckIdentityName(in.Member); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	number, repeats := in.Beat.GetNumber(), in.Beat.GetRepeats()
	if repeats != 0 {
		c := s.contacts[in.Member]
		if c == nil || c.beat.GetRun() != in.Beat.GetRun() || c.beat.GetNumber() != repeats {
			return nil, fleet.Refuse(fleet.Conflict, "beat %d is not the latest that came in full", repeats)
		}
		in.Beat = c.beat
	} else if proto.Size(in.Beat.GetFacts()) > maxFactBytes {
		return nil, fleet.Refuse(fleet.Invalid, "the labels and shares of %s are over %s; give it fewer",
			in.Member, units.Size(maxFactBytes))
	}
	if err := s.checkBeat(in); err != nil {
		return nil, err
	}
	if err := s.checkInstance(in); err != nil {
		return nil, err
	}
	c := s.contact(in.Member)
	if c.beat != nil && in.Beat.GetRun() == c.beat.GetRun() && number <= c.number {
		return nil, fleet.Refuse(fleet.Conflict, "a later beat has arrived")
	}
	s.noteReturn(c, in.At)
	c.beatAt = in.At
	if c.heardAt, c.beat, c.number = max(c.heardAt, in.At), in.Beat, number; repeats == 0 {
		s.recordReports(in, c)
	}

	member := s.Doc.Members.Get(in.Member)
	switch {
	case member == nil:
		member = &pb.Member{Name: in.Member}
		s.Doc.Members.Put(member)
		s.Emit(&pb.Event{Kind: "member.joined", Member: in.Member}, "%s joined, lending %s and %s",
			in.Member, units.Count(in.Beat.GetFacts().GetCores(), "core"), units.Size(in.Beat.GetFacts().GetMemoryBytes()))
	case !s.Doc.Up(in.Member):
		s.meter.ChargeMember(in.Member)
		s.Emit(&pb.Event{Kind: "member.up", Member: in.Member}, "%s is back", in.Member)
	}
	// A lowered setting does not shorten a lease that is already out.
	lease := s.Doc.Settings().Lease()
	if longest := max(lease, in.Beat.GetLease().AsDuration()); repeats == 0 || !s.Doc.Up(in.Member) ||
		member.GetRemoved() || member.GetLease().AsDuration() != longest {
		s.recordMember(member, in.Beat, longest)
	}
	return &pb.BeatReply{Lease: durationpb.New(lease), Crowded: s.crowded()}, nil
}

func (s *Tracker) recordMember(member *pb.Member, beat *pb.Beat, lease time.Duration) {
	s.noteOwner(member, beat.GetFacts())
	applied, deleting := beat.GetApplied(), fleet.SetOf(beat.GetDeleting())
	s.Doc.Members.Edit(member, func(m *pb.Member) {
		m.State, m.Facts, m.Removed, m.Lease = pb.MemberState_MEMBER_STATE_UP, beat.GetFacts(), false, durationpb.New(lease)
		m.Layers = wholeLayers(beat)
		m.Releases = slices.DeleteFunc(m.Releases, func(r *pb.Release) bool {
			return applied.GetIncarnation() == s.Doc.Head.GetIncarnation() && r.GetVersion() <= applied.GetVersion() &&
				!deleting.Has(r.GetDirectory())
		})
		s.view.Outlook.Note(m)
	})
}

// Release lets a member delete a directory.
func (s *Tracker) Release(member string, dir *pb.Directory) {
	s.Doc.Members.Edit(s.Doc.Members.Get(member), func(m *pb.Member) {
		m.Releases = append(m.Releases, &pb.Release{Directory: dir.GetName(), Version: s.Version()})
		m.Releases = m.Releases[max(0, len(m.Releases)-maxReleases):]
	})
}

// LastBeat is the latest that came in full, or nil.
func (s *Tracker) LastBeat(member string) *pb.Beat { return s.contact(member).beat }

// Beat is a member's beat, and when it arrived.
type Beat struct {
	Member string
	Beat   *pb.Beat
	At     time.Duration
}

// noteOwner tells when an owner takes back a member or a first card of it, and when all is lent again.
func (s *Tracker) noteOwner(member *pb.Member, facts *pb.Facts) {
	name := member.GetName()
	switch before, now := fleet.Taken(name, member.GetFacts()), fleet.Taken(name, facts); {
	case before == "" && now != "":
		s.Emit(&pb.Event{Kind: "member.withheld", Member: name}, "%s", now)
	case before != "" && now == "":
		s.Emit(&pb.Event{Kind: "member.lent", Member: name}, "%s is lent again", name)
	}
}
