//go:build linux

package supervisor

import (
	"maps"
	"os"
	"slices"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestJournalOutlivesDamageToItsEnd(t *testing.T) {
	record := func(key string, forgotten bool) *pb.Run {
		return &pb.Run{Format: recordFormat, Launch: &pb.Launch{Key: key}, Forgotten: forgotten}
	}
	for name, tail := range map[string][]byte{"none": nil, "zeros": make([]byte, 100), "half a record": {40, 8, 1}} {
		dir := t.TempDir()
		reopen := func(want ...string) (*journal, bool) {
			j, records, damaged, err := openJournal(dir)
			if got := slices.Sorted(maps.Keys(records)); err != nil || !slices.Equal(got, want) {
				t.Fatalf("%s: it holds %v, not %v (%v)", name, got, want, err)
			}
			return j, damaged
		}
		must := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		j, _ := reopen()
		must(j.rewrite([]*pb.Run{record("a", false), record("b", false)}))
		must(j.add(record("a", true)))
		data, err := os.ReadFile(j.path)
		must(err)
		must(os.WriteFile(j.path, append(data, tail...), 0o600))
		j, damaged := reopen("b")
		must(j.add(record("c", false)))
		if _, still := reopen("b", "c"); damaged != (tail != nil) || still {
			t.Errorf("%s: damaged is %v, and then %v", name, damaged, still)
		}
	}
}
