//go:build linux

package e2e

import (
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func needPython(t *testing.T) { need(t, "python3", "the examples are written for it") }

func TestWordCountOverGosSource(t *testing.T) {
	needPython(t)
	f := calmFleet(t, 2)
	f.InProject("../examples/wordcount")
	goroot, err := exec.CommandContext(t.Context(), "go", "env", "GOROOT").Output()
	f.Must(err)
	root, err := filepath.EvalSymlinks(filepath.Join(strings.TrimSpace(string(goroot)), "src"))
	f.Must(err)
	f.Write("project/wordcount.yaml", strings.ReplaceAll(f.Read("wordcount.yaml"), "/usr/local/go/src", root))
	// Other tests' load could send every subtask to one member.
	f.Write("project/wordcount.yaml", f.Read("wordcount.yaml")+"per_member: 3\n")
	f.Run("apply", "-f", "wordcount.yaml")

	want, words, files := map[string]int{}, 0, 0
	f.Must(filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || filepath.Ext(path) != ".go" {
			return err
		}
		text, err := os.ReadFile(path)
		for word := range bytes.FieldsFuncSeq(text, func(r rune) bool { return r == ' ' || r >= '\t' && r <= '\r' }) {
			want[string(word)]++
			words++
		}
		files++
		return err
	}))

	f.Run("wait", "wordcount")
	f.Run("get", "wordcount")
	got := map[string]int{}
	for line := range strings.Lines(f.Read("sublet-out/wordcount/0/counts.txt")) {
		count, word, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		got[word], _ = strconv.Atoi(count)
	}
	if !maps.Equal(got, want) || files < 1000 {
		t.Errorf("it counted %d different words, and there are %d in %d files", len(got), len(want), files)
	}
	contains(t, f.Run("logs", "wordcount"), fmt.Sprintf("reduce/0| %d words in %d files\n", words, files))
	contains(t, f.Run("events"), "on m1, wordcount/", "on m2, wordcount/")
}

func TestTrainingOutlivesADrainAndThenItsMembersDeath(t *testing.T) {
	needPython(t)
	t.Parallel()
	f := harness.New(t)
	services := f.Apart("lost_after=4s")
	f.InProject("../examples/train")
	contains(t, f.Run("apply", "-f", "train.yaml", "--dry-run"), "train would be submitted")
	undisturbed := exec.CommandContext(t.Context(), "python3", f.Path("project/train.py"), "--steps", "400",
		"--step-seconds", "0")
	undisturbed.Dir = t.TempDir()
	f.Must(undisturbed.Run())
	want, err := os.ReadFile(filepath.Join(undisturbed.Dir, "model.json"))
	f.Must(err)

	f.Run("cordon", "m2")
	run := f.Start(harness.Sublet(), "run", "--name", "train", "--snapshot-every", "1s", "--", "python3", "train.py",
		"--steps", "400")
	f.Await("half of the steps", func() bool { return strings.Contains(run.Output(), "step 200\n") })
	f.Run("uncordon", "m2")
	f.Run("drain", "m1")
	f.Await("a checkpoint on m2", func() bool {
		return regexp.MustCompile(`resuming on m2.*\n(sublet: .*\n)*step`).MatchString(run.Output())
	})
	// The next snapshot may have been begun before that checkpoint, but not the one after.
	for range 2 {
		last := f.AwaitRunning("train", "m2").GetSnapshot().GetTakenAt().AsTime()
		f.AwaitPlacement("train", "to have a new snapshot",
			func(p *pb.PlacementView) bool { return p.GetSnapshot().GetTakenAt().AsTime().After(last) })
	}
	services["m2"].Kill()
	for _, pid := range f.Keepers("m2") {
		for _, guest := range harness.Children(pid) {
			f.Must(syscall.Kill(guest, syscall.SIGKILL))
		}
		f.Must(syscall.Kill(pid, syscall.SIGKILL))
	}
	f.Must(os.RemoveAll(filepath.Join(f.Home, "members", "m2", "directories")))
	f.Run("uncordon", "m1")

	if code := run.Wait(); code != 0 || f.Read("model.json") != string(want) {
		t.Fatalf("it exited with %d and made %s, not %s", code, f.Read("model.json"), want)
	}
	story := regexp.MustCompile(`(?s)starting on m1\n.*stopping at step (\d+)\nresuming on m2 from step (\d+), saved when asked to stop\n.*resuming on m1 from step (\d+), saved along the way\n.*done`)
	if steps := story.FindStringSubmatch(f.Run("logs", "train")); steps == nil || steps[1] != steps[2] ||
		steps[3] <= steps[2] {
		t.Errorf("its log tells another story:\n%s", run.Output())
	}
	contains(t, f.Run("events"), "it resumes from the snapshot of")
}

func TestSweep(t *testing.T) {
	needPython(t)
	f := calmFleet(t, 2)
	f.InProject("../examples/sweep")
	f.Run("apply", "-f", "sweep.yaml")
	f.Run("wait", "sweep")
	f.Run("get", "sweep")
	f.Run("run", "--name", "again", "--each", "rates.txt", "--", "python3", "trial.py", "${SUBLET_ITEM}")
	for i, rate := range strings.Fields(f.Read("rates.txt")) {
		for _, name := range []string{"sweep", "again"} {
			contains(t, f.Read(fmt.Sprintf("sublet-out/%s/%d/metrics.json", name, i)), `"rate": `+rate+",")
		}
	}
}
