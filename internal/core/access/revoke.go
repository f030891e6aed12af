package access

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Revoke takes away an identity's keys, withdraws its invitations, and removes its member.
// A member that revokes itself is leaving.
func (s *Identities) Revoke(caller string, req *pb.RevokeRequest) (*pb.WriteReply, error) {
	name := req.GetName()
	identity, member := s.Doc.Find.Named(name), s.Doc.Members.Get(name)
	id := cmp.Or(fleet.IdentityID(identity), name)
	invitations := slices.DeleteFunc(s.Doc.Invitations.All(), func(i *pb.Invitation) bool {
		return i.GetId() != name && i.GetName() != name && i.GetUserId() != name && i.GetUserId() != id &&
			i.GetInvitedBy() != id
	})
	switch {
	case name == fleet.Admin:
		return nil, fleet.Refuse(fleet.Invalid, "admin is whoever holds the fleet's own home, and cannot be revoked")
	case name == "" || identity == nil && member == nil && len(invitations) == 0:
		known := slices.Concat(s.Doc.Identities.IDs(), s.Doc.Members.IDs())
		return nil, fleet.Refuse(fleet.NotFound, "no member, user, server or invitation %.80q; %s", name,
			suggest.Hint(name, "names", slices.Compact(slices.Sorted(slices.Values(known)))))
	case identity == nil && s.Doc.Up(name):
		return nil, fleet.Refuse(fleet.Conflict, "%s runs from the fleet's own home, and has no key to revoke; "+
			"drain it and stop its agent, then run this again to forget it", name)
	case len(identity.GetKeys()) == 0 && len(invitations) == 0 && (member == nil || member.GetRemoved()):
		return commit.Effect(name, "unchanged", "it was revoked before"), nil
	}
	for _, invitation := range invitations {
		s.Doc.Invitations.Delete(invitation.GetId())
	}
	if identity != nil {
		s.Doc.Identities.Edit(identity, func(i *pb.Identity) {
			i.Keys, i.RevokedKeys, i.Admin, i.Keyspaces = nil, slices.Concat(i.GetRevokedKeys(), i.GetKeys()), false, nil
		})
	}
	if member != nil {
		s.Doc.Members.Edit(member, func(m *pb.Member) { m.Removed, m.Cordoned, m.Draining = true, false, false })
	}
	text := cmp.Or(nameAndID(identity), name) + " is revoked"
	if caller == name {
		text = name + " has left"
	}
	s.Emit(&pb.Event{Kind: "identity.revoked", Name: id, Member: member.GetName(), Actor: caller}, "%s", text)
	return commit.Effect(name, "revoked", s.leftBehind(identity, id)), nil
}

// RevokeAgain has a restored document catch up with the revocations that followed its backup, as far as there is room.
func (s *Identities) RevokeAgain() {
	if len(s.Doc.Head.GetRevokedKeys()) == 0 {
		return
	}
	since := fleet.SetOf(s.Doc.Head.GetRevokedKeys())
	for _, key := range s.RevokedKeys().GetKeys() {
		delete(since, key)
	}
	if len(since) > 0 {
		s.withdrawInvitations()
	}
	for _, identity := range s.Doc.Identities.All() {
		if !s.HasRoom() {
			return
		}
		if slices.ContainsFunc(identity.GetKeys(), since.Has) {
			// It is refused only for a name that is no identity's.
			_, _ = s.Revoke(fleet.Admin, &pb.RevokeRequest{Name: fleet.IdentityID(identity)})
		}
	}
	s.Doc.Head.RevokedKeys = nil
}

// withdrawInvitations is for a backup's. Whoever was revoked since may hold the token of any, and have spent it once.
func (s *Identities) withdrawInvitations() {
	open := slices.DeleteFunc(s.Doc.Invitations.All(), func(i *pb.Invitation) bool { return s.checkUsable(i) != nil })
	for _, invitation := range open {
		s.Doc.Invitations.Delete(invitation.GetId())
	}
	if len(open) > 0 {
		s.Emit(&pb.Event{Kind: "invitation.withdrawn", Keyspace: fleet.Admin},
			"the restore withdraws %s, as someone was revoked after the backup",
			units.Count(len(open), "open invitation"))
	}
}

func (s *Identities) leftBehind(identity *pb.Identity, id string) string {
	switch placed := len(s.Doc.On(id)); {
	case placed > 0:
		return fmt.Sprintf("(its %s will be placed anew, as a lost member's are)", units.Count(placed, "placement"))
	case identity.GetRole() == pb.Role_ROLE_USER:
		return s.leftByUser(identity.GetName(), id)
	case identity.GetRole() == pb.Role_ROLE_SERVER:
		return "(the other servers start again without it, and whoever it enrolled while the first server was away must " +
			"be invited again; it has seen the fleet's secrets, so replace those if it is in the wrong hands; " +
			"if it joined under an earlier release, block its address too)"
	}
	return ""
}

func (s *Identities) leftByUser(name, id string) string {
	programs := slices.DeleteFunc(s.Doc.Programs.All(), func(p *pb.Program) bool { return p.GetUser() != id })
	tasks := slices.DeleteFunc(s.Doc.Tasks.All(),
		func(t *pb.Task) bool { return t.GetWork().GetUser() != id || fleet.Ended(t) })
	members := slices.DeleteFunc(s.Doc.Members.IDs(), func(member string) bool {
		return !s.Doc.IsMember(member) || s.Doc.Members.Get(member).GetFacts().GetOwner() != id
	})
	note := "(nothing of theirs is deleted: admins reach it with --keyspace " + id
	if len(programs)+len(tasks) > 0 {
		note += fmt.Sprintf("; their %s and %s will carry on",
			units.Count(len(programs), "program"), units.Count(len(tasks), "task"))
	}
	if len(members) > 0 {
		note += "; their machines are members until they are revoked too: " + commit.Clip(strings.Join(members, ", "))
	}
	return note + fmt.Sprintf("; `sublet invite user %s --id %s` lets the same person back in)", name, id)
}

// RevokedKeys lists every key that the bus must refuse.
func (s *Identities) RevokedKeys() *pb.RevokedKeys {
	revoked := &pb.RevokedKeys{}
	for _, identity := range s.Doc.Identities.All() {
		revoked.Keys = append(revoked.Keys, identity.GetRevokedKeys()...)
		if identity.GetRole() == pb.Role_ROLE_SERVER {
			revoked.Servers = slices.Concat(revoked.Servers, identity.GetKeys(), identity.GetRevokedKeys())
		}
	}
	return revoked
}
