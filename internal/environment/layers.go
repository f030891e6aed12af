package environment

import (
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
)

// Layer is some of what an environment needs, and where.
type Layer struct {
	Path, Origin string
	Source       index.Source
	// Libraries are as a spec's layer has them.
	Libraries []string
}

// staysHome lists what a prefix may hold besides the environment: conda's caches and other environments, and the
// settings and records in which an index's password or a variable's value is kept.
var staysHome = []string{
	"pkgs", "envs", "conda-bld", "conda-meta/state", "conda-meta/history",
	".condarc", "condarc", "condarc.d", ".mambarc", "pip.conf", "uv.toml", ".env", ".git",
}

func (e *Environment) whole(prefix string) index.Part {
	return index.Part{From: prefix, Follow: e.follows, Skip: func(name string, _ bool) bool {
		return slices.Contains(staysHome, name)
	}}
}

// Layers returns the environment itself, and then its interpreter if that lives elsewhere.
func (e *Environment) Layers(a *Activation) ([]Layer, error) {
	if target := home.Resolve(e.Prefix); !e.Chosen && e.hidden(target) && !isOwnDirectory(e.Prefix) {
		return nil, fmt.Errorf("it leads to %s, and %w; activate it to take it", target, errHidden)
	}
	own := Layer{Path: e.Prefix, Origin: e.String(), Source: index.Source{
		Parts: []index.Part{e.whole(e.Prefix)}, Files: maps.Clone(a.blanked), Links: map[string]string{}, Programs: true,
	}}
	if e.Kind != Virtual {
		return []Layer{own}, nil
	}
	// Some people make a virtual environment of the project's own directory.
	if exists(e.Prefix, ".git") || exists(e.Prefix, "pyproject.toml") {
		own.Source.Parts[0].Skip = outsideVirtual
	}
	python, err := e.interpreter()
	if err != nil {
		return nil, err
	}
	return python.layers(own), nil
}

func isOwnDirectory(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir()
}
