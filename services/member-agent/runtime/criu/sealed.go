//go:build linux

package criu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// In the store a dump is a directory of two files. One is its manifest, sealed. The other is its distinct chunks, in
// the manifest's order, each encrypted under its own hash: so a chunk that has not changed is not stored again, and the
// sealed hashes vouch for all the rest.
const sealedManifest, sealedChunks = "manifest.sealed", "chunks.sealed"

// Seal returns what to store for a dump, and the reader of its chunks.
func Seal(
	ctx context.Context, key seal.Key, plain *pb.Manifest, read content.Reader,
) (*pb.Manifest, content.Reader, error) {
	listing, err := seal.To(key.Public(), plain)
	if err != nil {
		return nil, nil, err
	}
	head, body := sealedFile(sealedManifest), sealedFile(sealedChunks)
	pieces, plainHashes := map[content.Hash][]byte{}, map[content.Hash]content.Hash{}
	for piece := range slices.Chunk(listing, content.MaxChunk) {
		pieces[appendChunk(head, piece)] = piece
	}
	for _, chunk := range content.Chunks(plain) {
		hash := content.HashOf(chunk.GetHash())
		data := read(hash)
		if data == nil {
			return nil, nil, errors.New("its dump changed while it was being encrypted")
		}
		if plainHashes[appendChunk(body, key.Crypt(hash[:], data))] = hash; ctx.Err() != nil {
			return nil, nil, ctx.Err()
		}
	}
	stored := content.Empty(0)
	stored.Entries = append(stored.Entries, body, head)
	return stored, func(hash content.Hash) []byte {
		if plainHash, ok := plainHashes[hash]; ok {
			return key.Crypt(plainHash[:], read(plainHash))
		}
		return pieces[hash]
	}, nil
}

func sealedFile(name string) *pb.Entry {
	return &pb.Entry{Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_FILE, Mode: 0o600}
}

func appendChunk(file *pb.Entry, data []byte) content.Hash {
	hash := content.Sum(data)
	file.Chunks = append(file.Chunks, &pb.Chunk{Hash: hash[:], Size: uint32(len(data)), Offset: file.GetSize()})
	file.Size += int64(len(data))
	return hash
}

// IsSealed is false for a dump that was stored in format 1.
func IsSealed(stored *pb.Manifest) bool {
	entries := stored.GetEntries()
	return len(entries) == 3 && string(entries[1].GetPath()) == sealedChunks &&
		string(entries[2].GetPath()) == sealedManifest
}

// Unseal is the reverse of Seal. As from any source, the chunks are to be checked against their hashes.
func Unseal(
	ctx context.Context, key seal.Key, stored *pb.Manifest, store content.Source,
) (*pb.Manifest, content.Source, error) {
	body, head := stored.GetEntries()[1], stored.GetEntries()[2]
	if head.GetSize() > maxParsed {
		return nil, nil, errors.New("its dump lists too much")
	}
	var listing []byte
	for _, batch := range content.Batches(head.GetChunks()) {
		pieces, err := content.GetVerified(ctx, store, batch)
		if err != nil {
			return nil, nil, err
		}
		if slices.ContainsFunc(pieces, func(piece []byte) bool { return piece == nil }) {
			return nil, nil, content.ErrGone
		}
		listing = append(listing, slices.Concat(pieces...)...)
	}
	plain := &pb.Manifest{}
	err := key.Open(listing, plain)
	if err == nil {
		err = content.Check(plain)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("its dump cannot be opened: %w", err)
	}
	chunks, source := content.Chunks(plain), opener{key, store, map[content.Hash]content.Hash{}}
	if len(chunks) != len(body.GetChunks()) {
		return nil, nil, errors.New("its dump is damaged: it has other chunks than it lists")
	}
	for i, chunk := range chunks {
		source.storedAs[content.HashOf(chunk.GetHash())] = content.HashOf(body.GetChunks()[i].GetHash())
	}
	return plain, source, nil
}

// opener supplies a dump's chunks from a store that has them encrypted.
type opener struct {
	key      seal.Key
	store    content.Source
	storedAs map[content.Hash]content.Hash
}

func (o opener) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	stored := make([]content.Hash, len(hashes))
	for i, hash := range hashes {
		stored[i] = o.storedAs[hash]
	}
	pieces, err := o.store.Get(ctx, stored)
	for i := range min(len(pieces), len(hashes)) {
		pieces[i] = o.key.Crypt(hashes[i][:], pieces[i])
	}
	return pieces, err
}
