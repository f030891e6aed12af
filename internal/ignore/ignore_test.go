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
		if got, want := shipped(t, at),
			shell(t, at, "git ls-files --cached --others --exclude-standard"); !slices.Equal(got, want) {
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

func TestAPatternThatMatchesADirectoryDoesNotSpeakForItsFiles(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", "")
	for _, lines := range []string{
		`'*.key' '!src/'`, `'*' '!*/' '!*.py'`, `'src/**' '!src/deep/' '!*.py'`, `'/*' '!/src' '*.key'`,
		`'**/deep/*.key' '{a,b}' '\#c' 'main.py  '`, `'src/**/id.key' 'deep/*' 'main.py/'`, `'src/*' '!src/deep' '[' 'a\'`,
	} {
		dir := t.TempDir()
		shell(t, dir, `git init -q . 2>/dev/null; mkdir -p src/deep
			touch id.key a '{a,b}' '#c' src/id.key src/main.py src/deep/id.key src/deep/more.py
			printf '%s\n' `+lines+` >.gitignore`)
		for _, at := range []string{".", "src"} {
			if got, want := shipped(t, filepath.Join(dir, at)),
				shell(t, filepath.Join(dir, at), "git ls-files --others --exclude-standard"); !slices.Equal(got, want) {
				t.Errorf("with %s, %s ships %q, and git keeps %q", lines, at, got, want)
			}
		}
	}
}

func TestAnIgnoredDirectoryIsShippedWhenItIsAskedFor(t *testing.T) {
	for _, line := range []string{"out/", "out/**", "*"} {
		dir := t.TempDir()
		shell(t, dir, `git init -q . 2>/dev/null; mkdir -p out/try; touch out/try/main.py out/try/id.key; printf '%s\n' '`+
			line+`' '*.key' >.gitignore`)
		if got := shipped(t, filepath.Join(dir, "out/try")); !slices.Equal(got, []string{"main.py"}) {
			t.Errorf("with %s it ships %q", line, got)
		}
	}
}

func TestSubletignoreBringsBackAWholeDirectory(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, `mkdir -p data/deep; touch b.csv data/a.tmp data/deep/a.csv
		printf '%s\n' '*.csv' data/ >.gitignore; printf '%s\n' '!data/' '*.tmp' '.*ignore' >.subletignore`)
	if got := shipped(t, dir); !slices.Equal(got, []string{"data/deep/a.csv"}) {
		t.Errorf("it ships %q", got)
	}
}

const commit = "git -c user.name=t -c user.email=t@example.com commit -qm m"

func TestShipsWhatASubmoduleTracks(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, `git init -q lib 2>/dev/null; git init -q top 2>/dev/null
		cd lib; mkdir build; touch a.csv build/make.py; git add .; `+commit+`
		cd ../top; git -c protocol.file.allow=always submodule -q add ../lib vendor/lib
		printf '%s\n' '*.csv' build/ >.gitignore; touch b.csv kept.csv vendor/lib/build/junk
		git add -f .gitignore kept.csv; git update-index --split-index`)
	dir = filepath.Join(dir, "top")
	if got, want := shipped(t, dir), shell(t, dir, "git ls-files --recurse-submodules"); !slices.Equal(got, want) {
		t.Errorf("it ships %q, and git tracks %q", got, want)
	}
}

func TestRevision(t *testing.T) {
	dir := t.TempDir()
	head := shell(t, dir, `git init -q . 2>/dev/null; mkdir src scratch; touch src/a; echo scratch >.gitignore
		git add .; `+commit+`; git rev-parse HEAD`)[0]
	for _, step := range []struct {
		script, at, commit string
		dirty              bool
	}{
		{"mkdir -p sublet-out/t src/sublet-out; touch sublet-out/t/a src/sublet-out/a scratch/a", ".", head, false},
		{"true", "scratch", "", false},
		{"touch new.py", ".", head, true},
		{"true", "src", head, false},
		{"echo fix >src/a", "src", head, true},
	} {
		shell(t, dir, step.script)
		rules := New(filepath.Join(dir, step.at))
		if got := rules.Revision(t.Context()); got.GetCommit() != step.commit || got.GetDirty() != step.dirty ||
			rules.GitErr() != nil {
			t.Errorf("after %s, %s is at %v, %v", step.script, step.at, got, rules.GitErr())
		}
	}
}
