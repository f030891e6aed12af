package environment

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/ignore"
	"github.com/sublet/sublet/internal/index"
)

var (
	// finder matches the modules with which setuptools, hatch, scikit-build and meson redirect imports.
	finder     = regexp.MustCompile(`^_.*editable.*\.py$`)
	quotedPath = regexp.MustCompile(`'(/[^'\n]+)'|"(/[^"\n]+)"`)
	built      = regexp.MustCompile(`\.so(\.\d+)*$|^_?version\.py$|^__version__\.py$|\.egg-info$`)
)

// Editables lists the directories outside the environment from which it imports.
// It leaves out one that lies inside another, if covers says that all of the other comes along.
func (e *Environment) Editables(covers func(dir string) bool) (dirs []string) {
	for _, site := range e.sitePackages() {
		entries, _ := os.ReadDir(site) // The scan reports that.
		for _, entry := range entries {
			for _, path := range pathsIn(site, entry.Name()) {
				// A finder names a single module without its suffix.
				if info, err := os.Stat(path); err == nil && !info.IsDir() || err != nil && exists(path+".py") {
					path = filepath.Dir(path)
				}
				if exists(path) && !home.Within(home.Resolve(e.Prefix), home.Resolve(path)) && !index.OfTheSystem(path) {
					dirs = append(dirs, filepath.Clean(path))
				}
			}
		}
	}
	dirs = slices.Compact(slices.Sorted(slices.Values(dirs)))
	return slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool {
		return slices.ContainsFunc(dirs, func(top string) bool { return top != dir && home.Within(top, dir) && covers(top) })
	})
}

func pathsIn(site, name string) (paths []string) {
	suffix := filepath.Ext(name)
	if suffix != ".pth" && suffix != ".egg-link" && !finder.MatchString(name) {
		return nil
	}
	text, _ := os.ReadFile(filepath.Join(site, name)) // Python could not read it either.
	if suffix == ".py" {
		for _, quoted := range quotedPath.FindAllStringSubmatch(string(text), -1) {
			paths = append(paths, quoted[1]+quoted[2])
		}
		return paths
	}
	for line := range strings.Lines(string(text)) {
		// A comment or an import statement names no directory that is there.
		if line = strings.TrimSpace(line); filepath.IsAbs(line) {
			paths = append(paths, line)
		} else if strings.HasPrefix(line, "..") && suffix == ".pth" {
			paths = append(paths, filepath.Join(site, line))
		}
	}
	return paths
}

// Built reports whether a name is one that installing makes, git ignores, and importing needs.
func Built(name string) bool { return built.MatchString(filepath.Base(name)) }

// Editable is the layer of one of Editables. As in shipped code, what git ignores is left out.
// Afterwards, failure tells whether the rules for that could be read.
func Editable(dir string, limit uint64) (layer Layer, failure func() error) {
	var mu sync.Mutex
	rules := ignore.NewIn(projectOf(dir), dir)
	skip := func(name string, isDir bool) bool {
		mu.Lock()
		defer mu.Unlock()
		return rules.Skip(name, isDir) && !Built(name)
	}
	source := index.Source{Parts: []index.Part{{From: dir, Skip: skip}}, Programs: true, Limit: limit}
	return Layer{Path: dir, Origin: "editable install", Source: source}, rules.Err
}

// projectOf returns the directory that was installed, of which dir may be only a package or the src.
func projectOf(dir string) string {
	for above := dir; above != filepath.Dir(above); above = filepath.Dir(above) {
		if isProject(above) {
			return above
		}
	}
	return dir
}

func isProject(dir string) bool { return exists(dir, "pyproject.toml") || exists(dir, "setup.py") }
