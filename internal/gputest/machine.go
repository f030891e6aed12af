//go:build linux

// Package gputest stands in for NVIDIA's two libraries, so that the real loader and struct layouts run with no card.
//
// A machine is a directory, which holds the libraries and all that they know:
//
//	cardN, faultN, replayN  a card, what ails it, and the recording that it plays
//	hang-FUNCTION           the function blocks while this exists
//	dev/                    plain files in place of the device nodes
//	mismatch                the libraries are not of the version of the kernel module
//	calls                   a line for each checkpoint call
//	processes/KEY/          cardN for each card that a process uses, its state, and perhaps alive
//
// Files are replaced whole and never locked against readers, so a stopped process holds up nobody.
package gputest

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
)

// Card describes a card. The zero value is an H100 with 80 GiB.
type Card struct {
	Model string
	MiB   int
}

// Machine is one computer's cards.
type Machine struct {
	// Dir is the machine's own. Root holds all the machines of one test, and is the test guest's -gpu-dir.
	Dir, Root string

	t     testing.TB
	uuids []string
}

// New makes a machine that lasts until the test ends.
func New(t testing.TB, cards ...Card) *Machine {
	t.Helper()
	return newMachine(t, current, cards)
}

// NewOld makes a machine whose driver has no checkpoint calls, and earlier versions of some others.
func NewOld(t testing.TB, cards ...Card) *Machine {
	t.Helper()
	return newMachine(t, old, cards)
}

// NewWide makes a machine whose driver lists processes in longer entries than its header says.
func NewWide(t testing.TB, cards ...Card) *Machine {
	t.Helper()
	return newMachine(t, wide, cards)
}

func newMachine(t testing.TB, compile func() (libraries, error), cards []Card) *Machine {
	t.Helper()
	built, err := compile()
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip("gcc is not installed; the stand-in for a GPU driver needs it")
	}
	m := &Machine{t: t}
	m.must(err)
	m.Root = m.root()
	m.Dir, err = os.MkdirTemp(m.Root, "machine-")
	m.must(err)
	m.must(errors.Join(os.Chmod(m.Dir, 0o777), makeDir(m.path("processes")), write(m.path("calls"), "")))
	for name, content := range built {
		m.must(write(m.path(name), string(content)))
	}
	m.must(errors.Join(makeDir(m.path("dev")), write(m.path("dev/nvidia-uvm"), "")))
	for _, c := range cards {
		m.Add(c)
	}
	return m
}

// Add gives the machine another card.
func (m *Machine) Add(c Card) {
	m.t.Helper()
	var id [16]byte
	_, _ = rand.Read(id[:]) // It never fails.
	i, uuid := len(m.uuids), fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	m.uuids = append(m.uuids, uuid)
	m.must(write(m.path("dev/nvidia", i), ""))
	m.must(write(m.path("card", i), fmt.Sprintln(uuid, cmp.Or(c.MiB, 80<<10), cmp.Or(c.Model, "NVIDIA H100 80GB HBM3"))))
}

// Upgrade installs another version of the driver, which no new process can use until Reboot.
func (m *Machine) Upgrade() {
	m.t.Helper()
	const name, next = "libnvidia-ml.so.1", "libnvidia-ml.so.999.1"
	m.must(errors.Join(write(m.path("mismatch"), ""), write(m.path(next), m.read(name)),
		os.Symlink(next, m.path("link")), os.Rename(m.path("link"), m.path(name))))
}

// Reboot loads the kernel's module of the version that is installed.
func (m *Machine) Reboot() {
	m.t.Helper()
	m.must(os.Remove(m.path("mismatch")))
}

var (
	rootsMu sync.Mutex
	roots   = map[testing.TB]string{}
)

// root avoids t.TempDir, which no other uid can enter.
func (m *Machine) root() string {
	rootsMu.Lock()
	defer rootsMu.Unlock()
	if roots[m.t] == "" {
		root, err := os.MkdirTemp("", "sublet-gpu-")
		m.must(err)
		roots[m.t] = root
		m.t.Cleanup(func() {
			rootsMu.Lock()
			defer rootsMu.Unlock()
			delete(roots, m.t)
			// The libraries may still be in use, and must find nothing to write to.
			m.must(errors.Join(os.Rename(root, root+"-gone"), os.RemoveAll(root+"-gone")))
		})
		m.must(os.Chmod(root, 0o755))
	}
	return roots[m.t]
}

// Env makes a process that starts with it see this machine's cards.
func (m *Machine) Env() []string {
	return []string{"LD_LIBRARY_PATH=" + m.Dir, "SUBLET_NVIDIA_NODES=" + m.path("dev")}
}

// UUID names a card.
func (m *Machine) UUID(card int) string { return m.uuids[card] }

// Ailment is what can be wrong with a card.
type Ailment string

// A card that is Lost or NeedsReset refuses every call.
const (
	Healthy    Ailment = ""
	Lost       Ailment = "lost"
	NeedsReset Ailment = "reset"
	BadMemory  Ailment = "ecc"
	MIGMode    Ailment = "mig"
	Exclusive  Ailment = "exclusive"
	// Unified memory is the host's.
	Unified Ailment = "unified"
)

// Fault makes a card fall off the bus.
func (m *Machine) Fault(card int) {
	m.t.Helper()
	m.Afflict(card, Lost)
}

// Afflict sets a card's health.
func (m *Machine) Afflict(card int, with Ailment) {
	m.t.Helper()
	m.must(write(m.path("fault", card), string(with)))
}

// Hang makes every version of a library function block, until release is called or the test ends.
func (m *Machine) Hang(function string) (release func()) {
	m.t.Helper()
	function, _, _ = strings.Cut(function, "_")
	if !regexp.MustCompile(`\x00` + regexp.QuoteMeta(function) + `(_v\d)?\x00`).MatchString(
		m.read("libnvidia-ml.so.1") + m.read("libcuda.so.1")) {
		m.t.Fatalf("the stand-in has no function %s", function)
	}
	m.must(write(m.path("hang-", function), ""))
	return func() { m.must(os.RemoveAll(m.path("hang-", function))) }
}

// Call is a checkpoint call that has returned.
type Call struct {
	// Step is Lock, Checkpoint, Restore or Unlock.
	Step   string
	PID    int
	Failed bool
}

// Calls lists those made so far, in order.
func (m *Machine) Calls() (calls []Call) {
	m.t.Helper()
	for line := range strings.Lines(m.read("calls")) {
		var c Call
		var result int
		if _, err := fmt.Sscan(line, &c.Step, &c.PID, &result); err == nil {
			c.Failed = result != 0
			calls = append(calls, c)
		}
	}
	return calls
}

func (m *Machine) path(name ...any) string { return filepath.Join(m.Dir, fmt.Sprint(name...)) }

func (m *Machine) read(name string) string {
	m.t.Helper()
	content, err := os.ReadFile(m.path(name))
	m.must(err)
	return string(content)
}

func (m *Machine) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

// Agents and guests may have any uid, hence the modes here and in write.
func makeDir(path string) error { return errors.Join(os.Mkdir(path, 0o777), os.Chmod(path, 0o777)) }

func write(path, content string) error {
	f, err := os.CreateTemp(filepath.Dir(path), ".")
	if err != nil {
		return err
	}
	_, err = f.WriteString(content)
	return errors.Join(err, f.Chmod(0o666), f.Close(), os.Rename(f.Name(), path))
}
