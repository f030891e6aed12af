//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// condor is a pool of one machine, with static slots and a negotiator that does not wait. Its packages need a newer
// system than the machine's, so the whole lab moves into theirs.
type condor struct{ *lab }

const condorConfig = `
RELEASE_DIR = /usr
LOCAL_DIR = DIR
LOG = DIR/log
SPOOL = DIR/spool
EXECUTE = DIR/execute
LOCK = DIR/log
RUN = DIR/log
LIBEXEC = /usr/libexec/condor
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
ENABLE_IPV6 = false
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
NUM_CPUS = 40
use FEATURE : StaticSlots
EIGHT_LIMIT = 8
BASE_CGROUP =
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 0
NEGOTIATOR_MIN_INTERVAL = 0
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 60
`

func newCondor(l *lab) system {
	root := tool("htcondor")
	for _, dir := range []string{"/proc", "/dev", l.dir} {
		must(os.MkdirAll(filepath.Join(root, dir), 0o755))
		must(syscall.Mount(dir, filepath.Join(root, dir), "", syscall.MS_BIND|syscall.MS_REC, ""))
	}
	must(syscall.Chroot(root))
	must(os.Chdir("/"))
	l.user = &syscall.Credential{Uid: nobody, Gid: nobody}
	l.env = []string{
		"CONDOR_CONFIG=" + l.write("condor.conf", strings.ReplaceAll(condorConfig, "= DIR", "= "+l.dir)), "HOME=" + l.dir,
	}
	l.run("mkdir", "log", "spool", "execute")
	l.daemon("master", "/usr/sbin/condor_master", "-f")
	l.awaitOutput("Unclaimed", sleepers, "condor_status", "-af", "State")
	l.awaitOutput("\n", 0, "condor_q", "-af", "ProcId")
	return condor{l}
}

func (c condor) queue(count int, lines ...string) []string {
	lines = append(lines, "should_transfer_files = no", "request_memory = 10", "request_disk = 10",
		fmt.Sprintln("queue", count))
	return []string{"condor_submit", c.write("job", strings.Join(lines, "\n"))}
}

func (c condor) submit(script string) []string { return c.queue(1, "executable = "+script) }

func (c condor) noOps(count int) {
	c.run(c.queue(count, "executable = /bin/true", "concurrency_limits = eight")...)
	c.awaitOutput("\n", 0, "condor_q", "-limit", "1", "-af", "ProcId")
}

func (c condor) sleep(count int) {
	c.run(c.queue(count, "executable = /bin/sleep", "arguments = "+sleepFor)...)
}

func (c condor) agent() []int {
	return slices.Concat(named("condor_master"), named("condor_startd"), named("condor_procd"))
}
