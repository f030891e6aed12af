//go:build linux

// Package proc finds, signals and holds back guests' processes.
//
// It knows them by a tag: a number kept in the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4
// but still copies on every fork and exec. Unlike a process group, a session or an environment variable,
// it survives a daemon detaching itself; unlike a cgroup, it needs no privilege; and unlike a process id,
// it is never handed to one of the owner's programs.
package proc

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Tag marks a process as sublet's.
// From the top it holds a fixed pattern, a supervisor and one of that supervisor's runs.
type Tag uint64

const (
	runBits        = 22
	supervisorBits = 26
	// Own is the tag of sublet's services.
	Own Tag = 0x5B1E << (runBits + supervisorBits)
)

// NewSupervisorTag draws a tag for a supervisor.
func NewSupervisorTag() Tag { return Own | (1+rand.N[Tag](1<<supervisorBits-1))<<runBits }

// NewRun draws a tag for one of a supervisor's runs.
func (t Tag) NewRun() Tag { return t.Supervisor() | (1 + rand.N[Tag](1<<runBits-1)) }

// Supervisor returns the tag of the supervisor that a process belongs to.
func (t Tag) Supervisor() Tag { return t >> runBits << runBits }

// Guest reports whether the tag is a run's.
func (t Tag) Guest() bool { return t != t.Supervisor() }

// Valid reports whether a number is a tag at all.
func (t Tag) Valid() bool { return t>>(runBits+supervisorBits) == Own>>(runBits+supervisorBits) }

// Wear tags this process, and so whatever it starts from now on. Zero takes the tag off.
func Wear(t Tag) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_LOCKS, &limit); err != nil {
		return err
	}
	if limit.Cur = uint64(t); t == 0 {
		limit.Cur = limit.Max
	}
	if err := unix.Setrlimit(unix.RLIMIT_LOCKS, &limit); err != nil {
		return fmt.Errorf("cannot tag processes (%w); sublet needs `ulimit -Hx` to be unlimited", err)
	}
	return nil
}

// TagOf returns 0 for a process that has none.
func TagOf(pid int) Tag {
	tag, _ := tagOf(pid)
	return tag
}

// tagOf is TagOf. slow reports that it belongs to another user, whose limits only /proc shows.
func tagOf(pid int) (tag Tag, slow bool) {
	var limit unix.Rlimit
	if slow = errors.Is(unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit), unix.EPERM); slow {
		text, _ := os.ReadFile(path(pid, "limits")) // A process that has gone has no tag.
		_, row, _ := bytes.Cut(text, []byte("Max file locks"))
		if fields := bytes.Fields(row); len(fields) > 0 {
			limit.Cur, _ = strconv.ParseUint(string(fields[0]), 10, 64)
		}
	}
	if !Tag(limit.Cur).Valid() {
		return 0, slow
	}
	return Tag(limit.Cur), slow
}

func path(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// numbersIn lists the numeric names in a directory of /proc.
func numbersIn(dir string) ([]int, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	names, err := f.Readdirnames(0)
	numbers := make([]int, 0, len(names))
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers, err
}

// strangersLast is how long another user's untagged process is taken to stay so.
// A process id comes round far more slowly.
const strangersLast = 10 * time.Second

// Finder lists tagged processes. The zero value is ready.
type Finder struct {
	mu        sync.Mutex
	strangers map[int]time.Time
}

// Find returns the machine's tagged processes, zombies included.
func (f *Finder) Find() (map[Tag][]int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	pids, err := numbersIn("/proc")
	if err != nil {
		return nil, err
	}
	found, strangers, now := map[Tag][]int{}, map[int]time.Time{}, time.Now()
	for _, pid := range pids {
		if seen, ok := f.strangers[pid]; ok && now.Sub(seen) < strangersLast {
			strangers[pid] = seen
		} else if tag, slow := tagOf(pid); tag != 0 {
			found[tag] = append(found[tag], pid)
		} else if slow {
			strangers[pid] = now
		}
	}
	f.strangers = strangers
	return found, nil
}
