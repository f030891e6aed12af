package liveness

import (
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A copy of a member's home has its key, so the bus cannot tell the two apart. The document names the one instance
// that is the member. Another may be a copy, or the member itself after a reboot or a move: only the silence of the
// first tells which.

const (
	// listenFor is how long an instance must have asked, with the member silent, before it takes its place.
	listenFor = 3 * fleet.BeatEvery
	maxRivals = 16
)

// checkInstance has a beat from another instance wait, and refuses it once the member has been heard since.
func (s *Tracker) checkInstance(in Beat) error {
	member, facts := s.Doc.Members.Get(in.Member), in.Beat.GetFacts()
	held := member.GetFacts().GetInstance()
	// A backup's instances are out of date.
	if held == "" || held == facts.GetInstance() || member.GetRemoved() ||
		s.Doc.Head.GetRestored() && s.contact(in.Member).beat == nil {
		return nil
	}
	c := s.contact(in.Member)
	since, known := c.rivals[in.Beat.GetRun()]
	if !known {
		if c.rivals == nil || len(c.rivals) >= maxRivals {
			c.rivals = map[string]time.Duration{}
		}
		since, c.rivals[in.Beat.GetRun()] = in.At, in.At
	}
	// The last beat of an agent that has ended may have been overtaken.
	if c.beat != nil && c.beatAt > since+fleet.BeatEvery {
		if s.Now.Elapsed >= c.tellOfCopyAt {
			c.tellOfCopyAt = s.Now.Elapsed + time.Minute
			s.emitCopy(in)
		}
		return fleet.Refuse(fleet.Duplicate, "%s is already running from another copy of this home", in.Member)
	}
	// The member's guests outlive its agent, so another machine waits as long as it would to be given them anyway.
	placements, quiet := s.Doc.On(in.Member), listenFor
	for _, p := range placements {
		quiet = max(quiet, s.LeaseRunsOut(in.Member, p))
	}
	if facts.GetMachine() != member.GetFacts().GetMachine() && len(placements) > 0 {
		quiet = max(quiet, s.Patience(in.Member, placements))
	}
	if left := max(listenFor-(in.At-since), quiet-s.Silence(in.Member)); left > 0 {
		return fleet.Refuse(fleet.TryLater, "%s last ran before a reboot or from another directory, and may be running "+
			"still; this agent takes over in %s unless that one is heard", in.Member, units.Seconds(left))
	}
	c.rivals = nil
	return nil
}

func (s *Tracker) emitCopy(in Beat) {
	s.Emit(&pb.Event{Kind: "member.copied", Member: in.Member},
		"a second %s, at %s, is refused: it runs from a copy of its home",
		in.Member, commit.Clip(in.Beat.GetFacts().GetAddress()))
}
