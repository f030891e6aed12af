package fleet

import (
	"cmp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const invitationPrefix = "invite-"

// InvitationID names the invitation that a request makes, and so the identity of its token on the bus.
func InvitationID(actor, key string) string { return invitationPrefix + digest(actor+"/"+key, 6) }

// IsInvitation reports whether a name is an invitation's.
func IsInvitation(name string) bool { return strings.HasPrefix(name, invitationPrefix) }

// Revoked reports whether an identity exists and has no key left.
func Revoked(identity *pb.Identity) bool { return identity != nil && len(identity.GetKeys()) == 0 }

// Rights are what a caller may do as a person. Members, services and the revoked have none.
type Rights struct {
	Name        string
	User, Admin bool
	shared      []string
}

// Rights looks a caller up.
func (d *Document) Rights(caller string) Rights {
	identity := d.Identities.Get(caller)
	switch {
	case caller == Admin:
		return Rights{Name: caller, User: true, Admin: true}
	case identity.GetRole() != pb.Role_ROLE_USER || Revoked(identity):
		return Rights{Name: caller}
	}
	return Rights{caller, true, identity.GetAdmin(), identity.GetKeyspaces()}
}

// Reach reports whether the caller may see and change what is in a keyspace.
func (r Rights) Reach(keyspace string) bool {
	return r.Admin || r.User && (keyspace == r.Name || slices.Contains(r.shared, keyspace))
}

// NeedUser refuses anyone who is not a person.
func (r Rights) NeedUser() error {
	if r.User {
		return nil
	}
	return Refuse(Forbidden, "%s is no user of this fleet, or has been revoked; ask an admin for `sublet invite user`",
		r.Name)
}

// NeedKeyspace refuses in the same words whether or not the keyspace exists.
func (r Rights) NeedKeyspace(keyspace string) error {
	if err := r.NeedUser(); err != nil || r.Reach(keyspace) {
		return err
	}
	return Refuse(Forbidden, "keyspace %.80q is not one of %s's; %s",
		keyspace, r.Name, suggest.List("keyspaces", append([]string{r.Name}, r.shared...)))
}

// NeedAdmin refuses anyone else. what follows "only an admin may".
func (r Rights) NeedAdmin(what string) error {
	if err := r.NeedUser(); err != nil || r.Admin {
		return err
	}
	return Refuse(Forbidden, "only an admin may %s, and %s is not one; `sublet users` shows who is", what, r.Name)
}

// Confines reports whether a member can hold in the work of users other than its owner.
func Confines(c *pb.Confinement) bool {
	return (c.GetUids() || c.GetNamespaces()) && !c.GetNeedsNetwork()
}

// A name can pass to another person once its user is revoked. An id never does, and all that is a user's is filed
// under it: their credentials, keyspace, work, usage, machines and HOMEs. So no member or service need hear of a
// revocation to keep two people apart. A name is turned into an id where it is typed, and never again.

// IdentityID is an identity's id in its table, and its name on the bus.
func IdentityID(i *pb.Identity) string { return cmp.Or(i.GetId(), i.GetName()) }
