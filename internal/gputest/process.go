//go:build linux

package gputest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Process is what one process has on one card.
type Process struct {
	// PID must be a live process's, since a dead one vanishes.
	PID, Card, MiB int
	Busy, Graphics bool
	// Both is for one that draws and has a compute context too.
	Both bool
}

// State is how far a process is from running.
type State string

// Absent is the state of a process that is dead, or never used a card.
const (
	Absent  State = ""
	Running State = "running"
	Locked  State = "locked"
	Parked  State = "parked"
)

// Put puts a process on a card, or changes what it has there. It keeps its state and its other cards.
func (m *Machine) Put(p Process) {
	m.t.Helper()
	m.must(writeUse(m.enrol(p.PID), p))
}

// Remove takes a process off every card.
func (m *Machine) Remove(pid int) {
	m.t.Helper()
	if dir := m.find(pid); dir != "" {
		gone := filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir))
		m.must(os.Rename(dir, gone))
		m.must(os.RemoveAll(gone))
	}
}

// State tells what the checkpoint calls have done to a process.
func (m *Machine) State(pid int) State {
	if dir := m.find(pid); dir != "" && alive(pid) {
		return stateIn(dir)
	}
	return Absent
}

func (m *Machine) enrol(pid int) string {
	m.t.Helper()
	dir := m.find(pid)
	if dir == "" {
		if !alive(pid) {
			m.t.Fatalf("process %d is not alive, so no card would show it", pid)
		}
		dir = m.path("processes/", pid)
		m.must(makeDir(dir))
	}
	return dir
}

func (m *Machine) find(pid int) string {
	entries, _ := os.ReadDir(m.path("processes")) // The test is over.
	for _, entry := range entries {
		if dir := m.path("processes/", entry.Name()); entry.Name()[0] != '.' && pidOf(dir) == pid {
			return dir
		}
	}
	return ""
}

func pidOf(dir string) int {
	f, err := os.Open(filepath.Join(dir, "alive"))
	if err != nil {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		return pid
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(f.Fd(), unix.F_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func stateIn(dir string) State {
	state, err := os.ReadFile(filepath.Join(dir, "state"))
	switch {
	case err != nil:
		return Running
	case string(state) == "stranded":
		return Parked
	}
	return State(state)
}

func writeUse(dir string, p Process) error {
	digit := map[bool]int{true: 1}
	return write(filepath.Join(dir, fmt.Sprint("card", p.Card)),
		fmt.Sprintln(p.MiB, digit[p.Busy], max(digit[p.Graphics], 2*digit[p.Both])))
}

// Program returns the start of a command line that runs a shell under some name. The shell has CUDA's library, and any
// others that are named, and its function initialise opens the nodes as cuInit does. The script is to follow.
func (m *Machine) Program(name string, libraries ...string) []string {
	m.t.Helper()
	preloads := m.path("libcuda.so.1")
	for _, library := range libraries {
		m.must(write(m.path(library), m.read("libcuda.so.1")))
		preloads += ":" + m.path(library)
	}
	if err := os.Symlink("/bin/sh", m.path(name)); !errors.Is(err, fs.ErrExist) {
		m.must(err)
	}
	const prelude = `initialise() { exec 3<"$NODES/nvidia0" 4<"$NODES/nvidia-uvm"; }; eval "$0"`
	return []string{"env", "LD_PRELOAD=" + preloads, "NODES=" + m.path("dev"), m.path(name), "-c", prelude}
}
