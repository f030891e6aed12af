//go:build linux

package guides

import (
	"fmt"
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
	guides, _ := filepath.Glob(docs + "guides/*.md")
	return slices.Concat([]string{readme}, manual, guides)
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

func TestEveryCommandIsListed(t *testing.T) {
	listed := strings.Join(all("(?m)^\\| (`.*?`) \\|", read(t, docs+"commands.md")), " ")
	for _, command := range all(`(?m)^  ([a-z]+)  `, harness.New(t).Run("--help")) {
		if command != "help" && !regexp.MustCompile("`"+command+`\b`).MatchString(listed) {
			t.Errorf("commands.md lacks %s", command)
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
					helps[command] = f.Run(append(strings.Fields(command), "--help")...)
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

func TestEverySettingIsListedWithItsDefault(t *testing.T) {
	t.Parallel()
	f, page := harness.New(t), read(t, docs+"settings.md")
	f.Up(0)
	settings := slices.Collect(strings.Lines(f.Run("settings")))[1:]
	for _, line := range settings {
		fields := strings.Fields(line)
		if row := fmt.Sprintf("| `%s` | %s |", fields[0], fields[2]); !strings.Contains(page, row) {
			t.Errorf("settings.md lacks %s", row)
		}
	}
	if rows := strings.Count(page, "\n| `"); rows != len(settings) {
		t.Errorf("settings.md lists %d settings, and there are %d", rows, len(settings))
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

func TestREADME(t *testing.T) {
	needPython(t)
	r := newReader(t)
	_, tour, _ := strings.Cut(read(t, readme), "\n## Run something\n")
	tour, _, _ = strings.Cut(tour, "\n## ")
	var training *harness.Process
	for _, found := range block.FindAllStringSubmatch(tour, -1) {
		for _, command := range all(`(?m)^(.+?)(?: +# .*)?$`, found[2]) {
			switch {
			case serving.MatchString(command):
				r.run("", command+upFlags+" --http 127.0.0.1:0", "ready")
			case strings.HasPrefix(command, "sublet run "):
				// However slow the other commands are, it is still running.
				training = r.start("", command+" --steps 100000")
				training.AwaitOutput("starting on m1")
			default:
				r.run("", command, "")
			}
		}
	}
	if training == nil {
		t.Fatalf("the README runs nothing:\n%s", tour)
	}
	training.AwaitOutput(`resuming on m2 from step \d+, saved when asked to stop`)
}
