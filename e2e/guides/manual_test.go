//go:build linux

package guides

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

const (
	readme = "../../README.md"
	docs   = "../../docs/"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func pages() []string {
	manual, _ := filepath.Glob(docs + "*.md") // Only a bad pattern fails.
	return append(manual, readme)
}

// all returns what the first group of a pattern matches.
func all(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// anchors names a page's headings as GitHub does.
func anchors(page string) (names []string) {
	dropped := regexp.MustCompile(`[^\w -]`)
	for _, heading := range all(`(?m)^#+ (.*)`, block.ReplaceAllString(page, "")) {
		names = append(names, strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return names
}

func TestLinks(t *testing.T) {
	contents := read(t, readme)
	for _, page := range pages() {
		if page != readme && !strings.Contains(contents, "]("+strings.TrimPrefix(page, "../../")+")") {
			t.Errorf("the README does not list %s", page)
		}
		for _, link := range all(`\]\(([^):]+)\)`, read(t, page)) {
			target, anchor, _ := strings.Cut(link, "#")
			if target == "" {
				target = filepath.Base(page)
			}
			target = filepath.Join(filepath.Dir(page), target)
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.Contains(anchors(read(t, target)), anchor) {
				t.Errorf("%s links to %s, which is not there", page, link)
			}
		}
	}
}

// Many examples need cards, systemd or other machines, so they are only held against the help.
func TestExamplesNameRealFlags(t *testing.T) {
	f, helps := harness.New(t), map[string]string{}
	for _, page := range pages() {
		for _, found := range block.FindAllStringSubmatch(read(t, page), -1) {
			for _, line := range all(`(?m)^(?:\w*\$ +)?sublet (.*?)(?: -- .*| +# .*)?$`, found[2]) {
				command := regexp.MustCompile(`^[a-z]+( [a-z]+\b)?`).FindString(line)
				if helps[command] == "" {
					helps[command] = f.Run(strings.Fields("help " + command)...)
				}
				for _, flag := range all(` (--[a-z-]+)`, line) {
					if !slices.Contains(all(`(?m)^ +(?:-\w, )?(--[a-z-]+)`, helps[command]), flag) {
						t.Errorf("%s gives %s to sublet %s, which has no such flag", page, flag, command)
					}
				}
			}
		}
	}
}

func TestDefinitionsAreAccepted(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(1, harness.Calm...)
	f.Must(os.MkdirAll(f.Path("project"), 0o700))
	for _, page := range pages() {
		for _, found := range block.FindAllStringSubmatch(read(t, page), -1) {
			// The guides' files start with their names, and are applied when those are followed.
			if found[1] == "yaml" && !strings.HasPrefix(found[2], "# ") {
				f.Run("apply", "--dry-run", "-f", f.Write("project/page.yaml", found[2]))
			}
		}
	}
}
