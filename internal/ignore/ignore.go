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
	"sync"
	"syscall"

	"github.com/go-git/go-git/v5/plumbing/format/gitignore"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/spec"
)

// OutDir is where results are put, and so is never shipped.
const OutDir = "sublet-out"

// files are in order of strength, so a line with ! in .subletignore ships what git ignores.
var files = [...]string{".gitignore", ".subletignore"}

// Rules follows a walk that comes to each directory before what is in it.
type Rules struct {
	dir string
	// above leads from the top of the repository to dir.
	above    []string
	patterns [len(files)][]gitignore.Pattern
	// ignored holds directories that are entered only for the sake of something tracked or wanted; wanted, the way to what a ! in .subletignore names.
	ignored, wanted map[string]bool
	tracked         func() map[string]bool
	err             error
}

// New reads the rules that hold at the top of dir: its own and, inside a git repository, those of the directories above it.
func New(dir string) *Rules {
	r := &Rules{dir: dir, ignored: map[string]bool{}, wanted: map[string]bool{}, tracked: func() map[string]bool { return nil }}
	if top, above := repository(dir); top != "" {
		r.above, r.tracked = above, sync.OnceValue(func() map[string]bool { return tracked(top) })
		r.read(0, excludesFile(top), nil)
		r.read(0, filepath.Join(gitDir(top), "info", "exclude"), nil)
		for depth := range above {
			r.enter(filepath.Join(top, filepath.Join(above[:depth]...)), above[:depth])
		}
		// A directory that was asked for by name is shipped, even if it is itself ignored.
		for i := range r.patterns {
			r.patterns[i] = slices.DeleteFunc(r.patterns[i], func(p gitignore.Pattern) bool { return len(above) > 0 && p.Match(above, true) == gitignore.Exclude })
		}
	}
	r.enter(dir, r.above)
	return r
}

func (r *Rules) enter(dir string, domain []string) {
	for i, name := range files {
		r.read(i, filepath.Join(dir, name), domain)
	}
}

func (r *Rules) read(kind int, file string, domain []string) {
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
		if strings.TrimSpace(line) != "" && !strings.HasPrefix(line, "#") {
			r.patterns[kind] = append(r.patterns[kind], gitignore.ParsePattern(dialect.Replace(line), domain))
		}
		if named, ok := strings.CutPrefix(strings.TrimSpace(line), "!"); ok && kind == 1 {
			mark(r.wanted, path.Dir(path.Join(path.Join(domain...), strings.Trim(named, "/"))))
		}
	}
}

// Skip reports whether a name inside the directory is left out.
func (r *Rules) Skip(name string, isDir bool) bool {
	if base := path.Base(name); base == ".git" || base == OutDir || strings.HasPrefix(base, blob.StagingPrefix) {
		return true
	}
	parts := append(slices.Clone(r.above), strings.Split(name, "/")...)
	whole, own := path.Join(parts...), r.verdict(1, parts, isDir)
	ignored := r.ignored[path.Dir(whole)] || r.verdict(0, parts, isDir) == gitignore.Exclude
	if own == gitignore.Exclude || own == gitignore.NoMatch && ignored && !r.wanted[whole] && !r.tracked()[whole] {
		return true
	}
	if isDir {
		r.ignored[whole] = ignored && own == gitignore.NoMatch
		r.enter(filepath.Join(r.dir, name), parts)
	}
	return false
}

func (r *Rules) verdict(kind int, parts []string, isDir bool) gitignore.MatchResult {
	for _, pattern := range slices.Backward(r.patterns[kind]) {
		if verdict := pattern.Match(parts, isDir); verdict != gitignore.NoMatch {
			return verdict
		}
	}
	return gitignore.NoMatch
}

// Err tells of a file of rules that could not be read.
func (r *Rules) Err() error { return r.err }
