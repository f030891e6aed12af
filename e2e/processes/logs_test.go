//go:build linux

package processes

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestLogsAreCutToACheckpointFromBeforeALiveMove(t *testing.T) {
	l, _ := newLab(t, 2)
	member := l.alice.start("loop", "--", "sh", "-c", `echo started $(cat model rows.csv 2>/dev/null)
		test -e model || { echo saved >model; exec 3>>rows.csv; echo unsaved >&3; }; `+stepper)
	l.alice.Await("its agent to have marked the log", func() bool {
		files, _ := filepath.Glob(filepath.Join(l.admin.Home, "members", member, "directories", "*.loop.*", "marks"))
		marks, _ := os.ReadFile(strings.Join(files, ""))
		return strings.Contains(string(marks), `"cut":-1`)
	})
	l.alice.move("loop", other(member), pb.How_HOW_PROCESS)
	l.admin.WithoutCRIU()
	l.admin.Agent("m3")
	l.alice.move("loop", "m3", pb.How_HOW_STATE)
	l.alice.wantStarts("loop", "started", "started saved")
}
