package environment

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/words"
)

// Build makes an environment on a member, for one that cannot travel. It goes into the HOME of its setup.
type Build struct {
	// Tool reads the first of Inputs, which are all the project's files that it depends on.
	Tool   string
	Inputs []string
	script string
}

// Each script leaves the commands that activate its environment in $HOME/activate.
const (
	activateVirtual = ` && echo '. "$HOME/environment/bin/activate"' > "$HOME/activate"`
	fromUVLock      = `UV_PROJECT_ENVIRONMENT="$HOME/environment" uv sync --frozen` + activateVirtual
	fromList        = `uv venv --clear %s "$HOME/environment" && uv pip install --python "$HOME/environment" -r %s` +
		activateVirtual
	fromPixiLock = `pixi config set --global detached-environments "$HOME/environment" && ` +
		`pixi shell-hook --shell bash --frozen --environment %s > "$HOME/activate"`
	fromCondaFile = `micromamba create --yes --prefix "$HOME/environment" --file %s && ` +
		`micromamba shell activate --shell bash --prefix "$HOME/environment" > "$HOME/activate"`
)

// LockFiles lists what an environment of this kind can be built from, best first.
func (e *Environment) LockFiles() []string {
	return map[Kind][]string{
		Virtual: {"uv.lock", "pylock.toml", "requirements.txt"},
		Pixi:    {"pixi.lock"},
		Conda:   {"conda-lock.yml", "environment.yml", "environment.yaml"},
	}[e.Kind]
}

// Build returns nil if the project has none of LockFiles.
func (e *Environment) Build(project string) *Build {
	i := slices.IndexFunc(e.LockFiles(), func(name string) bool { return project != "" && exists(project, name) })
	if i < 0 {
		return nil
	}
	lock := e.LockFiles()[i]
	switch {
	case e.Kind == Conda:
		return &Build{"micromamba", withIncluded(project, lock), fmt.Sprintf(fromCondaFile, lock)}
	case e.Kind == Pixi:
		script := fmt.Sprintf(fromPixiLock, words.Quoted(filepath.Base(e.Prefix)))
		return &Build{"pixi", []string{lock, "pixi.toml", "pyproject.toml"}, script}
	case lock == "uv.lock":
		return &Build{"uv", []string{lock, "pyproject.toml", "uv.toml", ".python-version"}, fromUVLock}
	}
	var version string
	if p, err := e.interpreter(); err == nil {
		version = "--python " + words.Quoted(strings.TrimPrefix(p.name, "python"))
	}
	return &Build{"uv", append(withIncluded(project, lock), "uv.toml"), fmt.Sprintf(fromList, version, lock)}
}

var included = regexp.MustCompile(`(?m)(?:^|\s)(?:-r|-c|--requirement|--constraint)[ =]*(\S+)`)

// withIncluded adds to a list of packages those that it includes, and they in turn.
func withIncluded(project, list string) []string {
	names := []string{list}
	for i := 0; i < len(names); i++ {
		text, _ := os.ReadFile(filepath.Join(project, names[i])) // The build reports that.
		for _, match := range included.FindAllStringSubmatch(string(text), -1) {
			name := filepath.Join(filepath.Dir(names[i]), match[1])
			if filepath.IsLocal(name) && exists(project, name) && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// Setup builds the environment, and then runs the work's own setup in it, if there is one.
func (b *Build) Setup(own []string) []string {
	script := fmt.Sprintf(`command -v %[1]s > /dev/null || { echo "this member has no %[1]s, `+
		`which builds the environment from %s; have it installed, or use --environment none" >&2; `+
		`exit 127; }; %s`, b.Tool, b.Inputs[0], b.script)
	if len(own) > 0 {
		script += " && " + enter
	}
	return append([]string{"bash", "-c", script, "bash"}, own...)
}

const enter = `. "$HOME/activate" && exec "$@"`

// EntryPoint goes before each command, to run it in the environment.
func (*Build) EntryPoint() []string { return []string{"bash", "-c", enter, "bash"} }
