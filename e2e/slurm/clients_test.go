//go:build linux

package slurm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// torch is where .ci/get-torch installs it, which confined guests can read.
var torch = filepath.Join(cmp.Or(os.Getenv("SUBLET_TEST_TORCH"), "/opt/sublet-torch"), "bin")

func TestStockClientsAndScriptsWork(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(user){
		"submitit": submitit, "lightning": lightning, "snakemake": snakemake,
		"pipeline": pipeline, "requeue": requeue, "detached": detached, "edits": edits,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// In a shared fleet, one client's job could fill the member that another's is to move to.
			admin := harness.New(t)
			admin.Up(0, harness.Calm...)
			admin.Agent("m1")
			admin.Agent("m2")
			test(newUser(t, admin, name, "testdata/"+name))
		})
	}
}

func submitit(u user) {
	if _, err := os.Stat(torch); err != nil {
		u.t.Skip("submitit is not installed; run .ci/get-torch")
	}
	driver := u.Start(torch+"/python", "driver.py")
	u.awaitFile("counter.id", `\d`)
	id := u.Read("counter.id")
	log := fmt.Sprintf("logs/%s/%[1]s_0_log.out", id)
	u.awaitFile(log, "count 3\n")
	u.move(id)
	u.awaitMoreCounts(log)
	u.finish("slurm-" + id)
	const want = "function 1024\narray [1, 4, 9]\nexception True\ntimeout True True\nmoved counted\n" +
		"states COMPLETED FAILED COMPLETED\n"
	if code := driver.Wait(); code != 0 || !strings.Contains(driver.Output(), want) {
		u.t.Errorf("it exited with %d:\n%s", code, driver.Output())
	}
	u.checkCounts(log)
}

func lightning(u user) {
	if _, err := os.Stat(torch); err != nil {
		u.t.Skip("Lightning is not installed; run .ci/get-torch")
	}
	id := u.shell("TORCH=" + torch + " sbatch --parsable job.sh")
	u.awaitFile("fit.log", "count 3\n")
	u.shell("scancel --signal=USR1 " + id)
	u.awaitFile("fit.log", `(?s)Handling auto-requeue signal.*Restored all states.*count \d+\n`)
	u.move(id)
	u.awaitMoreCounts("fit.log")
	u.finish("slurm-" + id)
	u.awaitEnd(id, "COMPLETED")
	u.Read("final.ckpt")
	u.checkCounts("fit.log")
}

func snakemake(u user) {
	if _, err := exec.LookPath("snakemake"); err != nil {
		u.t.Skip("Snakemake is not installed")
	}
	driver := u.Start("snakemake", "--cluster", "sbatch -o {rule}.log -J {rule}", "--jobs", "2")
	u.awaitFile("both.log", "halfway")
	id := u.shell("squeue -h -n both -o %i")
	u.move(id)
	u.finish("slurm-" + id)
	if code := driver.Wait(); code != 0 || u.Read("results/both.txt") != "one\ntwo\n" {
		u.t.Errorf("it exited with %d:\n%s", code, driver.Output())
	}
}

// move takes a job to the other member, and checks that no client could take that for its end.
func (u user) move(id string) {
	u.t.Helper()
	name := "slurm-" + id
	to := map[string]string{"m1": "m2", "m2": "m1"}[u.AwaitRunning(name, "").GetMember()]
	var reply *pb.WriteReply
	u.Await("a move to begin", func() bool {
		var err error
		reply, err = u.Client().Move(u.t.Context(), name, to)
		// The client's other jobs may have the room for a while.
		if client.Code(err) != client.TryLater && !strings.Contains(fmt.Sprint(err), "is short of cpu") {
			u.Must(err)
		}
		return err == nil
	})
	u.AwaitMove(reply.GetMove(), "to end", func(m *pb.Move) bool {
		if state := u.state(id); state != "RUNNING" && state != "PENDING" {
			u.t.Fatalf("while it moved, job %s was %s", id, state)
		}
		return m.GetEndedAt() != nil
	})
	u.AwaitRunning(name, to)
}

// finish tells a job to end. That may end the command which tells it, so the command's code says nothing.
func (u user) finish(name string) { u.Try("exec", name, "--", "touch", "enough") }

var countLine = regexp.MustCompile(`count (\d+)\n`)

// awaitMoreCounts allows for the lines of the last attempt that are still on their way.
func (u user) awaitMoreCounts(log string) {
	before := len(countLine.FindAllString(u.Read(log), -1))
	u.Await("more counts", func() bool { return len(countLine.FindAllString(u.Read(log), -1)) > before+10 })
}

// checkCounts lets the one step be repeated that a signal came in.
func (u user) checkCounts(log string) {
	last := 0
	for _, match := range countLine.FindAllStringSubmatch(u.Read(log), -1) {
		count, _ := strconv.Atoi(match[1])
		if count < last || count > last+2 {
			u.t.Fatalf("%d follows %d in:\n%s", count, last, u.Read(log))
		}
		last = count
	}
}
