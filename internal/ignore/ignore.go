// Package ignore says what is left out of a shipped directory.
package ignore

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/spec"
)

// OutDir is where results are put, and so is never shipped.
const OutDir = "sublet-out"

// The kinds of rules, in order of strength, so a line with ! in .subletignore ships what git ignores.
const gits, own = 0, 1

var files = [...]string{gits: ".gitignore", own: ".subletignore"}

// Rules follows a walk that comes to each directory before what is in it.
// It keeps names as they are from the top of the repository.
type Rules struct {
	dir string
	// above leads from the top of the repository to dir.
	above    string
	patterns [len(files)][]pattern
	// entered holds directories that are excluded, and entered only for the sake of something tracked or wanted,
	// and those that .subletignore has kept.
	entered map[string]verdict
	// wanted holds the way to what a ! in .subletignore names.
	wanted      map[string]bool
	tracked     map[string]bool
	also        map[string]bool
	err, gitErr error
}

// New reads the rules that hold at the top of dir: its own and, inside a git repository,
// those of the directories above it.
func New(dir string) *Rules { return NewIn(dir, dir) }

// NewIn is New for a directory at or beneath a project's top, whose rules hold even where that is no repository.
func NewIn(project, dir string) *Rules {
	r := &Rules{dir: dir, above: ".", entered: map[string]verdict{}, wanted: map[string]bool{}, tracked: map[string]bool{}}
	top, steps := repository(dir)
	inRepository := top != ""
	if inRepository {
		r.read(gits, excludesFile(top), ".")
		r.read(gits, filepath.Join(commonDir(top), "info", "exclude"), ".")
	} else if down, ok := strings.CutPrefix(dir, project+"/"); ok {
		top, steps = project, strings.Split(down, "/")
	}
	for _, step := range steps {
		r.enter(filepath.Join(top, r.above), r.above)
		r.above = path.Join(r.above, step)
		r.admit(r.above)
	}
	if inRepository {
		r.track(dir, r.above)
	}
	r.enter(dir, r.above)
	return r
}

// Also keeps names that only git's rules leave out, with all that is in them.
func (r *Rules) Also(names []string) {
	r.also = map[string]bool{}
	for _, name := range names {
		if whole := path.Join(r.above, name); whole != r.above {
			r.also[whole] = true
			mark(r.wanted, path.Dir(whole))
		}
	}
}

// admit drops the patterns that exclude a directory on the way to the one that was asked for,
// which is shipped even if it is ignored.
func (r *Rules) admit(name string) {
	for kind, patterns := range r.patterns {
		if judge(patterns, name, true) == excluded {
			r.patterns[kind] = slices.DeleteFunc(patterns, func(p pattern) bool { return !p.keeps && p.matches(name, true) })
		}
	}
	if judge(r.patterns[own], name, true) == kept || r.entered[path.Dir(name)] == kept {
		r.entered[name] = kept
	}
}

func (r *Rules) enter(dir, name string) {
	for kind, file := range files {
		r.read(kind, filepath.Join(dir, file), name)
	}
}

func (r *Rules) read(kind int, file, under string) {
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return
	}
	if err != nil {
		r.err = cmp.Or(r.err, fmt.Errorf("%w; without it, there is no telling what to leave out", err))
		return
	}
	text, err := spec.Text(data)
	if err != nil {
		text = strings.ReplaceAll(string(data), "\r\n", "\n") // Git takes names in any encoding.
	}
	for line := range strings.SplitSeq(text, "\n") {
		if p, ok := parsePattern(line, under); ok {
			r.patterns[kind] = append(r.patterns[kind], p)
		}
		if named, ok := strings.CutPrefix(strings.TrimSpace(line), "!"); ok && kind == own {
			mark(r.wanted, path.Dir(path.Join(under, strings.Trim(named, "/"))))
		}
	}
}

// Skip reports whether a name inside the directory is left out.
func (r *Rules) Skip(name string, isDir bool) bool {
	if base := path.Base(name); base == ".git" || base == OutDir || strings.HasPrefix(base, content.StagingPrefix) {
		return true
	}
	whole := path.Join(r.above, name)
	said := judge(r.patterns[own], whole, isDir)
	if said == excluded {
		return true
	}
	// A directory's verdict holds for all that is in it, whatever git's rules say of that.
	if said = cmp.Or(said, r.entered[path.Dir(whole)]); said == unnamed &&
		judge(r.patterns[gits], whole, isDir) == excluded {
		said = excluded
	}
	if said == excluded && r.also[whole] {
		said = kept
	}
	if said == excluded && !r.wanted[whole] && !r.tracked[whole] {
		return true
	}
	if isDir {
		r.entered[whole] = said
		dir := filepath.Join(r.dir, name)
		// A submodule, or any repository inside another, has an index of its own.
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			r.read(gits, filepath.Join(commonDir(dir), "info", "exclude"), whole)
			r.track(dir, whole)
		}
		r.enter(dir, whole)
	}
	return false
}

// Err tells of a file of rules that could not be read.
func (r *Rules) Err() error { return r.err }
