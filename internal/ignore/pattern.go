package ignore

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// pattern is one line of rules. As in git, it matches a name and not what lies beneath it. go-git's patterns match
// both, so that with them a line such as !src/ takes back every earlier rule for the files in src.
type pattern struct {
	// under is the directory of the file of rules, from the top. It is "" or ends with a slash.
	under, glob               string
	keeps, anchored, onlyDirs bool
}

// dialect turns git's patterns into doublestar's, which has alternatives in braces and no named classes.
var dialect = strings.NewReplacer(`\\`, `\\`, `\[`, `\[`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`, "[!]",
	`[^\]`, "[]", `[\]`,
	"[:digit:]", "0-9", "[:alpha:]", "a-zA-Z", "[:alnum:]", "a-zA-Z0-9", "[:lower:]", "a-z", "[:upper:]", "A-Z",
	"[:xdigit:]", "0-9a-fA-F", "[:space:]", " \t\r\n", "[:blank:]", " \t")

// parsePattern reports false for a line that can match nothing.
func parsePattern(line, dir string) (p pattern, ok bool) {
	glob := strings.TrimRight(line, " ")
	if strings.HasSuffix(glob, `\`) && glob != line {
		glob += " "
	}
	glob, p.keeps = strings.CutPrefix(glob, "!")
	glob, p.onlyDirs = strings.CutSuffix(glob, "/")
	// To git, dir/** is what is inside dir. doublestar would match dir too.
	if strings.HasSuffix(glob, "/**") {
		glob += "/*"
	}
	p.under, p.anchored, p.glob =
		strings.TrimPrefix(dir+"/", "./"), strings.Contains(glob, "/"), dialect.Replace(strings.TrimPrefix(glob, "/"))
	return p, p.glob != "" && !strings.HasPrefix(line, "#") && doublestar.ValidatePattern(p.glob)
}

func (p pattern) matches(name string, isDir bool) bool {
	name, inside := strings.CutPrefix(name, p.under)
	if !p.anchored {
		name = path.Base(name)
	}
	return inside && (isDir || !p.onlyDirs) && doublestar.MatchUnvalidated(p.glob, name)
}

type verdict int

const (
	unnamed verdict = iota
	excluded
	kept
)

// judge gives the last pattern that matches its way.
func judge(patterns []pattern, name string, isDir bool) verdict {
	for _, p := range slices.Backward(patterns) {
		switch {
		case !p.matches(name, isDir):
		case p.keeps:
			return kept
		default:
			return excluded
		}
	}
	return unnamed
}
