package access

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Identities invites, admits and revokes.
type Identities struct {
	*commit.Commit
}

// NewIdentities keeps nothing outside the document.
func NewIdentities(c *commit.Commit) *Identities {
	return &Identities{c}
}

const (
	invitationLasts, invitationLastsAtMost = 24 * time.Hour, 90 * 24 * time.Hour
	maxInvitations, maxInvitationsByUser   = 400, 8
	maxUses                                = 10_000
	maxLogins, maxSharedKeyspaces          = 32, 64
	// maxKeys counts revoked ones too, since the account's JWT must list them all within one message.
	maxKeys = 10_000
)

// Invite records an invitation. Users may invite only themselves, to log in on another machine.
func (s *Identities) Invite(req *pb.InviteRequest) (*pb.WriteReply, error) {
	rights, lasts := s.Doc.Rights(req.GetActor()), cmp.Or(req.GetLasts().AsDuration(), invitationLasts)
	name := req.GetName()
	if name == rights.Name {
		name = cmp.Or(s.Doc.Identities.Get(name).GetName(), name)
	}
	self := rights.User && req.GetRole() == pb.Role_ROLE_USER && s.userID(name) == rights.Name &&
		!req.GetAdmin() && len(req.GetKeyspaces()) == 0 && req.GetUserId() == "" && req.GetUnixAccount() == ""
	if err := rights.NeedAdmin("invite others"); err != nil && !self {
		return nil, err
	}
	invitation := &pb.Invitation{
		Id: fleet.InvitationID(req.GetActor(), req.GetKey()), Role: req.GetRole(), Name: name,
		UsesLeft:  max(req.GetUses(), 1),
		ExpiresAt: timestamppb.New(s.Now.Wall.Add(lasts).Truncate(time.Second)), Admin: req.GetAdmin(),
		Keyspaces: slices.Compact(slices.Sorted(slices.Values(req.GetKeyspaces()))), InvitedBy: req.GetActor(),
		UserId: req.GetUserId(), UnixAccount: req.GetUnixAccount(),
	}
	named := req.GetRole() == pb.Role_ROLE_USER && name != ""
	if id := req.GetUserId(); id != "" && (!named || s.Doc.Identities.Get(id).GetRole() != pb.Role_ROLE_USER) {
		return nil, fleet.Refuse(fleet.NotFound, "no user %s has had the id %.80q; `sublet users` lists names and ids",
			commit.Clip(name), id)
	}
	if named && fleet.CheckIdentityName(name) == nil {
		invitation.UserId = s.idToEnrol(invitation, name)
	}
	if lasts < time.Second || lasts > invitationLastsAtMost {
		return nil, fleet.Refuse(fleet.Invalid, "an invitation lasts from 1s to %s", units.Duration(invitationLastsAtMost))
	}
	if err := cmp.Or(checkInvitation(invitation), s.checkInvited(invitation), s.roomForInvitation(rights)); err != nil {
		return nil, err
	}
	s.Doc.Invitations.Put(invitation)
	s.Emit(&pb.Event{Kind: "invitation.made", Keyspace: fleet.Admin, Name: invitation.GetId(), Actor: req.GetActor()},
		"%s invites %s", invitation.GetId(), invited(invitation))
	reply := commit.Effect(invitation.GetId(), "created", "")
	reply.Invitation = invitation
	if last := s.Doc.Find.Named(name); named && fleet.Revoked(last) && req.GetUserId() == "" {
		reply.Effects[0].Note = fmt.Sprintf("this is for a new person, with the id %s, who gets nothing of the %s "+
			"who was revoked; to let that one back in, run `sublet revoke %s`, and invite with --id %s",
			invitation.GetUserId(), name, invitation.GetId(), fleet.IdentityID(last))
	}
	return reply, nil
}

func invited(invitation *pb.Invitation) string {
	if name := invitation.GetName(); name != "" {
		return "the " + fleet.Word(invitation.GetRole()) + " " + name
	}
	return units.Count(invitation.GetUsesLeft(), fleet.Word(invitation.GetRole()))
}

var unixAccount = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}$`)

func checkInvitation(i *pb.Invitation) error {
	user := i.GetRole() == pb.Role_ROLE_USER
	switch {
	case i.GetRole() == pb.Role_ROLE_UNSPECIFIED || pb.Role_name[int32(i.GetRole())] == "":
		return fleet.Refuse(fleet.Invalid, "an invitation is for a member, a user or a server")
	case i.GetUsesLeft() > maxUses || len(i.GetKeyspaces()) > maxSharedKeyspaces:
		return fleet.Refuse(fleet.Invalid, "an invitation has at most %d uses and %d keyspaces", maxUses, maxSharedKeyspaces)
	case !user && (i.GetAdmin() || len(i.GetKeyspaces()) > 0):
		return fleet.Refuse(fleet.Invalid, "only a user can be an admin or have keyspaces")
	case i.GetUnixAccount() != "" && (!user || i.GetName() == ""):
		return fleet.Refuse(fleet.Invalid, "a Unix account is for one user; name the user in the invitation")
	case i.GetUnixAccount() != "" && !unixAccount.MatchString(i.GetUnixAccount()):
		return fleet.Refuse(fleet.Invalid, "%.80q is no Unix account's name; write it as `id -un` does",
			i.GetUnixAccount())
	case !user && i.GetName() != "" && i.GetUsesLeft() > 1:
		return fleet.Refuse(fleet.Invalid,
			"only one machine can be called %.63s; leave the name out to invite several", i.GetName())
	case i.GetName() == "" && (i.GetAdmin() || i.GetRole() == pb.Role_ROLE_SERVER):
		return fleet.Refuse(fleet.Invalid, "an admin or a server must be invited by name")
	}
	return nil
}

func (s *Identities) checkInvited(i *pb.Invitation) error {
	for _, keyspace := range i.GetKeyspaces() {
		if err := fleet.CheckIdentityName(keyspace); err != nil {
			return fleet.Refuse(fleet.Invalid, "keyspace: %v", err)
		}
	}
	if i.GetName() == "" {
		return s.checkShared(i, "")
	}
	return cmp.Or(s.checkNewcomer(i, i.GetName()), s.checkShared(i, i.GetName()))
}

// checkShared keeps a user's private keyspace private.
func (s *Identities) checkShared(i *pb.Invitation, newcomer string) error {
	for _, keyspace := range i.GetKeyspaces() {
		if keyspace == newcomer || keyspace == i.GetUserId() ||
			s.Doc.Identities.Get(keyspace).GetRole() == pb.Role_ROLE_USER {
			return fleet.Refuse(fleet.Conflict,
				"keyspace %s is that user's own, and cannot be shared; choose another name", keyspace)
		}
	}
	return nil
}

func (s *Identities) expired(i *pb.Invitation) bool {
	return !s.Now.Wall.Before(i.GetExpiresAt().AsTime())
}

// roomForInvitation keeps a used invitation while there is room, so that its token is refused with the reason.
func (s *Identities) roomForInvitation(by fleet.Rights) error {
	full, theirs := s.Doc.Invitations.Len() >= maxInvitations, 0
	for _, i := range s.Doc.Invitations.All() {
		if s.expired(i) || full && i.GetUsesLeft() == 0 {
			s.Doc.Invitations.Delete(i.GetId())
		} else if i.GetInvitedBy() == by.Name && i.GetUsesLeft() > 0 {
			theirs++
		}
	}
	if s.Doc.Invitations.Len() >= maxInvitations || !by.Admin && theirs >= maxInvitationsByUser {
		return fleet.Refuse(fleet.Conflict,
			"too many invitations are open; use one, or have an admin withdraw some with `sublet revoke`")
	}
	return nil
}

// checkNewcomer says why an invitation cannot enrol someone under a name. A name is also an inbox and a keyspace,
// so only an invitation that names a user may claim anything that was there before.
func (s *Identities) checkNewcomer(i *pb.Invitation, name string) error {
	if err := fleet.CheckIdentityName(name); err != nil {
		return fleet.Refuse(fleet.Invalid, "%v", err)
	}
	taken := func(format string, args ...any) error {
		return fleet.Refuse(fleet.Conflict, "the name %s is taken: %s", name, fmt.Sprintf(format, args...))
	}
	if err := s.checkID(i, name); err != nil {
		return err
	}
	old, user, open := s.Doc.Identities.Get(name), i.GetRole() == pb.Role_ROLE_USER, i.GetName() == ""
	member := s.Doc.Members.Get(name)
	switch {
	case old != nil && old.GetRole() != i.GetRole():
		return taken("it is or was a %s's; choose another", fleet.Word(old.GetRole()))
	case old != nil && !user && !fleet.Revoked(old):
		return taken("that %s has enrolled; choose another, or have an admin run `sublet revoke %s` first",
			fleet.Word(old.GetRole()), name)
	case old == nil && member != nil:
		return taken("it is a member's; choose another")
	case open && member != nil:
		return taken("work is still placed on it; choose another, or ask an admin for `sublet invite member %s`", name)
	case user && s.sharedKeyspace(s.idToEnrol(i, name)):
		return taken("it is a shared keyspace's; choose another")
	case user && open && (old != nil || s.spokenFor(name)):
		return taken("if it is yours, ask an admin for `sublet invite user %s`; else choose another", name)
	}
	return nil
}

func (s *Identities) sharedKeyspace(name string) bool {
	return slices.ContainsFunc(s.Doc.Identities.All(),
		func(i *pb.Identity) bool { return slices.Contains(i.GetKeyspaces(), name) }) ||
		slices.ContainsFunc(s.Doc.Invitations.All(), func(i *pb.Invitation) bool {
			return i.GetUsesLeft() > 0 && !s.expired(i) && slices.Contains(i.GetKeyspaces(), name)
		})
}

// spokenFor reports whether a user of this name would gain work, secrets, urgency or a machine, or is expected.
// An ordinary account is no bar, so that a class can be listed in one and then share an invitation.
func (s *Identities) spokenFor(name string) bool {
	return s.Doc.Holdings.Weight(name) > 0 || len(s.Doc.Find.SecretsIn(name)) > 0 ||
		slices.ContainsFunc(s.Doc.Accounts.Of(name), s.Doc.Accounts.Urgent) ||
		slices.ContainsFunc(s.Doc.Members.All(), func(m *pb.Member) bool { return m.GetFacts().GetOwner() == name }) ||
		slices.ContainsFunc(s.Doc.Invitations.All(), func(i *pb.Invitation) bool {
			return (i.GetName() == name || i.GetUserId() == name) && !s.expired(i)
		})
}

// Admit spends one use of an invitation. A key that was admitted gets the same answer again,
// since its first may have been lost.
func (s *Identities) Admit(req *pb.AdmitRequest) (*pb.WriteReply, error) {
	invitation := s.Doc.Invitations.Get(req.GetInvitation())
	name := cmp.Or(invitation.GetName(), req.GetName())
	id := s.idToEnrol(invitation, name)
	old := s.Doc.Identities.Get(id)
	if invitation != nil && old.GetRole() == invitation.GetRole() && slices.Contains(old.GetKeys(), req.GetPublicKey()) {
		return &pb.WriteReply{Identity: old}, nil
	}
	if err := cmp.Or(s.checkUsable(invitation), s.checkNewcomer(invitation, name), s.checkShared(invitation, name),
		s.roomForKey(old)); err != nil {
		return nil, err
	}
	identity := proto.CloneOf(cmp.Or(old, &pb.Identity{Name: name, Id: id, Role: invitation.GetRole()}))
	if len(identity.GetKeys()) == 0 {
		identity.EnrolledAt = s.Timestamp()
	}
	identity.Keys, identity.Admin = append(identity.Keys, req.GetPublicKey()), identity.GetAdmin() || invitation.GetAdmin()
	identity.Keyspaces = slices.Compact(
		slices.Sorted(slices.Values(slices.Concat(identity.GetKeyspaces(), invitation.GetKeyspaces()))))
	if len(identity.GetKeyspaces()) > maxSharedKeyspaces {
		return nil, fleet.Refuse(fleet.Conflict, "%s would be in more than %d keyspaces", name, maxSharedKeyspaces)
	}
	identity.UnixAccount = cmp.Or(invitation.GetUnixAccount(), identity.GetUnixAccount())
	s.Doc.Identities.Put(identity)
	s.Doc.Invitations.Edit(invitation, func(i *pb.Invitation) { i.UsesLeft-- })
	s.Emit(&pb.Event{Kind: "identity.enrolled", Name: id, Actor: id},
		"%s has enrolled as a %s, invited by %s",
		nameAndID(identity), fleet.Word(identity.GetRole()), invitation.GetInvitedBy())
	return &pb.WriteReply{Identity: identity}, nil
}

func nameAndID(i *pb.Identity) string {
	if id := fleet.IdentityID(i); id != i.GetName() {
		return i.GetName() + " (id " + id + ")"
	}
	return i.GetName()
}

func (s *Identities) checkUsable(i *pb.Invitation) error {
	const ask = "; ask an admin for a new one"
	switch {
	case i == nil:
		return fleet.Refuse(fleet.Forbidden, "the token has been withdrawn"+ask)
	case i.GetUsesLeft() == 0:
		return fleet.Refuse(fleet.Forbidden, "the token has already been used"+ask)
	case s.expired(i):
		return fleet.Refuse(fleet.Forbidden, "the token has expired"+ask)
	}
	return nil
}

func (s *Identities) roomForKey(old *pb.Identity) error {
	total := 0
	for _, identity := range s.Doc.Identities.All() {
		total += len(identity.GetKeys()) + len(identity.GetRevokedKeys())
	}
	switch {
	case len(old.GetKeys()) >= maxLogins:
		return fleet.Refuse(fleet.Conflict, "%s has logged in %d times; have an admin revoke that user "+
			"and invite them with --id %s",
			old.GetName(), maxLogins, fleet.IdentityID(old))
	case total >= maxKeys:
		return fleet.Refuse(fleet.Conflict,
			"this fleet has enrolled %d keys, which is the most that its bus can revoke", maxKeys)
	}
	return nil
}

// List lists a page of those who have enrolled. Only admins see invitations and others' keyspaces.
func (s *Identities) List(rights fleet.Rights, after string) *pb.IdentityPage {
	names, next := fleet.Page(s.Doc.Identities.IDs(), after,
		func(name string) int { return 1 + proto.Size(s.Doc.Identities.Get(name))/512 })
	list := &pb.IdentityPage{Next: next}
	for _, name := range names {
		identity := proto.CloneOf(s.Doc.Identities.Get(name))
		identity.Id = name
		identity.Keyspaces = slices.DeleteFunc(identity.Keyspaces,
			func(keyspace string) bool { return !rights.Reach(keyspace) })
		list.Identities = append(list.Identities, identity)
	}
	if rights.Admin && after == "" {
		list.Invitations = slices.DeleteFunc(s.Doc.Invitations.All(),
			func(i *pb.Invitation) bool { return s.checkUsable(i) != nil })
		slices.SortStableFunc(list.Invitations,
			func(a, b *pb.Invitation) int { return strings.Compare(a.GetName(), b.GetName()) })
	}
	return list
}
