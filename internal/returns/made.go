package returns

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/home"
)

// maxMade is as many names as a shipment may have.
const maxMade = 128 << 10

func (s Spool) madeFile(dir string) string {
	return filepath.Join(s.dir, fmt.Sprintf("made-%.12x", sha256.Sum256([]byte(dir))))
}

// Made lists the files that have been brought back into a directory. Later jobs read them, so they are shipped even if
// git ignores them. That gives nothing away, as they came from a member.
func (s Spool) Made(dir string) []string {
	data, _ := os.ReadFile(s.madeFile(dir)) // Then there are none.
	return strings.FieldsFunc(string(data), func(r rune) bool { return r == 0 })
}

func (s Spool) noteMade(dir string, files []string) error {
	if len(files) == 0 {
		return nil
	}
	made := slices.DeleteFunc(s.Made(dir), func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err != nil
	})
	made = append(made, files...)
	made = slices.Compact(slices.Sorted(slices.Values(made[max(0, len(made)-maxMade):])))
	return home.WriteFile(s.madeFile(dir), []byte(strings.Join(made, "\x00")))
}
