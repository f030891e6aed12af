package store

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	collectEvery = 2 * time.Minute
	// keepWanted covers the time from an upload to the commit that refers to it.
	keepWanted = 30 * time.Minute
)

// collect drops the chunks that the document does not refer to and no upload has wanted since the cut-off.
// Without a leader to say what is in use, it drops nothing.
func (s *Store) collect(ctx context.Context, cutOff time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, keepWanted/2)
	defer cancel()
	live, err := s.liveChunks(ctx)
	if err != nil {
		return err
	}
	s.mu.Lock()
	packs := slices.Collect(maps.Keys(s.packs))
	s.mu.Unlock()
	for _, pack := range packs {
		if err := s.collectPack(ctx, pack, live, cutOff); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) liveChunks(ctx context.Context) (map[chunkID]bool, error) {
	live := map[chunkID]bool{}
	for req := (&pb.ListRequest{}); ; {
		page := &pb.RootPage{}
		if err := bus.Call(ctx, s.js.Conn(), bus.API(fleet.Metrics, bus.Roots), req, page); err != nil {
			return nil, err
		}
		for _, root := range page.GetManifests() {
			keyspace, id, _ := strings.Cut(root, ".")
			hashes, err := shelf{s, keyspace}.chunksOf(ctx, id)
			if err != nil && !errors.Is(err, blob.ErrGone) {
				return nil, err
			}
			for hash := range hashes {
				live[chunkID{keyspace, hash}] = true
			}
		}
		if req.After = page.GetNext(); req.GetAfter() == "" {
			return live, nil
		}
	}
}

// survivors returns the positions in a pack that must be kept, and how many it has.
func (s *Store) survivors(pack string, live map[chunkID]bool, cutOff time.Time) (keep []int, total int) {
	for i, hash := range s.packs[pack].hashes {
		id := chunkID{s.packs[pack].keyspace, hash}
		if at := s.places[id]; at.pack == pack && (live[id] || at.wantedAt.After(cutOff)) {
			keep = append(keep, i)
		}
	}
	return keep, len(s.packs[pack].hashes)
}

// collectPack deletes a pack that is mostly dead, after copying what still lives into a new one.
func (s *Store) collectPack(ctx context.Context, pack string, live map[chunkID]bool, cutOff time.Time) error {
	s.mu.Lock()
	keep, total := s.survivors(pack, live, cutOff)
	shelf := shelf{s, s.packs[pack].keyspace}
	s.mu.Unlock()
	if len(keep)*2 > total {
		return nil
	}
	if len(keep) > 0 {
		chunks, err := s.readPack(ctx, pack)
		if err != nil || len(chunks) != total {
			return err
		}
		kept := make([][]byte, len(keep))
		for i, position := range keep {
			kept[i] = chunks[position]
		}
		// A full store has no room to repack in, and needs the wholly dead packs deleted all the more.
		if err := shelf.writePack(ctx, kept); fleet.CodeOf(err) == fleet.Conflict {
			return nil
		} else if err != nil {
			return err
		}
	}
	s.deleting.Lock()
	defer s.deleting.Unlock()
	s.mu.Lock()
	// An upload may have come to count on a chunk meanwhile.
	keep, _ = s.survivors(pack, live, cutOff)
	if len(keep) == 0 {
		s.forgetLocked(pack)
	}
	s.mu.Unlock()
	if len(keep) > 0 {
		return nil
	}
	return s.deletePack(ctx, pack)
}

// deletePack purges an object's two subjects. The library's Delete would write a marker,
// which stays for ever and cannot be written once the store is full.
func (s *Store) deletePack(ctx context.Context, pack string) error {
	info, err := s.objects.GetInfo(ctx, pack)
	if err != nil {
		return err
	}
	stream, err := s.js.Stream(ctx, objectsStream)
	if err != nil {
		return err
	}
	if err := stream.Purge(ctx, jetstream.WithPurgeSubject(metaSubject(pack))); err != nil {
		return err
	}
	return stream.Purge(ctx, jetstream.WithPurgeSubject(objectsPrefix+".C."+info.NUID))
}
