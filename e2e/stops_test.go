//go:build linux

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// lab is a fleet of two members, and ann, whose work is confined on both.
type lab struct {
	t          *testing.T
	admin, ann *harness.Fleet
}

func newLab(t *testing.T) lab {
	need(t, "python3", "install the package of that name")
	t.Parallel()
	admin := harness.New(t)
	admin.WithoutCRIU()
	admin.Up(2, harness.Calm...)
	ann := admin.User("ann")
	ann.InProject("")
	return lab{t, admin, ann}
}

// drained runs a task, drains its member once it has printed "ready", and returns all that `run` has printed.
func (l lab) drained(name string, args ...string) string {
	l.t.Helper()
	run := l.ann.Start(harness.Sublet(), append([]string{"run", "--name", name}, args...)...)
	l.ann.AwaitOutput("ready", "logs", name)
	member := l.ann.AwaitRunning(name, "").GetMember()
	l.admin.Run("drain", member)
	code := run.Wait()
	if l.admin.Run("uncordon", member); code != 0 {
		l.t.Fatalf("%s exited with %d:\n%s", name, code, run.Output())
	}
	return run.Output()
}

func (l lab) lastMove() *pb.Move {
	moves := l.ann.Moves()
	return moves[len(moves)-1]
}

func (l lab) want(name, text string) {
	l.t.Helper()
	if got := l.ann.Read(name); got != text {
		l.t.Errorf("%s holds %q, not %q", name, got, text)
	}
}

func rowsUpTo(n int) (rows string) {
	for i := range n {
		rows += fmt.Sprintln(i + 1)
	}
	return rows
}

// helped can save only while its helper, which the stop signal would kill, still answers.
const helped = `
import os, signal, subprocess, sys, time
name = sys.argv[1]
if os.path.exists(name):
    sys.exit(print("resumed from", open(name).read()))
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
def save(*_):
    time.sleep(0.1)
    helper.stdin.write(b"ok")
    answer = helper.stdout.read(2)
    with open(name, "wb") as f:
        f.write(answer)
    sys.exit(print("saved"))
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)
`

func TestTheStopSignalSparesHelpers(t *testing.T) {
	l := newLab(t)
	l.ann.Write("project/train.py", helped)
	for name, command := range map[string][]string{
		"alone":    {"python3", "train.py", "alone"},
		"script":   {"sh", "-c", "python3 train.py script; echo next $SUBLET_ATTEMPT"},
		"trap":     {"bash", "-c", "trap 'echo tidy' EXIT; timeout 1h python3 train.py trap; echo next $SUBLET_ATTEMPT"},
		"pipeline": {"sh", "-c", "python3 train.py pipeline | tee -a log && echo next $SUBLET_ATTEMPT"},
		"launcher": {"python3", "-c", "import os, subprocess; subprocess.run(['python3', 'train.py', 'launcher']); " +
			"print('next', os.environ['SUBLET_ATTEMPT'])"},
	} {
		output := l.drained(name, append([]string{"--"}, command...)...)
		contains(t, output, "saved", "resumed from ok")
		if move := l.lastMove(); strings.Contains(output, "next 1") || move.GetHow() != pb.How_HOW_STATE ||
			move.GetLostMs() != 0 {
			t.Errorf("%s ran on or lost work: %v\n%s", name, move, output)
		}
	}
	l.want("log", "ready\nsaved\nresumed from ok\n")
}

func TestStopToAllReachesHelpers(t *testing.T) {
	l := newLab(t)
	l.ann.Write("project/run.sh", `test -e parent && exit
sh -c 'trap "touch child; exit" TERM; echo ready; sleep 600 & wait' &
trap 'until test -e child; do sleep 0.01; done; touch parent; exit' TERM
wait`)
	l.drained("all", "--stop-to", "all", "--", "sh", "run.sh")
	l.want("parent", "")
	if _, stderr, code := l.ann.Try("run", "--stop-to", "each", "--", "true"); code == 0 ||
		!strings.Contains(stderr, "write all") {
		t.Errorf("a wrong value gave %d: %s", code, stderr)
	}
}

// stall holds the first attempt at row 9.
const stall = `if [ $SUBLET_ATTEMPT = 1 -a $i = 9 ]; then echo ready; sleep 600; fi`

func TestWorkThatDoesNotSaveStartsFromItsShippedCode(t *testing.T) {
	l := newLab(t)
	for name, script := range map[string]string{
		"open":     `mkdir open; exec 3>> open/rows; for i in $(seq 20); do echo $i >&3; ` + stall + `; done`,
		"reopened": `mkdir reopened; for i in $(seq 20); do echo $i >> reopened/rows; sleep 0.03; ` + stall + `; done`,
		"caught": `trap exit TERM; mkdir caught; exec 3>> caught/rows; for i in $(seq 20); do echo $i >&3; ` +
			stall + `; done`,
	} {
		told := []string{"attempt 1 on m", "did not save", "s of work", "its shipped code", "--attempt 1"}
		contains(t, l.drained(name, "--", "sh", "-ec", script), told...)
		contains(t, l.ann.Run("show", name), told...)
		contains(t, l.ann.Run("why", name), told...)
		l.want(name+"/rows", rowsUpTo(20))
		l.ann.Run("get", name, "--attempt", "1")
		l.want("sublet-out/"+name+"/0/"+name+"/rows", rowsUpTo(9))
		if move := l.lastMove(); move.GetHow() != pb.How_HOW_FRESH || move.GetLostMs() == 0 {
			t.Errorf("%s: %v", name, move)
		}
	}
	if _, stderr, code := l.ann.Try("get", "open", "--attempt", "7"); code == 0 || !strings.Contains(stderr, "attempt 7") {
		t.Errorf("an attempt that never was gave %d: %s", code, stderr)
	}
}

func TestPeriodicCheckpointsOutlastAStopThatIsNotCaught(t *testing.T) {
	const save, log = `if [ $((i % 4)) = 0 ]; then echo $i > $0.new; mv $0.new $0.at; fi; `, `echo $i >> $0.rows; `
	// Rows are matched to a checkpoint by their times, so the steps on either side of the last one are much longer than
	// a guest at idle priority waits for a core among the other tests.
	const work = `case $SUBLET_ATTEMPT.$i in 1.[89]) sleep 4;; 1.*) sleep 0.1;; esac; `
	t.Parallel()
	for name, step := range map[string]string{"logs-first": log + save, "saves-first": save + log} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			output := l.drained(name, "--", "sh", "-c", `from=$(cat $0.at || echo 0); echo from $from
for i in $(seq $((from + 1)) 12); do `+work+step+stall+`; done; true`, name)
			contains(t, output, "from 8", "the files that it had finished")
			l.want(name+".rows", rowsUpTo(12))
		})
	}
}

func TestWorkThatNeverReadsItsCheckpointsGivesEachRowOnce(t *testing.T) {
	l := newLab(t)
	output := l.drained("deaf", "--", "sh", "-c",
		`exec 3>> rows; for i in $(seq 20); do echo $i >&3; echo $i > model; `+stall+`; done`)
	contains(t, l.ann.Run("show", "deaf"), "never read")
	if l.want("rows", rowsUpTo(20)); t.Failed() {
		t.Log(output)
	}
}

func TestACheckpointTornByTheGraceKeepsItsLastVersion(t *testing.T) {
	l := newLab(t)
	for name, mode := range map[string][]string{"plain": nil, "named": {"--migrate", "state"}} {
		output := l.drained(name, append(mode, "--grace", "1s", "--", "sh", "-c", `test -e $0 && exec cat $0
echo whole > $0; trap 'exec 3> $0; echo half >&3; sleep 600' TERM; echo ready; sleep 600 & wait`, name)...)
		contains(t, output, "whole\n", "did not stop within its grace and was killed", "not finished of "+name)
		l.want(name, "whole\n")
	}
}

func TestEveryRankFindsRankZerosCheckpoint(t *testing.T) {
	l := newLab(t)
	l.ann.Write("project/rank.sh",
		`step=$(cat model || echo 0); echo "rank $RANK has step $step and $(cat own || echo nothing)"
test $step = 2 && exit
echo $RANK > own
trap 'test $RANK = 0 && echo $((step + 1)) > model; exit' TERM
echo "ready $RANK $step"; sleep 600 & wait`)
	l.ann.Run("run", "--detach", "--name", "pair", "--members", "2", "--", "sh", "rank.sh")
	for step := range 2 {
		for rank := range 2 {
			l.ann.AwaitOutput(fmt.Sprint("ready ", rank, " ", step), "logs", "pair")
			l.ann.AwaitRunning(fmt.Sprint("pair/", rank), "")
		}
		l.ann.Run("pause", "pair")
		l.ann.Run("resume", "pair")
	}
	l.ann.Run("wait", "pair")
	contains(t, l.ann.Run("logs", "pair"), "rank 1 has step 1 and 1", "rank 1 has step 2 and 1", "rank 0 has step 2 and 0")
	if fetched := l.ann.Run("get", "pair/1", "--json"); strings.Contains(fetched, "model") ||
		!strings.Contains(fetched, "own") {
		t.Errorf("rank 1's output is %s", fetched)
	}
}

func TestOutputPatternsCostNothingBeforeSuccess(t *testing.T) {
	l := newLab(t)
	l.ann.Write("project/run.sh", `test -e ckpt && exec cp ckpt model
trap 'echo saved > ckpt; exit' TERM; echo ready; sleep 600 & wait`)
	l.ann.Run("run", "--detach", "--name", "cut", "--output", "model", "--", "sh", "run.sh")
	l.ann.AwaitOutput("ready", "logs", "cut")
	l.ann.Run("get", "cut", "--all", "live")
	contains(t, l.ann.Read("live/0/run.sh"), "trap")
	l.ann.Run("cancel", "cut")
	l.ann.Run("get", "cut", "--all", "all")
	l.want("all/0/ckpt", "saved\n")
	contains(t, l.ann.Read("all/0/run.sh"), "trap")
	l.ann.Run("retry", "cut")
	l.ann.Run("wait", "cut")
	l.ann.Run("get", "cut")
	l.want("sublet-out/cut/0/model", "saved\n")

	_, stderr, _ := l.ann.Try("run", "--name", "slip", "--output", "models", "--", "sh", "-c", "echo 1 > model")
	contains(t, stderr, "sublet get slip --all")
	l.ann.Run("get", "slip", "--all")
	l.want("sublet-out/slip/0/model", "1\n")
}

func TestARetryDoesNotAppendToTheRowsOfACancelledAttempt(t *testing.T) {
	l := newLab(t)
	l.ann.Run("run", "--detach", "--name", "rows", "--", "sh", "-c",
		`exec 3>> rows; for i in $(seq 20); do echo $i >&3; `+stall+`; done`)
	l.ann.AwaitOutput("ready", "logs", "rows")
	l.ann.Run("cancel", "rows")
	l.ann.Run("get", "rows")
	l.want("sublet-out/rows/0/rows", rowsUpTo(9))
	l.ann.Run("retry", "rows")
	l.ann.Run("wait", "rows")
	l.ann.Run("get", "rows")
	l.want("sublet-out/rows/0/rows", rowsUpTo(20))
}
