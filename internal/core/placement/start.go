package placement

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// resumeFrom gives a retried subtask, whose record is being edited, what its last try has left.
func resumeFrom(p *pb.Placement, dir *pb.Directory, last *pb.Result) {
	dir.CarriedOver = cmp.Or(last.GetResume(), last.GetChanges(), last.GetOutput())
	if len(p.GetInterruptions()) == 0 {
		p.Interruptions, p.Unsaved = proto.CloneOf(cmp.Or(last, &pb.Result{})).GetInterruptions(), last.GetResume() != ""
	}
}

// regrouped reports whether a rank had succeeded, and has to start again with its group.
func (s *Lifecycle) regrouped(p *pb.Placement) bool {
	t := s.Doc.Task(p)
	return t.GetWork().GetLockstep() && s.Doc.Results.Of(t, p.GetIndex()).GetState() == fleet.SubRunning
}

// Origin says what a placement would resume from without its directory.
func (s *Lifecycle) Origin(p *pb.Placement) string {
	spec, snapshot := s.Doc.Specs.Get(s.Doc.Program(p).GetSpec()), fleet.LatestSnapshot(p)
	start := "it starts in an empty directory"
	if spec.GetShip() != "" {
		start = "it starts from its shipped code"
	}
	switch {
	case !fleet.MobilityOf(spec).Carries:
		return start
	case snapshot == nil && s.regrouped(p):
		return "it starts from the files that it had left"
	case snapshot == nil:
		return "there is no snapshot, so " + start
	}
	return "it resumes from the snapshot of " + snapshot.GetTakenAt().AsTime().Format("2006-01-02 15:04:05 MST")
}

// NewDirectory names a directory that starts from the shipped code. The version and incarnation keep
// it apart from any that a member still holds from an earlier life of the placement.
func (s *Lifecycle) NewDirectory(p *pb.Placement, spec *pb.Spec) *pb.Directory {
	return &pb.Directory{
		Name: fmt.Sprintf("%s.%.8s%d-%d", fleet.PlacementID(p), s.Doc.Head.GetIncarnation(), s.Version(),
			p.GetAttempt()),
		FromManifest: spec.GetShip(), Shipped: spec.GetShip(),
	}
}

// deal gives a placement that is about to start its cards. If none are to be had it keeps what it has,
// and its agent holds it back.
func (s *Lifecycle) deal(p *pb.Placement) []string {
	if p.GetMove() != "" {
		return p.GetGpus()
	}
	dealt, refusal := s.view.Cards().Deal(fleet.Unit{p}, []*pb.Spec{s.Doc.Spec(p)}, s.Doc.Members.Get(p.GetMember()))
	if refusal == nil {
		return dealt[0]
	}
	// What it has may have been given to another while it rested, or be too little for a new spec.
	booked, share := s.Doc.Ledger.Cards(p.GetMember(), fleet.Unit{p}), s.Doc.Spec(p).GetNeeds().GetGpuMemoryBytes()
	return slices.DeleteFunc(slices.Clone(p.GetGpus()),
		func(uuid string) bool { return booked[uuid].Whole || booked[uuid].Bytes > 0 && share == 0 })
}

// lostProcess reports whether a process has gone without a dump, as when its machine restarted, while a snapshot has
// one. Its directory is taken to hold more if it has the fallback to restart, or if it names no mode and is a program
// or has had its stop signal.
func (s *Lifecycle) lostProcess(p *pb.Placement, r liveness.Report) bool {
	can, process := fleet.MobilityOf(s.Doc.Spec(p)), r.GetProcess()
	needed := can.Insists && !can.FallsBack || can.Tries() && s.Doc.Task(p) != nil && !process.GetSignalled()
	return needed && process != nil && !process.GetImaged() && r.GetYield() == nil && p.GetMove() == "" &&
		fleet.LatestSnapshot(p).GetImage() != ""
}

// carriedFrom is the shipment that a result's files were made from, if the task has had another since.
func carriedFrom(recipe *pb.Recipe, result *pb.Result) *string {
	if earlier := recipe.GetEarlierShips(); result != nil && int(result.GetShipment()) < len(earlier) {
		return new(earlier[result.GetShipment()])
	}
	return nil
}

// Add stores a placement that waits for a member.
func (s *Lifecycle) Add(p *pb.Placement) { s.Doc.Placements.Put(p) }

// Place starts a placement in a new directory, from its latest snapshot or else its shipped code. Without gpus it is
// dealt those that it needs.
func (s *Lifecycle) Place(p *pb.Placement, member string, gpus []string, why string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		p.CpuMillis, _ = s.view.Wanted(p)
		if s.giveDirectory(p, member, why); gpus == nil {
			gpus = s.deal(p)
		}
		s.start(p, gpus)
	})
}

// Restart orders the next attempt. The agent ends any earlier one first.
func (s *Lifecycle) Restart(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) { s.start(p, s.deal(p)) })
}

// Recover starts again on the same member what has ended unasked, from the best that is left of it.
func (s *Lifecycle) Recover(p *pb.Placement, r liveness.Report) *pb.Placement {
	subject := "it"
	switch subtask := s.Doc.Task(p) != nil; {
	case r.GetLost():
		if p = s.edit(p, dropOrigin); !p.GetDirectory().GetEstablished() {
			s.members.Release(p.GetMember(), p.GetDirectory())
		}
	case (subtask || r.GetInterrupted()) && s.lostProcess(p, r):
		// Its directory is left to be kept for a day.
		subject = "its process"
	default:
		if p = s.Restart(p); subtask {
			s.EmitFor(p, "interrupted", "on %s %s; it starts again there", p.GetMember(), p.GetLastExit())
		}
		return p
	}
	why := fmt.Sprintf("given a new directory on %s, as %s %s; %s", p.GetMember(), subject, p.GetLastExit(), s.Origin(p))
	p = s.Place(p, p.GetMember(), nil, why)
	s.EmitFor(p, "replaced", "is %s", why)
	return p
}

// HoldRoom gives a rank its room, and has it wait there for the others. With a reason it gets a new directory too.
func (s *Lifecycle) HoldRoom(p *pb.Placement, member, why string) {
	s.edit(p, func(p *pb.Placement) {
		if why != "" {
			s.giveDirectory(p, member, why)
		}
		p.Gpus, p.Halt = s.deal(p), pb.Halt_HALT_FORCED_OFF
		transition(p, onRest)
	})
}

// Update gives a placement its work's present spec. It runs that from its next start.
func (s *Lifecycle) Update(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		old, work := s.Doc.Spec(p), s.Doc.Program(p)
		if p.Spec = work.GetSpec(); p.GetMember() == "" || work.GetLockstep() || s.Doc.Task(p) != nil {
			return
		}
		grace := old.GetStop().GetGrace()
		if p.Failures = 0; old.GetExclusive() && grace.AsDuration() >= p.GetEarlierGrace().AsDuration() {
			p.EarlierGrace = grace
		}
	})
}

// Follow has a placement from a backup take up the later attempt that a member holds.
func (s *Lifecycle) Follow(p *pb.Placement, member string, h *pb.Holding) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		p.Member = member
		p.Directory = &pb.Directory{Name: h.GetDirectory(), Established: true, Shipped: s.Doc.Spec(p).GetShip()}
		s.start(p, h.GetGpus())
		p.Attempt, p.Reason = h.GetAttempt(), "it was found on "+member+" when the fleet was restored"
	})
}

// start is part of every start, and changes a record that is being edited.
func (s *Lifecycle) start(p *pb.Placement, gpus []string) {
	s.Backoff.Clear(fleet.PlacementID(p))
	delete(s.view.Stalls, fleet.PlacementID(p))
	transition(p, onStart)
	p.Gpus, p.StartedAt, p.FixedPaths = gpus, s.Timestamp(), s.Doc.Members.Get(p.GetMember()).GetFacts().GetFixedPaths()
}

// giveDirectory changes a record that is being edited.
func (s *Lifecycle) giveDirectory(p *pb.Placement, member, why string) {
	spec, t := s.Doc.Specs.Get(s.Doc.Program(p).GetSpec()), s.Doc.Task(p)
	dir, can := s.NewDirectory(p, spec), fleet.MobilityOf(spec)
	again := fleet.Retries(t, p.GetIndex())+p.GetFailures() > 0 || s.regrouped(p)
	if snapshot := fleet.LatestSnapshot(p); snapshot != nil && can.Carries {
		dir.FromManifest, dir.FromImage, dir.Shipped = snapshot.GetManifest(), snapshot.GetImage(), snapshot.GetShipped()
	} else if again && t.GetStage() == fleet.WorkStage && can.KeepsFiles {
		resumeFrom(p, dir, s.Doc.Results.Of(t, p.GetIndex()))
		dir.CarriedFrom = carriedFrom(s.Doc.Recipe(t), s.Doc.Results.Of(t, p.GetIndex()))
	}
	if member != p.GetMember() {
		p.Gpus = nil
	}
	p.Member, p.Directory, p.Spec, p.Reason, p.EarlierGrace = member, dir, spec.GetId(), commit.Clip(why), nil
}

// dropOrigin forgets the snapshot that a directory could not be filled from.
func dropOrigin(p *pb.Placement) {
	p.Snapshots = slices.DeleteFunc(p.Snapshots, func(o *pb.Snapshot) bool {
		return o.GetManifest() == p.GetDirectory().GetFromManifest()
	})
}
