package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// IsMember reports whether a name is that of a member which has not been revoked.
func (d *Document) IsMember(caller string) bool {
	member := d.Members.Get(caller)
	return member != nil && !member.GetRemoved()
}

// Doubling is first after one failure, and twice as long after each further one, up to most.
func Doubling(failures uint32, first, most time.Duration) time.Duration {
	return min(first<<min(max(failures, 1)-1, 16), most)
}

// Group returns an empty record for work that has none yet.
func (d *Document) Group(work *pb.Program) *pb.Group {
	return cmp.Or(d.Groups.Get(ProgramID(work)), &pb.Group{Keyspace: work.GetKeyspace(), Name: work.GetName()})
}

// Forming reports whether a group's ranks have their members, and have yet to start.
func (d *Document) Forming(work *pb.Program) bool {
	return work.GetLockstep() && len(d.Group(work).GetFormingOn()) > 0
}

// Ranks returns the placements of a group that are still wanted.
func (d *Document) Ranks(work *pb.Program) []*pb.Placement {
	return slices.DeleteFunc(d.Replicas(ProgramID(work)), Retired)
}

// Started reports whether a placement has a member, and is meant to run there.
func Started(p *pb.Placement) bool {
	return p.GetMember() != "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED
}

// LatestOnly keeps listings small.
func LatestOnly(all []*pb.Interruption) []*pb.Interruption { return all[max(len(all)-1, 0):] }

// Switched reports whether a move's target may have started.
func Switched(move *pb.Move) bool { return move.GetStep() >= pb.MoveStep_MOVE_STEP_SWITCH }

// Attempts gives the attempt under which each end of a move knows a placement.
// The target has none before the switch, so a restart at the source does not disturb it.
func Attempts(move *pb.Move, p *pb.Placement) (source, target uint32) {
	if Switched(move) {
		return p.GetAttempt() - 1, p.GetAttempt()
	}
	return p.GetAttempt(), 0
}

// Halting reports whether a task has been asked to stop its subtasks.
func Halting(t *pb.Task) bool {
	return t.GetState() == Pausing || t.GetState() == Reverting && t.GetStage() != RevertStage
}

// LatestSnapshot returns nil if there is none.
func LatestSnapshot(p *pb.Placement) *pb.Snapshot {
	if len(p.GetSnapshots()) == 0 {
		return nil
	}
	return p.GetSnapshots()[0]
}

// NewReplica makes a placement that waits for a member.
func NewReplica(program *pb.Program, index uint32) *pb.Placement {
	return &pb.Placement{
		Keyspace: program.GetKeyspace(), Program: program.GetName(), Index: index, Spec: program.GetSpec(),
		State: pb.PlacementState_PLACEMENT_STATE_PENDING, Rendezvous: index == 0 && program.GetLockstep(),
	}
}

// WantsRoom reports whether a task has subtasks that could start.
func WantsRoom(t *pb.Task) bool {
	open := t.GetState() == Pending || t.GetState() == Running
	return t != nil && !t.GetWork().GetDeleting() && len(Current(t).GetPending()) > 0 &&
		(open && !Depends(t) || t.GetState() == Reverting && t.GetStage() == RevertStage)
}

// Depends reports whether a task waits for other tasks, for its time, or to be released.
func Depends(t *pb.Task) bool { return len(t.GetAfter()) > 0 || t.GetBegin() != nil || t.GetHeld() }

// RanksOf is how many subtasks of a task must start together.
func RanksOf(t *pb.Task) int { return int(max(t.GetWork().GetReplicas(), 1)) }

// Stopping reports whether a subtask is on its way to giving up its room.
func Stopping(p *pb.Placement) bool {
	return p.GetHalt() != pb.Halt_HALT_UNSPECIFIED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF
}

// Collected reports whether a halt is a subtask's end.
func (d *Document) Collected(p *pb.Placement) bool {
	return p.GetHalt() == pb.Halt_HALT_CANCELLED || p.GetHalt() == pb.Halt_HALT_SPOILT ||
		p.GetHalt() == pb.Halt_HALT_FORCED_OFF && !MobilityOf(d.Spec(p)).Resumable
}

// NarrowStep is the most subtasks of which every start and success is an event, and every result is kept.
const NarrowStep = 64

// Narrow reports whether a task's present stage has that few.
func Narrow(t *pb.Task) bool { return Total(Current(t)) <= NarrowStep }

// Kind is "task" or "program".
func (d *Document) Kind(work *pb.Program) string {
	if d.Tasks.Get(ProgramID(work)) != nil {
		return "task"
	}
	return "program"
}

// Stranded reports whether a placement was forced off, has stopped, and has nowhere to go yet.
func Stranded(p *pb.Placement) bool {
	stopped := p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED
	return p.GetHalt() == pb.Halt_HALT_FORCED_OFF && stopped && p.GetMove() == ""
}

// Idle reports whether a task is a runner that no job has taken or waits for.
func Idle(t *pb.Task) bool {
	return t.GetRunner() != nil && !t.GetRunner().GetBusy() && !t.GetRunner().GetWanted()
}

// A lower priority is a better one.
const (
	MaxPriority     = 1024
	DefaultPriority = 512
)

// Failing says why a member's card, or with "" the member itself, is given no new work for a while, or returns "".
// It reads after the name of either.
func Failing(m *pb.Member, gpu string) string {
	for _, f := range m.GetFailing() {
		if f.GetGpu() == gpu {
			return f.GetWhy()
		}
	}
	return ""
}

// Taken says that a member's owner has it, or one of its cards, or returns "".
func Taken(member string, facts *pb.Facts) string {
	if facts.GetWithheld() != "" {
		return member + " " + facts.GetWithheld()
	}
	for _, card := range facts.GetGpus() {
		if card.GetOwnerHas() {
			return fmt.Sprintf("GPU %d of %s %s", card.GetIndex(), member, card.GetBlocked())
		}
	}
	return ""
}

// ManifestsOf lists the stored files that a result names.
func ManifestsOf(r *pb.Result) []string {
	ids := []string{r.GetOutput(), r.GetChanges(), r.GetResume()}
	for _, i := range r.GetInterruptions() {
		ids = append(ids, i.GetOutput())
	}
	return slices.DeleteFunc(ids, func(id string) bool { return id == "" })
}
