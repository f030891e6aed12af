// Package overlay builds the product with some lines changed, to show that a test notices.
// It changes no file of the repository.
package overlay

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Edit is a change to one file.
type Edit struct{ dir, old, with string }

// Replace is for text that occurs exactly once in the source under a directory, however that is broken into lines.
func Replace(dir, old, with string) Edit { return Edit{dir, old, with} }

var piece = regexp.MustCompile(`\w+|\S`)

// pattern allows for what wrapping adds: white space, a comma before a closing bracket, and a string in two parts.
func (e Edit) pattern() *regexp.Regexp {
	pieces := piece.FindAllString(e.old, -1)
	for i, text := range pieces {
		if pieces[i] = regexp.QuoteMeta(text); i > 0 && (text == ")" || text == "}") {
			pieces[i] = `(?:,\s*)?` + pieces[i]
		}
	}
	return regexp.MustCompile(strings.Join(pieces, `(?:\s|" ?\+\s+")*`))
}

// Write writes edited copies of files, and returns the file that has the go command use them.
func Write(parent string, edits []Edit) (string, error) {
	dir, err := os.MkdirTemp(parent, "")
	if err != nil {
		return "", err
	}
	copies := map[string]string{}
	for i, e := range edits {
		path, text, err := e.find(copies)
		if err != nil {
			return "", err
		}
		copies[path] = filepath.Join(dir, fmt.Sprint(i, ".go"))
		if err := os.WriteFile(copies[path], []byte(e.pattern().ReplaceAllLiteralString(text, e.with)), 0o600); err != nil {
			return "", err
		}
	}
	overlay := filepath.Join(dir, "overlay.json")
	data, err := json.Marshal(map[string]any{"Replace": copies})
	return overlay, errors.Join(err, os.WriteFile(overlay, data, 0o600))
}

// find returns the file that has the edit's text, as earlier edits have left it.
func (e Edit) find(copies map[string]string) (path, text string, err error) {
	dir, err := filepath.Abs(e.dir)
	if err != nil {
		return "", "", err
	}
	files, _ := doublestar.FilepathGlob(filepath.Join(dir, "**", "*.go")) // Then nothing matches.
	pattern, found := e.pattern(), 0
	for _, file := range slices.DeleteFunc(files, func(file string) bool { return strings.HasSuffix(file, "_test.go") }) {
		data, err := os.ReadFile(cmp.Or(copies[file], file))
		if err != nil {
			return "", "", err
		}
		if n := len(pattern.FindAllIndex(data, -1)); n > 0 {
			path, text, found = file, string(data), found+n
		}
	}
	if found != 1 {
		return "", "", fmt.Errorf("%q is in %s %d times, not once; bring the edit up to date", e.old, e.dir, found)
	}
	return path, text, nil
}
