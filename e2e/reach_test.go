//go:build linux

package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const idleProgram = "{kind: program, name: idle, command: [sleep, '600'], env: {COLOUR: green}, needs: {ports: 1}}"

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func otherMember(p *pb.PlacementView) string {
	return map[string]string{"m1": "m2", "m2": "m1"}[p.GetMember()]
}

// linger starts a command that ignores being hung up on, and returns its client and its process id.
func linger(f *harness.Fleet, name string) (*harness.Process, int) {
	p := f.Start(harness.Sublet(), "exec", name, "--", "sh", "-c",
		`trap "" HUP; echo kept >from-exec; echo pid $$; exec sleep 600`)
	pid, err := strconv.Atoi(p.AwaitOutput(`pid (\d+)\n`))
	f.Must(err)
	return p, pid
}

func awaitExecsForgotten(f *harness.Fleet) {
	f.Await("ended commands to be forgotten", func() bool {
		left, err := filepath.Glob(filepath.Join(f.Home, "members", "*", "keeper", "runs", "*exec*"))
		return err == nil && len(left) == 0
	})
}

func TestExecRunsAsTheGuestDoes(t *testing.T) {
	f := calmFleet(t, 1)
	f.Apply(idleProgram)
	p := f.AwaitRunning("idle", "")

	got := f.Run("exec", "idle/0", "--", "sh", "-c", `echo "$PWD $COLOUR $SUBLET_NAME $SUBLET_PORT $0"; cat`,
		"${SUBLET_PORT}")
	if want := fmt.Sprintf("/run/sublet-guest/work green idle %d %[1]d\n", p.GetPorts()[0]); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	// Field 41 of stat is the scheduling policy.
	f.Run("exec", "idle", "--", "sh", "-c",
		fmt.Sprintf(`for i in $(seq 600); do test "$(cut -d" " -f41 /proc/$$/stat)" = %d && exit; sleep 0.1; done; exit 1`,
			unix.SCHED_IDLE))

	data := noise(6 << 20)
	var stdout, stderr bytes.Buffer
	cmd := f.Command("exec", "-i", "idle", "--", "sh", "-c", "tee copy; tail -c +2 copy >/dev/stderr")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(data), &stdout, &stderr
	if err := cmd.Run(); err != nil || !bytes.Equal(stdout.Bytes(), data) || !bytes.Equal(stderr.Bytes(), data[1:]) {
		t.Errorf("%d bytes came back as %d on stdout and %d on stderr: %v", len(data), stdout.Len(), stderr.Len(), err)
	}
	// Input that is never read must not hold up the end.
	cmd = f.Command("exec", "-i", "idle", "--", "true")
	cmd.Stdin = bytes.NewReader(data)
	f.Must(cmd.Run())
	cmd = f.Command("exec", "-it", "idle", "--", "wc", "-c")
	cmd.Stdin = strings.NewReader("no end of line")
	shown, err := cmd.Output()
	f.Must(err)
	contains(t, string(shown), "14\r\n")

	for _, c := range []struct {
		args []string
		code int
		says string
	}{
		{[]string{"idle", "--", "sh", "-c", "exit 7"}, 7, ""},
		{[]string{"idle", "--", "sh", "-c", "sleep 600 & exit 0"}, 0, ""},
		{[]string{"idle", "--", "sh", "-c", "kill -TERM $$"}, 143, ""},
		{[]string{"idle", "--", "no-such-program"}, 127, "not on this member's PATH"},
		{[]string{"-t", "idle", "--", "./copy"}, 127, "not executable"},
		{[]string{"idle", "--", "echo", "\xff"}, 1, "UTF-8"},
		{[]string{"idle", "--", "echo", strings.Repeat("x", 100<<10), strings.Repeat("x", 100<<10)}, 1, "shorten it"},
		{[]string{"absent", "--", "true"}, 1, "absent"},
		{[]string{"idle"}, 2, "COMMAND is missing"},
		{[]string{"idle", "true"}, 2, "-- must come between"},
	} {
		_, stderr, code := f.Try(append([]string{"exec"}, c.args...)...)
		if code != c.code || !strings.Contains(stderr, c.says) || c.says == "" && stderr != "" {
			t.Errorf("exec %.40q exited with %d, want %d and %q: %s", c.args, code, c.code, c.says, stderr)
		}
	}
	if logs := f.Run("logs", "idle"); strings.Contains(logs, "green") || len(logs) > 1000 {
		t.Errorf("a command's output is in the log: %.200q", logs)
	}
	if now := f.AwaitRunning("idle", ""); now.GetAttempt() != p.GetAttempt() {
		t.Error("a command's end was taken for the guest's")
	}
	awaitExecsForgotten(f)
}

func TestExecNeedsOneRunningGuest(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`{kind: program, name: pair, command: [sleep, '600'], replicas: 2}
---
{kind: program, name: waiting, command: [sleep, '600'], require: [colour=none]}
---
{kind: program, name: unready, command: [sleep, '600'], ready: {command: [test, -e, mended]}}`)
	f.AwaitRunning("pair/1", "")
	_, stderr, _ := f.Try("exec", "pair", "--", "true")
	contains(t, stderr, "pair/0 (", "pair/1 (running on m")
	contains(t, f.Run("exec", "pair/1", "--", "printenv", "SUBLET_INDEX"), "1")
	_, stderr, _ = f.Try("forward", "waiting")
	contains(t, stderr, "it is pending", "sublet why waiting")
	_, stderr, _ = f.Try("forward", "pair/1")
	contains(t, stderr, "no allotted port")
	f.Await("a command to run in a guest that is not ready", func() bool {
		_, _, code := f.Try("exec", "unready", "--", "touch", "mended")
		return code == 0
	})
	f.AwaitRunning("unready", "")
}

func TestExecOnATerminal(t *testing.T) {
	f := calmFleet(t, 1)
	f.Apply(idleProgram)
	f.AwaitRunning("idle", "")
	f.Env = []string{"TERM=vt220"}
	terminal := f.OnTerminal(31, 101, "exec", "-it", "idle", "--", "sh", "-c",
		`trap "stty size" WINCH; trap "echo interrupted; exit 9" INT; echo "$TERM $(stty size)" >/dev/tty; read line; echo "got $line"; while :; do sleep 0.05; done`)
	terminal.Type("", "vt220 31 101\r\n")
	terminal.Type("hello\r", "got hello\r\n")
	f.Must(pty.Setsize(terminal.Master, &pty.Winsize{Rows: 50, Cols: 132}))
	terminal.Type("", "50 132\r\n")
	terminal.Type("\x03", "interrupted")
	if code := terminal.Wait(); code != 9 {
		t.Errorf("it exited with %d", code)
	}
	if modes, err := unix.IoctlGetTermios(int(terminal.Master.Fd()), unix.TCGETS); err != nil ||
		modes.Lflag&unix.ECHO == 0 {
		t.Errorf("the terminal was left raw: %v", err)
	}
}

func TestExecEndsWithItsClientOrItsAgent(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	agent := f.Agent("m1")
	f.Apply(idleProgram)
	before := f.AwaitRunning("idle", "")
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		client, pid := linger(f, "idle")
		if code := client.End(signal); signal == syscall.SIGINT && code != 130 {
			t.Errorf("Ctrl-C gave %d", code)
		}
		f.Await("the command to end", func() bool { return !harness.Alive(pid) })
	}
	client, pid := linger(f, "idle")
	agent.Kill()
	f.Await("the command to end with its agent", func() bool { return !harness.Alive(pid) })
	f.Agent("m1")
	client.AwaitOutput("lost the command in idle")
	awaitExecsForgotten(f)
	if f.AwaitRunning("idle", "").GetAttempt() != before.GetAttempt() {
		t.Error("the guest was restarted")
	}
}

func TestExecHoldsUpNoMove(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(idleProgram)
	to := otherMember(f.AwaitRunning("idle", ""))
	client, pid := linger(f, "idle")
	f.Run("move", "idle", to)
	if harness.Alive(pid) {
		t.Error("the command outlived its guest")
	}
	client.AwaitOutput("the command was stopped")
	if f.Await("the client to end", client.Exited); client.End(0) != 137 {
		t.Errorf("it exited with %d", client.End(0))
	}
	contains(t, f.Run("exec", "idle", "--", "sh", "-c", "echo $SUBLET_MEMBER $(cat from-exec)"), to+" kept")
	awaitExecsForgotten(f)
}

func TestExecEndsWithAGuestThatExits(t *testing.T) {
	f := calmFleet(t, 1)
	f.Apply(`{kind: program, name: brief, command: [sh, -c, 'until rm quit; do sleep 0.05; done 2>/dev/null; exit 3']}`)
	p := f.AwaitRunning("brief", "")
	client, pid := linger(f, "brief")
	f.Must(os.WriteFile(filepath.Join(f.Work(p), "quit"), nil, 0o644))
	client.AwaitOutput("as its guest exited with code 3")
	if harness.Alive(pid) {
		t.Error("the command outlived its guest")
	}
}

func TestExecDoesNotKeepASubtaskFromEnding(t *testing.T) {
	f := calmFleet(t, 1)
	f.Run("run", "--detach", "--no-ship", "--name", "job", "--", "sh", "-c", "until test -e quit; do sleep 0.05; done")
	f.AwaitRunning("job", "")
	client, pid := linger(f, "job")
	f.Must(os.WriteFile(filepath.Join(f.Work(f.AwaitRunning("job", "")), "quit"), nil, 0o644))
	f.Run("wait", "job")
	if harness.Alive(pid) {
		t.Error("the command outlived its guest")
	}
	client.AwaitOutput("as its guest exited with code 0")
	f.Run("get", "job", f.Path("output"))
	contains(t, read(f.Path("output/0/from-exec")), "kept")
	_, stderr, _ := f.Try("exec", "job", "--", "true")
	contains(t, stderr, "it has ended", "sublet why job")
	awaitExecsForgotten(f)
}

func TestForwardFollowsAGuest(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`{kind: program, name: echo, command: [$GUEST, -echo, "127.0.0.1:${SUBLET_PORT_1}"], needs: {ports: 2}, ready: {port: 1}}`)
	p := f.AwaitRunning("echo", "")
	byIndex, first := f.Forward("echo", "1")
	_, second := f.Forward("echo", fmt.Sprint(p.GetPorts()[1]), "--local", "0")
	echoes := func(member string) {
		var all sync.WaitGroup
		for i := range 12 {
			all.Go(func() {
				data := noise(i * i * 20_000)
				if got, err := harness.Exchange([]string{first, second}[i%2], data); err != nil ||
					!bytes.Equal(got, append(data, member...)) {
					t.Errorf("%d bytes came back from %s as %d: %v", len(data), member, len(got), err)
				}
			})
		}
		all.Wait()
	}
	echoes(p.GetMember())
	f.Run("move", "echo", otherMember(p))
	echoes(otherMember(p))

	_, taken, _ := net.SplitHostPort(first)
	_, stderr, _ := f.Try("forward", "echo", "1", "--local", taken)
	contains(t, stderr, "already in use", "--local")
	if code := byIndex.End(syscall.SIGINT); code != 0 || strings.Contains(byIndex.Output(), "sublet:") {
		t.Errorf("it exited with %d:\n%s", code, byIndex.Output())
	}
}

func TestForwardReachesAnotherPortOnlyWhileItIsTheGuests(t *testing.T) {
	f := calmFleet(t, 1)
	f.Apply(idleProgram)
	f.AwaitRunning("idle", "")
	server := f.Start(harness.Sublet(), "exec", "idle", "--", harness.Guest(), "-echo", "127.0.0.1:0")
	port := server.AwaitOutput(`listening at .*:(\d+)\n`)
	forward, address := f.Forward("idle", port)
	if got, err := harness.Exchange(address, []byte("from ")); string(got) != "from m1" {
		t.Fatalf("got %q: %v", got, err)
	}

	server.End(syscall.SIGINT)
	var owners net.Listener
	f.Await("the port to be free", func() bool {
		var err error
		owners, err = new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:"+port)
		return err == nil
	})
	defer func() { _ = owners.Close() }()
	go func() {
		if conn, err := owners.Accept(); err == nil {
			t.Error("the owner's service was reached")
			_ = conn.Close()
		}
	}()
	if _, err := harness.Exchange(address, nil); err == nil {
		t.Error("a refused connection was not reset")
	}
	forward.AwaitOutput("no process of idle/0 listens on port " + port)
}
