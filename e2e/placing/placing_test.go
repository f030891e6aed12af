//go:build linux

// Package placing tests what placement knows of real members: their speed, their ports and the programs on them.
package placing

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestSpeedIsMeasuredOnceAndScopesAreKept(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(1, harness.Calm...)
	start := func() *harness.Process { return f.Serve("serve", "agent", "--name", "m2", "--label", "scope=night") }
	agent := start()
	speeds := func() (counted [2]uint32, measured uint32) {
		members, err := f.Client().Members(t.Context(), client.MemberOptions{})
		f.Must(err)
		return [2]uint32{members[0].GetCoreSpeed(), members[1].GetCoreSpeed()}, members[1].GetFacts().GetCoreSpeed()
	}
	if counted, measured := speeds(); measured == 0 || counted[0] != counted[1] {
		t.Errorf("m2 measured %d, and the two count as %v", measured, counted)
	}
	agent.End(syscall.SIGTERM)
	// A figure that no measurement gives shows that the record is read.
	record := f.Home + "/members/m2/speed.json"
	f.Must(exec.CommandContext(t.Context(), "sed", "-i", "-E", `s/("core_?[sS]peed": *)[0-9]+/\19999/`, record).Run())
	start()
	if _, measured := speeds(); measured != 9999 {
		t.Errorf("it was measured again, at %d", measured)
	}
	for member, flags := range map[string][]string{"m1\n": nil, "m2\n": {"--scope", "night"}} {
		args := append(append([]string{"run", "--no-ship"}, flags...), "--", "printenv", "SUBLET_MEMBER")
		if got := f.Run(args...); got != member {
			t.Errorf("with %v it ran on %q", flags, got)
		}
	}
}

// listenPair holds two neighbouring ports of the machine.
func listenPair(t *testing.T) (first int, held [2]net.Listener) {
	for first = 9000; first < 10000; first += 2 {
		var errs [2]error
		for i := range held {
			if held[i], errs[i] = new(net.ListenConfig).Listen(t.Context(), "tcp", fmt.Sprint(":", first+i)); errs[i] == nil {
				listener := held[i]
				t.Cleanup(func() { _ = listener.Close() })
			}
		}
		if errs == [2]error{} {
			return first, held
		}
	}
	t.Fatal("no two ports are free")
	return 0, held
}

func TestAGroupPassesOverAPortThatIsTaken(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	first, held := listenPair(t)
	if _, stderr, code := f.Try("serve", "agent", "--name", "m1", "--port-range", "80-90"); code != 2 ||
		!strings.Contains(stderr, "no range of ports") {
		t.Errorf("a range that needs root gave %d: %s", code, stderr)
	}
	f.Serve("serve", "agent", "--name", "m1", "--port-range", fmt.Sprint(first, "-", first+1))
	f.Run("run", "--no-ship", "--detach", "--name", "g", "--members", "1", "--", "printenv", "MASTER_PORT")
	f.AwaitOutput("something else has port", "why", "g")
	f.Must(held[1].Close())
	f.Run("wait", "g")
	if got, want := f.Run("logs", "g"), fmt.Sprintln("g/0|", first+1); got != want {
		t.Errorf("it met at %q, want %q", got, want)
	}
	if got := f.Run("run", "--no-ship", "--ports", "1", "--", "printenv", "SUBLET_PORT"); got != fmt.Sprintln(first+1) {
		t.Errorf("it was given port %q", got)
	}
}

// callScript fails if it ever finds its program gone, or on another member than its own.
const callScript = `
import os, socket, time
while True:
    with socket.create_connection(("127.0.0.1", 7000)) as db:
        db.shutdown(socket.SHUT_WR)
        assert db.recv(100).decode() == os.environ["SUBLET_MEMBER"]
    print("reached it on", os.environ["SUBLET_MEMBER"], flush=True)
    time.sleep(0.1)
`

func TestATaskReachesItsProgramWhereverThatGoes(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(2, harness.Calm...)
	ann := f.User("ann")
	ann.InProject("")
	ann.Write("project/call.py", callScript)
	f.Must(exec.CommandContext(t.Context(), "cp", harness.Guest(), ann.Path("project/guest")).Run())
	ann.Apply(`{kind: program, name: db, ship: project, prefer: [member=m2], command: [./guest, -echo, "127.0.0.1:7000"],
  ready: {command: [bash, -c, ": </dev/tcp/127.0.0.1/7000"]}}`)
	ann.Run("run", "--detach", "--name", "t", "--colocate-with", "db", "--", "python3", "call.py")
	from := ann.AwaitRunning("db", "").GetMember()
	ann.AwaitOutput("reached it on "+from, "logs", "t")
	to := map[string]string{"m1": "m2", "m2": "m1"}[from]
	ann.Run("move", "db", to)
	ann.AwaitOutput("reached it on "+to, "logs", "t")
}
