//go:build linux

package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// patience is only ever used up by a test that fails.
	patience  = 90 * time.Second
	pollEvery = 40 * time.Millisecond
	nobody    = 65534

	// A costly check is followed by so many times its length of rest.
	restPerCheck = 12
	longestPause = time.Second
)

// Calm are settings under which no load makes a member busy or moves a guest.
// Tests that run side by side are each other's owners.
var Calm = []string{"owner_share=0", "owner_psi=1", "paused=true"}

// Fleet is a throw-away home, and the processes that serve it.
type Fleet struct {
	Dir, Home string
	// Env is added to every process's environment.
	Env []string
	// Patience is how long Await waits.
	Patience time.Duration

	t         testing.TB
	cwd       string
	user      *syscall.Credential
	processes []*Process
	client    *client.Client
}

// New makes an empty home. When the test ends, everything started in it is stopped.
func New(t testing.TB) *Fleet {
	dir, err := os.MkdirTemp("", "sublet-test-")
	f := &Fleet{t: t, Dir: dir, Home: filepath.Join(dir, "home"), Patience: patience}
	f.Must(err)
	t.Cleanup(f.close)
	return f
}

// Rootless has everything from now on run without privileges.
func (f *Fleet) Rootless() {
	if os.Geteuid() == 0 {
		f.user = &syscall.Credential{Uid: nobody, Gid: nobody}
		f.Must(os.Chown(f.Dir, nobody, nobody))
	}
}

func (f *Fleet) close() {
	if f.t.Failed() {
		events, _, _ := f.Try("events")
		f.t.Logf("events:\n%s", events)
	}
	if f.client != nil {
		f.client.Close()
	}
	for _, p := range f.processes {
		p.Kill()
		if output := p.Output(); strings.Contains(output, "DATA RACE") || strings.Contains(output, "panic:") {
			f.t.Errorf("%v crashed or raced", p.cmd.Args)
		}
	}
	for _, p := range f.processes {
		if f.t.Failed() {
			f.t.Logf("%v:\n%s", p.cmd.Args, p.Output())
		}
	}
	gates, _ := filepath.Glob(f.Path("gate-*"))
	for _, gate := range gates {
		f.Must(os.Remove(gate))
	}
	for _, pid := range f.Keepers("") {
		_ = syscall.Kill(pid, syscall.SIGTERM) // It may have left by itself.
	}
	f.Await("the keepers to leave", func() bool { return len(f.Keepers("")) == 0 })
	logs, _ := filepath.Glob(filepath.Join(f.Home, "members", "*", "keeper", "keeper.log"))
	for _, log := range logs {
		if said, _ := os.ReadFile(log); strings.Contains(string(said), "goroutine ") {
			f.t.Errorf("a keeper crashed or raced:\n%s", said)
		}
	}
	f.Must(content.RemoveAll(f.Dir))
}

// Must ends the test on an error.
func (f *Fleet) Must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// Await waits for a condition.
func (f *Fleet) Await(what string, done func() bool) {
	f.t.Helper()
	for deadline, pause := time.Now().Add(f.Patience), time.Millisecond; ; {
		asked := time.Now()
		if done() {
			return
		}
		if asked.After(deadline) {
			f.t.Fatalf("gave up waiting for %s", what)
		}
		// Guests get only the CPU that nothing else wants. Were a dozen tests to start a command every few milliseconds,
		// they would starve the guests that they wait for, and so never stop asking.
		took := time.Since(asked)
		pause = min(max(2*pause, took), max(pollEvery, restPerCheck*took), longestPause)
		time.Sleep(pause)
	}
}

// Path names a file in the test's directory.
func (f *Fleet) Path(name string) string { return filepath.Join(f.Dir, name) }

// Write makes a file in the test's directory, and returns its path.
func (f *Fleet) Write(name, content string) string {
	f.t.Helper()
	f.Must(errors.Join(os.MkdirAll(filepath.Dir(f.Path(name)), 0o755), os.WriteFile(f.Path(name), []byte(content), 0o755)))
	return f.Path(name)
}

// Up runs `sublet up` with these settings.
func (f *Fleet) Up(members int, settings ...string) *Process {
	f.t.Helper()
	args := []string{"up", "--members", fmt.Sprint(members)}
	for _, setting := range settings {
		args = append(args, "--set", setting)
	}
	return f.Serve(args...)
}

// Apart runs each service in a process of its own: the bus, metrics, leaders a and b, and members m1 and m2.
func (f *Fleet) Apart(settings ...string) map[string]*Process {
	f.t.Helper()
	services := map[string]*Process{"bus": f.Serve("serve", "bus")}
	for _, name := range []string{"a", "b"} {
		services[name] = f.Serve("serve", "leader", "--name", name)
	}
	services["metrics"] = f.Serve("serve", "metrics")
	f.Run(slices.Concat([]string{"settings", "set"}, Calm, settings)...)
	for _, name := range []string{"m1", "m2"} {
		services[name] = f.Agent(name)
	}
	return services
}

// User enrols a user of this fleet, and returns their own home.
func (f *Fleet) User(name string) *Fleet {
	f.t.Helper()
	// Their guests run under another uid, which has to reach the member's directory.
	f.Must(os.Chmod(f.Dir, 0o755))
	user := New(f.t)
	user.Run("login", strings.TrimSpace(f.Run("invite", "user", name)))
	return user
}

// Agent runs one member's agent.
func (f *Fleet) Agent(name string) *Process {
	f.t.Helper()
	return f.Serve("serve", "agent", "--name", name)
}

// Try runs a sublet command to its end.
func (f *Fleet) Try(args ...string) (stdout, stderr string, code int) {
	f.t.Helper()
	var out, errOut strings.Builder
	cmd := f.command(Sublet(), args...)
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		f.Must(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

// Run runs a sublet command that must succeed, and returns its stdout.
func (f *Fleet) Run(args ...string) string {
	f.t.Helper()
	stdout, stderr, code := f.Try(args...)
	if code != 0 {
		f.t.Fatalf("sublet %v exited with %d:\n%s%s", args, code, stdout, stderr)
	}
	return stdout
}

// Apply applies a file. In its text, $GUEST is the test guest with its witness file, and $DIR the test's directory.
func (f *Fleet) Apply(text string) string {
	f.t.Helper()
	text = strings.NewReplacer("$GUEST", Guest()+", -witness, "+f.Path("witness"), "$DIR", f.Dir).Replace(text)
	return f.Run("apply", "-f", f.Write("applied.yaml", text))
}

// Client is a Go client of the fleet.
func (f *Fleet) Client() *client.Client {
	f.t.Helper()
	if f.client == nil {
		var err error
		f.client, err = client.Connect(client.Options{Home: f.Home})
		f.Must(err)
	}
	return f.client
}

// Bus is a plain connection, made as the nats CLI would make it.
func (f *Fleet) Bus() *nats.Conn {
	f.t.Helper()
	env, err := f.Client().Env()
	f.Must(err)
	options := []nats.Option{nats.UserCredentials(env["NATS_CREDS"])}
	if env["NATS_CA"] != "" {
		options = append(options, nats.RootCAs(env["NATS_CA"]))
	}
	nc, err := nats.Connect(env["NATS_URL"], options...)
	f.Must(err)
	f.t.Cleanup(nc.Close)
	return nc
}

// SetCap changes the most that a stream may hold, as an admin would with the nats CLI.
func (f *Fleet) SetCap(name string, bytes int64) {
	f.t.Helper()
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	stream, err := js.Stream(f.t.Context(), name)
	f.Must(err)
	cfg := stream.CachedInfo().Config
	cfg.MaxBytes = bytes
	_, err = js.UpdateStream(f.t.Context(), cfg)
	f.Must(err)
}

// Status sums up the fleet.
func (f *Fleet) Status() *pb.Status {
	f.t.Helper()
	status, err := f.Client().Status(f.t.Context())
	f.Must(err)
	return status
}

// Moves lists the moves.
func (f *Fleet) Moves() []*pb.Move {
	f.t.Helper()
	moves, err := f.Client().Moves(f.t.Context())
	f.Must(err)
	return moves
}

// Events lists the events.
func (f *Fleet) Events() (events []*pb.Event) {
	f.t.Helper()
	f.Must(f.Client().Events(f.t.Context(), client.EventOptions{}, func(e *pb.Event) error {
		events = append(events, e)
		return nil
	}))
	return events
}

// CheckEachEventOnce reads the stream itself, since the API leaves charges out.
func (f *Fleet) CheckEachEventOnce() {
	f.t.Helper()
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	stream, err := js.Stream(f.t.Context(), bus.EventsStream)
	f.Must(err)
	for i := uint64(1); i <= stream.CachedInfo().State.LastSeq; i++ {
		msg, err := stream.GetMsg(f.t.Context(), i)
		f.Must(err)
		e := &pb.Event{}
		if f.Must(bus.Decode(msg.Data, e)); e.GetNumber() != i {
			f.t.Fatalf("event %d has number %d", i, e.GetNumber())
		}
	}
}

// AwaitPlacement waits until the first replica of NAME or NAME/INDEX passes.
func (f *Fleet) AwaitPlacement(name, what string, ok func(*pb.PlacementView) bool) (placement *pb.PlacementView) {
	f.t.Helper()
	f.Await(name+" "+what, func() bool {
		work, err := f.Client().Show(f.t.Context(), name)
		if err != nil || len(work.GetPlacements()) == 0 {
			return false
		}
		placement = work.GetPlacements()[0]
		return ok(placement)
	})
	return placement
}

// AwaitRunning waits until a replica runs and is in no move, on this member or, given "", on any.
func (f *Fleet) AwaitRunning(name, member string) *pb.PlacementView {
	f.t.Helper()
	return f.AwaitPlacement(name, "to run on "+member, func(p *pb.PlacementView) bool {
		return p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING && p.GetMove() == "" &&
			(member == "" || p.GetMember() == member)
	})
}

// AwaitState waits until a replica is shown in a state.
func (f *Fleet) AwaitState(name string, state pb.PlacementState) *pb.PlacementView {
	f.t.Helper()
	return f.AwaitPlacement(name, "to be "+state.String(), func(p *pb.PlacementView) bool { return p.GetState() == state })
}

// AwaitOutput waits until a sublet command prints something that matches.
func (f *Fleet) AwaitOutput(pattern string, args ...string) {
	f.t.Helper()
	var stdout string
	defer func() {
		if f.t.Failed() {
			f.t.Logf("sublet %v printed:\n%s", args, stdout)
		}
	}()
	f.Await(fmt.Sprintf("sublet %v to print %q", args, pattern), func() bool {
		stdout, _, _ = f.Try(args...)
		return regexp.MustCompile(pattern).MatchString(stdout)
	})
}

// AwaitMove waits until a move passes.
func (f *Fleet) AwaitMove(id, what string, ok func(*pb.Move) bool) (move *pb.Move) {
	f.t.Helper()
	f.Await(id+" "+what, func() bool {
		var err error
		move, err = f.Client().FindMove(f.t.Context(), id)
		return err == nil && ok(move)
	})
	return move
}

// AwaitVerdict waits for a move to end.
func (f *Fleet) AwaitVerdict(id string) *pb.Move {
	f.t.Helper()
	return f.AwaitMove(id, "to end", func(m *pb.Move) bool { return m.GetEndedAt() != nil })
}

// Work is the path of a placement's working directory.
func (f *Fleet) Work(p *pb.PlacementView) string {
	return filepath.Join(f.Home, "members", p.GetMember(), "directories", p.GetDirectory(), "work")
}
