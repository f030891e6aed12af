//go:build linux

// Package cgroup keeps guests in cgroups of version 2, which systemd delegates.
//
// A weight counts only among siblings, so guests cannot give way to the owner from inside the agent's own unit. Each
// supervisor asks for two scopes instead, which go away by themselves with their last process:
//
//	sublet-guests-ID.scope       idle, and as near the top of the tree as the account may be
//	    holder                   a process that keeps the scope while there is no guest
//	    runs/TAG                 each run
//	sublet-supervisor-ID.scope   of ordinary weight
//	    supervisor
//	    TAG                      each run while it saves
//
// On a machine that cannot give these, the supervisor makes do with tags, signals and priorities from package proc.
package cgroup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/bus"
)

const (
	root        = "/sys/fs/cgroup"
	scopeWithin = time.Minute
	unlimited   = "18446744073709551615"
)

// property is a unit's, as busctl takes it: a name, a type and the value.
type property []string

// UnderSystemd reports whether systemd runs this machine, and knows its processes by the ids that we do.
func UnderSystemd() bool { return read("/proc/1", "comm") == "systemd" }

// Possible says why there can be no scopes here.
func Possible() error {
	if !UnderSystemd() {
		return errors.New("systemd does not run it")
	}
	if read(root, "cgroup.controllers") == "" {
		return errors.New("its cgroups are not all of version 2")
	}
	return nil
}

// newScope has systemd move a process into a new scope, and returns its directory.
func newScope(ctx context.Context, name string, pid int, properties ...property) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, scopeWithin)
	defer cancel()
	// With cpuset among the controllers, Linux before 6.2 would undo the affinity of every process that changes cgroup.
	properties = append(properties,
		property{"PIDs", "au", "1", strconv.Itoa(pid)}, property{"DelegateControllers", "as", "3", "cpu", "memory", "io"},
		property{"TasksMax", "t", unlimited}, property{"CollectMode", "s", "inactive-or-failed"})
	manager := "--system"
	if os.Geteuid() != 0 {
		manager = "--user"
	}
	args := slices.Concat(property{
		manager, "--", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", strconv.Itoa(len(properties)),
	}, slices.Concat(properties...), property{"0"})
	if said, err := exec.CommandContext(ctx, "busctl", args...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("systemd made no scope (%w): %.200s", err, bytes.TrimSpace(said))
	}
	// The answer says only that the job is queued.
	for {
		if dir := of(pid); filepath.Base(dir) == name {
			return dir, nil
		}
		if !bus.Pause(ctx, 2*time.Millisecond) {
			return "", fmt.Errorf("systemd did not start %s; its journal says why", name)
		}
	}
}

// newIdleScope is newScope for what gives way to everything beside it.
func newIdleScope(ctx context.Context, name string, pid int) (dir string, err error) {
	// Zero stands for idle, which systemd refuses before version 252.
	for _, weight := range []string{"0", "1"} {
		dir, err = newScope(ctx, name, pid, property{"Description", "s", "sublet's guests"},
			property{"Slice", "s", "-.slice"}, property{"CPUWeight", "t", weight}, property{"IOWeight", "t", "1"})
		if err == nil {
			break
		}
	}
	return dir, err
}

// of returns the directory of a process's cgroup.
func of(pid int) string {
	_, path, _ := strings.Cut(read(fmt.Sprint("/proc/", pid), "cgroup"), "0::")
	return filepath.Join(root, path)
}

// read returns "" for a file that is missing.
func read(dir, file string) string {
	text, _ := os.ReadFile(filepath.Join(dir, file))
	return string(bytes.TrimSpace(text))
}

func write(dir, file string, value any) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = fmt.Fprint(f, value)
	return errors.Join(err, f.Close())
}
