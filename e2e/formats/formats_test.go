//go:build linux

// Package formats holds this release to what earlier ones have stored, and to running beside them.
//
// testdata has a directory for each release whose formats differ: a stopped home, a backup of it, and its messages for `buf breaking`.
// Their keys belong to no real fleet. Never change one that has been released; add another with `make fixture FORMAT=N`.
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
)

var record = flag.String("record", "", "write a new fixture into this directory")

func TestMain(m *testing.M) { harness.Main(m) }

// Nothing here may lapse with age, as ended tasks and logs do.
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

func fill(t *testing.T) (*harness.Fleet, *harness.Process) {
	f := harness.New(t)
	up := f.Up(1, append([]string{"dwell=77s"}, harness.Calm...)...)
	f.User("alice")
	_, err := f.Client().SetSecret(t.Context(), "WORD", []byte("eleven-long"))
	f.Must(err)
	f.Write("code/shipped", "code")
	f.Apply(work)
	f.AwaitOutput("found saved code", "logs", "keeper-of-state")
	f.AwaitOutput("begun", "logs", "resting")
	f.AwaitRunning("resting", "m1")
	f.Run("pause", "resting")
	f.AwaitOutput("snapshot", "show", "resting")
	f.Run("lend", "--users", "admin,alice")
	return f, up
}

func store(t *testing.T, dir string) {
	f, up := fill(t)
	f.Must(os.MkdirAll(dir, 0o755))
	f.Run("backup", filepath.Join(dir, "fleet.backup"))
	up.End(syscall.SIGINT)
	f.Await("the keeper to leave", func() bool { return len(f.Keepers("")) == 0 })
	f.Must(filepath.WalkDir(f.Home, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.Type() == fs.ModeSocket || entry.Type() == fs.ModeSymlink) {
			err = os.Remove(path)
		}
		return err
	}))
	file, err := os.Create(filepath.Join(dir, "home.zip"))
	f.Must(err)
	archive := zip.NewWriter(file)
	f.Must(archive.AddFS(os.DirFS(f.Home)))
	f.Must(archive.Close())
	f.Must(file.Close())
}

func check(t *testing.T, f *harness.Fleet, hasMembers bool) {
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
		"saved code 11": string(found), "halfway": string(whole), "1m17s": f.Run("settings"), "alice": f.Run("users"), "vision": f.Run("usage"),
	}
	if hasMembers {
		want[`"alice"`] = f.Run("guests", "--json")
	}
	for part, text := range want {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in %q", part, text)
		}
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
			f := harness.New(t)
			archive, err := zip.OpenReader(filepath.Join(dir, "home.zip"))
			f.Must(err)
			f.Must(os.CopyFS(f.Home, archive))
			f.Must(archive.Close())
			check(t, f, true)
		})
		t.Run(filepath.Base(dir)+"/backup", func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			f.Run("restore", filepath.Join(dir, "fleet.backup"))
			check(t, f, false)
		})
	}
}
