package definition

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxWorkdirBytes leaves most of the kernel's limit on a path to the files in the directory.
const maxWorkdirBytes = 1024

// CheckWorkdir allows "", which is a spec's if it has no submitter's path.
func CheckWorkdir(dir string) error {
	if dir == "" || path.IsAbs(dir) && path.Clean(dir) == dir && len(dir) <= maxWorkdirBytes &&
		utf8.ValidString(dir) && !strings.ContainsFunc(dir, unicode.IsControl) {
		return nil
	}
	return fmt.Errorf("the workdir %.80q is no plain absolute path of up to %d bytes; leave it out", dir, maxWorkdirBytes)
}

func checkInPlace(s *pb.Spec) error {
	image := slices.ContainsFunc(s.GetLayers(), func(l *pb.Layer) bool { return l.GetKind() == fleet.ImageLayer })
	if s.GetInPlace() != "" && (s.GetShip() != "" || s.GetWorkdir() != "" || len(s.GetSetup()) > 0 || image) {
		return errors.New("work that runs in place has no shipped directory, setup or image; leave one of them out")
	}
	return CheckWorkdir(s.GetInPlace())
}
