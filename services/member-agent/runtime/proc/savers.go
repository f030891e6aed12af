//go:build linux

package proc

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// What catches a signal cannot be told from what it does then, so programs that only start others are known by name.
// Several pass a signal on to a whole process group, which would kill a trainer's helpers after all.
var (
	shells   = []string{"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish", "csh", "tcsh"}
	wrappers = []string{"timeout", "make", "uv", "pixi", "conda", "mamba", "micromamba", "tini", "dumb-init"}
	// These also serve their ranks, with a key-value store for instance.
	launchers = []string{
		"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed",
		"deepspeed.launcher.launch", "mpirun", "mpiexec", "prterun", "orterun",
	}
)

// Savers is how a stop signal reaches the processes of one run that can act on it, and spares their helpers.
type Savers struct {
	// Savers catch the signal, and get it now.
	Savers []int
	// Foreground are commands that get it too, since a shell runs its trap only once they have ended.
	Foreground []int
	// Callers wait for a saver, and stand still so as not to take its end for success.
	Callers []int
	// Launchers are callers that run on until a first saver has ended.
	Launchers []int
	// Doubtful means that a program which does not catch the signal is writing files, and may be the real work.
	Doubtful bool
}

type node struct {
	pid             int
	name            string
	caught, ignored uint64
	children        []*node
}

func has(bits uint64, signal syscall.Signal) bool { return bits&(1<<(signal-1)) != 0 }

func mask(words []string) uint64 {
	bits, _ := strconv.ParseUint(strings.Join(words, ""), 16, 64) // A process that has gone has none.
	return bits
}

// Survives reports whether a process catches or ignores a signal.
func Survives(pid int, signal syscall.Signal) bool {
	status := Status(pid)
	return has(mask(status["SigCgt"])|mask(status["SigIgn"]), signal)
}

// FindSavers picks the highest processes that catch a signal. What they have started is theirs to stop.
func FindSavers(pids []int, signal syscall.Signal) (s Savers) {
	nodes, parents := map[int]*node{}, map[int]int{}
	for _, pid := range pids {
		status := Status(pid)
		nodes[pid] = &node{pid: pid, name: programOf(pid), caught: mask(status["SigCgt"]), ignored: mask(status["SigIgn"])}
		parents[pid], _ = strconv.Atoi(strings.Join(status["PPid"], "")) // One that has gone has none.
	}
	var roots []*node
	for _, pid := range pids {
		if parent := nodes[parents[pid]]; parent != nil {
			parent.children = append(parent.children, nodes[pid])
		} else {
			roots = append(roots, nodes[pid])
		}
	}
	for _, root := range roots {
		s.visit(root, signal)
	}
	return s
}

// visit reports whether it has found a saver.
func (s *Savers) visit(n *node, signal syscall.Signal) (found bool) {
	shell, launcher := slices.Contains(shells, n.name), slices.Contains(launchers, n.name)
	program := !shell && !launcher && !slices.Contains(wrappers, n.name)
	if program && has(n.caught, signal) {
		s.Savers = append(s.Savers, n.pid)
		return true
	}
	for _, child := range n.children {
		found = s.visit(child, signal) || found
	}
	switch {
	case found && launcher:
		s.Launchers = append(s.Launchers, n.pid)
	case found:
		s.Callers, s.Doubtful = append(s.Callers, n.pid), s.Doubtful || program && WritesFiles(n.pid)
	case shell && has(n.caught, signal):
		s.Savers, found = append(s.Savers, n.pid), true
		s.addForeground(n)
	}
	return found
}

// addForeground knows a script's background commands by their ignoring SIGQUIT, which POSIX asks of shells.
func (s *Savers) addForeground(n *node) {
	for _, child := range n.children {
		if !has(child.ignored, syscall.SIGQUIT) || has(n.ignored, syscall.SIGQUIT) {
			s.Foreground = append(s.Foreground, child.pid)
			s.Doubtful = s.Doubtful || !slices.Contains(shells, child.name) && WritesFiles(child.pid)
			s.addForeground(child)
		}
	}
}

// programOf names what a process runs. For Python that is the script or module, if it is a wrapper or a launcher.
func programOf(pid int) string {
	text, _ := os.ReadFile(path(pid, "cmdline")) // One that has gone has no name.
	args := strings.Split(string(text), "\x00")
	name := strings.TrimPrefix(filepath.Base(args[0]), "-")
	if i := slices.IndexFunc(args[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") }); i >= 0 {
		script := filepath.Base(args[1+i])
		if strings.HasPrefix(name, "python") && (slices.Contains(launchers, script) || slices.Contains(wrappers, script)) {
			return script
		}
	}
	return name
}

// ReadsPipe reports whether a process's input is a pipe.
func ReadsPipe(pid int) bool {
	info, err := os.Stat(path(pid, "fd/0"))
	return err == nil && info.Mode()&fs.ModeNamedPipe != 0
}
