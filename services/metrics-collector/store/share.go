package store

import (
	"context"
	"math"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
)

// checkShare keeps a quarter of the store from any one keyspace, so that others' work can still be shipped and saved.
// It looks up the cap again before it refuses, since an admin may just have raised it.
func (s shelf) checkShare(ctx context.Context) error {
	s.mu.Lock()
	held := s.held[s.keyspace]
	s.mu.Unlock()
	if held <= s.share.Load() {
		return nil
	}
	stream, err := s.js.Stream(ctx, objectsStream)
	if err != nil {
		return err
	}
	share := uint64(math.MaxUint64)
	if most := stream.CachedInfo().Config.MaxBytes; most > 0 {
		share = uint64(most) / 4 * 3
	}
	if s.share.Store(share); held <= share {
		return nil
	}
	return fleet.Refuse(fleet.Conflict, "keyspace %s has %s in the store, which is full for it at three quarters; delete some of its work and wait %s, "+
		"or have an admin raise the cap of stream %s", s.keyspace, units.Size(held), units.Duration(keepWanted), objectsStream)
}
