package control

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	firstBackOff = time.Second
	maxBackOff   = time.Minute
	// A guest that ran this long was healthy, and its back-off starts afresh.
	healthyAfter  = time.Minute
	keptSnapshots = 2
)

// placing identifies like searches, so that a thousand replicas that do not fit cost one.
type placing struct {
	size  int
	bound string
}

// tend takes one placement's next step.
func (s *State) tend(p *pb.Placement, hopeless map[placing]bool) {
	switch {
	case p.GetMove() != "":
		// From the stop onwards the move alone decides.
		if s.doc.Moves.Get(p.GetMove()).GetStep() == pb.MoveStep_MOVE_STEP_WARM {
			s.observe(p)
		}
	case fleet.Retired(p):
		s.finishRetiring(p)
	case p.GetMember() == "":
		s.place(s.doc.UnitOf(p), hopeless)
	case !s.doc.Up(p.GetMember()):
		s.recoverLost(s.doc.UnitOf(p))
	default:
		s.force(s.doc.UnitOf(s.observe(p)))
	}
}

// awaited says which anchor a unit cannot be placed without, or "".
func (s *State) awaited(unit fleet.Unit) string {
	head := unit.Head()
	name, anchor := s.doc.Program(head).GetColocateWith(), s.doc.Anchor(head)
	switch {
	case name != "" && anchor == nil:
		return fmt.Sprintf("%s has no replica %d to be beside", name, head.GetIndex())
	case anchor.GetMove() != "":
		return name + " is moving"
	}
	return ""
}

// choices ranks the members that a unit may go to.
func (s *State) choices(unit fleet.Unit) sched.Ranking {
	bound, _ := s.view.Bound(unit)
	return s.view.Rank(s.view.Demand(unit)).Without(unit.Head().GetMember()).Only(bound)
}

func (s *State) place(unit fleet.Unit, hopeless map[placing]bool) {
	bound, why := s.view.Bound(unit)
	search := placing{len(unit), bound}
	if s.awaited(unit) != "" || hopeless[search] {
		s.revisit(unit.Head())
		return
	}
	ranking := s.choices(unit)
	best, ok := ranking.Best()
	if !ok {
		hopeless[search] = true
		s.revisit(unit.Head())
		return
	}
	if bound == "" {
		why = ranking.WhyBest()
	} else {
		why = "it is " + why
	}
	for _, p := range unit {
		s.settle(p, best.Member, why)
		why = "it goes with " + s.doc.Label(unit.Head())
	}
}

// settle gives a waiting placement its member.
func (s *State) settle(p *pb.Placement, member, why string) {
	p = s.relocate(p, member, "placed on "+member+": "+why)
	s.emitRoutine(p, "placed", "%s", p.GetReason())
}

// relocate starts a placement in a new directory, from its latest snapshot or else its shipped code.
func (s *State) relocate(p *pb.Placement, member, reason string) *pb.Placement {
	return s.restart(s.rehouse(p, member, reason))
}

func (s *State) rehouse(p *pb.Placement, member, reason string) *pb.Placement {
	return s.doc.Placements.Edit(p, func(p *pb.Placement) { s.house(p, member, reason) })
}

// house and begin change a record that is being edited.
func (s *State) house(p *pb.Placement, member, reason string) {
	spec := s.doc.Specs.Get(s.doc.Program(p).GetSpec())
	dir := s.newDirectory(p, spec)
	if snapshot := latestSnapshot(p); snapshot != nil && fleet.Carries(spec.GetMigrate()) {
		dir.FromManifest, dir.FromImage, dir.Shipped = snapshot.GetManifest(), snapshot.GetImage(), snapshot.GetShipped()
	} else if t, retried := s.doc.Task(p), s.doc.Task(p).GetRetried()+p.GetFailures() > 0; retried &&
		t.GetStage() == fleet.WorkStage && spec.GetMigrate() != pb.Migrate_MIGRATE_FRESH {
		resumeFrom(p, dir, s.doc.Result(t, p.GetIndex()))
		dir.CarriedFrom = s.carriedFrom(t, s.doc.Result(t, p.GetIndex()))
	}
	if member != p.GetMember() {
		p.Gpus = nil
	}
	p.Member, p.Directory, p.Spec, p.Reason, p.EarlierGrace = member, dir, spec.GetId(), clip(reason), nil
}

func (s *State) begin(p *pb.Placement, gpus []string) {
	delete(s.view.Stalls, fleet.PlacementID(p))
	p.Attempt, p.Gpus, p.Parked, p.StartedAt = p.GetAttempt()+1, gpus, "", s.timestamp()
	p.State, p.Halt, p.Ports = pb.PlacementState_PLACEMENT_STATE_STARTING, pb.Halt_HALT_UNSPECIFIED, nil
	p.FixedPaths = s.doc.Members.Get(p.GetMember()).GetFacts().GetFixedPaths()
}

// newDirectory names a directory that starts from the shipped code. The version and incarnation keep
// it apart from any that a member still holds from an earlier life of the placement.
func (s *State) newDirectory(p *pb.Placement, spec *pb.Spec) *pb.Directory {
	return &pb.Directory{
		Name:         fmt.Sprintf("%s.%.8s%d-%d", fleet.PlacementID(p), s.doc.Head.GetIncarnation(), s.version(), p.GetAttempt()),
		FromManifest: spec.GetShip(), Shipped: spec.GetShip(),
	}
}

func latestSnapshot(p *pb.Placement) *pb.Snapshot {
	if len(p.GetSnapshots()) == 0 {
		return nil
	}
	return p.GetSnapshots()[0]
}

// restart orders the next attempt. The agent ends any earlier one first.
func (s *State) restart(p *pb.Placement) *pb.Placement {
	delete(s.restartAt, fleet.PlacementID(p))
	return s.doc.Placements.Edit(p, func(p *pb.Placement) { s.begin(p, s.deal(p)) })
}

func (s *State) halt(p *pb.Placement, why pb.Halt) *pb.Placement {
	delete(s.restartAt, fleet.PlacementID(p))
	return s.doc.Placements.Edit(p, func(p *pb.Placement) {
		if p.Halt = why; p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED {
			p.State = pb.PlacementState_PLACEMENT_STATE_STOPPING
		}
	})
}

func (s *State) finishRetiring(p *pb.Placement) {
	if member := p.GetMember(); member != "" {
		gone := !s.doc.Up(member) && s.silence(member) >= s.leaseRunsOut(member, p)
		if !gone && !s.reportOf(p).stopped() {
			s.revisit(p)
			return
		}
		// What runs everywhere can lose a member by a mistyped label, so its directory is left to be kept for a day.
		if program := s.doc.Program(p); !program.GetEverywhere() || program.GetDeleting() {
			s.release(member, p.GetDirectory())
		}
		s.emitRoutine(p, "removed", "is removed from %s", member)
	}
	s.drop(p, false)
}

// observe copies a member's report into the document, and restarts a guest that has ended.
func (s *State) observe(p *pb.Placement) *pb.Placement {
	r := s.reportOf(p)
	if r.Report == nil {
		return p
	}
	if r.ended() {
		s.charge(p)
	}
	before, dir := p.GetState(), p.GetDirectory()
	p = s.doc.Placements.Edit(s.noteLosses(p, r), func(p *pb.Placement) { absorb(p, r) })
	s.tellOfKept(p, dir)
	switch now := p.GetState(); now {
	case pb.PlacementState_PLACEMENT_STATE_RESTARTING:
		return s.backOff(p, r, before != now)
	case before:
	case pb.PlacementState_PLACEMENT_STATE_RUNNING:
		s.emitFor(p, "running", "is running on %s (attempt %d)", p.GetMember(), p.GetAttempt())
	case pb.PlacementState_PLACEMENT_STATE_STOPPED:
		s.emitFor(p, "stopped", "has stopped on %s, and its directory is kept%s", p.GetMember(), aside(r.killedNote()))
	}
	return p
}

func absorbDirectory(p *pb.Placement, r report) {
	if r.GetWhole() {
		p.Directory = &pb.Directory{Name: p.GetDirectory().GetName(), Established: true, Shipped: r.GetShipped()}
		p.Directory.KeptFiles = r.GetKeptFiles()
	}
}

func absorb(p *pb.Placement, r report) {
	absorbDirectory(p, r)
	absorbProcess(p, r)
	if r.ended() || r.GetProved() && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED {
		p.EarlierGrace = nil
	}
	if snapshot := r.GetSnapshot(); snapshot != nil && snapshot.GetAttempt() == p.GetAttempt() {
		older := slices.DeleteFunc(p.GetSnapshots(), func(o *pb.Snapshot) bool { return o.GetManifest() == snapshot.GetManifest() })
		p.Snapshots = append([]*pb.Snapshot{snapshot}, older[:min(len(older), keptSnapshots-1)]...)
	}
	switch {
	case p.GetHalt() != pb.Halt_HALT_UNSPECIFIED:
		if r.stopped() {
			if r.GetUnsaved() != nil && p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED {
				p.Reason = clip("it " + r.killedNote() + "; " + p.GetReason())
			}
			p.State, p.Ports, p.Parked = pb.PlacementState_PLACEMENT_STATE_STOPPED, nil, ""
		}
	case r.ended():
		if p.GetState() != pb.PlacementState_PLACEMENT_STATE_RESTARTING && !r.GetInterrupted() {
			if p.Failures++; r.GetRanFor().AsDuration() >= healthyAfter {
				p.Failures = 1
			}
		}
		p.State, p.LastExit, p.Ports = pb.PlacementState_PLACEMENT_STATE_RESTARTING, clip(r.GetDetail()), nil
	case r.GetProved():
		p.State, p.Ports = pb.PlacementState_PLACEMENT_STATE_RUNNING, r.GetPorts()
	}
}

// doubling is first after one failure, and twice as long after each further one, up to most.
func doubling(failures uint32, first, most time.Duration) time.Duration {
	return min(first<<min(max(failures, 1)-1, 16), most)
}

func (s *State) backOff(p *pb.Placement, r report, justEnded bool) *pb.Placement {
	id, wait := fleet.PlacementID(p), doubling(p.GetFailures(), firstBackOff, maxBackOff)
	if r.GetInterrupted() {
		wait = 0
	}
	if justEnded {
		s.emitFor(p, "ended", "on %s %s; it restarts in %s", p.GetMember(), cmp.Or(p.GetLastExit(), "ended"), units.Duration(wait))
	}
	if _, timing := s.restartAt[id]; !timing {
		s.restartAt[id] = s.now.Elapsed + wait
	}
	switch {
	case s.now.Elapsed < s.restartAt[id] || (r.GetLost() && p.GetMove() != ""):
		s.revisit(p)
		return p
	case r.GetLost():
		return s.reseed(p)
	case r.GetInterrupted() && s.lostProcess(p, r):
		return s.rollBack(p)
	}
	return s.restart(p)
}
