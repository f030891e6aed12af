//go:build linux

package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/guesttest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The first row is the control: with no layer, every attempt succeeds.
func TestWhatEachLayerHolds(t *testing.T) {
	for name, c := range map[string]struct {
		layers *pb.Confinement
		holds  string
	}{
		"none":            {&pb.Confinement{}, ""},
		"uids":            {&pb.Confinement{Uids: true}, "process"},
		"namespaces":      {&pb.Confinement{Namespaces: true}, "file process path"},
		"Landlock 2":      {&pb.Confinement{Landlock: 2}, "file"},
		"Landlock 4":      {&pb.Confinement{Landlock: 4}, "file"},
		"newest Landlock": {&pb.Confinement{Landlock: landlockVersion()}, newestHolds()},
		"its own network": {&pb.Confinement{Namespaces: true, Network: true}, "file process path abstract port"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, c.layers)
			owner := guesttest.NewOwner(t, filepath.Join(m.dir, "owner"), guesttest.Ordinary())
			open := func(line string) bool { return !strings.Contains(c.holds, line) }
			m.expect(map[string]bool{
				owner.File: open("file"), owner.Process: open("process"), owner.PathSocket: open("path"),
				owner.AbstractSocket: open("abstract"),
				owner.Port:           open("port"),
			})
		})
	}
}

func newestHolds() string {
	holds := ""
	for line, from := range map[string]uint32{
		"file": landlockUsable, "process abstract": landlockScopes, "path": landlockSockets,
	} {
		if landlockVersion() >= from {
			holds += line + " "
		}
	}
	return holds
}

// onEachMachine runs a test with the layers that Probe settles on for each kind of agent and kernel.
func onEachMachine(t *testing.T, test func(*testing.T, *machine)) {
	newest := landlockVersion()
	for name, layers := range map[string]*pb.Confinement{
		"root":                 {Uids: true, Namespaces: true, Landlock: newest, Network: true},
		"root on Linux 6.8":    {Uids: true, Namespaces: true, Landlock: 4, Network: true},
		"root on Linux 5.15":   {Uids: true, Namespaces: true, Network: true},
		"root in a container":  {Uids: true, Landlock: newest},
		"rootless":             {Namespaces: true, Landlock: newest, Network: true},
		"rootless, Linux 6.8":  {Namespaces: true, Landlock: 4, Network: true},
		"rootless, Linux 5.15": {Namespaces: true, Network: true},
	} {
		t.Run(name, func(t *testing.T) { test(t, newMachine(t, layers)) })
	}
}

func TestAGuestHasItsOwnThingsAndNotTheOwners(t *testing.T) {
	onEachMachine(t, func(t *testing.T, m *machine) {
		c := m.launch.GetSandbox().GetConfinement()
		owner := guesttest.NewOwner(t, filepath.Join(m.dir, "owner"), guesttest.Ordinary())
		m.expect(map[string]bool{
			"write:new": true, "write:$HOME/new": true, "write:$TMPDIR/new": true, "write:/dev/null": true,
			"write:/dev/stdout": true, "rename:.": true,
			"own-port": true, "own-socket:relative": true, "own-socket:$TMPDIR/socket": true, "own-socket:@" + m.dir: true,
			"other-limit": true,
			"keyring":     false, "untag": false, "privilege": false, owner.File: false, owner.Process: false,
			owner.Port:           !c.GetNetwork(),
			owner.PathSocket:     !c.GetNamespaces() && c.GetLandlock() < landlockSockets,
			owner.AbstractSocket: !c.GetNamespaces() && c.GetLandlock() < landlockScopes,
		})
	})
}

func TestShares(t *testing.T) {
	onEachMachine(t, func(_ *testing.T, m *machine) {
		data, scratch, linked, single := m.mkdir("data"), m.mkdir("scratch"), m.mkdir("linked"), m.mkdir("single")
		link := filepath.Join(m.dir, "link")
		m.must(errors.Join(os.Symlink(linked, link), os.Symlink(m.mkdir("private"), data+"/out")))
		m.share(data, false)
		m.share(scratch, true)
		m.share(link, false)
		m.share(single+"/file", false)
		m.share(m.mkdir("data/inner"), true)
		m.share(filepath.Join(m.dir, "not-mounted-yet"), true)
		m.expect(map[string]bool{
			"read:" + data + "/file": true, "write:" + data + "/new": false, "write:" + data + "/inner/new": true,
			"read:" + data + "/out/file": false,
			"write:" + scratch + "/new":  true, "rename:" + scratch: true, "read:" + link + "/file": true,
			"read:" + single + "/file": true,
		})
		_, err := os.Stat(scratch + "/new")
		m.must(err)
	})
}

func TestAShareCannotBeRedirectedFromAWritableOne(t *testing.T) {
	onEachMachine(t, func(_ *testing.T, m *machine) {
		scratch, private := m.mkdir("scratch"), m.mkdir("private")
		alias := filepath.Join(m.dir, "alias")
		m.share(scratch, true)
		m.share(scratch+"/inner", false)
		m.share(alias, false)
		// An earlier guest could have made the first of these links.
		m.must(errors.Join(os.Symlink(private, scratch+"/inner"), os.Symlink("scratch/inner", alias)))
		m.expect(map[string]bool{
			"read:" + scratch + "/file": true, "read:" + scratch + "/inner/file": false, "read:" + private + "/file": false,
		})
	})
}

func TestAHiddenDirectoryStaysHiddenInAShare(t *testing.T) {
	m := newMachine(t, &pb.Confinement{Namespaces: true})
	keys := m.mkdir("keys")
	m.share(m.dir, false)
	m.expect(map[string]bool{"read:" + keys + "/file": true})
	m.launch.Sandbox.Hidden = []string{keys}
	m.expect(map[string]bool{"read:" + keys + "/file": false, "write:new": true})
}

func TestHowACommandEndsIsTold(t *testing.T) {
	onEachMachine(t, func(t *testing.T, m *machine) {
		for want, command := range map[string][]string{
			"ended with 7":                 {"sh", "-c", "exit 7"},
			"ended by terminated":          {"sh", "-c", "kill $$"},
			"sees only the system's files": {"./missing"},
		} {
			if got := m.run(command...); !strings.Contains(got, want) {
				t.Errorf("%q: got %q, want %q", command, got, want)
			}
		}
	})
}

func TestARootAgentRefusesToRunAGuestAsRoot(t *testing.T) {
	m := newMachine(t, &pb.Confinement{Uids: true})
	m.launch.Uid = 0
	if got := m.run("true"); !strings.Contains(got, "given no uid") {
		t.Errorf("got %q", got)
	}
}

func TestAHiddenFileCannotBeOpened(t *testing.T) {
	m := newMachine(t, &pb.Confinement{Namespaces: true})
	keys := m.mkdir("keys")
	m.share(m.dir, false)
	m.launch.Sandbox.Hidden = []string{keys + "/file", keys + "/deleted"}
	want := map[string]bool{"read:" + keys + "/file": false, "read:" + m.mkdir("open") + "/file": true}
	m.expect(want)
	// A directory that is made beside it puts a stand-in in its parent's place.
	m.launch.View = &pb.View{Workdir: keys + "/project", Home: m.launch.GetSandbox().GetHome()}
	m.expect(want)
}
