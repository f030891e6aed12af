package fleet

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// IsOutput reports whether a name matches one of a task's patterns, or is in a directory that does. With no patterns, all but its inputs is output.
func IsOutput(patterns []string, name string) bool {
	if top, _, _ := strings.Cut(name, "/"); top == InputsDir {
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
