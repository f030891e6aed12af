//go:build linux && gpu

package gpu

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// lend has m1 lend the first card, and returns that.
func (r *rig) lend() (gpu.Card, *harness.Process) {
	r.Up(0, append([]string{"owner_for=1h", "gpu_rest=0s"}, harness.Calm...)...)
	return r.driver.Cards()[0], r.agent()
}

func (r *rig) agent() *harness.Process {
	return r.Serve("serve", "agent", "--name", "m1", "--gpus", r.driver.Cards()[0].UUID)
}

func (r *rig) guest(flags ...string) *harness.Process {
	args := append([]string{"run", "--name", "guest"}, flags...)
	run := r.Start(harness.Sublet(), append(args, "--", r.python, "guest.py", "--until", r.Path("enough"))...)
	r.awaitGuest(run)
	return run
}

// holder starts one of the owner's programs, and waits until it has its memory.
func (r *rig) holder(card gpu.Card, bytes uint64, until string, flags ...string) *harness.Process {
	r.t.Helper()
	args := []string{"holder.py", "--bytes", fmt.Sprint(bytes), "--until", r.Path(until)}
	p := r.script(card.UUID, append(args, flags...)...)
	r.Await("the owner's program to allocate",
		func() bool { return p.Exited() || strings.Contains(p.Output(), "holding\n") })
	if p.Exited() {
		r.t.Fatalf("the owner's program failed:\n%s\n%s", p.Output(), r.Run("guests"))
	}
	return p
}

// This takes root, or kernel.yama.ptrace_scope 0. The second program finds the card, and uses it only after the guest
// has been let back.
func TestTheOwnerGetsMemoryThatAGuestHad(t *testing.T) {
	r := newRig(t)
	card, _ := r.lend()
	run := r.guest("--gpus", "1")
	r.smi(card.UUID, "--query-gpu=name")
	if guests := r.Run("guests"); strings.Contains(guests, "HELD") || strings.Contains(guests, "parked") {
		t.Errorf("nvidia-smi was taken for the owner:\n%s", guests)
	}
	for _, after := range []string{"0", "30"} {
		owner := r.holder(card, card.MemoryBytes-guestBytes/2, "done-"+after, "--after", after)
		r.AwaitOutput(fmt.Sprintf(` %d .* went on once guests had left`, owner.PID()), "guests")
		r.Write("done-"+after, "")
		r.lastWords(owner, "done")
		r.AwaitOutput(`guest .* running .*GPU [1-9]\d+%`, "guests")
	}
	t.Log(r.Run("guests"))
	r.Write("enough", "")
	if r.lastWords(run, "result"); strings.Count(run.Output(), "working\n") != 1 {
		t.Errorf("the guest started again:\n%s", run.Output())
	}
}

func TestAWholeCardBooksWhatItsGuestHolds(t *testing.T) {
	r := newRig(t)
	r.lend()
	r.guest("--gpus", "1")
	r.AwaitOutput(`m1 +up .* (9|10|11)(\.\d+)?GiB/`, "members")
	if why := r.Run("why", "guest"); strings.Contains(why, "cannot be parked") {
		t.Errorf("this machine cannot park it:\n%s", why)
	}
}

// The agent loads the real library by a link of the test's own, so the machine's driver is left as it is.
func TestAReplacedLibraryWithdrawsTheCard(t *testing.T) {
	r := newRig(t)
	maps, err := os.ReadFile("/proc/self/maps")
	r.Must(err)
	library := string(regexp.MustCompile(`/\S+/libnvidia-ml\.so\S*`).Find(maps))
	link := filepath.Join(filepath.Dir(r.Write("lib/libnvidia-ml.so.999", "")), "libnvidia-ml.so.1")
	r.Must(os.Symlink(library, link))
	r.Env = []string{"LD_LIBRARY_PATH=" + filepath.Dir(link) + ":" + os.Getenv("LD_LIBRARY_PATH")}
	r.lend()
	r.Env = nil
	r.AwaitOutput(`m1 +0 .* free`, "members")
	r.Must(os.Remove(link))
	r.Must(os.Symlink("libnvidia-ml.so.999", link))
	r.AwaitOutput(`m1 +0 .* withdrawn.*reboot`, "members")
}

func TestAnIdleNotebookIsNamedAndLeavesRoom(t *testing.T) {
	r := newRig(t)
	card, agent := r.lend()
	row := fmt.Sprintf(`0 +%d +python\S* +[23](\.\d+)?GiB .* `, r.holder(card, 2<<30, "done").PID())
	r.AwaitOutput(row+"the GPU is not lent", "guests")
	r.Run("lend", "--gpu-idle", "10s")
	r.AwaitOutput(row+"idle", "guests")
	agent.End(syscall.SIGTERM)
	r.agent()
	if guests := r.Run("guests"); strings.Contains(guests, "the GPU is not lent") {
		t.Errorf("a new agent has forgotten that the notebook is idle:\n%s", guests)
	}
	run := r.guest("--gpu-memory", "11GiB")
	r.Write("enough", "")
	r.lastWords(run, "result")
}

func TestACardsMemoryIsNeverUnknown(t *testing.T) {
	r := newRig(t)
	for _, card := range r.driver.Cards() {
		total, reading := r.smi(card.UUID, "--query-gpu=memory.total")[0][0], r.read(card.UUID)
		if card.Unified != strings.Contains(total, "N/A") || card.MemoryBytes == 0 || reading.Fault != "" ||
			card.Unified && reading.UsedBytes == 0 {
			t.Errorf("nvidia-smi gives it %q, and %+v reads as %+v", total, card, reading)
		}
	}
}
