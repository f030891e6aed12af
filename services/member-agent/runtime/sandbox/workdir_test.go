//go:build linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

func TestAWorkdirCoversNoSystemFiles(t *testing.T) {
	for _, kept := range []string{
		"/home/ann/p", "/tmp/p", "/opt/p", "/var/tmp/p", "/usr/src/app", "/Users/ann", "/run/user/1/p",
	} {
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

func TestAFileOpenOnAnOverlayIsKnownAsTheGuestsOwn(t *testing.T) {
	m := newMachine(t, &pb.Confinement{Uids: true})
	work, original := m.mkdir("a b,c:d"), m.mkdir("the original")
	view := &pb.View{Workdir: original, Home: m.mkdir("own home"), CoveredFile: m.mkdir("list") + "/file"}
	m.must(os.WriteFile(original+"/unshipped", []byte("old"), 0o644))
	guest := exec.CommandContext(t.Context(), "sh", "-c", "exec 3>new 4>>unshipped; echo; read line")
	stdin, errIn := guest.StdinPipe()
	stdout, errOut := guest.StdoutPipe()
	m.must(errors.Join(errIn, errOut))
	_, err := proc.OnSpareThread(func() (*os.File, error) {
		l := &pb.Launch{Path: work, View: view}
		namespace, err := NewStage(l)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(namespace.Close(), MountOverlay(l), EnterOwnersView(l)); err != nil {
			return nil, err
		}
		guest.Dir = l.GetPath()
		return nil, guest.Start()
	})
	m.must(err)
	defer func() { _, _ = stdin.Close(), guest.Wait() }()
	_, err = stdout.Read(make([]byte, 1))
	m.must(err)
	open, _ := proc.Writing([]int{guest.Process.Pid})
	for _, name := range []string{"new", "unshipped"} {
		info, err := os.Stat(filepath.Join(work, name))
		m.must(err)
		if _, known := open[content.IDOf(info)]; !known {
			t.Errorf("%s is not seen to be open", name)
		}
	}
}
