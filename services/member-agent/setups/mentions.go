//go:build linux

package setups

import (
	"bytes"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Linux tells nobody that a file's size or time has been looked at, short of tracing every call of the setup, which
// would change how it runs. So the setup's own text is read: its command, and the shipped scripts that it has opened.

const maxScriptBytes, maxPatterns = 4 << 20, 64

var (
	shellTypes  = []string{".sh", ".bash", ".zsh"}
	scriptTypes = []string{".py", ".pl", ".rb", ".js", ".mjs", ".r", ".R", ".jl", ".lua", ".cmake"}

	// readsStatus matches the ways in which shells and scripts come by a size or a time, of whichever file.
	readsStatus = regexp.MustCompile(`(?m)(^|[^\w.-])(ls|du|find|g?make|ninja|rsync|tree|-nt|-ot)($|[^\w.(-])|` +
		`\b(date|touch)\b[^\n;|&]*\s(-\w*r|--reference)\b|\b(cp|mv)\b[^\n;|&]*\s(-\w*u\w*|--update)\b|` +
		`\b[fl]?stat(Sync)?\b|(\b|_|get|file)[mc]time|st_size|getsize|filesize|[fF]ile\.(info|size)`)
	comments = regexp.MustCompile(`(?m)^\s*#.*`)
	words    = regexp.MustCompile(`[\w.+]+`)
	patterns = regexp.MustCompile(`[^\s/"'=;:|&<>()]*[*?][^\s/"';|&<>()]*`)
)

// mentioned lists the shipped files that a setup may have looked at without opening them, since it names them or has a
// pattern for them. One that reads sizes or times may have looked at everything.
func mentioned(dir string, spec *pb.Spec, shipped *pb.Manifest, opened []string) (names []string) {
	shell, other, ok := readScripts(dir, shipped, opened)
	shell = strings.Join(spec.GetSetup(), " ") + "\n" + shell
	text := shell + other
	globs := slices.Compact(slices.Sorted(slices.Values(patterns.FindAllString(shell, -1))))
	if !ok || len(globs) > maxPatterns || readsStatus.MatchString(text) {
		return []string{everything}
	}
	known := fleet.Set{}
	learn := func(text string) {
		for _, word := range words.FindAllString(text, -1) {
			known.Add(word)
		}
	}
	learn(text)
	for _, value := range spec.GetEnv() {
		learn(value)
	}
	// To look at a link is to look at what it leads to.
	for _, e := range shipped.GetEntries() {
		learn(string(e.GetTarget()))
	}
	for name := range content.Files(shipped) {
		base := path.Base(name)
		unnamed := slices.ContainsFunc(words.FindAllString(base, -1), func(word string) bool { return !known.Has(word) })
		if !unnamed || slices.ContainsFunc(globs, func(glob string) bool {
			matches, err := path.Match(glob, base)
			return matches || err != nil
		}) {
			names = append(names, name)
		}
	}
	return names
}

// readScripts returns the text of the shell scripts among some files, and of the other scripts, less their comments. It
// reports whether it could read them all.
func readScripts(dir string, shipped *pb.Manifest, names []string) (shell, other string, ok bool) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return "", "", false
	}
	defer root.Close()
	var shells, others strings.Builder
	files := content.Files(shipped)
	for _, name := range names {
		kind, into := path.Ext(name), &shells
		if slices.Contains(scriptTypes, kind) {
			into = &others
		} else if kind != "" && !slices.Contains(shellTypes, kind) {
			continue
		}
		if files[name] == nil {
			continue
		}
		text, err := readScript(root, name)
		if err != nil || shells.Len()+others.Len()+len(text) > maxScriptBytes {
			return "", "", false
		}
		into.WriteString(comments.ReplaceAllString(string(text), "") + "\n")
	}
	return shells.String(), others.String(), true
}

// readScript takes a file with no extension for a script only if it begins like one.
func readScript(root *os.Root, name string) ([]byte, error) {
	f, err := content.OpenToRead(root, name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	start := make([]byte, 2)
	if _, _ = f.ReadAt(start, 0); path.Ext(name) == "" && !bytes.Equal(start, []byte("#!")) {
		return nil, nil
	}
	return io.ReadAll(io.LimitReader(f, maxScriptBytes+1))
}
