//go:build linux

package agent

import (
	"context"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

var logSubject = bus.Log("m1", "ann", "task", 1, "0")

// shippingAgent has a keeper, and a shipper whose rounds are the test's to call.
func (r *rig) shippingAgent() *agent {
	a := &agent{Config: r.cfg, control: r.Connect("m1").Conn()}
	a.keeper = &supervisor.Client{Dir: keeperDir(a.Dir), Command: a.KeeperCommand, Changed: func([]string, bool) {}}
	a.shipper = newShipper(a)
	_, err := a.control.Subscribe(bus.StoredLogs("m1"), a.shipper.noteStored)
	r.Must(err)
	r.background(func(ctx context.Context) error { a.keeper.Keep(ctx); return nil })
	r.await("the keeper", func() bool { _, current := a.keeper.Runs(living); return current })
	return a
}

func (r *rig) runToEnd(a *agent, key, text string) {
	r.Must(a.keeper.Launch(&pb.Launch{
		Key: key, Kind: pb.RunKind_RUN_KIND_SETUP, Directory: "d", Placement: "p", Path: "/", Cpus: []uint32{uint32(a.CPUs[0])}, LogSubject: logSubject,
		Command: []string{"/bin/sh", "-c", `printf %s "$0"`, text},
	}))
	r.await("its end", func() bool { runs, _ := a.keeper.Runs(living); return len(runs) == 0 })
}

func TestSetupThatIsRunAgainHasAllItsOutputStored(t *testing.T) {
	r := newRig(t)
	a := r.shippingAgent()
	logs, err := r.Connect(fleet.Admin).Stream(t.Context(), bus.LogsStream)
	r.Must(err)
	for _, text := range []string{"the first try", "another"} {
		r.runToEnd(a, "d.1.setup", text)
		r.await("the output to be stored", func() bool { return !a.shipper.round() })
		last, err := logs.GetLastMsgForSubject(t.Context(), logSubject)
		if r.Must(err); string(last.Data) != text {
			t.Errorf("the log ends with %q, not %q", last.Data, text)
		}
		r.Must(a.keeper.Forget("d.1.setup"))
	}
}

func TestOutputThatCannotBeStoredKeepsOnlyItsOwnRun(t *testing.T) {
	r := newRig(t)
	a := r.shippingAgent()
	a.applied = &pb.Mark{}
	r.Must(r.Connect(fleet.Admin).DeleteStream(t.Context(), bus.LogsStream))
	r.runToEnd(a, "loud", "words")
	r.runToEnd(a, "quiet", "")
	a.shipper.round()
	var kept []string
	runs, _ := a.keeper.Runs((*pb.Run).GetEnded)
	for _, run := range runs {
		kept = append(kept, keyOf(run))
	}
	if !slices.Equal(kept, []string{"loud"}) {
		t.Errorf("the keeper has %v", kept)
	}
}

// A keeper has four million tags, so among the runs of an array of 8,000 some are drawn twice.
func TestRunsThatDrewOneTagHaveTheirOutputKeptApart(t *testing.T) {
	r := newRig(t)
	a := r.shippingAgent()
	r.runToEnd(a, "first.1.guest", "one")
	r.runToEnd(a, "second.1.guest", "two")
	runs, _ := a.keeper.Runs(printed)
	first, second := runs[0], proto.CloneOf(runs[1])
	if second.Tag = first.GetTag(); runID(first) == runID(second) {
		t.Errorf("both are %s", runID(first))
	}
}
