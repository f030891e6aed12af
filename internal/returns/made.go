package returns

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
)

// maxMade is as many names as a shipment may have.
const maxMade = 128 << 10

func (s Spool) madeFile(dir string) string {
	return filepath.Join(s.dir, fmt.Sprintf("made-%.12x", sha256.Sum256([]byte(dir))))
}

// entry has a file's size and name, or is "" if there is none. Its time is left out, since Snakemake touches outputs.
func entry(dir, name string) string {
	info, err := os.Lstat(filepath.Join(dir, name))
	if err != nil || info.IsDir() {
		return ""
	}
	return fmt.Sprint(info.Size(), " ", name)
}

// Made lists the files that have been brought back into a directory. Later jobs read them, so they are shipped even if
// git ignores them. That gives nothing away, as they came from a member. One whose size has changed is the user's own.
func (s Spool) Made(dir string) []string {
	entries := content.ReadReceipt(s.madeFile(dir), func(name string) string { return entry(dir, name) })
	return slices.Sorted(maps.Keys(entries))
}

func (s Spool) noteMade(dir string, files []string) error {
	if len(files) == 0 {
		return nil
	}
	made := append(s.Made(dir), files...)
	made = slices.Compact(slices.Sorted(slices.Values(made[max(0, len(made)-maxMade):])))
	entries := cli.Map(made, func(name string) string { return entry(dir, name) })
	return home.WriteFile(s.madeFile(dir), []byte(strings.Join(entries, "\x00")))
}
