//go:build linux

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// ranksScript has rank 1 call rank 0, and both say whom they met. Each counts its starts in its directory.
const ranksScript = `
import os, socket, sys, time
rank, master = os.environ["RANK"], (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
with open("starts", "a") as f:
    f.write("x")
me = "%s@%s#%d" % (rank, os.environ["SUBLET_MEMBER"], os.path.getsize("starts"))
if rank == "0":
    peer = socket.create_server(master).accept()[0]
else:
    while True:
        try:
            peer = socket.create_connection(master)
            break
        except OSError:
            time.sleep(0.05)
peer.sendall(me.encode())
print(me, "of", os.environ["WORLD_SIZE"], "met", peer.recv(100).decode())
if "stay" in sys.argv:
    sys.exit(peer.recv(1) or "the peer has gone")
`

func TestAGroupIsReformedWhenAMemberIsLost(t *testing.T) {
	t.Parallel()
	need(t, "python3", "install the package of that name")
	f := harness.New(t)
	f.Up(0, append([]string{"hold=1s"}, harness.Calm...)...)
	agents := map[string]*harness.Process{"m1": f.Agent("m1"), "m2": f.Agent("m2")}
	f.Write("code/ranks.py", ranksScript)
	f.Apply("{kind: program, name: pair, replicas: 2, lockstep: true, ship: code, command: [python3, ranks.py, stay]}")
	zero, one := f.AwaitRunning("pair/0", "").GetMember(), f.AwaitRunning("pair/1", "").GetMember()
	f.AwaitOutput("0@"+zero+"#1 of 2 met 1@"+one+"#1", "logs", "pair")

	f.Agent("m3")
	agents[zero].Kill()
	for _, pid := range f.Keepers(zero) {
		f.Must(syscall.Kill(pid, syscall.SIGTERM))
	}
	f.AwaitOutput("pair: would re-form on "+one+", m3, since it has lost "+zero+": proposed", "sched")
	contains(t, f.Run("reform", "pair"), "pair re-forming")
	f.AwaitOutput("1@"+one+"#2 of 2 met 0@m3#1", "logs", "pair")

	// A rank that has to leave a member that is up takes its directory along.
	f.AwaitRunning("pair/1", one)
	f.Agent("m4")
	f.Run("drain", one)
	f.AwaitOutput("0@m3#2 of 2 met 1@m4#3", "logs", "pair")
}

func TestRunOnSeveralMembers(t *testing.T) {
	need(t, "python3", "install the package of that name")
	f := calmFleet(t, 2)
	f.InProject("")
	f.Write("project/ranks.py", ranksScript)
	if stdout := f.Run("run", "--name", "pair", "--members", "2", "--", "python3", "ranks.py"); strings.Count(stdout,
		"of 2 met") != 2 || f.Read("sublet-out/pair/1/starts") != "x" {
		t.Errorf("it printed %q", stdout)
	}
	if _, stderr, code := f.Try("run", "--members", "2", "--", "sh", "-c",
		"test $RANK = 0 && exec sleep 600; exit 7"); code != 7 {
		t.Errorf("a rank's failure gave %d: %s", code, stderr)
	}
	limits := strings.Fields(f.Run("run", "--no-ship", "--open-files", "2000", "--", "sh", "-c", "ulimit -Sn; ulimit -Hn"))
	if limits[0] != limits[1] {
		t.Errorf("its limits on files are %v", limits)
	}
}
