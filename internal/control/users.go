package control

import (
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// UnknownUsers returns those of some names that are no user's, or have been revoked.
func (s *State) UnknownUsers(req *pb.UserNames) *pb.UserNames {
	isUser := func(name string) bool { return s.doc.Rights(name).User }
	return &pb.UserNames{Names: slices.DeleteFunc(slices.Clone(req.GetNames()), isUser)}
}
