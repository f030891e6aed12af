package words

import (
	"fmt"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Kept follows a replica's name, and tells of the files that an update did not replace.
func Kept(files []string) string {
	return fmt.Sprintf("had changed %s, so the update did not replace that; the shipped version is beside it, as in %s%s",
		strings.Join(files, ", "), files[0], fleet.NewSuffix)
}

// Revision is "" for a directory that was in no repository.
func Revision(r *pb.Revision) string {
	if r.GetDirty() {
		return r.GetCommit() + " (dirty: with changes that were not committed)"
	}
	return r.GetCommit()
}
