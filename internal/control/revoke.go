package control

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// revoke takes away an identity's keys, withdraws its invitations, and removes its member. A member that revokes itself is leaving.
func (s *State) revoke(caller string, req *pb.RevokeRequest) (*pb.WriteReply, error) {
	name := req.GetName()
	identity, member := s.doc.Identities.Get(name), s.doc.Members.Get(name)
	invitations := slices.DeleteFunc(s.doc.Invitations.All(), func(i *pb.Invitation) bool {
		return i.GetId() != name && i.GetName() != name && i.GetInvitedBy() != name
	})
	switch {
	case name == fleet.Admin:
		return nil, fleet.Refuse(fleet.Invalid, "admin is whoever holds the fleet's own home, and cannot be revoked")
	case name == "" || identity == nil && member == nil && len(invitations) == 0:
		known := slices.Concat(s.doc.Identities.IDs(), s.doc.Members.IDs())
		return nil, fleet.Refuse(fleet.NotFound, "no member, user, server or invitation %.80q; %s", name,
			suggest.Hint(name, "names", slices.Compact(slices.Sorted(slices.Values(known)))))
	case identity == nil && s.doc.Up(name):
		return nil, fleet.Refuse(fleet.Conflict, "%s runs from the fleet's own home, and has no key to revoke; drain it and stop its agent, then run this again to forget it", name)
	case len(identity.GetKeys()) == 0 && len(invitations) == 0 && (member == nil || member.GetRemoved()):
		return effect(name, "unchanged", "it was revoked before"), nil
	}
	for _, invitation := range invitations {
		s.doc.Invitations.Delete(invitation.GetId())
	}
	if identity != nil {
		s.doc.Identities.Edit(identity, func(i *pb.Identity) {
			i.Keys, i.RevokedKeys, i.Admin, i.Keyspaces = nil, slices.Concat(i.GetRevokedKeys(), i.GetKeys()), false, nil
		})
	}
	if member != nil {
		s.doc.Members.Edit(member, func(m *pb.Member) { m.Removed, m.Cordoned, m.Draining = true, false, false })
	}
	text := name + " is revoked"
	if caller == name {
		text = name + " has left"
	}
	s.emit(&pb.Event{Kind: "identity.revoked", Name: name, Member: member.GetName(), Actor: caller}, "%s", text)
	return effect(name, "revoked", s.leftBehind(identity, name)), nil
}

func (s *State) leftBehind(identity *pb.Identity, name string) string {
	programs := slices.DeleteFunc(s.doc.Programs.All(), func(p *pb.Program) bool { return p.GetUser() != name })
	tasks := slices.DeleteFunc(s.doc.Tasks.All(), func(t *pb.Task) bool { return t.GetWork().GetUser() != name || fleet.Ended(t) })
	switch placed := len(s.doc.On(name)); {
	case placed > 0:
		return fmt.Sprintf("(its %s will be placed anew, as a lost member's are)", units.Count(placed, "placement"))
	case len(programs)+len(tasks) > 0:
		return fmt.Sprintf("(their %s and %s will carry on; `sublet ps --all` lists them)", units.Count(len(programs), "program"), units.Count(len(tasks), "task"))
	case identity.GetRole() == pb.Role_ROLE_SERVER:
		return "(its leader is cut off, but its server is trusted until its certificate ends; stop it, and block its address)"
	}
	return ""
}

// forget drops a removed member once nothing refers to it.
func (s *State) forget(member *pb.Member) {
	name := member.GetName()
	if !member.GetRemoved() || len(s.doc.On(name)) > 0 || len(s.doc.MovesOf(name)) > 0 {
		return
	}
	s.doc.Members.Delete(name)
	delete(s.view.Loads, name)
	s.emit(&pb.Event{Kind: "member.removed", Member: name}, "%s is no longer a member", name)
}

// RevokedKeys lists every key that the bus must refuse.
func (s *State) RevokedKeys() *pb.RevokedKeys {
	revoked := &pb.RevokedKeys{}
	for _, identity := range s.doc.Identities.All() {
		revoked.Keys = append(revoked.Keys, identity.GetRevokedKeys()...)
	}
	return revoked
}
