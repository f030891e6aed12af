package home

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAMemberIsBoundToTheFirstMachineThatRunsIt(t *testing.T) {
	dir, first := t.TempDir(), Machine{"desk", "1f"}
	for range 2 {
		if err := Bind(dir, first); err != nil {
			t.Fatal(err)
		}
		for _, other := range []Machine{{"lab", "2e"}, {"clone", "1f"}, {"desk", "2e"}} {
			if err := Bind(dir, other); err == nil || !strings.Contains(err.Error(), `the machine "desk"`) {
				t.Errorf("%v: got %v", other, err)
			}
		}
	}
}

func TestADirectoryThatOthersCouldChangeIsNoLocalHome(t *testing.T) {
	dir := t.TempDir()
	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(dir, link); err != nil {
		t.Fatal(err)
	}
	for mode, want := range map[os.FileMode]bool{0o700: true, 0o770: false, 0o703: false} {
		if err := os.Chmod(dir, mode); err != nil {
			t.Fatal(err)
		}
		if Home(dir).ours() != want || Home(link).ours() {
			t.Errorf("with mode %o, the directory is ours: %v, and a link to it: %v", mode, !want, Home(link).ours())
		}
	}
}
