package control

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// checkCode refuses new code while a subtask has a directory, which would end up as a mix of two shipments.
func (s *State) checkCode(t *pb.Task, cause fleet.Cause, code *pb.Code) error {
	name := t.GetWork().GetName()
	switch placed := s.doc.Placed(fleet.TaskID(t)); {
	case code == nil:
		return nil
	case cause != fleet.Retry:
		return fleet.Refuse(fleet.Invalid,
			"only a retry can give %s new code; cancel it, then `sublet retry %[1]s --ship`", name)
	case placed > 0:
		return fleet.Refuse(fleet.Conflict,
			"cannot give %s new code with %s under way; wait for that or cancel it, and then retry",
			name, units.Count(placed, "subtask"))
	case !fleet.IsManifest(code.GetShip()) || fleet.CheckRevision(code.GetRevision()) != nil:
		return fleet.Refuse(fleet.Invalid,
			"the new code of %s is not a stored directory with a commit's id; ship it first", name)
	}
	return nil
}

// reship changes a task and its recipe, which are being edited, and says what it changed.
func reship(t *pb.Task, r *pb.Recipe, code *pb.Code) (changes []string) {
	spec := r.GetSpec()
	if code == nil || cmp.Or(code.GetShipDigest(), code.GetShip()) == cmp.Or(spec.GetShipDigest(), spec.GetShip()) {
		return nil
	}
	r.EarlierShips = append(r.EarlierShips, spec.GetShip())
	spec.Ship, spec.ShipDigest, t.Work.Revision = code.GetShip(), code.GetShipDigest(), code.GetRevision()
	return []string{"new code"}
}

// carriedFrom is the shipment that a result's files were made from, if the task has had another since.
func (s *State) carriedFrom(t *pb.Task, result *pb.Result) *string {
	if earlier := s.doc.Recipe(t).GetEarlierShips(); result != nil && int(result.GetShipment()) < len(earlier) {
		return new(earlier[result.GetShipment()])
	}
	return nil
}

// unchanged reports whether two programs differ in no more than the commit that their files were taken from.
func unchanged(old, program *pb.Program) bool {
	old = proto.CloneOf(old)
	old.Revision = program.GetRevision()
	return proto.Equal(old, program)
}

// tellOfKept makes an event of files that an update has left alone, once for each shipment.
func (s *State) tellOfKept(p *pb.Placement, before *pb.Directory) {
	now := p.GetDirectory()
	known := now.GetShipped() == before.GetShipped() && slices.Equal(now.GetKeptFiles(), before.GetKeptFiles())
	if len(now.GetKeptFiles()) > 0 && !known {
		s.emitFor(p, "kept", "%s", words.Kept(now.GetKeptFiles()))
	}
}

// noteRevision stores a program that is unchanged, if its commit is not.
func (s *State) noteRevision(program *pb.Program) {
	if !proto.Equal(s.doc.Programs.Get(fleet.ProgramID(program)).GetRevision(), program.GetRevision()) {
		s.doc.Programs.Put(program)
	}
}
