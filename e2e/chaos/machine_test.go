//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// The store's cap follows from diskSize. It must hold half an hour of the live work's dumps, which is how long it keeps
// those that are no longer wanted.
const diskSize = "size=3g"

// machine is a network namespace on the lab's bridge, with a small disk for its home.
type machine struct {
	*lab
	name, address string
	home, network string
	services      []*service
}

// service is a process that a machine keeps running.
type service struct {
	*machine
	role string
	args []string
	http string
	cmd  *exec.Cmd
	// exited is closed when cmd has ended, and ended says that this was meant.
	exited chan struct{}
	ended  bool
}

func (l *lab) addMachine(name string) *machine {
	m := &machine{
		lab: l, name: name, address: fmt.Sprint("192.0.2.", len(l.machines)+1),
		home: l.path("machines", name), network: l.path("machines", name+".net"),
	}
	l.machines[name] = m
	l.must(errors.Join(os.MkdirAll(m.home, 0o700), os.WriteFile(m.network, nil, 0o600),
		unix.Mount("tmpfs", m.home, "tmpfs", 0, diskSize)))
	l.execute("unshare", "--net="+m.network, "true")
	l.ip("link add "+name+" type veth peer name eth0 netns "+m.network, "link set "+name+" master lab up")
	m.ip("link set lo up", "address add "+m.address+"/24 dev eth0", "link set eth0 up")
	return m
}

func (m *machine) ip(commands ...string) {
	for _, command := range commands {
		m.execute("nsenter", append([]string{"--net=" + m.network, "ip"}, strings.Fields(command)...)...)
	}
}

func (m *machine) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), "nsenter",
		append([]string{"--net=" + m.network, harness.Sublet()}, args...)...)
	cmd.Env = append(os.Environ(), "SUBLET_HOME="+m.home)
	return cmd
}

func (m *machine) sublet(args ...string) string {
	output, err := m.command(args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("sublet %v: %s", args, exit.Stderr)
	}
	m.must(err)
	return strings.TrimSpace(string(output))
}

// serve starts a service, which from then on is started again with the same arguments.
func (m *machine) serve(role string, args ...string) *service {
	s := &service{machine: m, role: role, args: args, http: fmt.Sprintf("%s:%d", m.address, 8000+len(m.services))}
	m.services = append(m.services, s)
	s.start()
	return s
}

func (s *service) String() string { return s.name + "." + s.role }

func (s *service) logFile() string { return s.path(s.String() + ".log") }

func (s *service) log() string {
	text, err := os.ReadFile(s.logFile())
	s.must(err)
	return string(text)
}

func (s *service) start() {
	log, err := os.OpenFile(s.logFile(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	s.must(err)
	defer log.Close()
	cmd, exited := s.command(append(s.args, "--http", s.http)...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	s.must(cmd.Start())
	s.cmd, s.exited, s.ended = cmd, exited, false
	go func() {
		_ = cmd.Wait() // supervise tells.
		close(exited)
	}()
}

func (s *service) awaitReady(times int) {
	s.await(s.String()+" to be ready", func() bool { return strings.Count("\n"+s.log(), "\nready") >= times })
}

func (s *service) end(signal syscall.Signal) {
	s.ended = true
	_ = s.cmd.Process.Signal(signal) // It has ended already.
	<-s.exited
}

// supervise reports a service that has ended by itself, and starts it again so that the run can go on.
func (s *service) supervise() {
	select {
	case <-s.exited:
		if !s.ended {
			log := s.log()
			s.t.Errorf("%s ended by itself at %s, with %s: …%s",
				s, time.Now().Format(time.TimeOnly), s.cmd.ProcessState, log[max(len(log)-300, 0):])
			s.start()
		}
	default:
	}
}

// processes lists all that runs on the machine: services, the keeper and guests.
func (m *machine) processes() []int { return append(m.unconfined(), m.confined()...) }

func (m *machine) unconfined() []int {
	network, err := os.Stat(m.network)
	m.must(err)
	return processesWith("ns/net", func(info os.FileInfo) bool { return os.SameFile(info, network) })
}

// confined lists the guests that have networks of their own. They are known by the disk that their directory is on.
func (m *machine) confined() []int {
	disk, err := os.Stat(m.home)
	m.must(err)
	pids, others := processesWith("root"+sandbox.WorkPath, func(info os.FileInfo) bool {
		return content.IDOf(info).Device == content.IDOf(disk).Device
	}), m.unconfined()
	return slices.DeleteFunc(pids, func(pid int) bool { return slices.Contains(others, pid) })
}

// processesWith lists those whose directory in /proc has a file that passes.
func processesWith(name string, passes func(os.FileInfo) bool) (pids []int) {
	dirs, _ := filepath.Glob("/proc/[0-9]*") // The pattern is sound.
	for _, dir := range dirs {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && passes(info) {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			pids = append(pids, pid)
		}
	}
	return pids
}

// keeper returns 0 if there is none.
func (m *machine) keeper() int {
	for _, pid := range m.processes() {
		if cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(cmdline),
			"\x00keeper\x00") {
			return pid
		}
	}
	return 0
}

func (m *machine) signalAll(signal syscall.Signal) { signalEach(m.processes, signal) }

// signalEach goes round until it finds no process that has not had the signal, and returns them all.
func signalEach(find func() []int, signal syscall.Signal) (done []int) {
	for more := true; more; {
		more = false
		for _, pid := range find() {
			if !slices.Contains(done, pid) {
				done, more = append(done, pid), true
				_ = syscall.Kill(pid, signal) // It has ended already.
			}
		}
	}
	return done
}

// suspend stops all that runs on the machine. A live process that sublet holds still is left alone, since waking it
// would be the test's own doing.
func (m *machine) suspend() (wake func()) {
	stopped := signalEach(m.unconfined, syscall.SIGSTOP)
	m.await("the keeper of "+m.name+" to stop", func() bool { return m.keeper() == 0 || proc.Frozen(m.keeper()) })
	guests := signalEach(func() []int { return slices.DeleteFunc(m.confined(), heldStill) }, syscall.SIGSTOP)
	return func() {
		// The keeper comes last, or a guest that it has just held still might be woken.
		for _, pid := range append(guests, stopped...) {
			_ = syscall.Kill(pid, syscall.SIGCONT) // It has ended.
		}
	}
}

// heldStill is also true of a process that CRIU has hold of, or that has yet to act on a SIGSTOP.
func heldStill(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid)) // The pattern is sound.
	return slices.ContainsFunc(threads, func(thread string) bool {
		id, _ := strconv.Atoi(filepath.Base(thread))
		status := proc.Status(id)
		pending, _ := strconv.ParseUint(strings.Join(status["ShdPnd"], ""), 16, 64) // It has ended.
		return slices.Contains(status["State"], "T") || !slices.Contains(status["TracerPid"], "0") ||
			pending&(1<<(syscall.SIGSTOP-1)) != 0
	})
}

func (m *machine) diskUsed() uint64 {
	var fs unix.Statfs_t
	m.must(unix.Statfs(m.home, &fs))
	return (fs.Blocks - fs.Bfree) * uint64(fs.Bsize)
}

// fillDisk shrinks the disk to what it holds. That fails if it has just grown.
func (m *machine) fillDisk() {
	m.await("the disk of "+m.name+" to be full",
		func() bool { return m.resizeDisk(fmt.Sprint("size=", m.diskUsed())) == nil })
}

func (m *machine) resizeDisk(size string) error {
	return unix.Mount("", m.home, "", unix.MS_REMOUNT, size)
}

// plug takes the machine off the bridge or puts it back. Its own link stays up, so it is told nothing.
func (m *machine) plug(in bool) {
	m.lab.ip("link set " + m.name + map[bool]string{true: " master lab", false: " nomaster"}[in])
}

// loseTo sends the machine's packets for another to an address that nobody has.
func (m *machine) loseTo(other *machine) (heal func()) {
	m.ip("neighbour replace " + other.address + " dev eth0 lladdr 02:00:00:00:00:00 nud permanent")
	return func() { m.ip("neighbour delete " + other.address + " dev eth0") }
}
