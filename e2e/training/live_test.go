//go:build linux

package training

import (
	"os"
	"slices"
	"strings"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// plain.py has no code for checkpoints, and computes what loader.py does.

func TestTrainerFromACondaEnvironmentMovesLive(t *testing.T) {
	needTorch(t)
	r := newUser(t, live)
	r.shell(`cp -al "$CONDA" vision || cp -a "$CONDA" vision; mkdir set; echo from the data > set/line`)
	r.activate("CONDA_PREFIX", "vision")
	args := []string{"--data", r.ann.Path("set"), "--", "python", "plain.py", r.ann.Path("set/line")}
	r.moveThrice(args, undisturbed(t, "python loader.py"))
	r.has(r.stdout(), "started with "+r.ann.Path("vision/lib"), "from the data")

	r.ann.Run("delete", "train")
	r.ann.Await("its name to be free", func() bool { _, _, code := r.ann.Try("show", "train"); return code != 0 })
	r.followREADME()
	r.loseWithoutCRIU()

	r.ann.Write("project/plain.py", "print('edited')")
	stdout, stderr, _ := r.ann.Try("run", "--", "sh", "-c",
		`python train.py --steps 100; python plain.py; echo "$MKL_INTERFACE_LAYER/$OF_THE_SHELL/"`)
	r.has(r.ann.Read("metrics.json"), `{"accuracy": 0.`)
	r.has(stdout+stderr, "edited\nLP64,GNU//\n", "vision (", "), 0B sent")
}

func TestTorchrunMovesLive(t *testing.T) {
	needTorch(t)
	command := strings.Fields(strings.Replace(standalone, "loader.py", "plain.py", 1))
	r := newUser(t, live)
	r.moveThrice(append([]string{"--env", "PATH=" + torch + ":/usr/bin:/bin", "--"}, command...),
		undisturbed(t, standalone))
}

func (r run) moveThrice(args []string, weights string) {
	r.ann.Run(slices.Concat([]string{"run", "--detach", "--name", "train"}, args)...)
	for range 3 {
		member := r.progress()
		r.admin.Run("drain", member)
		r.awaitGone(member)
		r.admin.Run("uncordon", member)
		if moves := r.admin.Moves(); slices.ContainsFunc(moves, func(m *pb.Move) bool { return m.GetHow() != live }) {
			r.t.Fatalf("its moves were %v", moves)
		}
	}
	r.progress()
	r.ann.Try("exec", "train/0", "--", "touch", "hurry")
	r.check(weights)
	if starts, seen := strings.Count(r.stdout(), "started"), r.steps(); starts != 1 || len(seen) != steps {
		r.t.Errorf("it started %d times, and took %d steps", starts, len(seen))
	}
}

// followREADME starts the README's job, and has the owner of its member take that back.
func (r run) followREADME() {
	const command = "run --name train -- python train.py"
	readme, err := os.ReadFile("../../README.md")
	r.ann.Must(err)
	r.has(string(readme), "cd examples/torch\nsublet "+command+"\n", "\nsublet reclaim\n")
	r.ann.Must(os.CopyFS(r.ann.Path("project"), os.DirFS("../../examples/torch")))

	// However slow the move is, the job is still running.
	r.ann.Run(strings.Fields(strings.Replace(command, "run", "run --detach", 1) + " --steps 100000000")...)
	member := r.progress()
	r.admin.Run("reclaim", member)
	r.awaitGone(member)
	r.admin.Run("lend", member)
	r.progress()
	for i, step := range r.steps() {
		if step != 100*(i+1) {
			r.t.Fatalf("its steps did not count on: %v", r.steps())
		}
	}
}

// loseWithoutCRIU moves the trainer to a member that has none.
func (r run) loseWithoutCRIU() {
	r.admin.WithoutCRIU()
	r.admin.Agent("m3")
	_, warning, _ := r.ann.Try("move", "train", "m3")
	r.has(warning, "did not save when it was stopped, and lost")
	if moves := r.admin.Moves(); moves[len(moves)-1].GetHow() != pb.How_HOW_FRESH || moves[len(moves)-1].GetLostMs() == 0 {
		r.t.Errorf("its moves were %v", moves)
	}
	r.ann.Run("cancel", "train")
}
