//go:build linux

package layers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == lazyfs.Argument {
		if err := lazyfs.Main(os.Args[2:]); err != nil {
			fmt.Println(err)
		}
		return
	}
	m.Run()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for", what)
		}
	}
}

// origin is a submitter's directory, and a holder of it that can be made to misbehave.
type origin struct {
	t        testing.TB
	dir, id  string
	manifest *pb.Manifest
	read     content.Reader
	sent     atomic.Int64

	mu sync.Mutex
	// gate fails a request for a chunk, or holds it up.
	gate func(context.Context, content.Hash) error
}

func random(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

const largeBytes = 3 << 20

// newOrigin has a name of each kind.
func newOrigin(t testing.TB) *origin {
	o := &origin{t: t, dir: t.TempDir()}
	o.write("a/large", random(1, largeBytes))
	o.write("b/deep/small", []byte("small\n"))
	o.write("b/empty", nil)
	o.write("bin/tool", []byte("#!/bin/sh\necho tool\n"))
	o.write("c/sparse", random(2, 8192))
	at := func(name string) string { return filepath.Join(o.dir, name) }
	must(t, errors.Join(os.Chmod(at("bin/tool"), 0o755), os.Truncate(at("c/sparse"), 1<<20), os.Mkdir(at("none"), 0o750),
		os.Symlink("b/deep/small", at("link")), os.Link(at("b/deep/small"), at("twin")),
		os.Chtimes(at("b/deep/small"), time.Time{}, time.Unix(1e9, 5))))
	o.scan()
	return o
}

func (o *origin) write(name string, data []byte) {
	path := filepath.Join(o.dir, name)
	must(o.t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)))
}

func (o *origin) scan() {
	scanned, err := content.NewTree(o.dir).Scan(o.t.Context(), content.ScanOptions{})
	must(o.t, err)
	o.publish(scanned.Manifest)
}

func (o *origin) publish(manifest *pb.Manifest) {
	encoded, err := content.Encode(manifest)
	must(o.t, err)
	o.manifest, o.id, o.read = manifest, encoded.ID, content.FirstOf(encoded.Read, content.ReaderOf(o.dir, manifest))
}

func (o *origin) setGate(gate func(context.Context, content.Hash) error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.gate = gate
}

// inFile reports whether a chunk is one of a file's.
func (o *origin) inFile(name string, hash content.Hash) bool {
	for _, chunk := range content.Files(o.manifest)[name].GetChunks() {
		if content.HashOf(chunk.GetHash()) == hash {
			return true
		}
	}
	return false
}

func (o *origin) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	o.mu.Lock()
	gate := o.gate
	o.mu.Unlock()
	for _, hash := range hashes {
		if gate != nil {
			if err := gate(ctx, hash); err != nil {
				return nil, err
			}
		}
	}
	data, err := o.read.Get(ctx, hashes)
	for _, piece := range data {
		o.sent.Add(int64(len(piece)))
	}
	return data, err
}

type member struct {
	*Cache
	t testing.TB
}

func newMember(t testing.TB) *member {
	m := &member{t: t}
	m.open(Config{
		Dir: t.TempDir(), Room: func(uint64) error { return nil }, Changed: func() {}, Log: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(func() { m.Close() })
	return m
}

func (m *member) open(cfg Config) {
	var err error
	cfg.Chunks = &content.Cache{}
	m.Cache, err = Open(cfg)
	must(m.t, err)
}

func (m *member) restart() {
	m.Close()
	m.open(m.Config)
}

func (o *origin) key() Key { return Key{"ann", "lab", o.id} }

func (m *member) hold(key Key, source content.Source) *Hold {
	h, err := m.Hold(Want{Key: key, Source: func(context.Context) content.Source { return source }})
	must(m.t, err)
	return h
}

// fetch returns once the layer is whole and on the disk for good, and nothing holds it.
func (m *member) fetch(o *origin) (files string) {
	m.t.Helper()
	await(m.t, "a check to be due", func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.layers[o.key()] == nil || m.layers[o.key()].checkDue()
	})
	h := m.hold(o.key(), o)
	defer h.Release()
	await(m.t, "the layer", func() (over bool) {
		must(m.t, h.Status().Trouble)
		h.layer.change(func() { over = !h.layer.round.going() })
		return over && h.Status().Whole
	})
	return index.Files(m.DirOf(o.key()))
}

// matches compares names, kinds, modes, times and contents.
func (o *origin) matches(dir string) {
	o.t.Helper()
	scanned, err := content.NewTree(dir).Scan(o.t.Context(), content.ScanOptions{})
	must(o.t, err)
	if encoded, _ := content.Encode(scanned.Manifest); encoded.ID != o.id {
		o.t.Errorf("the layer has\n%v\nand its origin\n%v", scanned.Manifest, o.manifest)
	}
}
