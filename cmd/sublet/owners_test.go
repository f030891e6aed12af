//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const asSublet, withTag = "SUBLET_TEST_AS_SUBLET", "SUBLET_TEST_TAG"

// TestMain lets this binary stand in for sublet's.
func TestMain(m *testing.M) {
	if os.Getenv(asSublet) == "" {
		os.Exit(m.Run())
	}
	var tag proc.Tag
	if _, err := fmt.Sscan(os.Getenv(withTag), &tag); err == nil && proc.Wear(tag) != nil {
		os.Exit(3)
	}
	main()
}

const reclaimed = "is reclaimed by its owner"

type machine struct {
	t    *testing.T
	home home.Home
	self string
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func newMachine(t *testing.T) *machine {
	self, err := os.Executable()
	check(t, err)
	m := &machine{t, home.Home(filepath.Join(t.TempDir(), strings.Repeat("long", 30))), self}
	t.Setenv(home.Env, string(m.home))
	t.Setenv(asSublet, "1")
	return m
}

// member is a real server of owners' orders, with a test in place of its agent.
type member struct {
	*owner.Server
	busy    atomic.Bool
	changed atomic.Int64
	stop    func()
}

func (m *machine) start(name string, cfg owner.Config) *member {
	a := &member{}
	cfg.Dir, cfg.Member, cfg.Changed = m.home.Member(name), name, func() { a.changed.Store(time.Now().UnixNano()) }
	if cfg.Present == nil {
		cfg.Present = func() []owner.Guest { return nil }
	}
	cfg.InTheWay = func([]int) []string { return map[bool][]string{true: {"ann's train"}}[a.busy.Load()] }
	var (
		lock io.Closer
		err  error
	)
	// A command that found no agent may have the lock.
	await(m.t, "the agent's lock", func() bool {
		lock, err = home.Lock(cfg.Dir, "agent")
		return err == nil
	})
	a.Server, err = owner.Open(cfg)
	check(m.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- a.Run(ctx) }()
	a.stop = sync.OnceFunc(func() { cancel(); check(m.t, errors.Join(<-done, lock.Close())) })
	m.t.Cleanup(a.stop)
	await(m.t, "its socket", func() bool {
		reply, _ := owner.Ask(ctx, cfg.Dir, &pb.OwnerRequest{Order: &pb.OwnerRequest_Look{}}, nil, nil)
		return reply.GetLoan().GetAgentRunning()
	})
	return a
}

func (a *member) withheld() bool { return a.Standing().Withheld == reclaimed }

func (a *member) lent() bool { return a.Standing().Withheld == "" }

func (m *machine) sublet(args ...string) *exec.Cmd {
	return exec.CommandContext(m.t.Context(), m.self, args...)
}

func (m *machine) expect(cmd *exec.Cmd, code int, texts ...string) string {
	m.t.Helper()
	output, _ := cmd.CombinedOutput()
	for _, text := range append(texts, "") {
		if cmd.ProcessState.ExitCode() != code || !strings.Contains(string(output), text) {
			m.t.Fatalf("%q: want %d and %q, got %v:\n%s", cmd.Args[1:], code, text, cmd.ProcessState, output)
		}
	}
	return string(output)
}

// awaitLine starts a command, and returns once it has printed something to stderr.
func (m *machine) awaitLine(cmd *exec.Cmd, text string) {
	m.t.Helper()
	stderr, err := cmd.StderrPipe()
	check(m.t, errors.Join(err, cmd.Start()))
	for lines := bufio.NewScanner(stderr); !strings.Contains(lines.Text(), text); {
		if !lines.Scan() {
			m.t.Fatalf("%q never said %q", cmd.Args[1:], text)
		}
	}
}

func TestReclaimWaitsUntilEveryMemberIsFree(t *testing.T) {
	m := newMachine(t)
	m1, m2 := m.start("m1", owner.Config{}), m.start("m2", owner.Config{})
	m1.busy.Store(true)
	cmd, began := m.sublet("reclaim"), time.Now()
	m.awaitLine(cmd, "m1 is waiting for: ann's train")
	t.Logf("the agent heard after %v", time.Unix(0, m1.changed.Load()).Sub(began))
	await(t, "both to be reclaimed", func() bool { return m1.withheld() && m2.withheld() })
	m1.stop()
	m1 = m.start("m1", owner.Config{})
	check(t, cmd.Wait())

	if m.expect(m.sublet("lend", "m2"), 0, "m2 is lent\n"); !m1.withheld() || !m2.lent() {
		t.Fatal(m1.Standing(), m2.Standing())
	}
	m2.busy.Store(true)
	cmd = m.sublet("reclaim", "m2")
	m.awaitLine(cmd, "waiting")
	m.expect(m.sublet("lend"), 0)
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 1 {
		t.Fatal("a reclaim that was ended gave", cmd.ProcessState)
	}
	cmd = m.sublet("reclaim", "m2")
	m.awaitLine(cmd, "waiting")
	check(t, cmd.Process.Signal(os.Interrupt))
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 130 || !m2.withheld() {
		t.Fatal(cmd.ProcessState, m2.Standing())
	}
	m.expect(m.sublet("reclaim", "m1", "--for", "300ms"), 0)
	await(t, "the reclaim to lapse", m1.lent)
}

func TestReclaimWrapsACommand(t *testing.T) {
	m := newMachine(t)
	a := m.start("m1", owner.Config{})
	m.expect(m.sublet("reclaim", "--", "sh", "-c", "exit 7"), 7)
	await(t, "it to be lent again", a.lent)

	hold := func() (*exec.Cmd, io.Closer) {
		cmd := m.sublet("reclaim", "--", "sh", "-c", "echo started >&2; exec cat")
		stdin, err := cmd.StdinPipe()
		check(t, err)
		m.awaitLine(cmd, "started")
		return cmd, stdin
	}
	first, stdin := hold()
	second, _ := hold()
	a.stop()
	a = m.start("m1", owner.Config{})
	check(t, errors.Join(stdin.Close(), first.Wait()))
	m.expect(m.sublet("reclaim", "--for", "1ms"), 0, fmt.Sprintf("until sh (pid %d) ends", second.Process.Pid))
	if !a.withheld() {
		t.Fatal("it was lent over a command that still runs")
	}
	check(t, second.Process.Kill())
	await(t, "it to be lent, though nobody has reaped the command", a.lent)
	_ = second.Wait()

	typed := m.sublet("reclaim", "--", "sh", "-c",
		`trap 'exit 9' INT; test -t 0 && echo started; while :; do sleep 0.05; done`)
	terminal, err := pty.Start(typed)
	check(t, err)
	defer terminal.Close()
	for lines := bufio.NewScanner(terminal); lines.Scan() && !strings.Contains(lines.Text(), "started"); {
		t.Log(lines.Text())
	}
	_, err = terminal.WriteString("\x03")
	if _ = typed.Wait(); err != nil || typed.ProcessState.ExitCode() != 9 {
		t.Fatal(typed.ProcessState, err)
	}

	m.expect(m.sublet("reclaim"), 0)
	m.expect(m.sublet("reclaim", "--", "true"), 0)
	m.expect(m.sublet("reclaim"), 0, "m1 "+reclaimed+" until `sublet lend` with no flags\n")
}

func TestReclaimOneGPU(t *testing.T) {
	m := newMachine(t)
	m1, m2 := m.start("m1", owner.Config{Cards: []int{0, 1}}), m.start("m2", owner.Config{Cards: []int{2}})
	m.expect(m.sublet("reclaim", "--gpu", "2,5"), 1, "GPU 5", "choose from 0,1,2")
	m.expect(m.sublet("reclaim", "--gpu", "1"), 0, "m1 is lent; GPU 1 is reclaimed")
	if !reflect.DeepEqual(m1.Standing(), owner.Standing{Cards: []int{1}}) || m2.changed.Load() != 0 {
		t.Fatal(m1.Standing(), m2.Standing())
	}
}

func TestLendChangesOnlyWhatItNames(t *testing.T) {
	m := newMachine(t)
	a := m.start("m1", owner.Config{})
	m.expect(m.sublet("lend", "--users", "bob, ann", "--disk", "10GiB", "--hours", "0:00-24:00"), 0, "ann,bob", "10GiB",
		"00:00-24:00")
	m.expect(m.sublet("lend", "--gpu-reserve", "2GiB", "--disk", "", "--json"), 0, `"gpu_reserve_bytes": 2147483648`,
		`"disk_bytes": 0`, `"hours": "00:00-24:00"`)
	if want := (owner.Standing{Users: []string{"ann", "bob"}, GPUReserveBytes: 2 << 30}); !reflect.DeepEqual(a.Standing(),
		want) {
		t.Fatal(a.Standing())
	}
}

func TestBadInputChangesNothing(t *testing.T) {
	m := newMachine(t)
	m.expect(m.sublet("reclaim"), 1, "no member in "+string(m.home))
	a := m.start("desk", owner.Config{})
	for line, want := range map[string]struct {
		code int
		text string
	}{
		"reclaim dsek": {1, "desk"}, "reclaim python train.py": {2, "goes after --"}, "reclaim --": {2, "COMMAND is missing"},
		"reclaim --for 2": {2, "needs a unit"}, "reclaim --for 0": {2, "no time"}, "reclaim --gpu=": {2, "--gpu"},
		"reclaim --gpu -1": {2, "--gpu"},
		"reclaim --gpu 0":  {1, "no GPU is lent"}, "reclaim -- no-such-program": {127, "not found"},
		"reclaim -- /":     {126, "executable"},
		"lend --hours 7-8": {2, "19:00-08:00"}, "lend --idle 1s": {2, "10s or more"},
		"lend --users a,,b": {2, "not a valid name"},
		"lend --disk 10":    {2, "no unit"}, "lend --disk 0B": {2, "sublet reclaim"},
		"guests --since yesterday":   {2, "--since"},
		"lend a b":                   {2, "too many"},
		"lend --hold=maybe":          {2, "neither true nor false"},
		"lend --gpu-idle 1s":         {2, "5s or more"},
		"reclaim --from someday":     {2, "fri 18:00"},
		"reclaim --from 2020-01-01":  {2, "not in the future"},
		"reclaim --from fri -- true": {2, "takes no command"},
		"reclaim --cancel --for 1h":  {2, "nothing but a MEMBER"},
		"evict":                      {2, "NAME is missing"},
		"evict sweep/3":              {2, "`sublet evict sweep`"},
		"evict train":                {1, "no guest called"},
	} {
		m.expect(m.sublet(strings.Fields(line)...), want.code, want.text)
	}
	if m.expect(m.sublet("reclaim", ""), 2, "MEMBER is empty"); a.changed.Load() != 0 {
		t.Fatal(a.Standing())
	}
}

func TestGuests(t *testing.T) {
	m, now := newMachine(t), time.Now()
	a := m.start("m1", owner.Config{Present: func() []owner.Guest {
		return []owner.Guest{{
			Run: "p", User: "cat", Keyspace: "lab", Name: "train", State: "parked", Cards: []int{1},
			Started: now.Add(-time.Hour),
		}}
	}})
	a.Record(owner.Guest{Run: "old", User: "bob", Name: "old", State: "done", Ended: now.AddDate(0, 0, -8)})
	for i := range 1000 {
		a.Record(owner.Guest{
			Run: fmt.Sprint(i), User: "ann", Keyspace: "ann", Name: "sweep", Index: uint32(i),
			State: []string{"done", "failed"}[i/999], Started: now.Add(-time.Second), Ended: now,
		})
	}
	table := m.expect(m.sublet("guests"), 0, "999 done, 1 failed", "parked")
	if t.Log(table); strings.Count(table, "\n") != 4 {
		t.Fatal("want a line for the member, a heading and two rows")
	}
	a.stop()
	var loans []struct{ Guests []struct{ Runs int } }
	check(t, json.Unmarshal([]byte(m.expect(m.sublet("guests", "--since", "30d", "--json"), 0)), &loans))
	if got := fmt.Sprint(loans); got != "[{[{1} {1000}]}]" {
		t.Fatal(got)
	}
}

// keep runs a guest's script under the member's real supervisor, and leaves it there as an agent that has died would.
func (m *machine) keep(name, script string) (read func(file string) string) {
	dir := m.t.TempDir()
	k := &supervisor.Client{
		Dir: filepath.Join(m.home.Member(name), "keeper"), Command: supervisorArgs(), Changed: func([]string, bool) {},
	}
	ctx, cancel := context.WithCancel(m.t.Context())
	var kept sync.WaitGroup
	defer kept.Wait()
	defer cancel()
	kept.Go(func() { k.Keep(ctx) })
	await(m.t, "the supervisor", func() bool {
		return k.Launch(&pb.Launch{
			Key: "guest", Kind: pb.RunKind_RUN_KIND_GUEST, Directory: "d", Path: dir,
			Command: []string{"sh", "-c", script, m.self}, Env: os.Environ(),
			Cpus: []uint32{uint32(proc.Affinity(0)[0])}, Stop: &pb.Stop{Signal: "TERM", Grace: durationpb.New(time.Minute)},
		}) == nil
	})
	m.t.Cleanup(func() {
		await(m.t, "the supervisor to leave", func() bool {
			lock, err := home.Lock(k.Dir, "keeper")
			return err == nil && lock.Close() == nil
		})
	})
	return func(file string) string {
		text, _ := os.ReadFile(filepath.Join(dir, file))
		return string(text)
	}
}

func TestReclaimWithNoAgentHasGuestsSave(t *testing.T) {
	m := newMachine(t)
	m.start("m1", owner.Config{}).stop()
	read := m.keep("m1", `trap 'echo yes >saved; exit' TERM; echo yes >up; sleep 60 & wait`)
	await(t, "the guest", func() bool { return read("up") != "" })
	if m.expect(m.sublet("reclaim"), 0, reclaimed, "its agent is not running"); read("saved") == "" {
		t.Fatal("reclaim returned before the guest had saved")
	}
	a := m.start("m1", owner.Config{})
	if a.stop(); !a.withheld() {
		t.Fatal(a.Standing())
	}
	if m.expect(m.sublet("lend"), 0); !m.start("m1", owner.Config{}).lent() {
		t.Fatal("lend needed an agent")
	}
}

func TestGuestCannotLend(t *testing.T) {
	m := newMachine(t)
	a := m.start("m1", owner.Config{})
	m.expect(m.sublet("reclaim"), 0)
	read := m.keep("m1", `"$0" lend 2>tagged; `+withTag+`=0 "$0" lend 2>untagged; echo yes >done`)
	await(t, "the guest", func() bool { return read("done") != "" })
	for _, file := range []string{"tagged", "untagged"} {
		if !strings.Contains(read(file), "a guest may not") || !a.withheld() {
			t.Fatal(file, read(file), a.Standing())
		}
	}
	a.stop()
	alone := m.sublet("lend")
	alone.Env = append(os.Environ(), fmt.Sprint(withTag, "=", proc.NewSupervisorTag().NewRun()))
	m.expect(alone, 1, "a guest may not")
}

func TestOwnerOfARootAgentNeedsNoRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, to be other accounts")
	}
	const ownerUID, otherUID = 61001, 61002
	m := newMachine(t)
	top := filepath.Dir(string(m.home))
	program, err := os.ReadFile(m.self)
	m.self = filepath.Join(top, "sublet")
	check(t, errors.Join(err, os.Chmod(filepath.Dir(top), 0o711), os.Chmod(top, 0o711),
		os.WriteFile(m.self, program, 0o755)))
	mine, theirs, roots := m.start("mine", owner.Config{UIDs: []uint32{ownerUID}}),
		m.start("theirs", owner.Config{UIDs: []uint32{otherUID}}), m.start("roots", owner.Config{})
	as := func(args ...string) *exec.Cmd {
		cmd := m.sublet(args...)
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: ownerUID, Gid: ownerUID}}
		return cmd
	}
	m.expect(as("reclaim"), 0, "mine "+reclaimed)
	m.expect(as("reclaim", "theirs"), 1, "is not its owner")
	m.expect(as("reclaim", "roots"), 1, "another account")
	if !mine.withheld() || !theirs.lent() || !roots.lent() {
		t.Fatal(mine.Standing(), theirs.Standing(), roots.Standing())
	}
	mine.stop()
	m.expect(as("lend", "mine"), 1, "sudo")
}
