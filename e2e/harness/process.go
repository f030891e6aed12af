//go:build linux

package harness

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// Process is a long-running command that the harness started.
type Process struct {
	fleet  *Fleet
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

func (f *Fleet) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), program, args...)
	cmd.Dir, cmd.Env = cmp.Or(f.cwd, f.Dir), append(append(os.Environ(), "SUBLET_HOME="+f.Home), f.Env...)
	// A test binary that times out runs no clean-up.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: f.user, Pdeathsig: syscall.SIGTERM}
	return cmd
}

// Start runs a program in the background until the test ends.
func (f *Fleet) Start(program string, args ...string) *Process {
	f.t.Helper()
	log, err := os.CreateTemp(f.Dir, "log-")
	f.Must(err)
	defer log.Close()
	p := &Process{f, f.command(program, args...), log.Name(), make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	f.Must(p.cmd.Start())
	f.processes = append(f.processes, p)
	go func() {
		_ = p.cmd.Wait() // ExitCode tells.
		close(p.exited)
	}()
	return p
}

// Serve runs a sublet command that prints a line starting with "ready", and waits for that line.
func (f *Fleet) Serve(args ...string) *Process {
	f.t.Helper()
	p := f.Start(Sublet(), args...)
	f.Await(strings.Join(args, " ")+" to be ready", func() bool {
		if p.Exited() {
			f.t.Fatalf("sublet %v ended:\n%s", args, p.Output())
		}
		return strings.Contains("\n"+p.Output(), "\nready")
	})
	return p
}

// Output is what the process has printed so far.
func (p *Process) Output() string {
	output, err := os.ReadFile(p.log)
	p.fleet.Must(err)
	return string(output)
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// End sends a signal, waits for the process to end, and returns its exit code.
func (p *Process) End(signal syscall.Signal) int {
	p.fleet.t.Helper()
	p.Signal(signal)
	p.fleet.Await("a process to end", p.Exited)
	return p.cmd.ProcessState.ExitCode()
}

// Kill is kill -9.
func (p *Process) Kill() { p.End(syscall.SIGKILL) }

// Keepers returns the process ids of this fleet's keepers for a member, or for all if it is "".
func (f *Fleet) Keepers(member string) []int {
	prefix := Sublet() + "\x00keeper\x00" + filepath.Join(f.Home, "members", member) + "/"
	paths, err := filepath.Glob("/proc/[0-9]*/cmdline")
	f.Must(err)
	var pids []int
	for _, path := range paths {
		if cmdline, _ := os.ReadFile(path); strings.HasPrefix(string(cmdline), prefix) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// Alive reports whether a process exists and is no zombie.
func Alive(pid int) bool {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

// Stopped reports whether a signal holds a process still.
func Stopped(pid int) bool {
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat") // It has ended.
	return strings.Contains(string(stat), ") T ")
}

// Children lists the processes that one has started.
func Children(pid int) (children []int) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat") // The pattern is sound.
	for _, path := range stats {
		stat, _ := os.ReadFile(path) // It has ended.
		if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > 1 &&
			fields[1] == strconv.Itoa(pid) {
			child, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			children = append(children, child)
		}
	}
	return children
}
