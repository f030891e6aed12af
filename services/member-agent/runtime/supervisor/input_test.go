//go:build linux

package supervisor

import (
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

func piped(t *testing.T) (*run, *os.File) {
	r := &run{Run: &pb.Run{}}
	stdin, err := r.openPipe(&pb.Launch{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.input.close(); _ = stdin.Close() })
	return r, stdin
}

func TestInputIsGivenOnceAndByOneSource(t *testing.T) {
	r, stdin := piped(t)
	for _, step := range []struct {
		feed    *pb.Feed
		refused bool
	}{
		{&pb.Feed{Source: "a", Data: []byte("one ")}, false},
		{&pb.Feed{Source: "a", Offset: 2, Data: []byte("e two")}, false},
		{&pb.Feed{Source: "a", Offset: 9, Data: []byte("gap"), End: true}, true},
		{&pb.Feed{Source: "b", Offset: 7, End: true}, true},
		{&pb.Feed{Source: "a", Offset: 7, Data: []byte("."), End: true}, false},
	} {
		if err := r.feed(step.feed); (err != nil) != step.refused {
			t.Fatalf("%v gave %v", step.feed, err)
		}
	}
	if got, err := io.ReadAll(stdin); string(got) != "one two." {
		t.Errorf("the guest read %q (%v)", got, err)
	}
}

func TestOnlyAGuestThatWaitsForAbandonedInputIsStopped(t *testing.T) {
	r, stdin := piped(t)
	var pids []int
	for _, command := range [][]string{{"sleep", "600"}, {"wc"}} {
		cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
		cmd.Stdin = stdin
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = cmd.Wait() })
		pids = append(pids, cmd.Process.Pid)
	}
	late := proc.Now() + inputAwaitedFor
	if r.tendInput(pids[:1], late); r.stopping() {
		t.Fatal("a guest that does not read was stopped")
	}
	for deadline := time.Now().Add(time.Minute); !r.stopping() && time.Now().Before(deadline); time.Sleep(eagerTick) {
		r.tendInput(pids, late)
	}
	if r.GetExitCode() != 1 || r.GetInterrupted() {
		t.Errorf("a guest that waits is left as %v", r.Run)
	}
}
