package files

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type countedReads struct {
	jetstream.ObjectStore
	reads atomic.Int32
}

func (c *countedReads) GetBytes(ctx context.Context, name string, opts ...jetstream.GetObjectOpt) ([]byte, error) {
	c.reads.Add(1)
	return c.ObjectStore.GetBytes(ctx, name, opts...)
}

func TestFilesThatAreScatteredOverManyPacksReadEachOnce(t *testing.T) {
	// Together the packs are more than the cache holds.
	const packs, filesEach = 20, 10
	r := newRig(t)
	text := func(file int) []byte { return fmt.Appendf(nil, "%10d", file) }
	for pack := range packs {
		chunks := [][]byte{fmt.Appendf(make([]byte, 900<<10), "%d", pack)}
		for i := range filesEach {
			chunks = append(chunks, text(i*packs+pack))
		}
		r.Must(keyspacePart{r.store, "k"}.writePack(t.Context(), chunks))
	}
	manifest, get := content.Empty(0), &pb.BlobRequest{}
	for file := range packs * filesEach {
		hash := content.Sum(text(file))
		get.Hashes, manifest.Entries = append(get.Hashes, hash[:]), append(manifest.Entries, &pb.Entry{
			Path: text(file), Kind: pb.EntryKind_ENTRY_KIND_FILE, Size: 10, Chunks: []*pb.Chunk{{Hash: hash[:], Size: 10}},
		})
	}
	var err error
	get.Grant, _, err = r.client(fleet.Admin, "").Store(t.Context(), manifest, content.FirstOf())
	r.Must(err)

	restarted := r.open()
	counted := &countedReads{ObjectStore: restarted.objects}
	restarted.objects = counted
	req := remote.Request{BlobRequest: get, Caller: fleet.Admin, Op: remote.OpGet, Keyspace: "k"}
	body, err := restarted.perform(t.Context(), req)
	r.Must(err)
	chunks, err := remote.Unframe(body)
	r.Must(err)
	for file := range packs * filesEach {
		if string(chunks[file]) != string(text(file)) {
			t.Fatalf("file %d came as %q", file, chunks[file])
		}
	}
	if reads := counted.reads.Load(); reads > packs+1 {
		t.Errorf("%d packs and the manifest's took %d reads", packs, reads)
	}
}
