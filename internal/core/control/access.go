package control

import (
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// permit says why a caller may not make a write. A kind that is not listed is refused.
func (s *State) permit(in Write) error {
	rights := s.doc.Rights(in.Caller)
	switch req := in.Request.(type) {
	case *pb.ApplyRequest:
		for _, def := range req.GetDefinitions() {
			err := rights.NeedKeyspace(def.GetProgram().GetKeyspace())
			if def.GetAccount() != nil {
				err = rights.NeedAdmin("change accounts")
			}
			if err != nil {
				return err
			}
		}
		return rights.NeedUser()
	case interface{ GetKeyspace() string }:
		return rights.NeedKeyspace(req.GetKeyspace())
	case *pb.SetRequest:
		return rights.NeedAdmin("change settings")
	case *pb.CordonRequest:
		// A member drains itself in order to leave. Only an admin lifts a cordon, since one may have set it.
		if s.isMember(in.Caller) && req.GetMember() == in.Caller && req.GetCordon() == pb.Cordon_CORDON_DRAIN {
			return nil
		}
		return rights.NeedAdmin("cordon or drain members")
	case *pb.RevokeRequest:
		if s.doc.Identities.Get(in.Caller).GetRole() == pb.Role_ROLE_MEMBER && req.GetName() == in.Caller {
			return nil
		}
		return rights.NeedAdmin("revoke")
	case *pb.RunnerRequest:
		if in.Caller == fleet.WarmPool {
			return nil
		}
	case *pb.StoreReport:
		if in.Caller == fleet.Metrics {
			return nil
		}
	case *pb.FairShares:
		if in.Caller == fleet.Priority {
			return nil
		}
	case *pb.InviteRequest, *pb.AdmitRequest:
		if in.Caller == fleet.Registrar {
			return nil
		}
	}
	return fleet.Refuse(fleet.Forbidden, "%s may not send a %s", in.Caller, in.Request.ProtoReflect().Descriptor().Name())
}

func (s *State) isMember(caller string) bool {
	member := s.doc.Members.Get(caller)
	return member != nil && !member.GetRemoved()
}

// checkBeat keeps out a member that was revoked, before the bus has heard so, and a second machine under one name.
func (s *State) checkBeat(in Beat) error {
	switch identity := s.doc.Identities.Get(in.Member); {
	case fleet.Revoked(identity):
		return fleet.Refuse(fleet.Forbidden, "%s has been revoked; to lend again, join with a token from `sublet invite member %s`", in.Member, in.Member)
	case identity != nil && (identity.GetRole() != pb.Role_ROLE_MEMBER || !in.Beat.GetFacts().GetEnrolled()):
		return fleet.Refuse(fleet.Forbidden, "the name %s belongs to a %s that has enrolled; give this agent another --name", in.Member, fleet.Word(identity.GetRole()))
	}
	return nil
}

// ordered reports whether a caller is a member with an order that passes.
func (s *State) ordered(caller string, ok func(*pb.Order) bool) bool {
	return s.isMember(caller) && slices.ContainsFunc(s.contact(caller).assignment.GetOrders(), ok)
}

// SpecFor returns a spec to a member that has been ordered to run it.
func (s *State) SpecFor(member, id string) (*pb.Spec, error) {
	if s.ordered(member, func(o *pb.Order) bool { return o.GetSpec() == id }) {
		return s.doc.Specs.Get(id), nil
	}
	return nil, fleet.Refuse(fleet.Forbidden, "%s has no order that uses spec %.40q", member, id)
}

// Granted reports whether a caller may reach into a keyspace: its users for anything, and a member for the files that its orders need.
func (s *State) Granted(req *pb.GrantRequest) bool {
	if s.doc.Rights(req.GetCaller()).Reach(req.GetKeyspace()) {
		return true
	}
	return s.ordered(req.GetCaller(), func(o *pb.Order) bool {
		dir, spec, manifest := o.GetDirectory(), s.doc.Specs.Get(o.GetSpec()), req.GetManifest()
		needed := slices.Contains([]string{dir.GetFromManifest(), dir.GetFromImage(), dir.GetShipped(), o.GetSnapshot(), spec.GetShip(), spec.GetBatch().GetItems()}, manifest) ||
			manifest == dir.GetCarriedOver() || manifest == o.GetRendezvous().GetCheckpoint() ||
			manifest == dir.GetCarriedFrom() || manifest == o.GetRendezvous().GetCheckpointFrom() ||
			s.doc.IsOutput(fleet.Qualify(o.GetKeyspace(), o.GetName()), manifest)
		return o.GetKeyspace() == req.GetKeyspace() && (req.GetAccess() == pb.Access_ACCESS_UPLOAD || req.GetAccess() == pb.Access_ACCESS_FILES && manifest != "" && needed)
	})
}

// Visitor reports to a member whether a user may reach into its guests of a keyspace.
func (s *State) Visitor(member string, req *pb.GrantRequest) bool {
	return s.ordered(member, func(o *pb.Order) bool { return o.GetKeyspace() == req.GetKeyspace() }) && s.doc.Rights(req.GetCaller()).Reach(req.GetKeyspace())
}

// Caller describes a user to themselves.
func (s *State) Caller(rights fleet.Rights) *pb.Caller {
	return &pb.Caller{Name: rights.Name, Admin: rights.Admin, RevokedKeys: uint32(len(s.doc.Identities.Get(rights.Name).GetRevokedKeys()))}
}

// Onlooker refuses anyone but a user or a member, who may both see how the fleet is.
func (s *State) Onlooker(caller string) error {
	// The dashboard asks once for all its users, since each would get the same answer.
	if caller == fleet.Dashboard {
		return nil
	}
	if s.isMember(caller) || s.doc.Identities.Get(caller).GetRole() == pb.Role_ROLE_MEMBER && !fleet.Revoked(s.doc.Identities.Get(caller)) {
		return nil
	}
	return s.doc.Rights(caller).NeedUser()
}
