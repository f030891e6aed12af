package fleet

import (
	"slices"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Mobility is what can be done with some work when it has to stop or leave a member. It is derived here from the
// spec's mode, its fallback, its layers and whether it is idempotent, and nothing else that decides reads the mode.
type Mobility struct {
	// Movable work may change members.
	Movable bool
	// KeepsFiles is false for work that starts from its shipped code each time.
	KeepsFiles bool
	// Carries says that its directory travels with it, in moves and in snapshots.
	Carries bool
	// Live says that its process travels too, as a dump, where both ends can do that.
	Live bool
	// Insists says that it has asked for that, and so runs only on members that can.
	Insists bool
	// FallsBack lets a live process that cannot be dumped or restored start again from its directory.
	FallsBack bool
	// Saves says that it is known to lose nothing by a stop.
	Saves bool
	// Once marks a subtask that is not idempotent, and so is never started over.
	Once bool
	// Resumable work may be stopped and started again.
	Resumable bool
	// Rewinds says that a stop in which it does not save has its unfinished files taken back. That is for subtasks
	// that name no mode, and may be run again.
	Rewinds bool
	// SystemLayer lies among the system's files, and so rules out the dump that the work would otherwise have.
	SystemLayer *pb.Layer
}

// MobilityOf derives a spec's mobility.
func MobilityOf(spec *pb.Spec) Mobility {
	mode, batch := spec.GetMigrate(), spec.GetBatch()
	// The files of work that runs in place are in no snapshot, so a dump would not go with them.
	unnamed := spec.GetModeUnnamed() && mode == pb.Migrate_MIGRATE_STATE && spec.GetInPlace() == ""
	can := Mobility{
		Movable:    mode != pb.Migrate_MIGRATE_NEVER,
		KeepsFiles: mode != pb.Migrate_MIGRATE_FRESH,
		Carries:    mode == pb.Migrate_MIGRATE_STATE || mode == pb.Migrate_MIGRATE_PROCESS,
		Live:       mode == pb.Migrate_MIGRATE_PROCESS || unnamed,
		Insists:    mode == pb.Migrate_MIGRATE_PROCESS,
		FallsBack:  spec.GetFallback() == pb.Fallback_FALLBACK_RESTART || unnamed,
		Saves:      batch == nil || batch.GetSaves(),
		Once:       batch.GetOnce(),
		Resumable:  !batch.GetOnce() || batch.GetSaves(),
		Rewinds:    batch != nil && mode == pb.Migrate_MIGRATE_STATE && !batch.GetSaves() && !batch.GetOnce(),
	}
	// A terminal does not travel in a dump, and what was made by hand must not be taken back.
	if spec.GetInput() == pb.Input_INPUT_TERMINAL {
		can.Live, can.Rewinds = false, false
	}
	if can.Live {
		// Work that insists is refused instead.
		can.SystemLayer = SystemLayer(spec)
		can.Live = can.Insists || can.SystemLayer == nil
	}
	return can
}

// Tries reports whether work moves as a process where it can, and by its stop signal elsewhere.
func (m Mobility) Tries() bool { return m.Live && !m.Insists }

// MovesLive reports whether a move is to take a placement's process along. Its dump may yet fail.
func (d *Document) MovesLive(move *pb.Move, p *pb.Placement) bool {
	can := MobilityOf(d.Spec(p))
	return can.Insists || can.Live && move.GetNotLive() == ""
}

// RunsInPlace reports whether a member shows a spec's guests its in_place directory, with its user's own access.
func RunsInPlace(facts *pb.Facts, spec *pb.Spec) bool {
	holds := func(share *pb.Share) bool {
		return share.GetWritable() && strings.HasPrefix(spec.GetInPlace()+"/", share.GetPath()+"/")
	}
	c := facts.GetConfinement()
	shared := c.GetUnixAccounts() && spec.GetUnixAccount() != "" && slices.ContainsFunc(c.GetShares(), holds)
	return facts.GetFixedPaths() && (shared || facts.GetOwner() == spec.GetUser())
}
