package fleet

import (
	"cmp"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A name can pass to another person once its user is revoked. An id never does, and all that is a user's is filed
// under it: their credentials, keyspace, work, usage, machines and HOMEs. So no member or service need hear of a
// revocation to keep two people apart. A name is turned into an id where it is typed, and never again.

// IdentityID is an identity's id in its table, and its name on the bus.
func IdentityID(i *pb.Identity) string { return cmp.Or(i.GetId(), i.GetName()) }

// Named returns whoever has a name now, or else had it last. An id that is nobody's name stands for itself.
func (d *Document) Named(name string) *pb.Identity {
	last := d.Identities.Get(name)
	if !Revoked(last) || last.GetRole() != pb.Role_ROLE_USER {
		return last
	}
	for _, i := range d.Identities.All() {
		switch {
		case i.GetName() != name:
		case !Revoked(i):
			return i
		case !i.GetEnrolledAt().AsTime().Before(last.GetEnrolledAt().AsTime()):
			last = i
		}
	}
	return last
}
