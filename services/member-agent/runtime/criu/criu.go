//go:build linux

package criu

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	criu "github.com/checkpoint-restore/go-criu/v8"
	"github.com/checkpoint-restore/go-criu/v8/rpc"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/held"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	// firstFD is the dump's directory for a dump, and the guest's stdout for a restore, whose stderr follows.
	firstFD = 3
	logFile = "criu.log"
	// maxDeletedFile is the largest open file without a name that is copied into a dump.
	maxDeletedFile = 1<<32 - 1
	// A dump is never called off, since CRIU runs code of its own in the guest and only it can take that out again.
	// This bound is for one that hangs.
	dumpWithin = 30 * time.Minute
)

// scratch are the directories that travel in a dump, by the name of their archive.
var scratch = map[string]string{"tmp.tar": sandbox.TmpPath, "shm.tar": sandbox.ShmPath}

// homeArchive has the files that the guest has used in its HOME.
const homeArchive = "home.tar"

var guestHome = held.Home{
	Dirs:     []string{sandbox.HomePath, sandbox.UserHomePath},
	Image:    sandbox.ImageRoot,
	Versions: sandbox.ShmPath + "/.sublet-home",
}

// Main is the process that a sandbox starts for a dump or a restore.
func Main(args []string) error {
	// Capabilities belong to a thread.
	runtime.LockOSThread()
	// CRIU needs a higher limit than the guest's highest descriptor.
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) == nil {
		// Then it says what it lacks.
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: files.Max, Max: files.Max})
	}
	switch {
	case len(args) == 2 && args[0] == "dump":
		pid, err := strconv.ParseInt(args[1], 10, 32)
		if err != nil {
			return err
		}
		time.AfterFunc(dumpWithin, func() { _ = syscall.Kill(0, syscall.SIGKILL) })
		if err = dump(int32(pid)); err == nil {
			_, err = fmt.Print(sandbox.Dumped)
		}
		return err
	case (len(args) == 3 || len(args) == 4) && args[0] == "restore":
		return restore(args[1:])
	}
	return errors.New("its dump does not name its output")
}

func dump(pid int32) error {
	into := fmt.Sprint("/proc/self/fd/", firstFD)
	err := dumpProcesses(pid, into)
	// CRIU gives an open file that has lost one of its names another, which only the dump needs.
	// Python's semaphores are such files.
	defer func() {
		links, _ := filepath.Glob(sandbox.ShmPath + "/link_remap.*") // The pattern is sound.
		for _, link := range links {
			_ = os.Remove(link) // The next dump says that it is in the way.
		}
	}()
	if err = cmp.Or(err, unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)); err != nil {
		return err
	}
	for archive, dir := range scratch {
		if names := ownEntries(dir); len(names) > 0 {
			create := []string{"--create", "--sparse", "--format=posix", "--file=" + filepath.Join(into, archive)}
			if err := tar(dir, append(create, names...)...); err != nil {
				return err
			}
		}
	}
	// A sandbox makes this directory before anything runs in it, and nothing can change it afterwards.
	made, err := os.Stat(sandbox.Root)
	if err != nil {
		return err
	}
	return guestHome.Pack(filepath.Join(into, homeArchive), made.ModTime())
}

func dumpProcesses(pid int32, into string) error {
	opts := &rpc.CriuOpts{
		ImagesDirFd: new(int32(firstFD)), Pid: &pid, LeaveStopped: new(true), LinkRemap: new(true),
		GhostLimit: new(uint32(maxDeletedFile)),
	}
	if preDump, _ := filepath.Glob(filepath.Join(into, parentPrefix+Memory)); len(preDump) == 0 { // The pattern is sound.
		return call((*criu.Criu).Dump, opts)
	}
	wait, err := streamPages(into, opts)
	if err != nil {
		return err
	}
	err = call((*criu.Criu).Dump, opts)
	return cmp.Or(wait(), err)
}

// ownEntries leaves out what a sandbox has made to mount things on.
func ownEntries(dir string) (names []string) {
	entries, _ := os.ReadDir(dir) // Then it has none.
	for _, entry := range entries {
		var stat unix.Stat_t
		if unix.Lstat(filepath.Join(dir, entry.Name()), &stat) == nil && int(stat.Uid) == os.Geteuid() {
			names = append(names, "./"+entry.Name())
		}
	}
	return names
}

func restore(pipes []string) error {
	for archive, dir := range scratch {
		archive = filepath.Join(sandbox.DumpPath, archive)
		if _, err := os.Stat(archive); err == nil {
			// The directory itself may be root's, and what is in it already has layers mounted on it.
			if err := tar(dir, "--extract", "--skip-old-files", "--no-same-owner", "--same-permissions", "--strip-components=1",
				"--file="+archive); err != nil {
				return err
			}
		}
	}
	dumps, err := os.Open(sandbox.DumpPath)
	if err != nil {
		return err
	}
	defer dumps.Close()
	opts := &rpc.CriuOpts{ImagesDirFd: new(int32(dumps.Fd()))}
	for i, pipe := range pipes {
		opts.InheritFd = append(opts.InheritFd, &rpc.InheritFd{Key: &pipe, Fd: new(int32(firstFD + i))})
	}
	dump, err := readDescription(sandbox.DumpPath)
	if err = cmp.Or(err, guestHome.Unpack(filepath.Join(sandbox.DumpPath, homeArchive))); err != nil {
		return err
	}
	sockets, err := held.Reconnect(dump.GetConnections())
	for inode, fd := range sockets {
		opts.InheritFd = append(opts.InheritFd, &rpc.InheritFd{Key: new(connectionName(inode)), Fd: new(int32(fd))})
	}
	// Some kernels let only an ancestor write to a process's memory.
	if err = cmp.Or(err, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)); err == nil {
		err = call((*criu.Criu).Restore, opts)
	}
	if err != nil {
		return err
	}
	return cmp.Or(held.Reidentify(dump.GetDatabases()), sandbox.SkipReservedPIDs())
}

func tar(dir string, args ...string) error {
	if said, err := exec.CommandContext(context.Background(), "tar",
		append([]string{"--directory=" + dir}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("tar failed on its temporary files (%w): %.200s", err, bytes.TrimSpace(said))
	}
	return nil
}

func call(do func(*criu.Criu, *rpc.CriuOpts, criu.Notify) error, opts *rpc.CriuOpts) error {
	path, err := os.MkdirTemp(sandbox.ShmPath, "criu")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(path) }() // It goes with the sandbox.
	work, err := os.Open(path)
	if err != nil {
		return err
	}
	defer work.Close()
	opts.WorkDirFd, opts.LogFile, opts.Unprivileged, opts.FileLocks =
		new(int32(work.Fd())), new(logFile), new(os.Geteuid() != 0), new(true)
	opts.ManageCgroupsMode, opts.NetworkLock = new(rpc.CriuCgMode_IGNORE), new(rpc.CriuNetworkLockMethod_SKIP)
	// Package held carries connections, so CRIU is to leave them alone.
	opts.TcpEstablished, opts.TcpClose, opts.TcpSkipInFlight = new(true), new(true), new(true)
	c := criu.MakeCriu()
	c.SetCriuPath(sandbox.CRIUPath)
	if err = do(c, opts, nil); err == nil {
		return nil
	}
	log, _ := readSmall(filepath.Join(path, logFile)) // It did not get that far.
	return errors.New(cmp.Or(explain(string(log)), "CRIU failed: "+err.Error()))
}

var (
	complaint = regexp.MustCompile(`(?m)Error \([^)]*\): (.*)$`)
	// plainly rewords the complaints that a user can do something about. One that has no wording is no failure.
	plainly = []struct{ pattern, words string }{
		// The filter turns down its trial of 32-bit calls.
		{`RLIMIT_NOFILE for self|ia32 `, ""},
		{`External socket is used|Can't dump half of stream unix`, "it is connected to a socket of a program outside it"},
		{`Can't open file (.*) on restore`, "it has /$1 open, which is missing here or may not be opened"},
		{`File (.*) has bad (size|build-ID|mode)`, "it has /$1 open, which has another $2 here"},
		{`Can't get 1:16 opt`, "it has a network socket, which on this kernel needs CRIU 4.2 or later"},
		{`Can't bind inet socket`, "a port on which it listens is taken here"},
	}
)

// explain gives the first complaint in CRIU's log, which the others follow from.
func explain(log string) string {
complaints:
	for _, match := range complaint.FindAllStringSubmatch(log, -1) {
		for _, known := range plainly {
			pattern := regexp.MustCompile(known.pattern)
			switch at := pattern.FindStringSubmatchIndex(match[1]); {
			case at == nil:
			case known.words == "":
				continue complaints
			default:
				return string(pattern.ExpandString(nil, known.words, match[1], at))
			}
		}
		return "CRIU says: " + strings.TrimSpace(match[1])
	}
	return ""
}
