package work

import (
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Runners marks the runners that should go. GitHub could give one a job at any moment, so the leader never stops it by
// itself: the warm-pool service deregisters it, and then asks for the stop.
type Runners struct {
	base
}

// EmitPool tells what has become of a pool.
func (s *Runners) EmitPool(pool *pb.Pool, how, actor string) {
	work := pool.GetWork()
	s.Emit(&pb.Event{Kind: "pool." + how, Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor},
		"the pool %s is %s", work.GetName(), how)
}

// DropPool removes a deleted pool once its runners have gone, and reports whether it has.
func (s *Runners) DropPool(id string) bool {
	pool := s.Doc.Pools.Get(id)
	if !pool.GetWork().GetDeleting() || len(s.Doc.Tasks.Runners(id)) > 0 {
		return false
	}
	s.Doc.Pools.Delete(id)
	s.EmitPool(pool, "deleted", "")
	return true
}

// ProfileOf leaves out what does not bear on a runner that exists.
func ProfileOf(pool *pb.Pool) string {
	return fleet.Digest(&pb.Pool{
		Labels: pool.GetLabels(), RunnerGroup: pool.GetRunnerGroup(), Work: pool.GetWork(), Spec: pool.GetSpec(),
	})
}

// PoolOf returns a runner's pool.
func (s *Runners) PoolOf(t *pb.Task) *pb.Pool {
	return s.Doc.Pools.Get(fleet.Qualify(t.GetWork().GetKeyspace(), t.GetRunner().GetPool()))
}

// tend marks a runner that should go. One with a job is left to finish it, unless its member's owner stays.
func (s *Runners) tend(t *pb.Task, p *pb.Placement) {
	unit := s.placements.NoteParking(fleet.Unit{p})
	cause, why := s.moves.Compulsion(unit)
	switch member := s.Doc.Members.Get(p.GetMember()); {
	case s.moves.Ousted(unit) != "":
		s.Yield(t, s.moves.Ousted(unit), true)
	case t.GetRunner().GetBusy():
	case cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED:
		s.Yield(t, why, false)
	case unit.Head().GetParked() != "":
		s.Yield(t, unit.Head().GetParked(), false)
	case member.GetBusy():
		s.Yield(t, "the owner of "+member.GetName()+" is back", false)
	case t.GetRunner().GetProfile() != ProfileOf(s.PoolOf(t)):
		s.Yield(t, "its pool has changed", false)
	}
}

// Yield marks a runner as one that should give way. An ousted one does so even with a job.
func (s *Runners) Yield(t *pb.Task, why string, ousted bool) {
	if r := s.Doc.Tasks.Get(fleet.TaskID(t)).GetRunner(); r.GetYield() == "" || ousted && !r.GetOusted() {
		s.Doc.Tasks.Edit(t, func(t *pb.Task) {
			t.Runner.Yield, t.Runner.Ousted = commit.ClipTo(why, MaxRunnerDetail), ousted
		})
		s.EmitWork(t.GetWork(), "task.yielding", "", "is to give way, as %s", why)
	}
}

// MaxRunnerDetail keeps a page of pools within one message, even when its last pool has most of the fleet's runners.
const MaxRunnerDetail = 300
