// Package environment finds the conda or virtual environment that work is submitted from, and all that a guest needs
// in order to run in it: its files, its interpreter, its editable installs and the variables that activation sets.
package environment

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// None is what a user names in place of a path, to go without.
const None = "none"

// Kind is a family of environments.
type Kind string

// Mamba's are conda's.
const (
	Conda   Kind = "conda"
	Pixi    Kind = "pixi"
	Virtual Kind = "virtual"
)

// Environment is one on this machine.
type Environment struct {
	Kind Kind
	// Prefix is its absolute path, as its user knows it.
	Prefix string
	// Chosen means that its user has activated or named it, and so trusts its scripts.
	Chosen bool
}

func (e *Environment) String() string { return string(e.Kind) + " environment" }

func exists(parts ...string) bool {
	_, err := os.Stat(filepath.Join(parts...))
	return err == nil
}

func at(prefix string, chosen bool) *Environment {
	switch {
	case !filepath.IsAbs(prefix):
		return nil
	case exists(prefix, "pyvenv.cfg"):
		return &Environment{Virtual, filepath.Clean(prefix), chosen}
	case exists(prefix, "conda-meta", "pixi"):
		return &Environment{Pixi, filepath.Clean(prefix), chosen}
	case exists(prefix, "conda-meta"):
		return &Environment{Conda, filepath.Clean(prefix), chosen}
	}
	return nil
}

// Open returns the environment at an absolute path.
func Open(prefix string) (*Environment, error) {
	if e := at(prefix, true); e != nil {
		return e, nil
	}
	if !exists(prefix) {
		return nil, fmt.Errorf("there is no %s; give an environment's path, as `conda env list` shows it, or none", prefix)
	}
	return nil, fmt.Errorf("%s is no conda, pixi or virtual environment; name the directory that holds "+
		"conda-meta or pyvenv.cfg", prefix)
}

// Find returns the active environment, or else the project's, or nil. project may be "".
// Conda's base is active in many people's every shell, and so yields to the project's.
func Find(project string) *Environment {
	active := Active()
	if own := OfProject(project); own != nil && (active == nil || active.IsBase()) {
		return own
	}
	return active
}

// Active returns the environment that this process was started in. Of two, that is the first on the PATH.
func Active() *Environment {
	virtual, conda := at(os.Getenv("VIRTUAL_ENV"), true), at(os.Getenv("CONDA_PREFIX"), true)
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		for _, e := range []*Environment{virtual, conda} {
			if e != nil && filepath.Clean(dir) == e.bin() {
				return e
			}
		}
	}
	return nil
}

// OfProject returns the .venv of a directory or, within a git repository, of the nearest one above it.
func OfProject(project string) *Environment {
	if project == "" {
		return nil
	}
	if e := at(filepath.Join(project, ".venv"), false); e != nil {
		return e
	}
	var nearest *Environment
	for dir := project; !exists(dir, ".git"); {
		if dir == filepath.Dir(dir) {
			return nil
		}
		if dir = filepath.Dir(dir); nearest == nil {
			nearest = at(filepath.Join(dir, ".venv"), false)
		}
	}
	return nearest
}

func (e *Environment) bin() string { return filepath.Join(e.Prefix, "bin") }

// IsBase reports whether it is the installation of conda or mamba itself.
func (e *Environment) IsBase() bool {
	return e.Kind == Conda && (exists(e.Prefix, "condabin") || exists(e.Prefix, "pkgs"))
}

var word = regexp.MustCompile(`[\w.+-]+`)

// mentioned returns the words of a command, and of the start of each script that it names.
func mentioned(project string, command []string) (all []string) {
	for _, arg := range command {
		all = append(all, word.FindAllString(arg, -1)...)
		for _, name := range strings.Fields(arg) {
			if !filepath.IsAbs(name) {
				name = filepath.Join(project, name)
			}
			all = append(all, word.FindAllString(script(name), -1)...)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(all)))
}

func script(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 32<<10)) // What was read will do.
	if !strings.HasPrefix(string(text), "#!") && filepath.Ext(path) != ".sh" {
		return ""
	}
	return string(text)
}

// UsedBy reports whether a command, or a script that it names, mentions one of the environment's programs.
func (e *Environment) UsedBy(project string, command []string) bool {
	return slices.ContainsFunc(mentioned(project, command), func(name string) bool {
		info, err := os.Stat(filepath.Join(e.bin(), name))
		return err == nil && !info.IsDir()
	})
}

var installers = []string{"pip", "pip3", "uv", "venv", "virtualenv", "poetry", "conda", "mamba", "micromamba", "pixi"}

// Installs reports whether a setup makes an environment of its own, or installs into one.
func Installs(project string, setup []string) bool {
	return slices.ContainsFunc(mentioned(project, setup),
		func(name string) bool { return slices.Contains(installers, name) })
}
