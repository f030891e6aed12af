//go:build vm

package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// fleet runs on the host, so that only the member is emulated.
type fleet struct {
	machine
	program, home string
}

func newFleet(m machine, program string) (f fleet, stop func()) {
	f = fleet{m, program, m.t.TempDir()}
	return f, f.up()
}

func (f fleet) in(t *testing.T) fleet {
	f.t = t
	return f
}

func (f fleet) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, f.program, args...)
	cmd.Dir, cmd.Env = f.dir, append(os.Environ(), "SUBLET_HOME="+f.home)
	return cmd
}

// up is patient with a slow member, and leaves guests where they are however busy its owner is.
func (f fleet) up() (stop func()) {
	args := []string{"up", "--members", "0", "--listen", "127.0.0.1:" + f.busPort, "--advertise", busInside, "--http", ""}
	const settings = "replace=5m lost_after=20m move_timeout=10m owner_share=0 owner_psi=1 paused=true"
	for setting := range strings.FieldsSeq(settings) {
		args = append(args, "--set", setting)
	}
	stop = background(f.t, f.command(context.WithoutCancel(f.t.Context()), args...))
	f.says(`paused +true`, "settings")
	return stop
}

func (f fleet) trySublet(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(f.t.Context()), patience)
	defer cancel()
	return output(f.command(ctx, args...))
}

func (f fleet) sublet(args ...string) string {
	f.t.Helper()
	said, err := f.trySublet(args...)
	must(f.t, err)
	return said
}

// says waits until a command's output matches a pattern, whatever it exits with.
func (f fleet) says(pattern string, args ...string) (said string) {
	f.t.Helper()
	f.await(pattern, func() (err error) {
		if said, err = f.trySublet(args...); regexp.MustCompile(pattern).MatchString(said) {
			return nil
		}
		return errors.Join(fmt.Errorf("sublet %v said:\n%s", args, said), err)
	})
	return said
}

// join installs a member from an account's login. sublet is the command that the account types for that.
func (f fleet) join(account, sublet, name, flags string) {
	f.t.Helper()
	token := regexp.MustCompile(`sublet1_\S+`).FindString(f.sublet("invite", "member", name))
	f.t.Log(f.run(account, fmt.Sprintf("%s join %s --share /srv/signals %s --install 2>&1", sublet, token, flags)))
	f.t.Cleanup(func() {
		if f.t.Failed() {
			said, _ := f.try("root", "journalctl --no-pager -n 40 _COMM=sublet; "+
				"tail /var/lib/sublet/members/*/keeper/keeper.log /var/tmp/sublet-*/members/*/keeper/keeper.log")
			f.t.Log(said)
			_, _ = f.try(account, sublet+" leave --force --purge --name "+name) // It has left.
		}
	})
	f.says(name+` +disk +ok`, "doctor", name)
}

// guest runs a script to its end, as confined work.
func (f fleet) guest(script string, flags ...string) (string, error) {
	return f.trySublet(append(append([]string{"run", "--no-ship", "-q"}, flags...), "--", "sh", "-c", script)...)
}

// start leaves a script running until the test ends, once it has printed "started". It and its subshells bear the name.
func (f fleet) start(name, script string, flags ...string) {
	f.t.Helper()
	args := append([]string{"run", "--no-ship", "-d", "--name", name}, flags...)
	f.sublet(append(args, "--", "sh", "-c", script, name)...)
	f.t.Cleanup(func() {
		if f.t.Failed() {
			said, _ := f.trySublet("show", name)
			f.t.Log(said)
		}
		_, _ = f.trySublet("cancel", name) // It has ended.
		f.until("! " + find(name))
	})
	f.says("started", "logs", name)
}

// find is a command that prints the ids of the shells of a guest from start.
func find(name string) string { return "pgrep -d' ' -f '^sh -c .* " + name + "$'" }

// signalled is a script that waits for signal.
func signalled(name string) string { return "until [ -e /srv/signals/" + name + " ]; do sleep 1; done" }

func (f fleet) signal(name string) { f.run("root", "touch /srv/signals/"+name) }

// leave takes the last member out, and looks for anything of sublet's that is not the package's.
func (f fleet) leave(account, sublet string) {
	f.t.Helper()
	f.t.Log(f.run(account, sublet+" leave --purge 2>&1"))
	f.until(`left=$(set +e; pgrep -ax sublet; grep sublet /proc/mounts
		ip -o link | grep -v -e ': lo:' -e ': en' -e ': eth'
		find /etc /var/lib /var/tmp /tmp /run /dev/shm /home /root /srv/nfs /sys/fs/cgroup /usr/local -iname '*sublet*' \
			! -path '/var/lib/dpkg/*' ! -path /home/owner/bin/sublet 2>/dev/null; true); echo "$left"; [ -z "$left" ]`)
}
