package content

import (
	"path/filepath"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func FuzzManifest(f *testing.F) {
	seed := Empty(0)
	seed.Entries = append(seed.Entries, directory("a", 0), &pb.Entry{
		Path: []byte("a/b"), Kind: pb.EntryKind_ENTRY_KIND_FILE, Size: 3,
		Chunks: []*pb.Chunk{{Hash: make([]byte, len(Hash{})), Size: 3}},
	})
	raw, _ := proto.Marshal(seed)
	f.Add(raw)
	f.Fuzz(func(t *testing.T, raw []byte) {
		m := &pb.Manifest{}
		if proto.Unmarshal(raw, m) != nil || Check(m) != nil {
			return
		}
		for _, e := range m.GetEntries() {
			if !filepath.IsLocal(pathOf(e)) {
				t.Errorf("%q leads outside", pathOf(e))
			}
			for _, chunk := range e.GetChunks() {
				if chunk.GetOffset() < 0 || end(chunk) < 0 || end(chunk) > e.GetSize() || chunk.GetSize() > MaxChunk {
					t.Errorf("%q of %d bytes has the chunk %v", pathOf(e), e.GetSize(), chunk)
				}
			}
		}
	})
}
