package definition

import (
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// NewSuffix marks the shipped version of a file that a guest has changed.
	NewSuffix = ".sublet-new"
	// MaxKeptFiles is how many such files a report names.
	MaxKeptFiles = 8
	// MaxKeptBytes bounds each of those names.
	MaxKeptBytes = 256
)

var commitID = fleet.Bounded(`^[0-9a-f]*$`, 40, 64)

// CheckRevision says what is wrong with a revision, which may be nil.
func CheckRevision(r *pb.Revision) error {
	if r != nil && !commitID.MatchString(r.GetCommit()) {
		return wrong("ship", "%.80q is not the id of a commit", r.GetCommit())
	}
	return nil
}
