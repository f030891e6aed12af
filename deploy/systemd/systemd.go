// Package systemd installs sublet as a unit: of the system for root, and otherwise of the user.
package systemd

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"text/template"

	"github.com/google/renameio/v2"
)

//go:embed sublet.service.tmpl
var text string

// Unit is a service to keep running.
type Unit struct {
	// Name is without its .service.
	Name, Description string
	Command           []string
	// Environment holds KEY=VALUE pairs.
	Environment []string
	// Machine is the id of the only machine on which it is to start, if its file is seen on others too.
	Machine string
	// environmentFile holds the variables that not everyone may read.
	environmentFile string
	// Needs is a pattern. While no file matches it, the unit does not start.
	Needs string
}

// setting is where a unit is to run.
type setting struct{ user, packaged bool }

func asUser() bool { return os.Geteuid() != 0 }

// Flag is what systemctl and journalctl need in order to see the units of this user.
func Flag() string {
	if asUser() {
		return " --user"
	}
	return ""
}

func control(ctx context.Context, args ...string) error {
	args = append(strings.Fields(Flag()), args...)
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %.300s", strings.Join(args, " "), err, bytes.TrimSpace(output))
	}
	return nil
}

// Check says why nothing could be installed here.
func Check(ctx context.Context) error {
	if err := control(ctx, "daemon-reload"); err != nil {
		return fmt.Errorf("systemd is not in reach (%w); "+
			"leave --install out, and have something else keep this command running", err)
	}
	return nil
}

// Active reports whether a unit is running.
func Active(ctx context.Context, name string) bool {
	return control(ctx, "is-active", "--quiet", name+".service") == nil
}

func path(name string) (string, error) {
	if !asUser() {
		return filepath.Join("/etc/systemd/system", name+".service"), nil
	}
	config, err := os.UserConfigDir()
	return filepath.Join(config, "systemd", "user", name+".service"), err
}

// literal is for a path, which is not split into words.
func literal(path string) string { return strings.ReplaceAll(path, "%", "%%") }

// quote keeps a word from being split, or read as a specifier.
func quote(word string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`, "%", "%%").Replace(word) + `"`
}

// Packaged returns the unit's file for a package.
func (u Unit) Packaged() ([]byte, error) { return u.render(setting{packaged: true}) }

func (u Unit) render(in setting) ([]byte, error) {
	var words, environment []string
	for i, word := range u.Command {
		// Only arguments have variables put into them.
		if i > 0 {
			word = strings.ReplaceAll(word, "$", "$$")
		}
		words = append(words, quote(word))
	}
	for _, pair := range u.Environment {
		environment = append(environment, quote(pair))
	}
	var out bytes.Buffer
	err := template.Must(template.New("").Parse(text)).Execute(&out, map[string]any{
		"Name": u.Name, "Description": u.Description, "Command": strings.Join(words, " "), "Environment": environment,
		"Machine": u.Machine, "Needs": literal(u.Needs), "EnvironmentFile": literal(u.environmentFile),
		"User": in.user, "Packaged": in.packaged,
	})
	return out.Bytes(), err
}

// Install writes a unit, has it start at boot, and starts it anew.
// It returns the file, and whether the unit outlasts the user's logins.
func (u Unit) Install(ctx context.Context) (file string, lingers bool, err error) {
	content, errRender := u.render(setting{user: asUser()})
	file, errPath := path(u.Name)
	if err := errors.Join(errRender, errPath); err != nil {
		return "", false, err
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), renameio.WriteFile(file, content, 0o644)); err != nil {
		return "", false, err
	}
	for _, args := range [][]string{{"daemon-reload"}, {"enable", u.Name + ".service"}, {"restart", u.Name + ".service"}} {
		if err := control(ctx, args...); err != nil {
			return "", false, err
		}
	}
	return file, !asUser() || exec.CommandContext(ctx, "loginctl", "--no-ask-password", "enable-linger").Run() == nil, nil
}

// Remove stops and deletes a unit, if it is there and has this in its environment: another home may have a member of
// the same name. private is as for TakeSettings.
func Remove(ctx context.Context, name, pair, private string) error {
	file, err := path(name)
	if err != nil {
		return nil //nolint:nilerr // A user with no home has no units.
	}
	content, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !bytes.Contains(content, []byte(quote(pair))) {
		return nil
	}
	if err = errors.Join(err, control(ctx, "disable", "--now", name+".service")); err != nil {
		return err
	}
	return errors.Join(os.Remove(file), dropSettings(name, private), control(ctx, "daemon-reload"))
}
