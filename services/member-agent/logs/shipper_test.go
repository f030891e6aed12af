//go:build linux

package logs

import (
	"log/slog"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

var logSubject = bus.Log("m1", "ann", "task", 1, "0")

// TestMain lets the test binary stand in as the supervisor's command.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "supervise" {
		if supervisor.Run(os.Args[2], slog.Default()) != nil {
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

// rig is a real bus and supervisor, and a shipper whose rounds are the test's to call.
type rig struct {
	bustest.Bus
	*Shipper
	t *testing.T
}

func newRig(t *testing.T) *rig {
	r := &rig{Bus: bustest.Start(t), t: t}
	self, err := os.Executable()
	r.Must(err)
	_, err = auth.Issue(r.Home, "m1")
	r.Must(err)
	client := &supervisor.Client{Dir: t.TempDir(), Command: []string{self, "supervise"}, Changed: func([]string, bool) {}}
	r.Shipper = New(Config{
		Conn: r.Connect("m1").Conn(), Supervisor: client,
		Needs: func(run *pb.Run) bool { return reconcile.KeyOf(run) == "d.1.setup" }, Forgotten: func([]*pb.Run) {},
	})
	_, err = r.Conn.Subscribe(bus.StoredLogs("m1"), r.NoteStored)
	r.Must(err)
	var kept sync.WaitGroup
	kept.Go(func() { client.Keep(t.Context()) })
	t.Cleanup(kept.Wait)
	r.await("the supervisor", func() bool { _, current := client.Runs(reconcile.Living); return current })
	return r
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatal("gave up waiting for", what)
		}
	}
}

func (r *rig) runToEnd(key, text string) {
	r.Must(r.Supervisor.Launch(&pb.Launch{
		Key: key, Kind: pb.RunKind_RUN_KIND_SETUP, Directory: "d", Placement: "p", Path: "/", LogSubject: logSubject,
		Cpus: []uint32{uint32(proc.Affinity(0)[0])}, Command: []string{"/bin/sh", "-c", `printf %s "$0"`, text},
	}))
	r.await("its end", func() bool { runs, _ := r.Supervisor.Runs(reconcile.Living); return len(runs) == 0 })
}

func TestSetupThatIsRunAgainHasAllItsOutputStored(t *testing.T) {
	r := newRig(t)
	logs, err := r.Connect(fleet.Admin).Stream(t.Context(), bus.LogsStream)
	r.Must(err)
	for _, text := range []string{"the first try", "another"} {
		r.runToEnd("d.1.setup", text)
		r.await("the output to be stored", func() bool { return !r.round() })
		last, err := logs.GetLastMsgForSubject(t.Context(), logSubject)
		if r.Must(err); string(last.Data) != text {
			t.Errorf("the log ends with %q, not %q", last.Data, text)
		}
		r.Must(r.Supervisor.Forget("d.1.setup"))
	}
}

func TestOutputThatCannotBeStoredKeepsOnlyItsOwnRun(t *testing.T) {
	r := newRig(t)
	r.Must(r.Connect(fleet.Admin).DeleteStream(t.Context(), bus.LogsStream))
	r.runToEnd("loud", "words")
	r.runToEnd("quiet", "")
	r.round()
	var kept []string
	runs, _ := r.Supervisor.Runs((*pb.Run).GetEnded)
	for _, run := range runs {
		kept = append(kept, reconcile.KeyOf(run))
	}
	if !slices.Equal(kept, []string{"loud"}) {
		t.Errorf("the supervisor has %v", kept)
	}
}

// A supervisor has four million tags, so among the runs of an array of 8,000 some are drawn twice.
func TestRunsThatDrewOneTagHaveTheirOutputKeptApart(t *testing.T) {
	r := newRig(t)
	r.runToEnd("first.1.guest", "one")
	r.runToEnd("second.1.guest", "two")
	runs, _ := r.Supervisor.Runs(printed)
	first, second := runs[0], proto.CloneOf(runs[1])
	if second.Tag = first.GetTag(); runID(first) == runID(second) {
		t.Errorf("both are %s", runID(first))
	}
}
