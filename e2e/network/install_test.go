//go:build linux

package network

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// host is a machine whose systemctl and loginctl only note how they are called.
type host struct {
	*machine
	// units and home are where an install is expected to put things, and flag what it must give systemd's tools.
	units, home string
	flag        []string
}

const fakeControl = `#!/bin/sh
echo "${0##*/} $*" >>"${0%/*}/../calls"
case "$*" in *is-active*) exit 3 ;; esac
test ! -e "${0%/*}/../no-systemd"
`

// newHostFor leaves the choice of home to sublet. Root's directories are empty ones that only this machine sees.
func newHostFor(t *testing.T, root bool) host {
	need(t, "systemd-analyze")
	m := newMachine(t)
	m.Write("fake/systemctl", fakeControl)
	m.Write("fake/loginctl", fakeControl)
	// The home's name has what a unit must quote.
	account := m.Path(`100% "my" $HOME`)
	m.Env = words("PATH="+m.Path("fake")+":"+os.Getenv("PATH"), "HOME="+account, "SUBLET_HOME=", "SUDO_USER=",
		"XDG_CONFIG_HOME="+m.Path("config"), "XDG_RUNTIME_DIR="+m.Dir)
	m.isolate("--mount")
	m.must("sh", "-ec", "mount -t tmpfs tmpfs /etc/systemd; mount -t tmpfs tmpfs /var/lib")
	if root {
		return host{m, "/etc/systemd/system", "/var/lib/sublet", nil}
	}
	m.enter = slices.Concat(m.enter, asUser)
	return host{m, m.Path("config/systemd/user"), filepath.Join(account, ".local/state/sublet"), words("--user")}
}

var quoted = regexp.MustCompile(`"(\\.|[^"\\])*"`)

// runUnit checks a unit with systemd's own parser, and then starts it as systemd would.
func (h host) runUnit(name string) *harness.Process {
	h.t.Helper()
	file := filepath.Join(h.units, name+".service")
	if _, stderr, code := h.exec(slices.Concat(words("systemd-analyze", "verify"), h.flag, words(file))...); code != 0 ||
		strings.Contains(stderr, name) {
		h.t.Errorf("systemd-analyze exited with %d:\n%s", code, stderr)
	}
	systemctl := strings.Join(append(words("systemctl"), h.flag...), " ")
	contains(h.t, h.read("calls"), systemctl+" enable "+name+".service\n"+systemctl+" restart "+name+".service\n")
	unit, settings := h.must("cat", file), map[string][]string{}
	if strings.Contains(unit, "sublet1_") {
		h.t.Errorf("the token is in the unit:\n%s", unit)
	}
	for line := range strings.Lines(unit) {
		key, value, _ := strings.Cut(line, "=")
		for _, word := range quoted.FindAllString(value, -1) {
			word, err := strconv.Unquote(strings.ReplaceAll(word, "%%", "%"))
			if h.Must(err); key == "ExecStart" {
				word = strings.ReplaceAll(word, "$$", "$")
			}
			settings[key] = append(settings[key], word)
		}
	}
	p := h.awaitOutput(h.start(slices.Concat(words("env", "-i", "--chdir", "/"), settings["Environment"],
		settings["ExecStart"])...), "\nready")
	contains(h.t, p.Output(), "in "+h.home)
	return p
}

func asRootAndAsUser(t *testing.T, test func(*testing.T, host)) {
	t.Parallel()
	for _, who := range words("root", "user") {
		t.Run(who, func(t *testing.T) {
			t.Parallel()
			test(t, newHostFor(t, who == "root"))
		})
	}
}

func TestJoinInstalls(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T, h host) {
		admin, _ := found(t)
		join := words("join", admin.invite("member", "lab"), "--owner", "admin", "--label", "room=4", "--install")
		h.Write("no-systemd", "")
		h.says(1, join, "systemd is not in reach")
		h.Must(os.Remove(h.Path("no-systemd")))
		h.says(0, join, "joined as the member lab", "installed and started")
		if lingers := strings.Contains(h.read("calls"), "enable-linger"); lingers != (h.flag != nil) {
			t.Errorf("it called:\n%s", h.read("calls"))
		}
		agent := h.runUnit("sublet-agent-lab")
		if facts := admin.member("lab").GetFacts(); facts.GetLabels()["room"] != "4" || facts.GetOwner() != "admin" {
			t.Errorf("it lends as %v", facts)
		}
		contains(t, h.run("doctor"), "lab")

		h.run("leave", "--purge")
		h.checkLeft(agent)
		contains(t, h.read("calls"), "disable --now sublet-agent-lab.service")
		if left := h.must("ls", h.units); left != "" {
			t.Errorf("%s is still installed", left)
		}
	})
}

func TestUpInstalls(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T, h host) {
		address := newHost() + clientPort
		install := words("up", "--members", "0", "--listen", address, "--set", "hold=42s", "--install")
		h.says(0, install, "installed and started")
		contains(t, h.runUnit("sublet").Output(), address)
		contains(t, h.run("settings"), "42s")
		// systemd does not say that the running fleet is its own.
		h.says(1, install, "stop it, then install")
	})
}
