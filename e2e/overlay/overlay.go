// Package overlay builds the product with some lines changed, to show that a test notices. It changes no file of the repository.
package overlay

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Edit is a change to one package.
type Edit struct{ dir, old, with string }

// Replace is for text that occurs exactly once in a package's files.
func Replace(dir, old, with string) Edit { return Edit{dir, old, with} }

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
		if err := os.WriteFile(copies[path], []byte(strings.Replace(text, e.old, e.with, 1)), 0o600); err != nil {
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
	files, _ := filepath.Glob(filepath.Join(dir, "*.go")) // Then nothing matches.
	found := 0
	for _, file := range slices.DeleteFunc(files, func(file string) bool { return strings.HasSuffix(file, "_test.go") }) {
		data, err := os.ReadFile(cmp.Or(copies[file], file))
		if err != nil {
			return "", "", err
		}
		if n := strings.Count(string(data), e.old); n > 0 {
			path, text, found = file, string(data), found+n
		}
	}
	if found != 1 {
		return "", "", fmt.Errorf("%q is in %s %d times, not once; bring the edit up to date", e.old, e.dir, found)
	}
	return path, text, nil
}
