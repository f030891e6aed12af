//go:build linux

// Package formats holds this release to what earlier ones have stored, and to running beside them.
//
// testdata has a directory for each release whose formats differ: a stopped home, a backup of it, a user's home,
// and its messages for `buf breaking`. Their keys belong to no real fleet. Never change one that has been released;
// add another with `make fixture FORMAT=N`.
package formats

import (
	"archive/zip"
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var record = flag.String("record", "", "write a new fixture into this directory")

func TestMain(m *testing.M) { harness.Main(m) }

// Nothing here may lapse with age, as ended tasks do.
const work = `
kind: account
name: vision
shares: 7
users: [alice]
---
kind: program
name: keeper-of-state
ship: code
secrets: [WORD]
command: [sh, -c, 'test -e state || echo saved > state; echo "found $(cat state shipped | xargs), and ${#WORD} secret letters"; exec sleep 9999']
---
kind: task
name: resting
ship: code
migrate: state
command: [sh, -c, 'test -e half && exec cp half whole; echo halfway > half; echo begun; exec sleep 9999']
`

func fill(t *testing.T, f *harness.Fleet) *harness.Process {
	up := f.Serve("up", "--without", "warmpool", "--set", "dwell=77s")
	keepFromLapsing(t, f)
	_, err := f.Client().SetSecret(t.Context(), "WORD", []byte("eleven-long"))
	f.Must(err)
	f.Write("code/shipped", "code")
	f.Apply(work)
	f.AwaitOutput("found saved code", "logs", "keeper-of-state")
	f.AwaitOutput("begun", "logs", "resting")
	f.AwaitRunning("resting", "m1")
	f.Run("pause", "resting")
	f.AwaitOutput("snapshot", "show", "resting")
	f.Run("lend", "m1", "--users", "admin,alice")
	return up
}

func store(t *testing.T, dir string) {
	f := harness.New(t)
	alice := makeHistory(t, f)
	up := fill(t, f)
	restAsDump(t, alice)
	f.Must(os.MkdirAll(dir, 0o755))
	f.Run("backup", filepath.Join(dir, "fleet.backup"))
	up.End(syscall.SIGINT)
	f.Await("the keeper to leave", func() bool { return len(f.Keepers("")) == 0 })
	pack(f, filepath.Join(dir, "home.zip"))
	pack(alice, filepath.Join(dir, "user.zip"))
}

func pack(f *harness.Fleet, path string) {
	f.Must(filepath.WalkDir(f.Home, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.Type() == fs.ModeSocket || entry.Type() == fs.ModeSymlink) {
			err = os.Remove(path)
		}
		return err
	}))
	file, err := os.Create(path)
	f.Must(err)
	archive := zip.NewWriter(file)
	f.Must(archive.AddFS(os.DirFS(f.Home)))
	f.Must(archive.Close())
	f.Must(file.Close())
}

func unpack(t *testing.T, path string) *harness.Fleet {
	f := harness.New(t)
	archive, err := zip.OpenReader(path)
	f.Must(err)
	f.Must(os.CopyFS(f.Home, archive))
	f.Must(archive.Close())
	return f
}

func restore(t *testing.T, path string) *harness.Fleet {
	f := harness.New(t)
	f.Run("restore", path)
	return f
}

func checkWork(t *testing.T, f *harness.Fleet, hasMembers bool) {
	began := f.Path("began")
	f.Serve("up", "--listen", "127.0.0.1:0")
	f.AwaitRunning("keeper-of-state", "m1")
	f.Run("exec", "keeper-of-state", "--", "sh", "-c", `echo "$(cat state shipped | xargs) ${#WORD}" > `+began)
	f.Run("resume", "resting")
	f.Run("wait", "resting")
	f.Run("get", "resting", f.Path("got"))
	found, _ := os.ReadFile(began)
	whole, _ := os.ReadFile(f.Path("got/0/whole"))
	want := map[string]string{
		"saved code 11": string(found), "halfway": string(whole), "1m17s": f.Run("settings"), "alice": f.Run("users"),
		"vision": f.Run("usage"),
	}
	if hasMembers {
		want[`"alice"`] = f.Run("guests", "m1", "--json")
	}
	for part, text := range want {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in %q", part, text)
		}
	}
}

// checkUser tells a user's home where the bus is now, which is all that has changed.
func checkUser(t *testing.T, f, user *harness.Fleet) {
	site, err := home.Home(f.Home).Site()
	f.Must(err)
	f.Must(home.Home(user.Home).EditSite(func(own *pb.Site) { own.Addresses = site.GetAddresses() }))
	if caller, err := user.Client().WhoAmI(t.Context()); caller.GetName() != "alice" {
		t.Errorf("alice's home is taken for %v: %v", caller, err)
	}
}

func TestWhatEarlierReleasesStoredOpensWhole(t *testing.T) {
	if *record != "" {
		store(t, *record)
	}
	fixtures, _ := filepath.Glob("testdata/*")
	if len(fixtures) == 0 {
		t.Fatal("there is no fixture")
	}
	for _, dir := range fixtures {
		dir, _ = filepath.Abs(dir)
		t.Run(filepath.Base(dir)+"/home", func(t *testing.T) {
			t.Parallel()
			f := unpack(t, filepath.Join(dir, "home.zip"))
			checkWork(t, f, true)
			checkUser(t, f, unpack(t, filepath.Join(dir, "user.zip")))
			if filepath.Base(dir) != withoutDumps {
				checkDump(t, f)
			}
		})
		t.Run(filepath.Base(dir)+"/backup", func(t *testing.T) {
			t.Parallel()
			f := restore(t, filepath.Join(dir, "fleet.backup"))
			if checkWork(t, f, false); filepath.Base(dir) != withoutDumps {
				checkDump(t, f)
			}
		})
		t.Run(filepath.Base(dir)+"/history in the home", func(t *testing.T) {
			t.Parallel()
			checkHistory(t, unpack(t, filepath.Join(dir, "home.zip")))
		})
		t.Run(filepath.Base(dir)+"/history in the backup", func(t *testing.T) {
			t.Parallel()
			checkHistory(t, restore(t, filepath.Join(dir, "fleet.backup")))
		})
	}
}
