// Package access enrols and revokes users, members and servers, and says what each may do.
package access

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/assign"
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Grants answers who may write and read what. A member may have only what its orders need.
type Grants struct {
	*commit.Commit
	assigner *assign.Assigner
}

// NewGrants takes the orders from assigner.
func NewGrants(c *commit.Commit, assigner *assign.Assigner) *Grants {
	return &Grants{c, assigner}
}

// Permit says why a caller may not make a write. A kind that is not listed is refused.
func (s *Grants) Permit(caller string, request proto.Message) error {
	rights := s.Doc.Rights(caller)
	switch req := request.(type) {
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
	case *pb.ContactRequest:
		return rights.NeedUser()
	case *pb.NotificationRequest:
		if caller == fleet.Leader {
			return nil
		}
	case *pb.PluginRequest:
		return rights.NeedAdmin("load, remove or push to a plugin")
	case *pb.SetRequest:
		return rights.NeedAdmin("change settings")
	case *pb.CordonRequest:
		// A member drains itself in order to leave. Only an admin lifts a cordon, since one may have set it.
		if s.Doc.IsMember(caller) && req.GetMember() == caller && req.GetCordon() == pb.Cordon_CORDON_DRAIN {
			return nil
		}
		return rights.NeedAdmin("cordon or drain members")
	case *pb.RevokeRequest:
		if s.Doc.Identities.Get(caller).GetRole() == pb.Role_ROLE_MEMBER && req.GetName() == caller {
			return nil
		}
		return rights.NeedAdmin("revoke")
	case *pb.RunnerRequest:
		if caller == fleet.WarmPool {
			return nil
		}
	case *pb.StoreReport:
		if caller == fleet.Metrics {
			return nil
		}
	case *pb.FairShares:
		if caller == fleet.Priority {
			return nil
		}
	case *pb.InviteRequest, *pb.AdmitRequest:
		if caller == fleet.Registrar {
			return nil
		}
	}
	return fleet.Refuse(fleet.Forbidden, "%s may not send a %s", caller, request.ProtoReflect().Descriptor().Name())
}

// Ordered reports whether a caller is a member with an order that passes.
func (s *Grants) Ordered(caller string, ok func(*pb.Order) bool) bool {
	return s.Doc.IsMember(caller) && slices.ContainsFunc(s.assigner.Of(caller).GetOrders(), ok)
}

// SpecFor returns a spec to a member that has been ordered to run it.
func (s *Grants) SpecFor(member, id string) (*pb.Spec, error) {
	if s.Ordered(member, func(o *pb.Order) bool { return o.GetSpec() == id }) {
		return s.Doc.Specs.Get(id), nil
	}
	return nil, fleet.Refuse(fleet.Forbidden, "%s has no order that uses spec %.40q", member, id)
}

// Granted reports whether a caller may reach into a keyspace: its users for anything, and a member for the files that
// its orders need.
func (s *Grants) Granted(req *pb.GrantRequest) bool {
	if s.Doc.Rights(req.GetCaller()).Reach(req.GetKeyspace()) {
		return true
	}
	return s.Ordered(req.GetCaller(), func(o *pb.Order) bool {
		dir, spec, manifest := o.GetDirectory(), s.Doc.Specs.Get(o.GetSpec()), req.GetManifest()
		needed := slices.Contains([]string{
			dir.GetFromManifest(), dir.GetFromImage(), dir.GetShipped(), o.GetSnapshot(), spec.GetShip(),
			spec.GetBatch().GetItems(),
		}, manifest) ||
			slices.Contains(fleet.LayerManifests(spec), manifest) ||
			manifest == dir.GetCarriedOver() || manifest == o.GetRendezvous().GetCheckpoint() ||
			manifest == dir.GetCarriedFrom() || manifest == o.GetRendezvous().GetCheckpointFrom() ||
			s.Doc.Results.IsOutput(fleet.Qualify(o.GetKeyspace(), o.GetName()), manifest)
		return o.GetKeyspace() == req.GetKeyspace() &&
			(req.GetAccess() == pb.Access_ACCESS_UPLOAD || req.GetAccess() == pb.Access_ACCESS_FILES && manifest != "" && needed)
	})
}

// Visitor reports to a member whether a user may reach into its guests of a keyspace or, where the request names a
// manifest, whether another member may have that layer.
func (s *Grants) Visitor(member string, req *pb.GrantRequest) bool {
	if req.GetManifest() != "" {
		return s.Doc.IsMember(member) && s.LayerGranted(req.GetCaller(), req)
	}
	return s.Ordered(member, func(o *pb.Order) bool { return o.GetKeyspace() == req.GetKeyspace() }) &&
		s.Doc.Rights(req.GetCaller()).Reach(req.GetKeyspace())
}

// LayerGranted reports whether a member has an order that uses the layer which a request names.
func (s *Grants) LayerGranted(member string, req *pb.GrantRequest) bool {
	named := func(layer *pb.Layer) bool { return layer.GetManifest() == req.GetManifest() }
	return s.Ordered(member, func(o *pb.Order) bool {
		return o.GetKeyspace() == req.GetKeyspace() && slices.ContainsFunc(s.Doc.Specs.Get(o.GetSpec()).GetLayers(), named)
	})
}

// Caller describes a user to themselves.
func (s *Grants) Caller(rights fleet.Rights) *pb.Caller {
	identity := s.Doc.Identities.Get(rights.Name)
	return &pb.Caller{
		Name: rights.Name, Admin: rights.Admin, RevokedKeys: uint32(len(identity.GetRevokedKeys())),
		UnixAccount: identity.GetUnixAccount(),
	}
}

// Onlooker refuses anyone but a user or a member, who may both see how the fleet is.
func (s *Grants) Onlooker(caller string) error {
	// The dashboard asks once for all its users, since each would get the same answer.
	if caller == fleet.Dashboard {
		return nil
	}
	if s.Doc.IsMember(caller) ||
		s.Doc.Identities.Get(caller).GetRole() == pb.Role_ROLE_MEMBER && !fleet.Revoked(s.Doc.Identities.Get(caller)) {
		return nil
	}
	return s.Doc.Rights(caller).NeedUser()
}

// Reach says which keyspaces a user may see.
func (s *Grants) Reach(user string) (*pb.Reach, error) {
	rights := s.Doc.Rights(user)
	return &pb.Reach{All: rights.Admin, Keyspaces: append([]string{user}, s.Doc.Identities.Get(user).GetKeyspaces()...)},
		rights.NeedUser()
}

// MayTell reports whether a notification's user still has its address, and the right to read the output that it quotes.
func (s *Grants) MayTell(n *pb.Notification) bool {
	same := func(address *pb.SealedAddress) bool { return address.GetDigest() == n.GetTo().GetDigest() }
	return slices.ContainsFunc(s.Doc.Contacts.Get(n.GetUser()).GetSealed(), same) &&
		s.Doc.Rights(n.GetUser()).Reach(n.GetKeyspace())
}

// DumpsOf names the work whose stored dumps a member may open, by the directory for which it has an order.
func (s *Grants) DumpsOf(member, directory string) (work string, err error) {
	hasOrder := s.Ordered(member, func(o *pb.Order) bool {
		work = fmt.Sprintf("%s.%d", fleet.Qualify(o.GetKeyspace(), o.GetName()), o.GetSerial())
		return o.GetDirectory().GetName() == directory
	})
	if !hasOrder {
		return "", fleet.Refuse(fleet.Forbidden, "%s has no order for the directory %.80q", member, directory)
	}
	return work, nil
}

// SecretsFor returns a spec's secrets, still sealed, to a member that has been ordered to run it or its setup.
func (s *Grants) SecretsFor(member, id string) ([]*pb.Secret, error) {
	if !s.Ordered(member, func(o *pb.Order) bool { return o.GetSpec() == id && o.GetGoal() != pb.Goal_GOAL_STOP }) {
		return nil, fleet.Refuse(fleet.Forbidden, "%s has no order to run spec %.40q", member, id)
	}
	spec := s.Doc.Specs.Get(id)
	secrets := make([]*pb.Secret, len(spec.GetSecrets()))
	for i, name := range spec.GetSecrets() {
		if secrets[i] = s.Doc.Secrets.Get(fleet.Qualify(spec.GetKeyspace(), name)); secrets[i] == nil {
			return nil, fleet.Refuse(fleet.NotFound, "%s", s.Doc.Find.NoSecret(spec.GetKeyspace(), name))
		}
	}
	return secrets, nil
}
