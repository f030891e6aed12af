//go:build linux

package criu

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// passedFile names what a trial last passed with, for every member of the machine. It goes with the boot, and so with
// the kernel. A failure is not kept, so that restarting an agent tries again.
const passedFile = sandbox.Root + "/trial"

// instructionSet tells those among a processor's flags from what only the kernel cares about. On arm64 all are.
var instructionSet = regexp.MustCompile(`^(sse|ssse|avx|amx|bmi|fma|sha_ni|aes|vaes|gfni|v?pclmulqdq|` +
	`f16c|popcnt|abm|adx|movbe|rdrand|rdseed|rdtscp|xsave|cx16|rtm)`)

// Support is what this member can do with live processes.
type Support struct {
	// CRIU is the program's path.
	CRIU string

	mu        sync.Mutex
	restoring *pb.Restoring
	since     time.Time
	// setting is all that a trial's outcome is taken to depend on.
	setting string
}

// Probe only looks, since a trial would hold up every start of an agent. Try has the last word.
func Probe(ctx context.Context, c *pb.Confinement, owners pb.Privilege, release string) *Support {
	s := &Support{restoring: &pb.Restoring{Privilege: owners}, since: time.Now()}
	r := s.restoring
	if r.Lack, r.Fix = lackOfRights(c); r.GetLack() != "" {
		return s
	}
	if s.CRIU, r.Criu = findCRIU(ctx); s.CRIU == "" {
		r.Lack, r.Fix = "it has no CRIU", howToInstall(osRelease())
		return s
	}
	if r.GetCriu() == "" {
		r.Lack, r.Fix = fmt.Sprintf("its CRIU, %s, is broken", s.CRIU), howToInstall(osRelease())
		return s
	}
	s.setting = fmt.Sprintln(proc.BootID(), release, s.CRIU, fingerprint(s.CRIU, 0), r.GetCriu(), c.GetNetwork())
	passed, _ := os.ReadFile(passedFile) // None has.
	r.Untried = string(passed) != s.setting
	if r.Owners, r.Others = true, c.GetNetwork(); !r.GetOthers() {
		r.Lack = "its guests have no network of their own, to keep CRIU's sockets apart in"
		r.Fix = cmp.Or(c.GetFix(), "share single ports and not all")
	}
	driver, _ := os.ReadFile("/sys/module/nvidia/version") // It has none.
	r.Platform = &pb.Platform{Cpu: cpuFeatures(), GpuDriver: string(bytes.TrimSpace(driver))}
	return s
}

// Try settles what the member can do by a trial dump and restore, unless one has passed already. prepare makes the
// directories of a portable launch.
func (s *Support) Try(ctx context.Context, prepare func() (*pb.Launch, error)) error {
	if !s.Facts().GetUntried() {
		return nil
	}
	try := func(listens bool) error {
		l, err := prepare()
		if err != nil {
			return err
		}
		l.Portable.Criu = s.CRIU
		return trial(ctx, l, listens)
	}
	// A CRIU that is older than its kernel may fail on sockets alone, and still be of use.
	withSocket := try(true)
	without := withSocket
	if withSocket != nil {
		without = try(false)
	}
	if ctx.Err() != nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := proto.CloneOf(s.restoring)
	switch s.restoring, r.Untried = r, false; {
	case without != nil:
		r.Owners, r.Others, r.Lack = false, false, reconcile.Brief(without.Error())
		r.Fix = howToInstall(osRelease())
	case withSocket == nil:
		_ = os.WriteFile(passedFile, []byte(s.setting), 0o600) // Then the next start tries again.
	case r.GetOthers():
		r.Lack, r.Fix = reconcile.Brief(withSocket.Error()), howToInstall(osRelease())
	}
	return cmp.Or(without, withSocket)
}

func lackOfRights(c *pb.Confinement) (lack, fix string) {
	const bare = "run the agent outside a container, or in one that is privileged"
	status := proc.Status(os.Getpid())
	has, _ := strconv.ParseUint(strings.Join(status["CapEff"], ""), 16, 64) // Then it has none.
	_, errPIDs := os.Stat("/proc/sys/kernel/ns_last_pid")
	_, errClocks := os.Stat("/proc/self/timens_offsets")
	switch {
	case os.Geteuid() != 0:
		// In a user namespace CRIU moves a plain process, but none that has a DataLoader's workers. The kernel asks
		// for CAP_CHECKPOINT_RESTORE outside that namespace, and a CRIU that has it by setcap may not enter the guest's.
		return "its agent is not root, and only root may open /proc/PID/map_files, by which CRIU reads shared memory",
			"join with `sudo sublet join … --install`"
	case !c.GetNamespaces():
		return "it cannot give a guest namespaces", bare
	case ownFilters() > 0 || slices.ContainsFunc(sandbox.DumpCapabilities,
		func(capability uintptr) bool { return has&(1<<capability) == 0 }):
		return "its agent has a seccomp filter, or lacks CAP_SYS_PTRACE or CAP_CHECKPOINT_RESTORE", bare
	case cmp.Or(errPIDs, errClocks) != nil:
		return "its kernel was built without what CRIU needs",
			"use one with CONFIG_CHECKPOINT_RESTORE and CONFIG_TIME_NS"
	}
	return "", ""
}

func findCRIU(ctx context.Context) (path, version string) {
	for _, name := range []string{"criu", "/usr/local/sbin/criu", "/usr/sbin/criu"} {
		if found, err := exec.LookPath(name); err == nil && path == "" {
			path, _ = filepath.EvalSymlinks(found) // It has just been found.
		}
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	said, _ := exec.CommandContext(ctx, path, "--version").Output() // Then it has no version.
	_, _ = fmt.Sscanf(string(said), "Version: %20s", &version)
	return path, version
}

func cpuFeatures() []string {
	features := []string{runtime.GOARCH}
	text, _ := os.ReadFile("/proc/cpuinfo") // Then only the architecture is known.
	for line := range strings.Lines(string(text)) {
		switch name, flags, _ := strings.Cut(line, ":"); strings.TrimSpace(name) {
		case "Features":
			return append(features, strings.Fields(flags)...)
		case "flags":
			return append(features, slices.DeleteFunc(strings.Fields(flags), func(flag string) bool {
				return !instructionSet.MatchString(flag)
			})...)
		}
	}
	return features
}

// Facts looks at the C library again whenever a library has been installed.
func (s *Support) Facts() *pb.Restoring {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.restoring.GetOwners() {
		return s.restoring
	}
	var installed time.Time
	if info, err := os.Stat("/etc/ld.so.cache"); err == nil {
		installed = info.ModTime()
	}
	if stamp := content.Sum(fmt.Append(nil, s.since.UnixNano(),
		installed.UnixNano())).String()[:8]; stamp != s.restoring.GetStamp() {
		s.restoring = proto.CloneOf(s.restoring)
		s.restoring.Stamp, s.restoring.Platform.Libc = stamp, libc()
	}
	return s.restoring
}

func libc() string {
	triplet := map[string]string{"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}[runtime.GOARCH]
	var found string
	for _, dir := range []string{"/lib/" + triplet, "/lib64", "/lib"} {
		found = cmp.Or(found, fingerprint(dir+"/libc.so.6", 0))
	}
	return found
}
