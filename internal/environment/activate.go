package environment

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/redact"
)

// Activation is what activating an environment does.
type Activation struct {
	Variables map[string]string
	// SearchPath is what it puts before the PATH.
	SearchPath []string
	// Withheld names the variables that look like secrets, and so are not among the others.
	Withheld []string
	// blanked has the scripts that hold such a value, without it, by their names in the environment.
	blanked map[string]string
}

const (
	activateWithin = 30 * time.Second
	// endOfPath marks where the PATH that scripts were given begins.
	endOfPath = "/sublet-path"
	// The scripts' own output must not be taken for variables.
	sourceScripts = `for script; do . "$script"; done >&2; exec env -0`
	askPixi       = `hook=$("$1" shell-hook --shell bash --frozen --no-install \
		--manifest-path "$2" --environment "$3") &&
		eval "$hook" >&2 && exec env -0`
)

// Activate works out the variables by activating the environment afresh, in a shell that has none of the user's.
// The scripts of one that was only found are not run, since it may have come with someone else's project.
func (e *Environment) Activate(ctx context.Context) (*Activation, error) {
	vars, scripts := map[string]string{"VIRTUAL_ENV": e.Prefix}, []string{filepath.Join(e.bin(), "activate")}
	if e.Kind != Virtual {
		vars, scripts = e.condaVariables(), e.glob("etc/conda/activate.d/*.sh")
	}
	vars["PATH"] = e.bin() + ":" + endOfPath + ":" + os.Getenv("PATH")
	var args []string
	if pixi := os.Getenv("PIXI_EXE"); e.Kind == Pixi && pixi != "" && os.Getenv("CONDA_PREFIX") == e.Prefix {
		args = []string{askPixi, "bash", pixi, os.Getenv("PIXI_PROJECT_MANIFEST"), os.Getenv("PIXI_ENVIRONMENT_NAME")}
	} else if e.Chosen && len(scripts) > 0 && exists(scripts[0]) {
		args = append([]string{sourceScripts, "bash"}, scripts...)
	}
	if args != nil {
		if err := runShell(ctx, vars, args); err != nil {
			return nil, fmt.Errorf("activating it failed: %w", err)
		}
	}
	if e.Kind == Virtual {
		// Its script names the place where it was made, from which it may have been moved.
		vars["VIRTUAL_ENV"] = e.Prefix
	}
	a := &Activation{Variables: map[string]string{}}
	var secrets []string
	ahead, _, _ := strings.Cut(vars["PATH"], endOfPath)
	for _, dir := range append(filepath.SplitList(ahead), e.bin()) {
		if filepath.IsAbs(dir) && !slices.Contains(a.SearchPath, filepath.Clean(dir)) {
			a.SearchPath = append(a.SearchPath, filepath.Clean(dir))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		switch {
		case !variableName.MatchString(name) || ofTheGuest.MatchString(name):
		case looksSecret(name, vars[name]):
			a.Withheld, secrets = append(a.Withheld, name), append(secrets, vars[name])
		default:
			a.Variables[name] = vars[name]
		}
	}
	a.blanked = e.blank(secrets)
	return a, nil
}

func (e *Environment) glob(pattern string) (paths []string) {
	dir, pattern := filepath.Split(pattern)
	entries, _ := os.ReadDir(filepath.Join(e.Prefix, dir)) // Most environments lack most of these.
	for _, entry := range entries {
		if ok, _ := filepath.Match(pattern, entry.Name()); ok {
			paths = append(paths, filepath.Join(e.Prefix, dir, entry.Name()))
		}
	}
	return paths
}

// condaVariables are conda's own, those of packages, and those of `conda env config vars`.
func (e *Environment) condaVariables() map[string]string {
	vars := map[string]string{"CONDA_PREFIX": e.Prefix, "CONDA_DEFAULT_ENV": filepath.Base(e.Prefix)}
	if e.IsBase() {
		vars["CONDA_DEFAULT_ENV"] = "base"
	}
	for _, file := range e.glob("etc/conda/env_vars.d/*") {
		text, _ := e.read(file) // A file that conda could not read sets nothing.
		_ = json.Unmarshal(text, &vars)
	}
	text, _ := e.read(filepath.Join(e.Prefix, "conda-meta", "state")) // The same.
	_ = json.Unmarshal(text, &struct {
		Vars *map[string]string `json:"env_vars"`
	}{&vars})
	maps.DeleteFunc(vars, func(_, value string) bool { return value == "***unset***" })
	return vars
}

// runShell replaces vars with what bash has once it has run with them.
func runShell(ctx context.Context, vars map[string]string, args []string) error {
	ctx, cancel := context.WithTimeout(ctx, activateWithin)
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", append([]string{"--noprofile", "--norc", "-c"}, args...)...)
	var complaints strings.Builder
	cmd.Env, cmd.Stderr, cmd.WaitDelay = []string{"HOME=" + os.Getenv("HOME")}, &complaints, time.Second
	for name, value := range vars {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	listed, err := cmd.Output()
	if len(listed) == 0 {
		return errors.Join(fmt.Errorf("bash listed no variables, and said %.200q", complaints.String()), err)
	}
	clear(vars)
	for pair := range strings.SplitSeq(string(listed), "\x00") {
		name, value, _ := strings.Cut(pair, "=")
		vars[name] = value
	}
	return nil
}

var (
	variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	// ofTheGuest matches what a shell sets by itself, and what is a member's to say.
	ofTheGuest = regexp.MustCompile(
		`^(_|PATH|HOME|USER|TMPDIR|PWD|OLDPWD|SHLVL|PS1|_OLD_.*|PIXI_EXE|CUDA_VISIBLE_DEVICES|SUBLET_.*)$`)
)

func looksSecret(name, value string) bool {
	isPath := filepath.IsAbs(value) && exists(value)
	return redact.IsValue(value) || redact.IsName(name) && value != "" && !isPath
}

// assignment matches a constant that sh, csh, fish or PowerShell gives to a variable, also in a comment.
var assignment = regexp.MustCompile(
	`((?:setenv|set(?: +-+\w+)+) +([A-Z_][A-Z0-9_]*) +|\b([A-Z_][A-Z0-9_]*) *= *)("[^"$\n]*"|'[^'\n]*'|[^\s"'$;]+)`)

// blankAssigned is for the secrets that activating does not show: those of scripts that are not run.
func blankAssigned(script string) string {
	return assignment.ReplaceAllStringFunc(script, func(text string) string {
		parts := assignment.FindStringSubmatch(text)
		// A shorter one is a switch, or a word of the script's own.
		if value := strings.Trim(parts[4], `"'`); len(value) >= 8 && looksSecret(parts[2]+parts[3], value) {
			return parts[1] + "''"
		}
		return text
	})
}

var activationFiles = []string{
	"bin/*ctivate*", "etc/conda/activate.d/*", "etc/conda/deactivate.d/*", "etc/conda/env_vars.d/*",
}

// blank returns those of the environment's scripts that hold a secret, without it, since they travel with it.
func (e *Environment) blank(secrets []string) map[string]string {
	blanked := map[string]string{}
	for _, pattern := range activationFiles {
		for _, file := range e.glob(pattern) {
			data, _ := e.read(file) // Then it does not travel either.
			text := string(data)
			// A program may have such a name too.
			if strings.ContainsRune(text, 0) {
				continue
			}
			text = blankAssigned(text)
			for _, secret := range secrets {
				// A shorter one would match the scripts' own words.
				if len(secret) >= 4 {
					text = strings.ReplaceAll(text, secret, "")
				}
			}
			if text != string(data) {
				blanked[strings.TrimPrefix(file, e.Prefix+"/")] = text
			}
		}
	}
	return blanked
}
