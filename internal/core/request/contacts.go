package request

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxAddresses = 4
	// A receiver that is out of reach is tried again after this, then twice this, and so on: for about an hour in all.
	firstPause, maxTries = time.Second, 12
)

// Contact adds or removes one of its caller's addresses. All that is stored, its answer too, names only the host.
func (s *Commands) Contact(caller string, req *pb.ContactRequest) (*pb.WriteReply, error) {
	address, had := req.GetSealed(), s.Doc.Contacts.Get(caller).GetSealed()
	others := slices.DeleteFunc(slices.Clone(had),
		func(other *pb.SealedAddress) bool { return other.GetDigest() == address.GetDigest() })
	result := "removed"
	switch err := s.Doc.Settings().Notify.Check(req.GetAddress()); {
	case req.GetRemove() && len(others) == len(had):
		return nil, fleet.Refuse(fleet.NotFound, "that is none of your addresses; `sublet notify ls` lists them")
	case req.GetRemove():
	case err != nil:
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	case len(others) < len(had):
		return commit.Effect(address.GetHost(), "unchanged", ""), nil
	case len(had) == maxAddresses:
		return nil, fleet.Refuse(fleet.Conflict, "you have %d addresses, which is the limit; remove one", maxAddresses)
	default:
		result, others = "added", append(others, address)
	}
	if len(others) == 0 {
		s.Doc.Contacts.Delete(caller)
	} else {
		s.Doc.Contacts.Put(&pb.Contact{User: caller, Sealed: others})
	}
	s.Emit(&pb.Event{Kind: "contact." + result, Keyspace: caller, Actor: caller},
		"an address at %s is %s", address.GetHost(), result)
	return commit.Effect(address.GetHost(), result, ""), nil
}

// Notification records how a try has gone. A message stays in the document until then, so that the next leader sends
// it if this one dies.
func (s *Commands) Notification(req *pb.NotificationRequest) *pb.WriteReply {
	n := s.Doc.Notifications.Get(req.GetNotification().GetId())
	switch {
	case n == nil || n.GetTries() != req.GetNotification().GetTries():
		// This try is on record already.
	case req.GetAgain() && n.GetTries() < maxTries:
		s.Doc.Notifications.Edit(n, func(n *pb.Notification) {
			n.Due, n.Tries = timestamppb.New(s.Now.Wall.Add(firstPause<<n.GetTries())), n.GetTries()+1
		})
	default:
		if s.Doc.Notifications.Delete(n.GetId()); req.GetFailure() != "" {
			s.Emit(&pb.Event{Kind: "notification.failed", Keyspace: n.GetKeyspace(), Name: n.GetName()},
				"the %s of %s could not be told to %s: %s",
				n.GetEvent(), n.GetName(), n.GetTo().GetHost(), req.GetFailure())
		}
	}
	return &pb.WriteReply{}
}
