package ignore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/config"

	pb "github.com/sublet/sublet/proto/sublet/v1"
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

// commonDir is where a linked working tree keeps what it shares with the main one.
func commonDir(top string) string {
	dir := gitDir(top)
	text, _ := os.ReadFile(filepath.Join(dir, "commondir")) // Any other has it all in its own.
	to := strings.TrimSpace(string(text))
	if filepath.IsAbs(to) {
		return to
	}
	return filepath.Join(dir, to)
}

// excludesFile is the user's list for all their repositories.
func excludesFile(top string) string {
	home, _ := os.UserHomeDir() // Then the files below are not found.
	own := filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "git")
	file := filepath.Join(own, "ignore")
	for _, name := range []string{
		filepath.Join(own, "config"), filepath.Join(home, ".gitconfig"), filepath.Join(commonDir(top), "config"),
	} {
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

// git asks about the working tree that dir is in. Variables that a hook has set would name some other one.
func git(ctx context.Context, dir string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "git", append([]string{"--no-optional-locks", "-C", dir}, args...)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return name == "GIT_DIR" || name == "GIT_WORK_TREE" || name == "GIT_INDEX_FILE"
	})
	out, err := cmd.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		first, _, _ := strings.Cut(string(failed.Stderr), "\n")
		err = fmt.Errorf("git says %q", first)
	}
	return string(out), err
}

// track notes what git tracks in dir, whose name from the top is under, with the directories on the way.
func (r *Rules) track(dir, under string) {
	listed, err := git(context.Background(), dir, "ls-files", "-z")
	r.gitErr = cmp.Or(r.gitErr, err)
	for name := range strings.SplitSeq(listed, "\x00") {
		if name != "" {
			mark(r.tracked, path.Join(under, name))
		}
	}
}

// Revision returns the commit that the directory is a checkout of, or nil. Files that git neither tracks nor ignores
// make it dirty too, since they are shipped.
func (r *Rules) Revision(ctx context.Context) *pb.Revision {
	// A directory of which the repository around it tracks nothing has nothing to do with its commit.
	if len(r.tracked) == 0 || r.above != "." && !r.tracked[r.above] {
		return nil
	}
	status, err := git(ctx, r.dir, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal",
		"--", ".", ":(exclude,glob)**/"+OutDir+"/**")
	r.gitErr = cmp.Or(r.gitErr, err)
	revision := &pb.Revision{}
	for line := range strings.Lines(status) {
		if commit, ok := strings.CutPrefix(line, "# branch.oid "); ok && !strings.Contains(commit, "initial") {
			revision.Commit = strings.TrimSpace(commit)
		}
		revision.Dirty = revision.GetDirty() || line[0] != '#'
	}
	if revision.GetCommit() == "" {
		return nil
	}
	return revision
}

// GitErr says why git could not be asked. Then the files of rules alone have decided.
func (r *Rules) GitErr() error { return r.gitErr }

func mark(names map[string]bool, name string) {
	for ; name != "." && name != "/" && !names[name]; name = path.Dir(name) {
		names[name] = true
	}
}
