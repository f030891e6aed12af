//go:build linux

package runtime

import (
	"os/exec"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestWhatAGuestHasChangedInALayerIsFound(t *testing.T) {
	const early, late = true, false
	for _, c := range []struct {
		layer, script string
		beforeUp      bool
		want          string
	}{
		{"/env", "mkdir lib/__pycache__; echo x > lib/__pycache__/a.pyc", late, ""},
		{"/env", "mkdir -p arriving/__pycache__", late, ""},
		{"/env", "mkdir point; touch file", early, ""},
		{"/", "mkdir etc; echo x > etc/hosts; ln -s x lib/driver", early, ""},
		{"/env", "echo x > lib/a.py", early, "/env/lib/a.py"},
		{"/env", "touch lib/__init__.py", late, "/env/lib/__init__.py"},
		{"/env", "ln -s x lib/link", early, "/env/lib/link"},
		{"/env", "mkfifo lib/special", early, "/env/lib/special"},
		{"/", "mkdir out", late, "/out"},
	} {
		dir := t.TempDir()
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", "mkdir -p files/lib upper/lib; cd upper; "+c.script)
		cmd.Dir = dir
		if err := cmd.Run(); err != nil {
			t.Fatal(err)
		}
		layers := []*pb.ShownLayer{{Path: c.layer, Dir: dir, Written: dir}}
		run := &pb.Run{Launch: &pb.Launch{View: &pb.View{Layers: layers}}}
		if c.beforeUp {
			run.StartedUnix = time.Now().Add(time.Hour).UnixNano()
		}
		if got := writtenToLayer(run); got != c.want {
			t.Errorf("after %q: got %q, want %q", c.script, got, c.want)
		}
	}
}
