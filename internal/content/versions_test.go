package content

import (
	"maps"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// sized makes a manifest whose files differ by their sizes alone.
func sized(sizes map[string]int64) *pb.Manifest {
	files := listing{rootPath: directory(rootPath, 0)}
	for name, size := range sizes {
		files[name] = &pb.Entry{Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_FILE, Size: size}
	}
	return files.manifest()
}

func TestMirrorLeavesOnlyWhatWasWrittenHere(t *testing.T) {
	base := sized(map[string]int64{"code": 1, "config": 1})
	laid := sized(map[string]int64{"model": 2, "old": 2, "taken": 2})
	laid.Entries = append(laid.Entries, &pb.Entry{Path: []byte("half")})
	working := sized(map[string]int64{"code": 1, "config": 1, "model": 2, "old": 2, "taken": 9, "own": 9, "half": 7})
	want, nowLaid := Mirror(working, base, laid,
		sized(map[string]int64{"config": 3, "model": 3, "taken": 3, "own": 3, "half": 3, "new": 3}))
	got := map[string]int64{}
	for name, e := range Files(want) {
		got[name] = e.GetSize()
	}
	if !maps.Equal(got, map[string]int64{"code": 1, "config": 3, "model": 3, "taken": 9, "own": 9, "half": 3, "new": 3}) ||
		len(Files(nowLaid)) != 4 {
		t.Errorf("it holds %v, of which %v follow", got, Names(nowLaid))
	}
}
