package environment

import (
	"debug/elf"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/home"
)

// An environment names files outside itself, by links, .pth files and its programs' headers. One that was only found
// may have come with someone else's project, so those names are not its user's word.

// stores are the hidden places of a home in which tools keep interpreters, environments and packages.
var stores = []string{
	".pyenv/versions", ".asdf/installs", ".rye/py", ".virtualenvs", ".linuxbrew",
	".conda/envs", ".conda/pkgs", ".mamba/envs", ".mamba/pkgs", ".micromamba/envs", ".micromamba/pkgs", ".pixi/envs",
	".local/lib", ".local/share/uv/python", ".local/share/mise/installs", ".local/share/pdm/python",
	".local/share/hatch", ".local/share/pypoetry/python", ".local/share/virtualenvs",
	".local/share/mamba/envs", ".local/share/mamba/pkgs",
	".cache/uv/archive-v0", ".cache/rattler/cache/pkgs", ".cache/pypoetry/virtualenvs",
}

var (
	module = regexp.MustCompile(`\.(py[ic]?|so(\.\d+)*)$`)

	errHidden    = errors.New("it is hidden in your home directory, as keys are")
	errNotSource = errors.New("it is not the source of a Python project")
)

// inHome returns a path's name in the user's home, or "".
func inHome(path string) string {
	user, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	for _, top := range []string{filepath.Clean(user), home.Resolve(user)} {
		if name, ok := strings.CutPrefix(path, top+"/"); ok {
			return name
		}
	}
	return ""
}

func inStore(path string) bool {
	return slices.ContainsFunc(stores, func(store string) bool { return home.Within(store, inHome(path)) })
}

// hidden reports whether a path is, or leads to, something hidden in the home that is no store. The directory that
// holds the environment does not count, since its user works there.
func (e *Environment) hidden(path string) bool {
	own := filepath.Dir(e.Prefix)
	if e.Chosen && filepath.Base(own) == "envs" {
		own = filepath.Dir(own)
	}
	return slices.ContainsFunc([]string{path, home.Resolve(path)}, func(path string) bool {
		beside := inHome(own) != "" && (home.Within(own, path) || home.Within(home.Resolve(own), path))
		return strings.HasPrefix(inHome(path), ".") && !inStore(path) && !beside
	})
}

// follows reports whether a link may bring along the file that it leads to.
func (e *Environment) follows(target string) bool {
	return !e.hidden(target) && (e.Chosen || inStore(target) || module.MatchString(target) || isProgram(target))
}

func isProgram(path string) bool {
	// Opening a FIFO would wait for ever.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := elf.Open(path)
	return err == nil && f.Close() == nil
}

// read returns one of the environment's files, unless it is a link that may not be followed.
func (e *Environment) read(file string) ([]byte, error) {
	if target := home.Resolve(file); !home.Within(home.Resolve(e.Prefix), target) && !e.follows(target) {
		return nil, &fs.PathError{Op: "following the link", Path: file, Err: fs.ErrPermission}
	}
	return os.ReadFile(file)
}

// CheckEditable says why one of Editables may not come along unasked.
func (e *Environment) CheckEditable(dir string) error {
	if e.hidden(dir) {
		return errHidden
	}
	if dir = home.Resolve(dir); e.Chosen {
		return nil
	}
	project := projectOf(dir)
	// A stray setup.py in the home does not make a project of all that is there.
	user, _ := os.UserHomeDir() // Then nothing is above it.
	if !isProject(project) || home.Within(project, home.Resolve(user)) || !holdsModules(dir, 3) {
		return errNotSource
	}
	return nil
}

func holdsModules(dir string, depth int) bool {
	entries, _ := os.ReadDir(dir) // Python could not import from it either.
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		if entry.IsDir() {
			return depth > 0 && holdsModules(filepath.Join(dir, entry.Name()), depth-1)
		}
		return module.MatchString(entry.Name())
	})
}
