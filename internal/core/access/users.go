package access

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// UnknownUsers returns those of some names that are no user's, or have been revoked, and the ids of all.
func (s *Identities) UnknownUsers(req *pb.UserNames) *pb.UserNames {
	reply := &pb.UserNames{Ids: map[string]string{}}
	for _, name := range req.GetNames() {
		id := s.userID(name)
		if id != name {
			reply.Ids[name] = id
		}
		if !s.Doc.Rights(id).User {
			reply.Names = append(reply.Names, name)
		}
	}
	return reply
}

// userID is the id that a name stands for when it is typed: its user's, or that of the person who is invited under it.
func (s *Identities) userID(name string) string {
	holder := s.Doc.Find.Named(name)
	if fleet.Revoked(holder) {
		return cmp.Or(s.expectedAs(name), fleet.IdentityID(holder))
	}
	return cmp.Or(fleet.IdentityID(holder), name)
}

// expectedAs returns the id that an open invitation keeps for a new person of this name, or "".
func (s *Identities) expectedAs(name string) string {
	for _, i := range s.Doc.Invitations.All() {
		if i.GetName() == name && s.checkUsable(i) == nil && s.Doc.Identities.Get(i.GetUserId()) == nil {
			return i.GetUserId()
		}
	}
	return ""
}

// idToEnrol is the id under which an invitation enrols someone of a name. A revoked user's is not given again unasked.
func (s *Identities) idToEnrol(i *pb.Invitation, name string) string {
	switch holder := s.Doc.Find.Named(name); {
	case i.GetUserId() != "":
		return i.GetUserId()
	case i.GetRole() != pb.Role_ROLE_USER || holder.GetRole() != pb.Role_ROLE_USER:
		return name
	case !fleet.Revoked(holder):
		return fleet.IdentityID(holder)
	}
	return cmp.Or(s.expectedAs(name), s.freeID(name))
}

func (s *Identities) freeID(name string) string {
	for n := 2; ; n++ {
		id := fmt.Sprintf("%.56s-%d", name, n)
		if s.Doc.Identities.Get(id) == nil && s.Doc.Members.Get(id) == nil && !s.sharedKeyspace(id) && !s.spokenFor(id) &&
			len(s.Doc.Find.WorkNames(id)) == 0 && len(s.Doc.Accounts.Of(id)) == 0 {
			return id
		}
	}
}

// checkID keeps a name to one person at a time, and an id to one for good.
func (s *Identities) checkID(i *pb.Invitation, name string) error {
	id, holder := s.idToEnrol(i, name), s.Doc.Find.Named(name)
	owner := s.Doc.Identities.Get(name).GetName()
	for _, other := range s.Doc.Invitations.All() {
		if other.GetUserId() == name && s.checkUsable(other) == nil {
			owner = other.GetName()
		}
	}
	switch old := s.Doc.Identities.Get(id); {
	case owner != "" && owner != name:
		return fleet.Refuse(fleet.Conflict, "the name %s is taken: it is the id of the user %s; choose another", name, owner)
	case old != nil && old.GetName() != name:
		return fleet.Refuse(fleet.Conflict, "%s is the id of %s, not of %s; `sublet users` lists them",
			id, old.GetName(), name)
	case holder != nil && !fleet.Revoked(holder) && fleet.IdentityID(holder) != id:
		return fleet.Refuse(fleet.Conflict, "the name %s is taken: the user with the id %s has it; "+
			"have an admin run `sublet revoke %[1]s` first", name, fleet.IdentityID(holder))
	}
	return nil
}

// IdentifyUsers turns the names in an account into ids. One that it lists already goes on meaning the same person, or
// a file that is applied again would give a newcomer their place.
func (s *Identities) IdentifyUsers(a *pb.Account) {
	listed := map[string]string{}
	for _, user := range s.Doc.Accounts.Get(a.GetName()).GetUsers() {
		id := user.GetName()
		name := cmp.Or(s.Doc.Identities.Get(id).GetName(), id)
		listed[id], listed[name] = id, cmp.Or(listed[name], id)
	}
	seen := fleet.Set{}
	a.Users = slices.DeleteFunc(a.Users, func(user *pb.AccountUser) bool {
		user.Name = cmp.Or(listed[user.GetName()], s.userID(user.GetName()))
		defer seen.Add(user.GetName())
		return seen.Has(user.GetName())
	})
}

// NoUserNote says why an id in an account is of no use at present, or returns "".
func (s *Identities) NoUserNote(id string) string {
	identity := s.Doc.Identities.Get(id)
	switch now := s.userID(identity.GetName()); {
	case s.Doc.Rights(id).User:
		return ""
	case identity.GetRole() != pb.Role_ROLE_USER:
		return id + " is no user of this fleet yet; `sublet users` lists them"
	case now != id:
		return fmt.Sprintf("%s has been revoked; for the %s who has the name now, list %s", id, identity.GetName(), now)
	}
	return id + " has been revoked"
}
