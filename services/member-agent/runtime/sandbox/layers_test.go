//go:build linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// withLayers runs a test on each machine that can show layers, for a confined guest and for the owner's.
func withLayers(t *testing.T, test func(*testing.T, *machine)) {
	prepared := func(t *testing.T, m *machine) {
		m.launch.View = &pb.View{Workdir: "/home/ann/project", Home: m.mkdir("own home")}
		m.must(os.Chmod(m.dir, 0o777))
		test(t, m)
	}
	onEachMachine(t, func(t *testing.T, m *machine) {
		if m.launch.GetSandbox().GetConfinement().GetNamespaces() {
			prepared(t, m)
		}
	})
	for name, root := range map[string]bool{"the owner's, as root": true, "the owner's, rootless": false} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, &pb.Confinement{Uids: root})
			m.launch.Sandbox = nil
			prepared(t, m)
		})
	}
}

// addLayer makes a layer of the guest's with one file, which holds the layer's path.
func (m *machine) addLayer(path string, writable bool) *pb.ShownLayer {
	name := fmt.Sprint("layer ", len(m.launch.GetView().GetLayers()))
	layer := &pb.ShownLayer{Path: path, Dir: m.mkdir(name)}
	files := index.Files(layer.GetDir())
	m.must(errors.Join(os.Mkdir(files, 0o755), os.WriteFile(files+"/file", []byte(path+"\n"), 0o600)))
	if m.give(files); writable {
		layer.Written = filepath.Join(m.dir, name, "written")
	}
	m.launch.View.Layers = append(m.launch.View.Layers, layer)
	return layer
}

func (m *machine) give(dir string) {
	if m.supervisor != nil {
		m.must(content.Give(dir, content.Owner{UID: m.supervisor.Uid, GID: m.supervisor.Gid}))
	} else {
		m.must(content.Give(dir, ownerOf(m.launch)))
	}
}

func TestLayersCanBeAnywhere(t *testing.T) {
	withLayers(t, func(t *testing.T, m *machine) {
		script, want := "set -e", ""
		for _, path := range []string{"/home/ann", "/opt/new/conda", "/home/ann/project/.venv", "/usr/local/a b,c:d"} {
			m.addLayer(path, true)
			script += fmt.Sprintf("; cat '%s/file'; mkdir '%[1]s/cache'; echo more >>'%[1]s/file'", path)
			want += path + "\n"
		}
		for _, path := range []string{
			"/nowhere/data", "/home/ann/project/in/data", "/opt/new/conda/data", "/nowhere/data/in",
		} {
			m.addLayer(path, false)
			script += fmt.Sprintf("; cat %s/file; if touch %[1]s/file %[1]s/new 2>/dev/null; then echo wrote; fi", path)
			want += path + "\n"
		}
		for _, path := range []string{"/nowhere/one.csv", "/home/ann/project/one.csv", "/opt/one.csv"} {
			m.addLayer(path, false).File = "file"
			script += fmt.Sprintf("; cat %s; if touch %[1]s 2>/dev/null; then echo wrote; fi", path)
			want += path + "\n"
		}
		if got := m.run("sh", "-c", script+"; echo mine >mine"); got != want {
			t.Errorf("it printed\n%s\nand not\n%s", got, want)
		}
		for _, layer := range m.launch.GetView().GetLayers() {
			entries, _ := os.ReadDir(index.Files(layer.GetDir()))
			if text, _ := os.ReadFile(index.Files(layer.GetDir()) + "/file"); len(entries) != 1 ||
				string(text) != layer.GetPath()+"\n" {
				t.Errorf("%s has been changed", layer.GetPath())
			}
		}
		if text, _ := os.ReadFile(m.launch.GetPath() + "/mine"); string(text) != "mine\n" {
			t.Error("its own file is not in its directory")
		}
		for _, path := range []string{"/home/ann", "/opt/new", "/opt/one.csv", "/nowhere"} {
			if _, err := os.Lstat(path); err == nil {
				t.Errorf("%s has been left on the machine", path)
			}
		}
	})
}

func TestAGuestSeesWhatItsSetupWroteToALayer(t *testing.T) {
	withLayers(t, func(t *testing.T, m *machine) {
		m.launch.View.Workdir = WorkPath
		layer := m.addLayer("/opt/env", true)
		m.run("sh", "-c", "cd /opt/env; rm file; echo installed >new")
		layer.SetupWrote, layer.Written = layer.GetWritten(), layer.GetWritten()+" again"
		if got := m.run("sh", "-c", "cat /opt/env/*"); got != "installed\n" {
			t.Errorf("it printed %q", got)
		}
	})
}

func TestALayerNeverCoversTheGuestsOwnFiles(t *testing.T) {
	withLayers(t, func(t *testing.T, m *machine) {
		m.launch.View.Workdir = WorkPath
		m.must(os.Symlink("/etc", m.launch.GetPath()+"/link"))
		m.addLayer(WorkPath+"/link/data", false)
		if got := m.run("true"); !strings.Contains(got, "link in its directory is in the way") {
			t.Errorf("it printed %q", got)
		}
	})
}

func TestAFileOfDataIsNeverALink(t *testing.T) {
	withLayers(t, func(t *testing.T, m *machine) {
		layer := m.addLayer("/nowhere/one.csv", false)
		layer.File = "link"
		m.must(os.Symlink(m.mkdir("outside")+"/file", index.Files(layer.GetDir())+"/link"))
		if got := m.run("cat", layer.GetPath()); !strings.Contains(got, "is no regular file") {
			t.Errorf("it printed %q", got)
		}
	})
}

func TestALayerAmongTheSystemsFilesDisarmsSetuid(t *testing.T) {
	m := newMachine(t, &pb.Confinement{Uids: true})
	m.launch.Sandbox, m.launch.View = nil, &pb.View{Workdir: WorkPath, Home: m.mkdir("own home")}
	m.addLayer("/etc/settings", false)
	if got := m.run("grep", "NoNewPrivs", "/proc/self/status"); got != "NoNewPrivs:\t1\n" {
		t.Errorf("it printed %q", got)
	}
}

// addImage makes one with some of this machine's programs, and nothing else of it.
func (m *machine) addImage(programs ...string) (files string) {
	files = index.Files(m.addLayer("/", true).GetDir())
	for _, program := range programs {
		path, err := exec.LookPath(program)
		m.must(err)
		libraries, err := exec.CommandContext(m.t.Context(), "ldd", path).Output()
		m.must(err)
		for _, file := range append(regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1), path) {
			data, err := os.ReadFile(file)
			m.must(errors.Join(err, os.MkdirAll(files+filepath.Dir(file), 0o755), os.WriteFile(files+file, data, 0o755)))
		}
	}
	return files
}

func TestAnImageIsTheGuestsRoot(t *testing.T) {
	withLayers(t, func(t *testing.T, m *machine) {
		files, outside := m.addImage("sh", "cat", "id"), m.mkdir("outside")
		// An image's links must not steer what the sandbox makes and mounts.
		for _, name := range []string{"proc", "etc", "run", "dev", "tmp"} {
			m.must(os.Symlink(outside, filepath.Join(files, name)))
		}
		m.must(errors.Join(os.Symlink("usr", files+"/home"), os.Lchown(files, 0, 0)))
		m.give(files)
		m.addLayer("/data", false)
		m.launch.View.Driver = []*pb.DriverFile{
			{Path: "/usr/lib/driver.1", Source: "/etc/os-release"}, {Path: "/opt/driver", LinkTo: "/usr/lib/driver.1"},
		}
		got := m.run("sh", "-c", `set -e; cat /file /data/file; pwd; id -un; echo mine >mine; echo x >/usr/new >/dev/null
			test -d /proc/self/fd; test -e /usr/share || cat /etc/resolv.conf /opt/driver`)
		resolver, _ := os.ReadFile("/etc/resolv.conf")
		driver, _ := os.ReadFile("/etc/os-release")
		user := map[bool]string{true: "owner", false: "alice"}[m.launch.GetSandbox() == nil]
		if want := "/\n/data\n/home/ann/project\n" + user + "\n" + string(resolver) + string(driver); got != want {
			t.Errorf("it printed\n%s\nand not\n%s", got, want)
		}
		if entries, _ := os.ReadDir(outside); len(entries) != 1 {
			t.Errorf("it has made %v outside", entries)
		}
		if text, _ := os.ReadFile(m.launch.GetPath() + "/mine"); string(text) != "mine\n" {
			t.Error("its own file is not in its directory")
		}
	})
}

func TestADumpRunsNothingFromALayer(t *testing.T) {
	for path, safe := range map[string]bool{
		"/opt/conda": true, "/usr/local/conda": true, "/usr/share/dict": true, "/usr/src/app": true, "/run/user/1/d": true,
		"/usr/local": false, "/usr/local/lib": false, "/etc/ld.so.preload": false, "/lib64/x": false, "/usr": false,
		"/usr/bin/tar": false, "/": false, "/run": false, CRIUPath: false,
	} {
		if fleet.SafeFromDumps(path) != safe {
			t.Errorf("%s: want %v", path, safe)
		}
	}
}
