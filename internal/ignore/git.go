package ignore

import (
	"bufio"
	"cmp"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/config"
	"github.com/go-git/go-git/v5/plumbing/format/index"
)

// repository finds the top of the working tree that dir is in, and the way down from there.
func repository(dir string) (top string, above []string) {
	top, err := filepath.Abs(dir)
	for err == nil {
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return top, above
		}
		if filepath.Dir(top) == top {
			break
		}
		top, above = filepath.Dir(top), append([]string{filepath.Base(top)}, above...)
	}
	return "", nil
}

// gitDir follows the file that a submodule or a linked working tree has in place of .git.
func gitDir(top string) string {
	text, _ := os.ReadFile(filepath.Join(top, ".git")) // A directory is its own answer.
	to, linked := strings.CutPrefix(strings.TrimSpace(string(text)), "gitdir: ")
	switch {
	case !linked:
		return filepath.Join(top, ".git")
	case filepath.IsAbs(to):
		return to
	}
	return filepath.Join(top, to)
}

// excludesFile is the user's list for all their repositories.
func excludesFile(top string) string {
	home, _ := os.UserHomeDir() // Then the files below are not found.
	own := filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "git")
	file := filepath.Join(own, "ignore")
	for _, name := range []string{filepath.Join(own, "config"), filepath.Join(home, ".gitconfig"), filepath.Join(gitDir(top), "config")} {
		text, _ := os.ReadFile(name) // Each is optional.
		if settings := config.New(); config.NewDecoder(strings.NewReader(string(text))).Decode(settings) == nil {
			file = cmp.Or(settings.Section("core").Option("excludesFile"), file)
		}
	}
	if inHome, ok := strings.CutPrefix(file, "~/"); ok {
		return filepath.Join(home, inHome)
	}
	return file
}

// tracked returns what git's index lists, with the directories on the way. An index that cannot be read lists nothing.
func tracked(top string) map[string]bool {
	names := map[string]bool{}
	f, err := os.Open(filepath.Join(gitDir(top), "index"))
	if err != nil {
		return names
	}
	defer f.Close()
	var listed index.Index
	_ = index.NewDecoder(bufio.NewReader(f)).Decode(&listed) // The entries come before any extension that it does not know.
	for _, e := range listed.Entries {
		mark(names, e.Name)
	}
	return names
}

func mark(names map[string]bool, name string) {
	for ; name != "." && name != "/" && !names[name]; name = path.Dir(name) {
		names[name] = true
	}
}
