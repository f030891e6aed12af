//go:build vm

package vm

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// The machine is emulated, perhaps on a busy host, so every bound is long.
const patience = 6 * time.Minute

// busInside is the one address outside itself that the machine can reach. It leads to the test's own bus.
const busInside = "10.0.2.100:4222"

const cores = 3

// machine is a Debian under QEMU, whose disk is thrown away with it.
type machine struct {
	t                *testing.T
	disk, dir        string
	sshPort, busPort string
}

func freePort(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// output runs a program of the host's, and returns what it wrote to stdout. An error has its stderr.
func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Minute
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s%s", cmd.Args[len(cmd.Args)-1], err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), nil
}

func host(t *testing.T, program string, args ...string) string {
	t.Helper()
	said, err := output(exec.CommandContext(t.Context(), program, args...))
	must(t, err)
	return said
}

// background keeps a program running until stop is called or the test ends.
func background(t *testing.T, cmd *exec.Cmd) (stop func()) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, cmd.Start())
	stop = func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // It has ended.
		_ = cmd.Wait()                          // That was by the signal.
	}
	t.Cleanup(stop)
	return stop
}

func boot(t *testing.T, suite string) machine {
	m := machine{t: t, disk: filepath.Join(cacheDir(t), suite), dir: t.TempDir()}
	m.sshPort, m.busPort = freePort(t), freePort(t)
	host(t, "./make-disk", suite, m.disk)
	qemu := exec.CommandContext(context.WithoutCancel(t.Context()), "qemu-system-x86_64",
		"-accel", "tcg", "-cpu", "Nehalem", "-smp", strconv.Itoa(cores), "-m", "2G", "-nodefaults", "-display", "none",
		"-serial", "file:"+filepath.Join(m.disk, "console"), "-device", "virtio-rng",
		"-kernel", filepath.Join(m.disk, "kernel"), "-initrd", filepath.Join(m.disk, "initrd"),
		"-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.default_timeout_start_sec=600",
		"-drive", "if=virtio,format=raw,snapshot=on,file="+filepath.Join(m.disk, "disk"),
		"-nic", "user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:"+m.sshPort+"-:22,"+
			"guestfwd=tcp:"+busInside+"-cmd:socat - TCP:127.0.0.1:"+m.busPort)
	qemu.Stderr = os.Stderr
	background(t, qemu)
	m.awaitBoot("")
	t.Log(m.run("root", `. /etc/os-release; echo "$PRETTY_NAME, Linux $(uname -r), $(systemctl --version | head -1),`+
		` $(stat -fc %T /sys/fs/cgroup)"`))
	m.copy("prepare", "/tmp/prepare")
	m.run("root", "sh /tmp/prepare")
	return m
}

// in returns the same machine for a subtest.
func (m machine) in(t *testing.T) machine {
	m.t = t
	return m
}

const bootID = "cat /proc/sys/kernel/random/boot_id"

func (m machine) awaitBoot(last string) {
	m.await("a boot", func() error {
		id, err := m.try("root", bootID+" && ! test -e /run/nologin")
		if err == nil && id == last {
			err = fmt.Errorf("it is still in the boot %s", id)
		}
		return err
	})
}

// ssh keeps one login for each account.
func (m machine) ssh(ctx context.Context, account, script string) *exec.Cmd {
	args := []string{"-F", "none", "-i", filepath.Join(m.disk, "key"), "-p", m.sshPort}
	for _, option := range []string{
		"BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error", "ConnectTimeout=60",
		"KexAlgorithms=curve25519-sha256", "IdentitiesOnly=yes", "ServerAliveInterval=30",
		"ControlMaster=auto", "ControlPersist=10m", "ControlPath=" + filepath.Join(m.dir, "%r"),
	} {
		args = append(args, "-o", option)
	}
	return exec.CommandContext(ctx, "ssh", append(args, account+"@127.0.0.1", script)...)
}

func (m machine) try(account, script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(m.t.Context()), patience)
	defer cancel()
	return output(m.ssh(ctx, account, script))
}

// run fails the test unless a script succeeds in an account's login.
func (m machine) run(account, script string) string {
	m.t.Helper()
	said, err := m.try(account, "set -e; "+script)
	must(m.t, err)
	return said
}

func (m machine) copy(file, to string) {
	m.t.Helper()
	f, err := os.Open(file)
	must(m.t, err)
	defer f.Close()
	cmd := m.ssh(m.t.Context(), "root", "cat >"+to)
	cmd.Stdin = f
	_, err = output(cmd)
	must(m.t, err)
}

func (m machine) await(what string, done func() error) {
	m.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Second) {
		err := done()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			m.t.Fatalf("gave up waiting for %s: %v", what, err)
		}
	}
}

// until waits for a script of root's to succeed.
func (m machine) until(script string) {
	m.t.Helper()
	m.await("a condition", func() (err error) {
		_, err = m.try("root", "set -e; "+script)
		return err
	})
}

func (m machine) contains(text string, wanted ...string) {
	m.t.Helper()
	for _, part := range wanted {
		if !strings.Contains(text, part) {
			m.t.Errorf("there is no %q in:\n%s", part, text)
		}
	}
}

// spin keeps some cores busy from an account's login, and returns the processes' ids.
func (m machine) spin(account string, count int) (pids string, stop func()) {
	pids = m.run(account, fmt.Sprintf(
		`for i in $(seq %d); do timeout 20m sh -c 'while :; do :; done' >/dev/null 2>&1 & p="$p,$!"; done; `+
			`until [ $(pgrep -cP "${p#,}") = %[1]d ]; do sleep 1; done; pgrep -d' ' -P "${p#,}"`, count))
	stop = func() { _, _ = m.try(account, "kill "+pids) } // They have been stopped before.
	m.t.Cleanup(stop)
	return pids, stop
}

// share is the part of two sets of processes' CPU time that the first has, over ten seconds.
func (m machine) share(pids, others string) float64 {
	m.t.Helper()
	said := m.run("root", fmt.Sprintf(`spent() { n=0; for p; do read t rest </proc/$p/schedstat; n=$((n+t)); done; }; `+
		`both() { spent %s; a=$n; spent %s; echo $a $n; }; both; sleep 10; both`, pids, others))
	var first, second, firstLater, secondLater float64
	_, err := fmt.Sscan(said, &first, &second, &firstLater, &secondLater)
	must(m.t, err)
	return (firstLater - first) / (firstLater - first + secondLater - second)
}
