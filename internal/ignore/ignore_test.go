package ignore

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func shell(t *testing.T, dir, script string) []string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return slices.Sorted(slices.Values(strings.Fields(string(out))))
}

func shipped(t *testing.T, dir string) (names []string) {
	t.Helper()
	rules := New(dir)
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, e fs.DirEntry, err error) error {
		switch skip := name != "." && rules.Skip(name, e.IsDir()); {
		case skip && e.IsDir():
			return fs.SkipDir
		case !skip && !e.IsDir():
			names = append(names, name)
		}
		return err
	})
	if err != nil || rules.Err() != nil {
		t.Fatal(err, rules.Err())
	}
	slices.Sort(names)
	return names
}

func TestShipsWhatGitKeeps(t *testing.T) {
	home, dir := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("XDG_CONFIG_HOME", "")
	shell(t, dir, `git init -q . 2>/dev/null
		git config --global core.excludesFile '~/mine'; echo '*.key' >~/mine
		printf '%s\n' '[!a]b.c' '[[:digit:]]*.n' '*.log' 'x[]]y' 'data/' '!*.txt' >.gitignore
		mkdir -p data/deep sub
		touch ab.c bb.c 1.n a.n t.log u.log 'x]y' id.key data/kept data/other data/note.txt data/deep/other sub/t.log sub/u.log sub/main.py
		git add -f t.log data/kept sub/t.log`)
	for _, at := range []string{dir, filepath.Join(dir, "sub")} {
		if got, want := shipped(t, at), shell(t, at, "git ls-files --cached --others --exclude-standard"); !slices.Equal(got, want) {
			t.Errorf("%s ships %q, and git keeps %q", at, got, want)
		}
	}
}

func TestSubletignoreHasTheLastWord(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, `git init -q . 2>/dev/null; mkdir data; touch data/a.csv data/b.csv big; git add big
		echo data/ >.gitignore; printf '%s\n' '!data/a.csv' big '.*ignore' >.subletignore`)
	if got := shipped(t, dir); !slices.Equal(got, []string{"data/a.csv"}) {
		t.Errorf("it ships %q", got)
	}
}
