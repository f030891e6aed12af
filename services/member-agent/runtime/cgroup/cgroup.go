//go:build linux

package cgroup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Scopes are one supervisor's.
type Scopes struct {
	guests, own string
	// holding ends the holder when it is closed, as it is when this process ends.
	holding io.Closer
	disks   disks
}

// Open makes the scopes, and moves this process into its own. savingTakes is how long a shutdown is to wait for that.
func Open(ctx context.Context, savingTakes time.Duration) (s *Scopes, err error) {
	if err := Possible(); err != nil {
		return nil, err
	}
	s = &Scopes{}
	holder := exec.CommandContext(context.WithoutCancel(ctx), "cat")
	if s.holding, err = holder.StdinPipe(); err != nil {
		return nil, err
	}
	if err := holder.Start(); err != nil {
		return nil, err
	}
	if err := s.make(ctx, holder.Process.Pid, savingTakes); err != nil {
		return nil, errors.Join(err, s.holding.Close())
	}
	return s, nil
}

func scopeName(role, id string) string { return "sublet-" + role + "-" + id + ".scope" }

func newID() string { return strings.ToLower(rand.Text()[:8]) }

func (s *Scopes) make(ctx context.Context, holder int, savingTakes time.Duration) (err error) {
	id := newID()
	if s.guests, err = newIdleScope(ctx, scopeName("guests", id), holder); err != nil {
		return err
	}
	if err := cmp.Or(divide(s.guests, "holder", holder), os.Mkdir(s.runs(), 0o755), passOn(s.runs())); err != nil {
		return err
	}
	// Units stop in the opposite order, so at a shutdown the supervisor has its guests save before systemd signals them.
	s.own, err = newScope(ctx, scopeName("supervisor", id), os.Getpid(),
		property{"Description", "s", "sublet's supervisor, and guests that are saving"},
		property{"After", "as", "2", scopeName("guests", id), "network.target"},
		property{"TimeoutStopUSec", "t", fmt.Sprint(savingTakes.Microseconds())})
	if err != nil {
		return err
	}
	return divide(s.own, "supervisor", os.Getpid())
}

// divide moves a scope's process into a leaf, since only an empty cgroup can give its children controllers.
func divide(scope, leaf string, pid int) error {
	leaf = filepath.Join(scope, leaf)
	return cmp.Or(os.Mkdir(leaf, 0o755), write(leaf, "cgroup.procs", pid), passOn(scope))
}

func passOn(dir string) error {
	if err := write(dir, "cgroup.subtree_control", "+cpu +memory"); err != nil {
		return fmt.Errorf("systemd does not delegate the controllers cpu and memory to its account: %w", err)
	}
	return nil
}

func (s *Scopes) runs() string { return filepath.Join(s.guests, "runs") }

// Idle returns the place of a run that gives way.
func (s *Scopes) Idle(tag uint64) Group { return Group(fmt.Sprintf("%s/%x", s.runs(), tag)) }

// Saving returns the place of a run that competes as an equal.
func (s *Scopes) Saving(tag uint64) Group { return Group(fmt.Sprintf("%s/%x", s.own, tag)) }

// Starve leaves all guests together half a percent of one core, or lifts that limit.
func (s *Scopes) Starve(starved bool) error {
	if starved {
		return write(s.runs(), "cpu.max", "1000 200000")
	}
	return write(s.runs(), "cpu.max", "max")
}

// Group is the directory of one run's cgroup. The empty one holds nothing, and cannot be changed.
type Group string

// Recorded returns the group in a run's record, unless that names a cgroup which only limits memory.
func Recorded(dir string) Group {
	if !strings.Contains(dir, ".scope/runs/") {
		return ""
	}
	return Group(dir)
}

// Make makes it, unless it is there.
func (g Group) Make() error { return os.MkdirAll(string(g), 0o755) }

// Processes lists those in it that have not ended.
func (g Group) Processes() (pids []int) {
	if g == "" {
		return nil
	}
	for line := range strings.FieldsSeq(read(string(g), "cgroup.procs")) {
		pid, _ := strconv.Atoi(line) // The kernel wrote it.
		pids = append(pids, pid)
	}
	return pids
}

// Gather moves in those of some processes that are elsewhere.
func (g Group) Gather(pids []int) (err error) {
	inside := g.Processes()
	for _, pid := range pids {
		if slices.Contains(inside, pid) {
			continue
		}
		if failure := g.set("cgroup.procs", pid); !errors.Is(failure, syscall.ESRCH) {
			err = cmp.Or(err, failure)
		}
	}
	return err
}

// Freeze begins to hold its processes still, in a way that they can neither see nor undo.
func (g Group) Freeze() error { return g.set("cgroup.freeze", 1) }

// Frozen reports whether they all stand still.
func (g Group) Frozen() bool { return strings.Contains(read(string(g), "cgroup.events"), "frozen 1") }

// Thaw ends a freeze, if there is one.
func (g Group) Thaw() { _ = g.set("cgroup.freeze", 0) } // It has gone.

// Kill kills all its processes at once, so that none escapes by forking. It needs Linux 5.14.
func (g Group) Kill() { _ = g.set("cgroup.kill", 1) } // Each is signalled as well.

func (g Group) set(file string, value int) error {
	if g == "" {
		return nil
	}
	return write(string(g), file, value)
}
