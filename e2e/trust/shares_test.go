//go:build linux

package trust

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// The quiet user comes to have four ended tasks, which is just an equal part.
	historyCap, waitingCap      = 8, 16
	logsCap, eventsCap, blobCap = 4 * units.MiB, 512 * units.KiB, 8 * units.MiB
)

func TestOneUserFloodsEveryBoundAndAnotherLosesNothing(t *testing.T) {
	t.Parallel()
	admin := newHome(t)
	caps := []string{fmt.Sprint("cap.history=", historyCap), fmt.Sprint("cap.waiting=", waitingCap),
		"cap.results=16KiB"}
	admin.Up(1, append(caps, harness.Calm...)...)
	for name, bytes := range map[string]int64{bus.LogsStream: logsCap, bus.EventsStream: eventsCap,
		"OBJ_blobs": blobCap} {
		admin.SetCap(name, bytes)
	}
	alice, flo := login(t, admin, "alice"), login(t, admin, "flo")
	alice.InProject("")
	flo.InProject("")

	alice.Run(small("fetched", "echo epoch 1; echo weights > fetched.pt")...)
	alice.Run(small("trained", "echo epoch 2; echo weights > model.pt", "-d")...)
	alice.AwaitTask("trained")
	alice.Run(small("running", "echo begun; exec sleep 1000", "-d")...)
	awaitLogs(t, alice, "running", "begun")
	alice.AwaitRunning("running", "")
	pin := &pb.PinRequest{Key: "retried", Keyspace: "alice", Name: "running", Member: "m1"}
	must(t, asUser(t, alice).ask(t, bus.Pin, pin, &pb.WriteReply{}))
	alice.Run("unpin", "running")
	waitedAlone := commitsWaited(t, alice, "alone")
	alone := standingOf(t, alice)

	stop := flood(t, flo)
	if waited := commitsWaited(t, alice, "flooded"); waited > waitedAlone {
		breach(t, "a task waited for %d commits, and alone for %d", waited, waitedAlone)
	}
	stop()

	now := standingOf(t, alice)
	for what, was := range alone {
		if !strings.HasPrefix(now[what], was) {
			breach(t, "%s was\n%s\nand is\n%s", what, was, now[what])
		}
	}
	must(t, asUser(t, alice).ask(t, bus.Pin, pin, &pb.WriteReply{}))
	if work, err := alice.Client().Show(t.Context(), "running"); err != nil || work.GetProgram().GetPin() != "" {
		breach(t, "a retried write took effect twice (%v)", err)
	}
	alice.Run("get", "trained")
	alice.Run("get", "fetched")
	contains(t, alice.Read("sublet-out/trained/0/model.pt")+alice.Read("sublet-out/fetched/0/fetched.pt"),
		"weights\nweights\n")
	for name, want := range map[string]bool{"trained": true, "fetched": true, "running": false} {
		if work, err := alice.Client().Show(t.Context(), name); err != nil || work.GetTask().GetFetched() != want {
			t.Errorf("that %s is fetched should be %v (%v)", name, want, err)
		}
	}
}

// flood returns once a user is over their share of everything. They go on printing and writing until stop is called.
func flood(t *testing.T, flo *harness.Fleet) (stop func()) {
	later := func(name string) []string { return small(name, "true", "-d", "--begin", "now+1hour") }
	for _, name := range []string{"edited", "before-files", "before-sweep"} {
		flo.Run(later(name)...)
	}
	flo.Run(small("loud", `i=0; while :; do i=$((i+1)); printf '%100000d\n' $i; sleep 0.02; done`, "-d")...)
	// Each edit is a receipt and two events, of over 400 bytes together.
	var edits atomic.Uint32
	var editing sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	stop = func() { cancel(); editing.Wait() }
	t.Cleanup(stop)
	for c, n := flo.Client(), 0; n < 4; n++ {
		editing.Go(func() {
			for ctx.Err() == nil {
				if _, err := c.Modify(ctx, "edited", &pb.Modification{Retries: new(edits.Load() % 2)}); err == nil {
					edits.Add(1)
				}
			}
		})
	}
	exists := func(name string) bool {
		_, err := flo.Client().Show(t.Context(), name)
		return client.Code(err) != client.NotFound
	}

	for i := range historyCap + 1 {
		flo.Run(small(fmt.Sprint("small", i), "true")...)
	}
	flo.Await("its own oldest task to go", func() bool { return !exists("small0") })

	flo.Run(small("sweep", "echo x > out", "-d", "--array", "1-150%8", "--after", "any:before-sweep")...)
	for i := range historyCap + 1 {
		flo.Run(small(fmt.Sprint("files", i), "echo x > out", "-d", "--after", "any:before-files")...)
	}
	// Fourteen wait or run by now, and one of the other user's.
	flo.Run(later("last")...)
	refuses(t, flo, "cap.waiting", later("refused1")...)

	flo.Run("cancel", "before-files")
	flo.Await("the tasks with files to end", func() bool {
		listed := flo.Run("ps", "--json")
		return !strings.Contains(listed, `"files`)
	})
	refuses(t, flo, "`sublet delete files", later("refused2")...)

	flo.Run("cancel", "before-sweep")
	var sweep *pb.TaskSummary
	flo.Await("the sweep to be held", func() bool {
		view, err := flo.Client().Progress(t.Context(), "sweep")
		must(t, err)
		sweep = view.GetSummary()
		return sweep.GetEnded() || strings.Contains(sweep.GetWaiting(), "cap.results")
	})
	if sweep.GetEnded() {
		breach(t, "a sweep has left more results than the whole fleet may keep")
		t.FailNow()
	}

	large := make([]byte, 2*blobCap)
	_, _ = rand.Read(large) // It never fails.
	flo.Write("project/large", string(large))
	if _, err := flo.Client().Ship(t.Context(), flo.Path("project"), client.ShipOptions{}); err == nil {
		breach(t, "more was shipped than the store may hold")
	} else {
		contains(t, err.Error(), "its share of the store")
	}

	flo.Await("the streams to be written over twice", func() bool {
		if edits.Load()*400 < 2*eventsCap {
			return false
		}
		var printed uint64
		_ = flo.Client().Logs(t.Context(), "loud", client.LogOptions{}, func(piece *pb.LogPiece) error {
			if printed = piece.GetOffset(); printed > 2*logsCap {
				return context.Canceled
			}
			return nil
		})
		return printed > 2*logsCap
	})
	return stop
}

// small is the command that runs a script which needs next to nothing.
func small(name, script string, flags ...string) []string {
	return slices.Concat([]string{"run", "--no-ship", "--cpu", "0.01", "--name", name}, flags,
		[]string{"--", "sh", "-c", script})
}

// commitsWaited runs a task to its end, with its output and files, and counts the commits from its submission to its
// start.
func commitsWaited(t *testing.T, user *harness.Fleet, name string) uint64 {
	stdout, stderr, code := user.Try(small(name, "echo served; echo "+name+" > "+name)...)
	if code != 0 || stdout != "served\n" || user.Read(name) != name+"\n" {
		breach(t, "%s ended with %d, and printed %q and %q", name, code, stdout, stderr)
	}
	versions := map[string]uint64{}
	user.Await("its events", func() bool {
		for _, e := range user.Events() {
			if e.GetName() == name {
				versions[e.GetKind()] = e.GetVersion()
			}
		}
		return versions["task.succeed"] > 0
	})
	return versions["placement.placed"] - versions["task.submitted"]
}

// standingOf is what a user has, as texts that time can only add to.
func standingOf(t *testing.T, user *harness.Fleet) map[string]string {
	standing := map[string]string{}
	for _, name := range []string{"fetched", "trained", "running"} {
		stdout, stderr, _ := user.Try("logs", name)
		results, err := user.Client().Results(t.Context(), name)
		encoded, _ := proto.Marshal(&pb.ResultPage{Results: results})
		standing["the output of "+name], standing["the results of "+name] = stdout+stderr,
			fmt.Sprintf("%q %v", encoded, err)
	}
	p := user.AwaitRunning("running", "")
	standing["the running task"] = fmt.Sprintf("attempt %d in %s.", p.GetAttempt(), p.GetDirectory())
	for _, e := range user.Events() {
		if e.GetKeyspace() != "" {
			standing["the list of events"] += fmt.Sprintln(e.GetNumber(), e.GetText())
		}
	}
	return standing
}
