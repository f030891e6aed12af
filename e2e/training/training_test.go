//go:build linux

// Package training runs stock PyTorch and Lightning as a confined user, with no mode named, and disturbs them.
// It also runs work whose environment, data or image has to come along.
package training

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

// torch is where .ci/get-torch installs it, which confined guests can read.
var torch = filepath.Join(cmp.Or(os.Getenv("SUBLET_TEST_TORCH"), "/opt/sublet-torch"), "bin")

const (
	steps      = 500
	standalone = "torchrun --standalone --nproc-per-node 2 loader.py"
	group      = "torchrun --nnodes 2 --node-rank $NODE_RANK --master-addr $MASTER_ADDR --master-port " +
		"$MASTER_PORT loader.py"
)

var stepLine, weightsLine = regexp.MustCompile(`step (\d+)\n`), regexp.MustCompile(`weights \[.*`)

func needTorch(t *testing.T) {
	if _, err := os.Stat(torch); err != nil {
		t.Skip("PyTorch is not installed; run .ci/get-torch")
	}
}

func TestTrainersThatSaveLoseNothingWithoutCRIU(t *testing.T) {
	needTorch(t)
	for name, c := range map[string]struct{ local, flags, command string }{
		"loader":    {"python loader.py", "", "python loader.py"},
		"lightning": {"python fit.py", "", "python fit.py"},
		"torchrun":  {standalone, "", standalone},
		"group":     {standalone, "--members 2", group},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := undisturbed(t, c.local)
			r := start(t, strings.Fields(c.flags), c.command)
			for range 2 {
				member := r.progress()
				r.admin.Run("drain", member)
				r.awaitGone(member)
				r.admin.Run("uncordon", member)
			}
			member := r.progress()
			r.admin.Run("reclaim", member)
			r.awaitGone(member)
			r.admin.Run("lend", member)

			member = r.progress()
			if seen := r.steps(); seen[0] != 1 || seen[len(seen)-1] != len(seen) {
				t.Errorf("before the loss, its steps were %v", seen)
			}
			r.lose(member)
			r.progress()
			// The trainer's end may cut this command short.
			r.ann.Try("exec", "train/0", "--", "touch", "hurry")
			r.check(want)
		})
	}
}

// undisturbedRuns has, for each command, the function that gives its weights. Tests share them.
var undisturbedRuns sync.Map

func undisturbed(t *testing.T, command string) string {
	run, _ := undisturbedRuns.LoadOrStore(command, sync.OnceValue(func() string { return runHere(t, command) }))
	weights := run.(func() string)()
	if weights == "" {
		t.Fatal("the undisturbed run failed")
	}
	return weights
}

func runHere(t *testing.T, command string) (weights string) {
	cmd := exec.CommandContext(t.Context(), "sh", "-c", "touch hurry; "+command)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "PATH="+torch+":"+os.Getenv("PATH"))
	if err := os.CopyFS(cmd.Dir, os.DirFS("testdata")); err != nil {
		t.Error(err)
	}
	output, err := cmd.CombinedOutput()
	if weights = weightsLine.FindString(string(output)); err != nil || weights == "" {
		t.Errorf("%v\n%s", err, output)
	}
	return weights
}

type run struct {
	t          *testing.T
	admin, ann *harness.Fleet
	agents     map[string]*harness.Process
}

func start(t *testing.T, flags []string, command string) run {
	r := run{t: t, admin: harness.New(t), agents: map[string]*harness.Process{}}
	r.admin.WithoutCRIU()
	r.admin.Up(0, append([]string{"owner_for=1s", "lost_after=6s"}, harness.Calm...)...)
	for _, name := range []string{"m1", "m2", "m3"} {
		r.agents[name] = r.admin.Agent(name)
	}
	r.ann = r.admin.User("ann")
	r.ann.Patience = 3 * time.Minute
	r.ann.InProject("testdata")
	r.ann.Run(slices.Concat([]string{"run", "--detach", "--name", "train", "--snapshot-every", "1s"}, flags,
		[]string{"--env", "PATH=" + torch + ":/usr/bin:/bin", "--", "sh", "-c", command})...)
	t.Cleanup(func() {
		if stdout, stderr, _ := r.ann.Try("logs", "train"); t.Failed() {
			t.Log(stdout, stderr)
		}
	})
	return r
}

func (r run) stdout() string {
	// Starting the binary for each look would starve the guests.
	var stdout strings.Builder
	r.ann.Must(r.ann.Client().Logs(r.t.Context(), "train/0", client.LogOptions{}, func(p *pb.LogPiece) error {
		if p.GetStream() == pb.LogStream_LOG_STREAM_STDOUT {
			stdout.Write(p.GetData())
		}
		return nil
	}))
	return stdout.String()
}

func (r run) steps() (seen []int) {
	for _, match := range stepLine.FindAllStringSubmatch(r.stdout(), -1) {
		step, _ := strconv.Atoi(match[1])
		seen = append(seen, step)
	}
	return seen
}

// progress waits for some more steps, and returns the member that made them.
func (r run) progress() string {
	member := r.ann.AwaitRunning("train/0", "").GetMember()
	before := len(r.steps())
	looks := time.NewTicker(250 * time.Millisecond)
	defer looks.Stop()
	r.ann.Await("more steps", func() bool { <-looks.C; return len(r.steps()) >= before+3 })
	return member
}

func (r run) awaitGone(member string) {
	r.ann.AwaitPlacement("train/0", "to leave "+member, func(p *pb.PlacementView) bool {
		return p.GetMember() != member && p.GetMember() != "" && p.GetMove() == ""
	})
}

// lose kills all that runs on a member at once, as a power cut would.
func (r run) lose(member string) {
	now := time.Now()
	r.ann.AwaitPlacement("train/0", "to have a snapshot", func(p *pb.PlacementView) bool {
		return p.GetSnapshot().GetTakenAt().AsTime().After(now)
	})
	r.progress()
	r.agents[member].Kill()
	pids := r.admin.Keepers(member)
	for i := 0; i < len(pids); i++ {
		pids = append(pids, harness.Children(pids[i])...)
	}
	for _, pid := range pids {
		_ = syscall.Kill(pid, syscall.SIGKILL) // It went with its sandbox.
	}
	r.awaitGone(member)
}

func (r run) check(weights string) {
	r.ann.Run("wait", "train")
	if got := weightsLine.FindString(r.ann.Run("logs", "train")); got != weights {
		r.t.Errorf("it ended with\n%s, and an undisturbed run with\n%s", got, weights)
	}
	r.ann.Run("get", "train/0")
	rows := strings.Fields(r.ann.Read("sublet-out/train/0/metrics.csv"))
	for step := 1; step <= steps; step++ {
		if !slices.Contains(rows, fmt.Sprint(step)) {
			r.t.Errorf("row %d is missing", step)
		}
	}
	seen, back := r.steps(), 0
	for i := range seen[1:] {
		if seen[i+1] != seen[i]+1 {
			back++
		}
	}
	if back > 1 || slices.Contains(seen[1:], 1) {
		r.t.Errorf("more than the loss repeated steps: %v", seen)
	}
	if stale, _ := filepath.Glob(r.ann.Path("project/sublet-out/train/0/checkpoints/last-*")); len(stale) > 0 {
		r.t.Errorf("Lightning took a move for another run: %v", stale)
	}
}
