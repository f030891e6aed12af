package systemd

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/sublet/sublet/internal/home"
)

// proxyVariables are those that Go's HTTP client reads, in either case.
var proxyVariables = []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}

// TakeSettings gives a unit the PATH and the proxies of the shell that installs it. A proxy's address may hold a
// password, so those go to a file in the directory private.
//
// Root must run nothing that another account could replace. So its unit gets a copy of such a program, and its guests
// alone get such directories of the PATH.
func (u *Unit) TakeSettings(private string) error {
	environment := callersEnvironment()
	path := environment["PATH"]
	if !asUser() {
		u.Environment = append(u.Environment, home.GuestPathEnv+"="+path)
		path = rootsPath(path, os.Getenv("PATH"))
	}
	u.Environment = append(u.Environment, "PATH="+path)

	if err := os.RemoveAll(environmentFile(u.Name, private)); err != nil {
		return err
	}
	if proxies := proxyLines(environment); proxies != "" {
		u.environmentFile = environmentFile(u.Name, private)
		if err := errors.Join(os.MkdirAll(private, 0o700), home.WriteFile(u.environmentFile, []byte(proxies))); err != nil {
			return err
		}
	}
	if asUser() || !Replaceable(u.Command[0]) {
		return nil
	}
	// The file at that path may have been replaced since this process began.
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	u.Command[0] = filepath.Join(programDir(u.Name), "sublet")
	return errors.Join(os.MkdirAll(string(home.Installed), 0o711), os.MkdirAll(programDir(u.Name), 0o755),
		renameio.WriteFile(u.Command[0], program, 0o755, renameio.WithTempDir(programDir(u.Name))))
}

func environmentFile(name, private string) string { return filepath.Join(private, name+".env") }

func programDir(name string) string { return filepath.Join(string(home.Installed), name+".bin") }

// dropSettings removes the files that TakeSettings has made.
func dropSettings(name, private string) error {
	err := os.RemoveAll(environmentFile(name, private))
	if !asUser() {
		err = errors.Join(err, os.RemoveAll(programDir(name)))
	}
	return err
}

func proxyLines(environment map[string]string) (lines string) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "$", `\$`, "`", "\\`").Replace
	for _, upper := range proxyVariables {
		for _, name := range []string{upper, strings.ToLower(upper)} {
			if value := environment[name]; value != "" {
				lines += name + `="` + escape(value) + "\"\n"
			}
		}
	}
	return lines
}

// rootsPath joins some PATHs, without the directories that another account could change.
func rootsPath(paths ...string) string {
	var safe []string
	for _, dir := range filepath.SplitList(strings.Join(paths, ":")) {
		if filepath.IsAbs(dir) && !slices.Contains(safe, dir) && !Replaceable(dir) {
			safe = append(safe, dir)
		}
	}
	return strings.Join(safe, ":")
}

// Replaceable reports whether an account other than root could change what a path leads to.
func Replaceable(path string) bool {
	for _, path := range []string{filepath.Clean(path), home.Resolve(path)} {
		for ; path != filepath.Dir(path); path = filepath.Dir(path) {
			info, err := os.Lstat(path)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err != nil {
				return true
			}
			stat, ok := info.Sys().(*syscall.Stat_t)
			if !ok || stat.Uid != 0 || info.Mode()&fs.ModeSymlink == 0 && info.Mode().Perm()&0o022 != 0 {
				return true
			}
		}
	}
	return false
}

// callersEnvironment is this process's, with what sudo has taken out of it. sudo itself still has the environment that
// it was started with. A PATH that was given on its command line cannot be told from its own, so the caller's wins.
func callersEnvironment() map[string]string {
	environment := parseEnvironment(os.Environ())
	parent := fmt.Sprint("/proc/", os.Getppid())
	if name, _ := os.ReadFile(parent + "/comm"); string(name) != "sudo\n" { // Then nothing was taken out.
		return environment
	}
	text, _ := os.ReadFile(parent + "/environ") // Only root may read it.
	for name, value := range parseEnvironment(strings.Split(string(text), "\x00")) {
		if name == "PATH" || environment[name] == "" {
			environment[name] = value
		}
	}
	return environment
}

func parseEnvironment(pairs []string) map[string]string {
	environment := map[string]string{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		environment[name] = value
	}
	return environment
}
