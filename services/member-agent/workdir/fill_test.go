//go:build linux

package workdir

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
)

func TestLogsAreCutOnlyForTheAttemptThatGivesUpItsDump(t *testing.T) {
	for attempt, want := range map[uint32]string{2: "1\n", 3: "1\n2\nlater\n"} {
		d := &Dir{Work: t.TempDir(), Dump: criu.At(t.TempDir())}
		rows, later := filepath.Join(d.Work, "rows"), filepath.Join(d.Work, "later")
		err := errors.Join(os.WriteFile(rows, []byte("1\n2\n"), 0o600), os.WriteFile(later, []byte("later\n"), 0o600))
		d.Tree = content.NewTree(d.Work)
		scanned, errScan := d.Tree.Scan(t.Context(), content.ScanOptions{})
		if err = errors.Join(err, errScan); err != nil {
			t.Fatal(err)
		}
		files := content.Files(scanned.Manifest)
		files["rows"].ResumeSize, files["later"].ResumeSize = new(int64(2)), new(int64(-1))
		d.uncut = uncutLogs{2, resumeSizes(scanned.Manifest)}

		var j Job
		j.Order, j.Spec = &pb.Order{Attempt: attempt}, &pb.Spec{Migrate: pb.Migrate_MIGRATE_STATE, Batch: &pb.Batch{}}
		err = d.CutLogsWithoutDump(j)
		first, _ := os.ReadFile(rows)
		second, _ := os.ReadFile(later)
		if got := string(first) + string(second); err != nil || got != want {
			t.Errorf("attempt %d finds %q: %v", attempt, got, err)
		}
	}
}
