// Package files keeps shipped code and snapshots as chunks in the Object Store,
// and serves them to those the leader allows.
//
// Keyspaces share no chunk. If they did, one user could learn whether another has a file, or read it by naming its hash
// in a manifest.
package files

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/grants"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	openManifests  = 32
	requestTimeout = time.Minute
)

// Store is the holder named "store". One may run in a fleet.
type Store struct {
	js      jetstream.JetStream
	objects jetstream.ObjectStore
	log     *slog.Logger
	recent  *cache
	grants  *grants.Checker
	// manifests holds the chunks of those being read, by keyspace and id.
	// Each collection empties it, since one can be large.
	manifests *lru.Cache[[2]string, map[content.Hash]bool]

	deleting sync.RWMutex
	mu       sync.Mutex
	packs    map[string]pack
	places   map[chunkID]place
	// held is each keyspace's bytes, and maxBytes the store's cap when that was last looked up.
	held     map[string]uint64
	maxBytes atomic.Int64
	// filled is raised when a keyspace has come to be over its share.
	filled wake.Signal
}

// Open reads the index of what is stored.
func Open(ctx context.Context, js jetstream.JetStream, checker *grants.Checker, log *slog.Logger) (*Store, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	objects, err := js.ObjectStore(ctx, bus.BlobsBucket)
	if err != nil {
		return nil, err
	}
	s := &Store{
		js: js, objects: objects, log: log, grants: checker, packs: map[string]pack{}, places: map[chunkID]place{},
		held: map[string]uint64{},
	}
	s.recent = newCache()
	// It fails only for a size under one.
	s.manifests, _ = lru.New[[2]string, map[content.Hash]bool](openManifests)
	s.filled = wake.New()
	if err := s.loadIndex(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

// Run serves and collects until ctx ends.
func (s *Store) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return remote.Serve(ctx, s.js.Conn(), fleet.Store, s.handle) })
	group.Go(func() error { s.keepReporting(ctx); return nil })
	for {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-s.filled:
		case <-time.After(collectEvery):
		}
		s.manifests.Purge()
		if err := s.collect(ctx, time.Now().Add(-keepWanted)); err != nil && ctx.Err() == nil {
			s.log.Warn("cannot collect unused chunks this time", "error", err)
		}
	}
}

func (s *Store) handle(ctx context.Context, req remote.Request) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := s.perform(ctx, req)
	if bus.Transient(err) {
		return nil, fleet.Refuse(fleet.TryLater, "the store is waiting for the bus or the leader: %v", err)
	}
	return body, err
}

func (s *Store) perform(ctx context.Context, req remote.Request) ([]byte, error) {
	if err := fleet.CheckName(req.Keyspace); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "keyspace: %v", err)
	}
	grant := &pb.GrantRequest{Caller: req.Caller, Access: pb.Access_ACCESS_UPLOAD, Keyspace: req.Keyspace}
	if req.Op == remote.OpGet {
		grant.Access, grant.Manifest = pb.Access_ACCESS_FILES, req.GetGrant()
	}
	if err := s.grants.Check(ctx, grant); err != nil {
		return nil, err
	}
	part := keyspacePart{s, req.Keyspace}
	switch req.Op {
	case remote.OpGet:
		allowed, err := part.open(ctx, req.GetGrant())
		if errors.Is(err, content.ErrGone) {
			return req.Answer(ctx, content.FirstOf())
		}
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(req.GetHashes(), func(raw []byte) bool { return !allowed[content.HashOf(raw)] }) {
			return nil, fleet.Refuse(fleet.Forbidden, "%s asked for a chunk outside its grant", req.Caller)
		}
		return part.answer(ctx, req)
	case remote.OpMissing:
		reply := &pb.BlobReply{}
		if len(req.GetHashes()) == 0 {
			if err := s.lookUpCap(ctx); err != nil {
				return nil, err
			}
			reply.RoomBytes = part.room()
		}
		for i, raw := range req.GetHashes() {
			if !part.want(content.HashOf(raw)) {
				reply.Missing = append(reply.Missing, uint32(i))
			}
		}
		return bus.Encode(reply)
	case remote.OpPut:
		if len(req.Chunks) > content.MaxBatchChunks {
			return nil, fleet.Refuse(fleet.Invalid, "a put holds at most %d chunks", content.MaxBatchChunks)
		}
		release, err := part.reserve(ctx, req.Chunks)
		if err != nil {
			return nil, err
		}
		defer release()
		return nil, part.writePack(ctx, slices.DeleteFunc(req.Chunks, func(data []byte) bool {
			return data == nil || part.want(content.Sum(data))
		}))
	case remote.OpSeal:
		return nil, part.seal(ctx, req.GetGrant())
	}
	return nil, fleet.Refuse(fleet.Invalid, "the store has no operation %.20q", req.Op)
}

// answer gathers a get's chunks at once, since one by one each could cost the reading of a pack.
func (s keyspacePart) answer(ctx context.Context, req remote.Request) ([]byte, error) {
	if len(req.GetHashes()) > content.MaxBatchChunks {
		return nil, remote.ErrTooMany
	}
	var hashes []content.Hash
	for _, raw := range req.GetHashes() {
		hashes = append(hashes, content.HashOf(raw))
	}
	chunks, err := s.Get(ctx, hashes)
	if err != nil {
		return nil, err
	}
	return req.Answer(ctx, content.Reader(func(hash content.Hash) []byte { return chunks[slices.Index(hashes, hash)] }))
}

// chunksOf returns every chunk that a stored manifest needs, its own included.
func (s keyspacePart) chunksOf(ctx context.Context, id string) (map[content.Hash]bool, error) {
	manifest, own, err := content.Fetch(ctx, s, id)
	if err != nil {
		return nil, err
	}
	hashes := map[content.Hash]bool{}
	for _, chunk := range append(content.Chunks(manifest), own...) {
		hashes[content.HashOf(chunk.GetHash())] = true
	}
	return hashes, nil
}

func (s keyspacePart) open(ctx context.Context, id string) (map[content.Hash]bool, error) {
	if hashes, ok := s.manifests.Get([2]string{s.keyspace, id}); ok {
		return hashes, nil
	}
	hashes, err := s.chunksOf(ctx, id)
	if err == nil {
		s.manifests.Add([2]string{s.keyspace, id}, hashes)
	}
	return hashes, err
}

func (s keyspacePart) seal(ctx context.Context, id string) error {
	hashes, err := s.open(ctx, id)
	for hash := range hashes {
		if !s.want(hash) {
			err = content.ErrGone
		}
	}
	if errors.Is(err, content.ErrGone) {
		return fleet.Refuse(fleet.NotFound, "a file changed while it was being stored; try again")
	}
	return err
}
