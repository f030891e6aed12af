//go:build linux

package criu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	deleted = " (deleted)"
)

var (
	errEnded     = errors.New("it has ended")
	plainDevices = []string{
		"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts",
		sandbox.ShmPath,
	}
)

func within(path string, tops ...string) bool {
	return slices.ContainsFunc(tops, func(top string) bool { return home.Within(top, path) })
}

// Obstacle names the first thing that keeps a guest's processes from being carried.
// CRIU would find most of them too, but put it less clearly.
func Obstacle(run *pb.Run, pids []int) error {
	if len(pids) == 0 {
		return errEnded
	}
	filters := ownFilters()
	if run.GetLaunch().GetPortable().GetPrivilege() == pb.Privilege_PRIVILEGE_CONFINED {
		filters++
	}
	given := proc.Status(int(run.GetSandboxPid()))
	for _, pid := range pids {
		status := proc.Status(pid)
		name := strings.Join(status["Name"], " ")
		switch {
		case number(status["PPid"]) == int(run.GetSandboxPid()) && proc.InnerID(pid) != run.GetInnerPid():
			return fmt.Errorf("its process %s has outlived the one that started it, as a daemon does", name)
		case anyThread(pid, func(has map[string][]string) bool { return number(has["Seccomp_filters"]) > filters }):
			return fmt.Errorf("its process %s has a seccomp filter of its own, which it would lose", name)
		case anyThread(pid, func(has map[string][]string) bool { return !sameCredentials(has, given) }):
			return fmt.Errorf("its process %s has changed its user or capabilities, which a restore would undo", name)
		}
		if err := errors.Join(openObstacle(pid), mappedObstacle(pid)); err != nil {
			return err
		}
	}
	return nil
}

func number(words []string) int {
	n, _ := strconv.Atoi(strings.Join(words, "")) // The line is missing.
	return n
}

func ownFilters() int { return number(proc.Status(os.Getpid())["Seccomp_filters"]) }

func anyThread(pid int, is func(status map[string][]string) bool) bool {
	threads, _ := procfs.AllThreads(pid) // It has ended.
	return slices.ContainsFunc(threads, func(thread procfs.Proc) bool { return is(proc.Status(thread.PID)) })
}

func sameCredentials(a, b map[string][]string) bool {
	return !slices.ContainsFunc([]string{"Uid", "Gid", "Groups", "CapPrm", "CapEff", "CapBnd"},
		func(line string) bool { return !slices.Equal(a[line], b[line]) })
}

func openObstacle(pid int) error {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // The pattern is sound.
	for _, link := range links {
		target, _ := os.Readlink(link) // It has been closed.
		switch target = strings.TrimPrefix(target, sandbox.ImageRoot); {
		case target == "anon_inode:[io_uring]":
			return errors.New("it uses io_uring")
		case within(target, "/dev") && !within(target, plainDevices...):
			return fmt.Errorf("it has the device %s open", target)
		}
	}
	return nil
}

// mappedObstacle finds a library that an upgrade has replaced.
// What was deleted where a guest may write is put back by CRIU.
func mappedObstacle(pid int) error {
	for _, m := range mappings(pid) {
		if path, gone := strings.CutSuffix(m.Pathname, deleted); gone &&
			within(path, "/usr", "/opt", "/lib", "/lib64", "/bin") {
			return fmt.Errorf("it has loaded %s, which has since been deleted or replaced", path)
		}
	}
	return nil
}

func mappings(pid int) []*procfs.ProcMap {
	process, _ := procfs.NewProc(pid)
	maps, _ := process.ProcMaps() // It has ended.
	return maps
}
