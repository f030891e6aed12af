package request

import (
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/notify"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxAddresses = 4
	// A receiver that is out of reach is tried again after this, then twice this, and so on: for about an hour in all.
	firstPause, maxTries = time.Second, 12
)

// Contact adds or removes one of its caller's addresses. Its event names only the host.
func (s *Commands) Contact(caller string, req *pb.ContactRequest) (*pb.WriteReply, error) {
	address, had := strings.TrimSpace(req.GetAddress()), s.Doc.Contacts.Get(caller).GetAddresses()
	others := slices.DeleteFunc(slices.Clone(had), func(other string) bool { return other == address })
	result := "removed"
	switch err := s.Doc.Settings().Notify.Check(address); {
	case req.GetRemove() && len(others) == len(had):
		return nil, fleet.Refuse(fleet.NotFound, "that is none of your addresses; `sublet notify ls` lists them")
	case req.GetRemove():
	case err != nil:
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	case len(others) < len(had):
		return commit.Effect(address, "unchanged", ""), nil
	case len(had) == maxAddresses:
		return nil, fleet.Refuse(fleet.Conflict, "you have %d addresses, which is the limit; remove one", maxAddresses)
	default:
		result, others = "added", append(others, address)
	}
	if len(others) == 0 {
		s.Doc.Contacts.Delete(caller)
	} else {
		s.Doc.Contacts.Put(&pb.Contact{User: caller, Addresses: others})
	}
	host, _, _ := notify.Host(address) // It was checked when it was added.
	s.Emit(&pb.Event{Kind: "contact." + result, Keyspace: caller, Actor: caller}, "an address at %s is %s", host, result)
	return commit.Effect(address, result, ""), nil
}

// Notification hands a message to the sender, or takes back one that could not be sent. It leaves the document before
// it is sent, so no later leader can send it again.
func (s *Commands) Notification(req *pb.NotificationRequest) (*pb.WriteReply, error) {
	n := req.GetNotification()
	if req.GetFailure() == "" {
		if s.Doc.Notifications.Get(n.GetId()) == nil {
			return nil, fleet.Refuse(fleet.NotFound, "it has been taken already")
		}
		s.Doc.Notifications.Delete(n.GetId())
		// Its user may since have removed the address, or lost the right to read that output.
		if !slices.Contains(s.Doc.Contacts.Get(n.GetUser()).GetAddresses(), n.GetAddress()) ||
			!s.Doc.Rights(n.GetUser()).Reach(n.GetKeyspace()) {
			return &pb.WriteReply{}, nil
		}
		return commit.Effect(n.GetId(), "taken", ""), nil
	}
	if req.GetAgain() && n.GetTries() < maxTries {
		n = proto.CloneOf(n)
		n.Due, n.Tries = timestamppb.New(s.Now.Wall.Add(firstPause<<n.GetTries())), n.GetTries()+1
		s.Doc.Notifications.Put(n)
		return &pb.WriteReply{}, nil
	}
	host, _, _ := notify.Host(n.GetAddress()) // It was checked when it was added.
	s.Emit(&pb.Event{Kind: "notification.failed", Keyspace: n.GetKeyspace(), Name: n.GetName()},
		"the %s of %s could not be told to %s: %s", n.GetEvent(), n.GetName(), host, req.GetFailure())
	return &pb.WriteReply{}, nil
}
