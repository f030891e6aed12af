package definition

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// MirroredFile lists the files that a rank has been given from rank 0.
const MirroredFile = ".sublet-rank0"

// A Slurm job asks to be requeued by leaving RequeueFile and exiting with RequeueCode. Any code could be a script's
// own, so the code alone does not ask for that.
const (
	RequeueFile = ".sublet-requeue"
	RequeueCode = 249
)

// WholeDirectory follows a directory's name and a slash, to ask its member for all of it and not only a
// subtask's output.
const WholeDirectory = "all"

// IsInput reports whether a name is among the outputs of earlier steps.
func IsInput(name string) bool { return strings.HasPrefix(name+"/", InputsDir+"/") }

// IsOutput reports whether a name matches one of a task's patterns, or is in a directory that does.
// With no patterns, all but its inputs is output.
func IsOutput(patterns []string, name string) bool {
	if IsInput(name) || name == MirroredFile || name == RequeueFile {
		return false
	}
	for ; len(patterns) > 0; name = path.Dir(name) {
		if slices.ContainsFunc(patterns, func(pattern string) bool {
			return pattern == name || doublestar.MatchUnvalidated(pattern, name) && name != "."
		}) {
			return true
		}
		if name == "." {
			return false
		}
	}
	return true
}

// Unmatched returns the patterns that name none of these.
func Unmatched(patterns, names []string) []string {
	return slices.DeleteFunc(slices.Clone(patterns), func(pattern string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return IsOutput([]string{pattern}, name) })
	})
}
