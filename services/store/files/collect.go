package files

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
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
	// Each step has a time limit of its own too, since a request that the bus loses is waited for until the limit.
	ctx, cancel := context.WithTimeout(ctx, keepWanted/2)
	defer cancel()
	live, unknown, err := s.liveChunks(ctx)
	if err != nil {
		return err
	}
	for _, pack := range s.packsOutside(unknown) {
		if err := s.collectPack(ctx, pack, live, cutOff); err != nil {
			return err
		}
	}
	ctx, cancel = context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return s.reportCrowded(ctx, live)
}

func (s *Store) packsOutside(keyspaces fleet.Set) (names []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, pack := range s.packs {
		if !keyspaces.Has(pack.keyspace) {
			names = append(names, name)
		}
	}
	return names
}

// liveChunks also returns the keyspaces with a manifest that cannot be read, which might need any of their chunks.
// One such manifest must not let the store fill up for everyone else.
func (s *Store) liveChunks(ctx context.Context) (live map[chunkID]bool, unknown fleet.Set, err error) {
	live, unknown = map[chunkID]bool{}, fleet.Set{}
	for req := (&pb.ListRequest{}); ; {
		page := &pb.RootPage{}
		if err := bus.Call(ctx, s.js.Conn(), bus.API(fleet.Metrics, bus.Roots), req, page); err != nil {
			return nil, nil, err
		}
		for _, root := range page.GetManifests() {
			keyspace, id, _ := strings.Cut(root, ".")
			reading, cancel := context.WithTimeout(ctx, requestTimeout)
			hashes, err := keyspacePart{s, keyspace}.chunksOf(reading, id)
			cancel()
			switch {
			case err == nil || errors.Is(err, content.ErrGone):
			case ctx.Err() != nil || bus.Transient(err):
				return nil, nil, err
			default:
				s.log.Warn("keeping all of a keyspace's files while its work refers to a manifest that cannot be read",
					"keyspace", keyspace, "error", err)
				unknown.Add(keyspace)
			}
			for hash := range hashes {
				live[chunkID{keyspace, hash}] = true
			}
		}
		if req.After = page.GetNext(); req.GetAfter() == "" {
			return live, unknown, nil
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
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	s.mu.Lock()
	keep, total := s.survivors(pack, live, cutOff)
	part := keyspacePart{s, s.packs[pack].keyspace}
	s.mu.Unlock()
	if len(keep)*2 > total {
		return nil
	}
	if len(keep) > 0 {
		chunks, err := s.readPack(ctx, pack)
		if errors.Is(err, errPackLost) {
			return nil
		}
		if err != nil || len(chunks) != total {
			return err
		}
		kept := make([][]byte, len(keep))
		for i, position := range keep {
			kept[i] = chunks[position]
		}
		// A full store has no room to repack in, and needs the wholly dead packs deleted all the more.
		if err := part.writePack(ctx, kept); fleet.CodeOf(err) == fleet.Conflict {
			return nil
		} else if err != nil {
			return err
		}
	}
	if !s.forgetIfDead(pack, live, cutOff) {
		return nil
	}
	return s.deletePack(ctx, pack)
}

// forgetIfDead looks again, since an upload may have come to count on a chunk meanwhile. Once it reports true no read
// can reach the pack, so that none has to wait while the bus deletes it.
func (s *Store) forgetIfDead(pack string, live map[chunkID]bool, cutOff time.Time) bool {
	s.deleting.Lock()
	defer s.deleting.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	keep, _ := s.survivors(pack, live, cutOff)
	if len(keep) == 0 {
		s.forgetLocked(pack)
	}
	return len(keep) == 0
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
