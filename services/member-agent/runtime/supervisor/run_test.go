//go:build linux

package supervisor

import (
	"log/slog"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// sleeper starts a process that carries a tag, or none.
func sleeper(t *testing.T, tag proc.Tag) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	for _, err := range []error{proc.Wear(tag), cmd.Start(), proc.Wear(0)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	return cmd
}

func endedBy(cmd *exec.Cmd) syscall.Signal {
	_ = cmd.Wait()
	return cmd.ProcessState.Sys().(syscall.WaitStatus).Signal()
}

func TestLeaseThatRanOutDuringASleepLeavesNoGrace(t *testing.T) {
	for late, want := range map[time.Duration]syscall.Signal{time.Second: syscall.SIGTERM, time.Hour: syscall.SIGKILL} {
		s := &supervisor{log: slog.Default()}
		tag := proc.NewSupervisorTag().NewRun()
		guest := sleeper(t, tag)
		r := &run{Run: &pb.Run{
			Tag: uint64(tag), Launch: &pb.Launch{Stop: &pb.Stop{Signal: "TERM", Grace: durationpb.New(time.Minute)}},
		}, leaseUntil: proc.Now()}
		s.tendRun(r, r.leaseUntil+late, false, s.looker())
		if got := endedBy(guest); got != want || !r.GetInterrupted() {
			t.Errorf("%s late: got %v, want %v", late, got, want)
		}
	}
}

func TestProcessThatTookAGuestsIDIsNotSignalled(t *testing.T) {
	owners := sleeper(t, 0)
	proc.Signal(owners.Process.Pid, proc.NewSupervisorTag().NewRun(), syscall.SIGKILL)
	if err := owners.Process.Signal(syscall.SIGTERM); err != nil || endedBy(owners) != syscall.SIGTERM {
		t.Errorf("the owner's process was killed (%v)", err)
	}
}

func TestSpoolKeepsTheNewestOutputAndItsOffsets(t *testing.T) {
	s := newSpool(t.TempDir(), func() int64 { return 8 }, func() {})
	emit := func(stream pb.LogStream, text string) {
		s.write(append([]byte{byte(stream), byte(len(text)), 0}, text...))
	}
	var cursor Cursor
	read := func() (text string) {
		for _, p := range cursor.Read(s.dir, 100) {
			text += string(rune('0'+p.Stream)) + "@" + string(rune('a'+p.Offset)) + ":" + string(p.Data) + " "
		}
		return text
	}
	emit(1, "a")
	emit(1, "bc")
	emit(2, "d")
	if got := read() + read(); got != "1@a:abc 2@d:d " {
		t.Errorf("got %q", got)
	}
	for _, text := range []string{"efghi", "jklmn", "opqrs"} {
		emit(1, text)
	}
	if got := read(); got != "1@j:jklmnopqrs " {
		t.Errorf("got %q", got)
	}
	if cursor = (Cursor{Offset: 14}); read() != "1@o:opqrs " || spooledBytes(s.dir) != 19 {
		t.Error("a stored offset does not find its place")
	}
}
