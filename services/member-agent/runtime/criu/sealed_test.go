//go:build linux

package criu

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAStoredImageShowsNothingAndSharesWhatIsUnchanged(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	key, dir, store, memory := seal.NewKey(), t.TempDir(), map[content.Hash][]byte{}, make([]byte, 8<<20)
	_, _ = rand.Read(memory)
	const secret = "a secret of the guest's"
	snapshot := func(at int) (stored *pb.Manifest, added int) {
		copy(memory[at:], secret)
		must(os.WriteFile(filepath.Join(dir, "pages-1.img"), memory, 0o644))
		tree := content.NewTree(dir)
		scanned, err := tree.Scan(t.Context(), content.ScanOptions{})
		must(err)
		stored, read, err := Seal(t.Context(), key, scanned.Manifest, tree.Read)
		must(err)
		if must(content.Check(stored)); IsSealed(scanned.Manifest) || !IsSealed(stored) {
			t.Fatal("a plain dump is not told from a sealed one")
		}
		for _, chunk := range content.Chunks(stored) {
			hash := content.HashOf(chunk.GetHash())
			data := read(hash)
			if content.Sum(data) != hash || bytes.Contains(data, []byte(secret)) || bytes.Contains(data, []byte("pages-1")) {
				t.Fatalf("chunk %s is damaged or in the clear", hash)
			}
			if store[hash] == nil {
				store[hash], added = data, added+len(data)
			}
		}
		return stored, added
	}
	restore := func(key seal.Key, stored *pb.Manifest) ([]byte, error) {
		plain, source, err := Unseal(t.Context(), key, stored,
			content.Reader(func(hash content.Hash) []byte { return store[hash] }))
		to := t.TempDir()
		if err == nil {
			_, err = content.NewTree(to).Materialize(t.Context(), plain, source, content.Options{})
		}
		restored, _ := os.ReadFile(filepath.Join(to, "pages-1.img"))
		return restored, err
	}
	snapshot(0)
	stored, added := snapshot(4 << 20)
	if added > len(memory)/4 {
		t.Errorf("a small change added %d bytes", added)
	}
	if restored, err := restore(key, stored); err != nil || !bytes.Equal(restored, memory) {
		t.Errorf("it is restored as %d other bytes: %v", len(restored), err)
	}
	if _, err := restore(key.Derive("other work"), stored); err == nil {
		t.Error("another key opens it")
	}
	store[content.HashOf(content.Chunks(stored)[0].GetHash())][0]++
	if _, err := restore(key, stored); err == nil {
		t.Error("a damaged chunk is taken")
	}
}
