//go:build linux

package rewind

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

// closesAll is a guest that keeps no file open.
type closesAll struct{ workdir.Guest }

func (closesAll) Writing() (content.Writers, bool) { return nil, true }

func newDir(t *testing.T) *workdir.Dir {
	path := t.TempDir()
	d := &workdir.Dir{Guest: closesAll{}, Path: path, Work: filepath.Join(path, "work")}
	d.Dump = criu.At(filepath.Join(path, "process"))
	if err := os.Mkdir(d.Work, 0o755); err != nil {
		t.Fatal(err)
	}
	return d
}

func shell(t *testing.T, d *workdir.Dir, script string) {
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = d.Work
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func TestMarksOutlastTheirHistoryWhileNoFileIsFinished(t *testing.T) {
	const row, save = "echo row >>rows.csv", "echo saved >model"
	for name, c := range map[string]struct {
		// A minute passes before each step. The marks are made after the last, and then comes what nobody watches.
		steps           []string
		unwatched, want string
	}{
		"rows follow":            {[]string{row, row, save, row}, row, "[] map[rows.csv:8] true"},
		"a log comes later":      {[]string{row, row, save, row}, "echo row >>open", "[open] map[rows.csv:8] true"},
		"its row may yet come":   {[]string{row, row, save}, row, "[] map[] true"},
		"it saves again":         {[]string{row, row, save, row}, "echo saved again >model", "[] map[] false"},
		"it finishes another":    {[]string{row, row, save, row}, "echo done >result", "[] map[] false"},
		"it begins its log anew": {[]string{row, row, save, row}, "seq 100 >rows.csv", "[] map[] false"},
		"it renames its log":     {[]string{row, row, save, row}, "mv rows.csv open", "[] map[] false"},
	} {
		d := newDir(t)
		var now atomic.Int64
		first := New(d)
		first.history.Store(writes.Watch(d.Work, func() time.Duration { return time.Duration(now.Load()) }))
		for _, step := range c.steps {
			now.Add(int64(time.Minute))
			shell(t, d, step)
			first.history.Load().CatchUp()
		}
		first.KeepMarks(t.Context())
		first.Close()
		shell(t, d, c.unwatched)

		second := New(d)
		open := map[string]pb.WriteMode{"open": pb.WriteMode_WRITE_MODE_APPEND}
		if got := fmt.Sprint(second.inheritedCuts(t.Context(), second.inheritedMarks(), open)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
