//go:build linux

package held

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// traveller keeps each member's HOME aside, and puts that of the one that it is on at the same path.
type traveller struct {
	*testing.T
	Home
	dir, on string
	since   time.Time
}

func (g *traveller) must(errs ...error) {
	g.Helper()
	if err := errors.Join(errs...); err != nil {
		g.Fatal(err)
	}
}

func (g *traveller) path(member, name string) string {
	if member == g.on {
		member = "home"
	}
	return filepath.Join(g.dir, member, name)
}

func (g *traveller) write(member, name, text string, age time.Duration) {
	path, at := g.path(member, name), time.Now().Add(-age)
	g.must(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644), os.Chtimes(path, at, at))
}

// arrive waits for the file system's clock to tick, so that all which has been done so far is from before.
func (g *traveller) arrive() {
	for g.since = (time.Time{}); ; {
		g.must(os.WriteFile(g.dir+"/clock", []byte("."), 0o600))
		info, err := os.Stat(g.dir + "/clock")
		g.must(err)
		last := g.since
		if g.since = info.ModTime(); !last.IsZero() && g.since.After(last) {
			return
		}
	}
}

func (g *traveller) move(to string) {
	archive := filepath.Join(g.TempDir(), "home.tar")
	g.must(g.Pack(archive, g.since), os.MkdirAll(g.path(to, ""), 0o755),
		os.Rename(g.Dirs[0], filepath.Join(g.dir, g.on)), os.Rename(g.path(to, ""), g.Dirs[0]))
	g.on = to
	g.arrive()
	g.must(g.Unpack(archive))
}

// want takes "" for a name that is missing.
func (g *traveller) want(files map[string]string) {
	g.Helper()
	for name, want := range files {
		if got, _ := os.ReadFile(g.path(g.on, name)); string(got) != want {
			g.Errorf("on %s, %s holds %q and not %q", g.on, name, got, want)
		}
	}
}

func TestWhatAGuestHasUsedInHomeFollowsIt(t *testing.T) {
	dir := t.TempDir()
	g := &traveller{T: t, Home: Home{Dirs: []string{dir + "/home"}, Versions: dir + "/versions"}, dir: dir, on: "m1"}
	g.write("m1", "unused", "old", time.Hour)
	g.write("m1", "cache/installed", "old", time.Hour)
	g.write("m2", "stale", "theirs", time.Hour)
	g.write("m2", "later", "theirs", -time.Hour)
	g.arrive()
	for _, name := range []string{"cache/blob", "stale", "later", "lock/pid", "download"} {
		g.write("m1", name, "mine", 0)
	}
	g.must(os.Symlink("cache/blob", g.path("m1", "link")))
	g.move("m2")
	g.want(map[string]string{"cache/blob": "mine", "link": "mine", "stale": "mine", "later": "theirs", "unused": ""})
	g.want(map[string]string{"cache/installed": "old"})

	g.must(os.RemoveAll(g.path("m2", "lock")))
	// Its own earlier copy makes way, whatever the members' clocks say.
	g.write("m2", "cache/blob", "changed", time.Hour)
	g.move("m1")
	g.want(map[string]string{"cache/blob": "changed", "unused": "old"})
	if _, err := os.Stat(g.path("m1", "lock")); err == nil {
		t.Error("the lock that it had removed has come back")
	}
	// This file was on m1 already, and has not been touched since.
	g.move("m3")
	g.want(map[string]string{"download": "mine"})
}

func TestTooMuchInHomeIsAnObstacleOnlyIfItHasChanged(t *testing.T) {
	path := filepath.Join(t.TempDir(), "weights")
	errs := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, maxHomeBytes+1))
	info, err := os.Stat(path)
	if err = errors.Join(errs, err); err != nil {
		t.Fatal(err)
	}
	if taken, _, err := withinBounds([]homeFile{{path: path, info: info}}); err != nil || len(taken) > 0 {
		t.Errorf("a file that was only read gave %v, %v", taken, err)
	}
	_, _, err = withinBounds([]homeFile{{path: path, info: info, changed: true}})
	if err == nil || !strings.Contains(err.Error(), "weights") {
		t.Errorf("a file that was written gave %v", err)
	}
}

func TestAFileThatWasOnlyReadHasNotChangedByAMove(t *testing.T) {
	dir := t.TempDir()
	g := &traveller{T: t, Home: Home{Dirs: []string{dir + "/home"}, Versions: dir + "/versions"}, dir: dir, on: "m1"}
	g.write("m1", "cache/read", "old", time.Hour)
	g.write("m1", "cache/rewritten", "old", time.Hour)
	g.arrive()
	g.write("m1", "cache/made", "mine", 0)
	g.move("m2")
	g.write("m2", "cache/rewritten", "mine", 0)
	for _, next := range []string{"m1", "m3", "m4"} {
		changed := map[string]bool{}
		for _, f := range g.used(g.since, nil) {
			changed[filepath.Base(f.path)] = f.changed
		}
		if !maps.Equal(changed, map[string]bool{"cache": true, "read": false, "rewritten": true, "made": true}) {
			t.Errorf("on %s, these have changed: %v", g.on, changed)
		}
		g.move(next)
	}
}
