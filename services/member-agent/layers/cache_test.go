//go:build linux

package layers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

func TestALayerIsFetchedOnceAndOutlastsTheAgent(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	o.matches(m.fetch(o))
	sent := o.sent.Load()
	m.restart()
	if held := m.Held(); len(held) != 1 || held[0].GetManifest() != o.id || !held[0].GetWhole() {
		t.Errorf("it reports %v", held)
	}
	if o.matches(m.fetch(o)); o.sent.Load() != sent {
		t.Errorf("%d bytes were fetched again", o.sent.Load()-sent)
	}
	// Another member can have it from this one.
	m.restart()
	o.read = m.Serve(t.Context(), "lab", o.id)
	o.matches(newMember(t).fetch(o))
}

// rot changes a byte, and leaves the file's size and time as they were.
func rot(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(path)
	data[len(data)/2]++
	return errors.Join(err, os.WriteFile(path, data, 0), os.Chtimes(path, time.Time{}, info.ModTime()))
}

func TestDamageIsMendedBeforeALayerIsUsedAgain(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	files := m.fetch(o)
	at := func(name string) string { return filepath.Join(files, name) }
	for name, damage := range map[string]func() error{
		"a byte":         func() error { return rot(at("a/large")) },
		"a short file":   func() error { return os.Truncate(at("a/large"), largeBytes-1) },
		"a lost file":    func() error { return os.Remove(at("b/deep/small")) },
		"a lost branch":  func() error { return os.RemoveAll(at("b")) },
		"a link":         func() error { return errors.Join(os.Remove(at("link")), os.Symlink("b/deep/wrong", at("link"))) },
		"a file as link": func() error { return errors.Join(os.Remove(at("bin/tool")), os.Symlink(o.dir, at("bin/tool"))) },
		"the manifest":   func() error { m.restart(); return rot(at("../manifest")) },
		"the index":      func() error { m.restart(); return os.WriteFile(at("../nodes"), random(3, 4800), 0) },
	} {
		// Files are stamped in ticks, and the clock must be past the one in which the layer became whole.
		await(t, "a tick", func() bool {
			return time.Since(time.Unix(0, m.layers[o.key()].wholeSince())) > 20*time.Millisecond
		})
		before := o.sent.Load()
		must(t, damage())
		if o.matches(m.fetch(o)); o.sent.Load()-before > content.MaxChunk {
			t.Errorf("after %s, %d bytes were fetched", name, o.sent.Load()-before)
		}
	}
}

func TestADamagedChunkIsNeverServed(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	must(t, rot(filepath.Join(m.fetch(o), "a/large")))
	withheld := 0
	for _, chunk := range content.Chunks(o.manifest) {
		hash := content.HashOf(chunk.GetHash())
		if data := m.Serve(t.Context(), "lab", o.id)(hash); data == nil {
			withheld++
		} else if content.Sum(data) != hash {
			t.Error("a wrong chunk was served")
		}
	}
	if withheld != 1 || len(m.Held()) != 0 {
		t.Errorf("%d chunks were withheld, and it reports %v", withheld, m.Held())
	}
	o.matches(m.fetch(o))
}

func TestVersionsShareTheirFiles(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	first, old := m.fetch(o), o.key()
	o.write("new", []byte("new"))
	o.scan()
	m.restart()
	before := o.sent.Load()
	second := m.fetch(o)
	was, errWas := os.Stat(first + "/a/large")
	is, errIs := os.Stat(second + "/a/large")
	must(t, errors.Join(errWas, errIs))
	if taken, _ := m.Bytes(); !os.SameFile(was, is) || o.sent.Load()-before > 4096 || taken > largeBytes*3/2 {
		t.Errorf("%d bytes were fetched, and the two take %d", o.sent.Load()-before, taken)
	}
	if entries := m.Entries(); len(entries) != 2 || entries[0].Key != old || !m.Remove(old) {
		t.Fatalf("the older is not the first to go: %v", entries)
	}
	if taken, _ := m.Bytes(); taken < largeBytes {
		t.Errorf("what is left counts as %d bytes", taken)
	}
	o.matches(m.fetch(o))
}

func TestAnotherKeyspaceLearnsNothing(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	m.fetch(o)
	// Bob knows the manifest, but nobody would give him its files.
	encoded, err := content.Encode(o.manifest)
	must(t, err)
	h := m.hold(Key{"bob", "bob", o.id}, content.Reader(encoded.Read))
	await(t, "a failure", func() bool { return h.Status().Trouble != nil })
	if s := h.Status(); !errors.Is(s.Trouble, content.ErrGone) || s.Whole || s.Missing != content.Bytes(o.manifest) {
		t.Errorf("his layer is %+v", s)
	}
	if m.Serve(t.Context(), "bob", o.id)(content.HashOf(content.Chunks(o.manifest)[0].GetHash())) != nil {
		t.Error("a chunk was served to him")
	}
}

func TestALayerWaitsForRoomAndIsKeptWhileHeld(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	var room atomic.Uint64
	errFull := errors.New("full")
	m.Room = func(bytes uint64) error {
		if bytes > room.Load() {
			return errFull
		}
		return nil
	}
	room.Store(largeBytes)
	h := m.hold(o.key(), o)
	await(t, "a refusal", func() bool { return errors.Is(h.Status().Trouble, errFull) })
	if taken, _ := m.Bytes(); h.Status().Readable || taken > largeBytes/10 {
		t.Errorf("it has taken %d bytes, and is %+v", taken, h.Status())
	}
	room.Store(2 * largeBytes)
	await(t, "the layer", func() bool { return h.Status().Whole })
	if m.Remove(o.key()) {
		t.Error("it was removed while held")
	}
	h.Release()
	await(t, "its removal", func() bool { return m.Remove(o.key()) })
	if left, _ := os.ReadDir(m.Dir); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestAManifestWaitsForRoomToo(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	errFull := errors.New("full")
	m.Room = func(uint64) error { return errFull }
	h := m.hold(o.key(), o)
	await(t, "a refusal", func() bool { return errors.Is(h.Status().Trouble, errFull) })
	entries, err := os.ReadDir(m.DirOf(o.key()))
	must(t, err)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && !info.IsDir() && info.Size() > 0 {
			t.Errorf("it has written %d bytes of %s", info.Size(), entry.Name())
		}
	}
}

func TestAnArrivalCarriesOnWhereItsHolderDied(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	errDead := errors.New("dead")
	o.setGate(func(_ context.Context, hash content.Hash) error {
		if o.inFile("c/sparse", hash) {
			return errDead
		}
		return nil
	})
	h := m.hold(o.key(), o)
	await(t, "half of it", func() bool {
		return errors.Is(h.Status().Trouble, errDead) && h.Status().Missing < largeBytes/2
	})
	// A power cut may keep a chunk's mark and lose the chunk.
	m.Close()
	must(t, os.Truncate(filepath.Join(index.Files(m.DirOf(o.key())), "a/large"), largeBytes/2))
	m.open(m.Config)
	o.setGate(nil)
	before := o.sent.Load()
	if o.matches(m.fetch(o)); o.sent.Load()-before >= largeBytes {
		t.Error("it began again")
	}
}

func TestAMalformedManifestIsRefused(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	sound := o.manifest
	const file, hard = pb.EntryKind_ENTRY_KIND_FILE, pb.EntryKind_ENTRY_KIND_HARD_LINK
	for _, e := range []*pb.Entry{
		{Path: []byte("../out"), Kind: file},
		{Path: []byte(".."), Kind: pb.EntryKind_ENTRY_KIND_DIRECTORY},
		{Path: []byte("/out"), Kind: file},
		{Path: []byte("/"), Kind: file},
		{Path: []byte("."), Kind: file},
		{Path: []byte("link/out"), Kind: file},
		{Path: []byte("link"), Kind: pb.EntryKind_ENTRY_KIND_DIRECTORY},
		{Path: []byte("a\x00b"), Kind: file},
		{Path: []byte(strings.Repeat("n", 256)), Kind: file},
		{Path: []byte("x"), Kind: hard, Target: []byte("../../whole")},
		{Path: []byte("x"), Kind: hard, Target: []byte("link")},
		{Path: []byte("x"), Kind: file, Size: 1, Chunks: []*pb.Chunk{{Hash: make([]byte, 32), Size: 2}}},
		{Path: []byte("x"), Kind: file, Size: -1},
	} {
		manifest := proto.CloneOf(sound)
		manifest.Entries = append(manifest.Entries, e)
		o.publish(manifest)
		h := m.hold(o.key(), o.read)
		await(t, "a verdict", func() bool { return h.Status().Trouble != nil || h.Status().Readable })
		if !errors.Is(h.Status().Trouble, index.ErrMalformed) {
			t.Errorf("%v: %+v", e, h.Status())
		}
		h.Release()
	}
}

func TestNoFileOfALayerIsSetuid(t *testing.T) {
	t.Parallel()
	o := newOrigin(t)
	content.Files(o.manifest)["bin/tool"].Mode = 0o6111
	o.publish(o.manifest)
	info, err := os.Stat(filepath.Join(newMember(t).fetch(o), "bin/tool"))
	if must(t, err); info.Mode() != 0o711 {
		t.Errorf("its mode is %v", info.Mode())
	}
}
