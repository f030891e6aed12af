//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	patience = 3 * time.Minute
	nobody   = 65534
)

// lab is the namespaces in which one system is measured.
// Any failure ends the process, and with it all that it has started.
type lab struct {
	dir, guest string
	env        []string
	user       *syscall.Credential
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

func newLab() *lab {
	l := &lab{dir: os.TempDir()}
	l.guest = l.write("guest", string(value(os.ReadFile(*guestPath))))
	must(os.Chmod(l.dir, 0o777))
	must(syscall.Sethostname([]byte("localhost")))
	l.run("ip", "link", "set", "lo", "up")
	// Slurm's look-ups fail where the only address is 127.0.0.1.
	l.run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
	return l
}

func tool(name string) string { return value(filepath.Abs(filepath.Join(*toolsPath, name))) }

func (l *lab) path(name string) string { return filepath.Join(l.dir, name) }

func (l *lab) write(name, text string) string {
	must(os.WriteFile(l.path(name), []byte(text), 0o755))
	return l.path(name)
}

// shared makes an empty file to which anyone's process may write.
func (l *lab) shared(name string) string {
	must(os.Chmod(l.write(name, ""), 0o666))
	return l.path(name)
}

func (l *lab) lines(name string) []string {
	lines := strings.Split(string(value(os.ReadFile(l.path(name)))), "\n")
	return lines[:len(lines)-1]
}

func (l *lab) command(words ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), words[0], words[1:]...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = l.dir, append(os.Environ(), l.env...), &syscall.SysProcAttr{Credential: l.user}
	return cmd
}

func (l *lab) try(words ...string) (string, error) {
	output, err := l.command(words...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%v: %w\n%s", words, err, output)
	}
	return string(output), err
}

func (l *lab) run(words ...string) string { return value(l.try(words...)) }

// daemon starts a process whose output goes to name.log.
func (l *lab) daemon(name string, words ...string) *os.Process {
	cmd, output := l.command(words...), value(os.Create(l.path(name+".log")))
	defer output.Close()
	cmd.Stdout, cmd.Stderr = output, output
	must(cmd.Start())
	go func() { _ = cmd.Wait() }() // One that has ended shows as a wait that runs out.
	return cmd.Process
}

// await looks often at first. Later a look may come 2 % late, and takes less from what is being timed.
func (l *lab) await(what string, done func() bool) {
	for began := time.Now(); !done(); time.Sleep(time.Millisecond + time.Since(began)/50) {
		if time.Since(began) > patience {
			logs, _ := l.try("sh", "-c", "tail -n 15 *.log")
			log.Fatalf("gave up waiting for %s\n%s", what, logs)
		}
	}
}

// awaitOutput waits for a command to print something.
func (l *lab) awaitOutput(text string, count int, words ...string) {
	l.await(fmt.Sprintf("%v to print %q", words, text), func() bool {
		output, err := l.try(words...)
		return err == nil && strings.Count(output, text) == count
	})
}
