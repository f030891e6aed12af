package definition

import (
	"fmt"
	"path"
	"strings"
	"unicode"
	"unicode/utf8"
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
