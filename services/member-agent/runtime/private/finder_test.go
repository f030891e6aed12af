//go:build linux

package private

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

var quiet = slog.New(slog.DiscardHandler)

type tree struct {
	Finder
	t   *testing.T
	top string
}

func newTree(t *testing.T) *tree {
	tr := &tree{t: t, top: t.TempDir()}
	tr.chmod(".", 0o755)
	tr.chmod("..", 0o755)
	t.Cleanup(func() { tr.current.close() })
	return tr
}

func (tr *tree) must(err error) {
	tr.t.Helper()
	if err != nil {
		tr.t.Fatal(err)
	}
}

// put makes a file, whose missing parents are open to all.
func (tr *tree) put(name string, mode os.FileMode) {
	tr.t.Helper()
	path := tr.top
	for part := range strings.SplitSeq(filepath.Dir(name), "/") {
		if path = filepath.Join(path, part); os.Mkdir(path, 0o755) == nil {
			tr.chmod(path[len(tr.top):], 0o755)
		}
	}
	tr.must(os.WriteFile(filepath.Join(tr.top, name), nil, mode))
	tr.chmod(name, mode)
}

func (tr *tree) chmod(name string, mode os.FileMode) {
	tr.t.Helper()
	tr.must(os.Chmod(filepath.Join(tr.top, name), mode))
}

// want reports whether it had to wait for a walk.
func (tr *tree) want(names string) (waited bool) {
	tr.t.Helper()
	scope := Scope{Trees: []string{tr.top}, Except: []string{tr.top + "/shared"}}
	paths, err := tr.Find(tr.t.Context(), scope, quiet, func() { waited = true })
	tr.must(err)
	slices.Sort(paths)
	if got := strings.ReplaceAll(strings.Join(paths, " "), tr.top+"/", ""); got != names {
		tr.t.Fatalf("got %.200q, want %q", got, names)
	}
	return waited
}

func TestWhatNotEveryAccountMayReadIsFound(t *testing.T) {
	tr := newTree(t)
	for name, mode := range map[string]os.FileMode{
		"open": 0o644, "own": 0o600, "group": 0o640, "a/b/c/d/e/key": 0o400, "closed/open": 0o644, "closed/own": 0o600,
		"unlisted/open": 0o644, "odd/\xff": 0o600, "plain/\xff": 0o644, "shared/own": 0o600,
	} {
		tr.put(name, mode)
	}
	tr.must(errors.Join(os.Symlink("own", tr.top+"/link"), unix.Mkfifo(tr.top+"/pipe", 0o644)))
	tr.chmod("closed", 0o750)
	tr.chmod("unlisted", 0o711)
	tr.want("a/b/c/d/e/key closed group odd own pipe unlisted")
}

func TestChangesAreFoundWithoutAnotherWalk(t *testing.T) {
	tr := newTree(t)
	tr.put("app/a/b/settings", 0o644)
	tr.want("")
	then := func(names string) {
		t.Helper()
		if tr.want(names) {
			t.Error("it waited for a walk")
		}
	}
	tr.chmod("app/a/b/settings", 0o600)
	then("app/a/b/settings")
	tr.must(os.Rename(tr.top+"/app", tr.top+"/moved"))
	tr.put("new/a/b/c/d/key", 0o600)
	then("moved/a/b/settings new/a/b/c/d/key")
	tr.must(os.RemoveAll(tr.top + "/new"))
	tr.chmod("moved", 0o700)
	then("moved")
	tr.put("moved/a/key", 0o600)
	then("moved")
	tr.chmod("moved", 0o755)
	tr.chmod("moved/a/b/settings", 0o644)
	then("moved/a/key")
}

func TestAnOldListIsUsedWhileTheNextIsMade(t *testing.T) {
	tr := newTree(t)
	tr.put("a/b/c/d/key", 0o644)
	tr.want("")
	tr.chmod("a/b/c/d/key", 0o600)
	tr.current.made = time.Now().Add(-2 * walkEvery)
	tr.want("")
	tr.mu.Lock()
	walked := tr.walked
	tr.mu.Unlock()
	if walked != nil {
		<-walked
	}
	tr.want("a/b/c/d/key")
}

func TestNoChangeIsMissedWhenTheKernelsQueueOverflows(t *testing.T) {
	tr := newTree(t)
	tr.put("0", 0o644)
	tr.put("1", 0o644)
	tr.want("")
	text, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	tr.must(err)
	room, err := strconv.Atoi(strings.TrimSpace(string(text)))
	tr.must(err)
	// The kernel merges an event with the one before it, if they are alike.
	for i := range room + 1 {
		tr.chmod(strconv.Itoa(i%2), 0o644)
	}
	tr.put("key", 0o600)
	tr.want("key")
}

func TestADirectoryWithoutAWatchIsWalkedEachTime(t *testing.T) {
	tr := newTree(t)
	tr.want("")
	tr.current.close()
	tr.current.inotify = -1
	tr.current.revisit(tr.current.Trees)
	tr.put("a", 0o600)
	tr.want("a")
	tr.put("b", 0o600)
	tr.want("a b")
}

func TestWhatPassesABoundIsHiddenWhole(t *testing.T) {
	tr := newTree(t)
	tr.put("app/many/open", 0o644)
	tr.want("")
	for i := range maxPaths + 1 {
		tr.put(fmt.Sprint("app/many/", i), 0o600)
	}
	tr.want("app/many")
	w := walk{namesLeft: 1, entering: func(string) {}, installed: tr.current.installed, log: quiet}
	if got := w.entry(unix.AT_FDCWD, tr.top, tr.top); !slices.Equal(got, []string{tr.top + "/app"}) {
		t.Errorf("a walk that may look at one name gave %q", got)
	}
}

func TestATreeInAClosedDirectoryIsHiddenWhole(t *testing.T) {
	tr := newTree(t)
	tr.chmod("..", 0o750)
	tr.want(tr.top)
}
