package files

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
)

// A pack is one object holding one batch of chunks. Every object costs two synced writes,
// so an object for each chunk would take minutes over a directory of small files.
// Its body is the chunks as frames, and its metadata lists their hashes in the same order.
const (
	formatKey   = "format"
	packFormat  = "1"
	hashesKey   = "hashes"
	keyspaceKey = "keyspace"
	// A pack goes as one message, and so takes one synced write.
	packMessageBytes = 1000 << 10

	objectsStream, objectsPrefix = "OBJ_" + bus.BlobsBucket, "$O." + bus.BlobsBucket
)

// keyspacePart is one keyspace's part of the store, and a content.Source.
type keyspacePart struct {
	*Store
	keyspace string
}

type chunkID struct {
	keyspace string
	hash     content.Hash
}

type pack struct {
	keyspace string
	hashes   []content.Hash
	bytes    uint64
}

// place is where a chunk is kept.
type place struct {
	pack     string
	position int
	// wantedAt is when an upload last counted on it.
	wantedAt time.Time
}

func (s *Store) loadIndex(ctx context.Context) error {
	packs, err := s.objects.List(ctx)
	if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
		return err
	}
	for _, pack := range packs {
		raw, err := base64.StdEncoding.DecodeString(pack.Metadata[hashesKey])
		if err != nil || pack.Metadata[formatKey] != packFormat {
			s.log.Warn("leaving alone an object that is not a pack of this release", "object", pack.Name)
			continue
		}
		var hashes []content.Hash
		for hash := range slices.Chunk(raw, len(content.Hash{})) {
			hashes = append(hashes, content.HashOf(hash))
		}
		keyspacePart{s, pack.Metadata[keyspaceKey]}.index(pack.Name, hashes, pack.Size)
	}
	return nil
}

func (s keyspacePart) index(name string, hashes []content.Hash, bytes uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.packs[name] = pack{s.keyspace, hashes, bytes}
	s.held[s.keyspace] += bytes
	for i, hash := range hashes {
		s.places[chunkID{s.keyspace, hash}] = place{name, i, time.Now()}
	}
}

// want reports whether a chunk is stored, and if so keeps it from the next collections.
func (s keyspacePart) want(hash content.Hash) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	id := chunkID{s.keyspace, hash}
	at, ok := s.places[id]
	if ok {
		at.wantedAt = time.Now()
		s.places[id] = at
	}
	return ok
}

func (s keyspacePart) writePack(ctx context.Context, chunks [][]byte) error {
	if len(chunks) == 0 {
		return nil
	}
	var body, raw []byte
	hashes := make([]content.Hash, len(chunks))
	for i, data := range chunks {
		hashes[i] = content.Sum(data)
		body, raw = remote.AppendFrame(body, data), append(raw, hashes[i][:]...)
	}
	name := rand.Text()
	_, err := s.objects.Put(ctx, jetstream.ObjectMeta{
		Name: name, Metadata: map[string]string{
			formatKey: packFormat, keyspaceKey: s.keyspace, hashesKey: base64.StdEncoding.EncodeToString(raw),
		},
		Opts: &jetstream.ObjectMetaOptions{ChunkSize: packMessageBytes},
	}, bytes.NewReader(body))
	if _, refused := errors.AsType[*jetstream.APIError](err); refused {
		return fleet.Refuse(fleet.Conflict,
			"the store refused it (%v); if it is full, delete programs or raise the cap of stream OBJ_blobs", err)
	}
	if err == nil {
		// It is about to be read: by the seal, and by whoever runs it.
		s.recent.Add(name, chunks)
		s.index(name, hashes, uint64(len(body)))
	}
	return err
}

var errPackLost = errors.New("the pack is damaged or gone")

// readPack forgets a pack that is lost, which lets the next upload mend it.
func (s *Store) readPack(ctx context.Context, name string) ([][]byte, error) {
	if chunks, ok := s.recent.Get(name); ok {
		return chunks, nil
	}
	body, err := s.objects.GetBytes(ctx, name)
	if errors.Is(err, jetstream.ErrObjectNotFound) && !s.surelyGone(ctx, name) {
		return nil, fleet.Refuse(fleet.TryLater, "a server of the bus is behind, and has yet to get some stored files")
	}
	if errors.Is(err, jetstream.ErrObjectNotFound) || errors.Is(err, jetstream.ErrDigestMismatch) {
		s.log.Error("a pack is damaged or gone", "pack", name, "error", err)
		s.forget(name)
		return nil, errPackLost
	}
	if err != nil {
		return nil, fmt.Errorf("pack %s: %w", name, err)
	}
	chunks, err := remote.Unframe(body)
	if err == nil {
		s.recent.Add(name, chunks)
	}
	return chunks, err
}

// surelyGone asks the stream's leader, since a pack that is taken for gone is forgotten,
// and what it belonged to is collected.
func (s *Store) surelyGone(ctx context.Context, pack string) bool {
	sequence, _, err := bus.Last(ctx, s.js.Conn(), objectsStream, metaSubject(pack))
	return err == nil && sequence == 0
}

func metaSubject(pack string) string {
	return objectsPrefix + ".M." + base64.URLEncoding.EncodeToString([]byte(pack))
}

// Get returns nil for each chunk that the keyspace lacks. It reads each pack once, however the chunks are scattered.
func (s keyspacePart) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	// A collection must not delete a pack between the look-up and the read.
	s.deleting.RLock()
	defer s.deleting.RUnlock()
	// wanted has, for each pack, the position of each chunk in it by the chunk's index in hashes.
	wanted := map[string]map[int]int{}
	s.mu.Lock()
	for i, hash := range hashes {
		if at, ok := s.places[chunkID{s.keyspace, hash}]; ok {
			if wanted[at.pack] == nil {
				wanted[at.pack] = map[int]int{}
			}
			wanted[at.pack][i] = at.position
		}
	}
	s.mu.Unlock()
	data, total := make([][]byte, len(hashes)), 0
	for pack, positions := range wanted {
		chunks, err := s.readPack(ctx, pack)
		if err != nil && !errors.Is(err, errPackLost) {
			return nil, err
		}
		for i, position := range positions {
			if position >= len(chunks) {
				continue
			}
			if total += len(chunks[position]); total > tunnel.MaxMessage {
				return nil, remote.ErrTooMany
			}
			// Without a copy, each chunk would keep its whole pack in memory.
			data[i] = bytes.Clone(chunks[position])
		}
	}
	return data, nil
}

func (s *Store) forget(pack string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetLocked(pack)
}

func (s *Store) forgetLocked(pack string) {
	for _, hash := range s.packs[pack].hashes {
		if id := (chunkID{s.packs[pack].keyspace, hash}); s.places[id].pack == pack {
			delete(s.places, id)
		}
	}
	keyspace := s.packs[pack].keyspace
	if s.held[keyspace] -= s.packs[pack].bytes; s.held[keyspace] == 0 {
		delete(s.held, keyspace)
	}
	delete(s.packs, pack)
}
