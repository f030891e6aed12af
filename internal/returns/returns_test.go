package returns

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAFileThatItsUserHasAddedToIsNoLongerAJobs(t *testing.T) {
	s, dir := Spool{dir: t.TempDir()}, t.TempDir()
	for _, name := range []string{".env", "a result"} {
		if err := cmp.Or(write(filepath.Join(dir, name), 0, []byte("x")), s.noteMade(dir, []string{name})); err != nil {
			t.Fatal(err)
		}
	}
	err := write(filepath.Join(dir, ".env"), os.O_APPEND, []byte("TOKEN=1"))
	if made := s.Made(dir); err != nil || !slices.Equal(made, []string{"a result"}) {
		t.Errorf("got %q and %v", made, err)
	}
}

func TestOutputThatIsReadAgainIsWrittenOnce(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	f := &follower{Order: &Order{Logs: Logs{Stdout: log, Stderr: log}, Written: map[uint32]map[string]uint64{}}}
	err := write(log, 0, []byte("an earlier job's"))
	for _, p := range []*pb.LogPiece{
		{Run: "a", Data: []byte("one ")},
		{Run: "a", Offset: 4, Data: []byte("[dropped] "), Stream: pb.LogStream_LOG_STREAM_NOTICE},
		{Run: "a", Offset: 6, Data: []byte("tw")},
		{Run: "a", Data: []byte("one ")},
		{Run: "a", Offset: 4, Data: []byte("[dropped] "), Stream: pb.LogStream_LOG_STREAM_NOTICE},
		{Run: "a", Offset: 6, Data: []byte("two ")},
		{Run: "b", Data: []byte("three")},
	} {
		err = cmp.Or(err, f.take(p))
	}
	if got, _ := os.ReadFile(log); err != nil || string(got) != "one [dropped] two three" {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestALogIsNotWrittenThroughALinkThatCameBack(t *testing.T) {
	dir := t.TempDir()
	own := filepath.Join(dir, "profile")
	if err := cmp.Or(write(own, 0, []byte("mine")), os.Symlink(own, filepath.Join(dir, "slurm-13.out"))); err != nil {
		t.Fatal(err)
	}
	err := Logs{Job: 13}.write(filepath.Join(dir, "slurm-%j.out"), 0, "m", os.O_TRUNC, []byte("theirs"))
	if text, _ := os.ReadFile(own); err == nil || string(text) != "mine" {
		t.Errorf("the link's file holds %q, after the error %v", text, err)
	}
}
