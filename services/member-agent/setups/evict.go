//go:build linux

package setups

import (
	"os"
	"time"

	"github.com/sublet/sublet/internal/content"

	"errors"
	"slices"
)

// Kept is a setup's directory.
type Kept struct {
	Dir string
	// Users are the working directories that need it.
	Users []string
	// Remove is nil unless it is surely unused. It reports whether it has gone.
	Remove func() bool
	usedAt time.Time
}

// List puts those first that were used last. users says which working directories need each, and whether that is all.
func (c *Cache) List(users func() (bySetup map[string][]string, sure bool)) (kept []Kept) {
	for _, dir := range c.dirs() {
		kept = append(kept, Kept{Dir: dir, usedAt: modified(finishedFile(dir))})
	}
	if len(kept) == 0 {
		return nil
	}
	bySetup, sure := users()
	for i, setup := range kept {
		if kept[i].Users = bySetup[setup.Dir]; sure && kept[i].Users == nil {
			kept[i].Remove = func() bool { return c.remove(setup) }
		}
	}
	slices.SortFunc(kept, func(x, y Kept) int { return y.usedAt.Compare(x.usedAt) })
	return kept
}

// remove spares one that has been taken up since it was listed. A subtask that wants it meanwhile waits, and runs it
// again.
func (c *Cache) remove(setup Kept) (gone bool) {
	c.exclusively(setup.Dir, func() error {
		if !modified(finishedFile(setup.Dir)).Equal(setup.usedAt) {
			return nil
		}
		c.chunks.Remove(setup.Dir)
		c.found.Purge()
		err := errors.Join(os.RemoveAll(finishedFile(setup.Dir)), content.RemoveAll(setup.Dir))
		if gone = err == nil; !gone {
			c.log.Warn("cannot remove what a setup left", "directory", setup.Dir, "error", err)
		}
		return nil
	})
	return gone
}

// Evict keeps those in use, and the few that were used last.
func Evict(kept []Kept) {
	for i, setup := range kept {
		if setup.Remove != nil && (i >= keepCount || time.Since(setup.usedAt) > keepFor) {
			setup.Remove()
		}
	}
}
