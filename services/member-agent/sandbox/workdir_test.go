//go:build linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAWorkdirCoversNoSystemFiles(t *testing.T) {
	for _, kept := range []string{"/home/ann/p", "/tmp/p", "/opt/p", "/var/tmp/p", "/usr/src/app", "/Users/ann", "/run/user/1/p"} {
		if got := Workdir(kept); got != kept {
			t.Errorf("%s became %s", kept, got)
		}
	}
	for _, refused := range []string{
		"", "p", "/", "/tmp", "/opt", "/var", "/run", "/usr", "/usr/lib/p", "/etc/p", "/dev/shm/p", "/home/../etc", HomePath,
	} {
		if got := Workdir(refused); got != WorkPath {
			t.Errorf("%q became %s", refused, got)
		}
	}
}

func TestAWorkdirCanBeAnywhere(t *testing.T) {
	onEachMachine(t, func(t *testing.T, m *machine) {
		if !m.launch.GetSandbox().GetConfinement().GetNamespaces() {
			return
		}
		share, hidden, closed := m.mkdir("share"), m.mkdir("share/hidden"), m.mkdir("share/closed")
		above := m.mkdir("above")
		m.must(errors.Join(os.Chmod(closed, 0), os.Symlink(m.mkdir("share/real"), share+"/link")))
		defer func() { m.must(os.Chmod(closed, 0o700)) }()
		m.must(os.Symlink(share, filepath.Join(m.dir, "alias")))
		m.share(share, false)
		m.share(filepath.Join(m.dir, "alias"), false)
		m.share(m.mkdir("above/data"), false)
		m.launch.Sandbox.Hidden = []string{hidden}
		for workdir, check := range map[string]string{
			"/nowhere/a b,c:d":  "! touch /nowhere/x",
			"/tmp/deep/project": "touch /tmp/x",
			"/var/tmp/project":  "touch /var/tmp/y && test -e /tmp/y",
			"/opt/new/project":  "! touch /opt/x",
			"/bin/project":      "! touch /x && test -e /etc/passwd",
			share:               "true",
			share + "/new/p":    "test -e " + share + "/file && ! test -e " + hidden + "/file",
			share + "/link/p":   "test -e ../file",
			m.dir + "/alias/p":  "test -e ../file",
			hidden + "/p":       "! test -e ../file",
			closed + "/p":       "! test -e ../file",
			above:               "test -e data/file && ! touch data/x",
		} {
			m.launch.View = &pb.View{Workdir: workdir, Home: m.launch.GetSandbox().GetHome()}
			script := fmt.Sprintf(`{ %s; } 2>/dev/null && cd "$(pwd -P)" && pwd | tee mine %s/mine`, check, HomePath)
			got := m.run("sh", "-c", script)
			written, _ := os.ReadFile(m.launch.GetPath() + "/mine")
			if got != workdir+"\n" || string(written) != got {
				t.Errorf("%s: it printed %q, and wrote %q", workdir, got, written)
			}
		}
	})
}

func TestAGuestsUserAndGroupHaveNames(t *testing.T) {
	onEachMachine(t, func(t *testing.T, m *machine) {
		got := m.run("sh", "-c", "id -un && id -gn")
		if m.launch.GetSandbox().GetConfinement().GetNamespaces() && got != "alice\nalice\n" {
			t.Errorf("got %q", got)
		}
	})
}
