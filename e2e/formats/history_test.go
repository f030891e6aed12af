//go:build linux

package formats

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	pool = "{kind: pool, name: ci, repository: lab/code, labels: [self-hosted], credential: TOKEN, needs: {cpu: " +
		"0.01}, api_url: '%s', command: ['%s']}"
	ciJobs = 3
)

// makeHistory leaves a stopped fleet in which CI jobs have run, a guest has moved and alice has used something.
// It returns her home.
func makeHistory(t *testing.T, f *harness.Fleet) (alice *harness.Fleet) {
	up := f.Serve("up", "--members", "2", "--share", harness.Bin, "--share-port", "all")
	f.Run(append([]string{"settings", "set", "half_life=365d"}, harness.Calm...)...)
	alice = f.User("alice")
	alice.Run("run", "--no-ship", "--name", "borrower", "--cpu", "1", "--", "sleep", "2")
	f.Apply("{kind: program, name: mover, pin: m2, command: [sleep, '9999']}")
	f.AwaitRunning("mover", "m2")
	f.Run("unpin", "mover")
	f.Run("move", "mover", "m1")
	f.Run("delete", "mover")
	runJobs(t, f)
	f.Run("cordon", "m2")
	f.Await("alice's usage to be counted", func() bool { return aliceHasUsed(t, f) })
	f.Await("a minute of use to end", func() bool { return minutesOfUse(t, f) > 1 })
	up.End(syscall.SIGINT)
	return alice
}

func runJobs(t *testing.T, f *harness.Fleet) {
	hub := github.Start(t, github.Options{}, "lab/code")
	_, err := f.Client().SetSecret(t.Context(), "TOKEN", []byte(github.Token))
	f.Must(err)
	f.Apply(fmt.Sprintf(pool, hub.API, github.Program(t)))
	run := hub.Run("lab/code", "CI", github.Stage{Jobs: ciJobs, Labels: []string{"self-hosted"}})
	f.Await("the jobs to be done", func() bool {
		view := ciPool(t, f)
		return hub.Succeeded(run) && view.GetJobs() == ciJobs && len(view.GetRunners()) == 0
	})
	// With no credential to send, the fixture never calls the address, at which anything may listen by then.
	_, err = f.Client().SetSecret(t.Context(), "TOKEN", []byte("no token"))
	f.Must(err)
	f.Apply(fmt.Sprintf(pool, hub.API, "true"))
}

// keepFromLapsing takes the age limits off logs and CI history, and dates the jobs far ahead.
// The warm-pool service must not be running.
func keepFromLapsing(t *testing.T, f *harness.Fleet) {
	ctx, js := t.Context(), jetStream(f)
	for _, name := range []string{bus.LogsStream, "KV_" + bus.CIBucket} {
		stream, err := js.Stream(ctx, name)
		f.Must(err)
		cfg := stream.CachedInfo().Config
		cfg.MaxAge = 0
		_, err = js.UpdateStream(ctx, cfg)
		f.Must(err)
	}
	bucket, err := js.KeyValue(ctx, bus.CIBucket)
	f.Must(err)
	keys, err := bucket.Keys(ctx)
	f.Must(err)
	entry, err := bucket.Get(ctx, keys[0])
	f.Must(err)
	history := &pb.CiHistory{}
	f.Must(proto.Unmarshal(entry.Value(), history))
	for _, job := range history.GetJobs() {
		job.QueuedUnixMs = time.UnixMilli(job.GetQueuedUnixMs()).AddDate(100, 0, 0).UnixMilli()
	}
	data, err := proto.Marshal(history)
	f.Must(err)
	_, err = bucket.Put(ctx, keys[0], data)
	f.Must(err)
}

// checkHistory runs no agent, since new samples would have the collector thin out what is old.
func checkHistory(t *testing.T, f *harness.Fleet) {
	f.Serve("serve", "bus", "--listen", "127.0.0.1:0")
	// A service that did not find its record would count these again, and seem to have read it.
	for _, name := range []string{bus.EventsStream, bus.SamplesStream} {
		stream, err := jetStream(f).Stream(t.Context(), name)
		f.Must(err)
		f.Must(stream.Purge(t.Context()))
	}
	for _, service := range []string{"leader", "metrics", "priority", "warmpool"} {
		f.Serve("serve", service)
	}
	f.Await("the pool's jobs to be read back", func() bool { return ciPool(t, f).GetJobs() == ciJobs })
	f.Await("alice's usage to be read back", func() bool { return aliceHasUsed(t, f) })
	f.AwaitOutput("begun", "logs", "resting")
	if n := minutesOfUse(t, f); n < 2 {
		t.Errorf("there are %d minutes of use", n)
	}
	if gained, err := f.Client().Gained(t.Context()); gained.GetCoreHours().GetCapacity() == 0 {
		t.Errorf("the totals are %v: %v", gained, err)
	}

	var finished []string
	f.Must(f.Client().FinishedTasks(t.Context(), time.Time{}, func(task *pb.FinishedTask) error {
		finished = append(finished, task.GetName())
		return nil
	}))
	f.Must(f.Client().FinishedMoves(t.Context(), time.Time{}, func(move *pb.Move) error {
		trace, err := f.Client().Trace(t.Context(), move)
		if len(trace.GetSpans()) > 0 {
			finished = append(finished, move.GetPrograms()...)
		}
		return err
	}))
	if !slices.Contains(finished, "borrower") || !slices.Contains(finished, "mover") {
		t.Errorf("want the task borrower, and the move of mover with its spans; got %s", strings.Join(finished, ", "))
	}
}

func jetStream(f *harness.Fleet) jetstream.JetStream {
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	return js
}

func ciPool(t *testing.T, f *harness.Fleet) *pb.PoolView {
	pools, _ := f.Client().Pools(t.Context()) // The caller asks again.
	if len(pools) == 0 {
		return nil
	}
	return pools[0]
}

func aliceHasUsed(t *testing.T, f *harness.Fleet) bool {
	report, _ := f.Client().Usage(t.Context()) // The caller asks again.
	return slices.ContainsFunc(report.GetPeople(), func(p *pb.PersonBalance) bool {
		return p.GetName() == "alice" && p.GetBorrowed().GetCoreHours() > 0
	})
}

func minutesOfUse(t *testing.T, f *harness.Fleet) (n int) {
	f.Must(f.Client().Use(t.Context(), &pb.UseRequest{Members: []string{"m1"}},
		func(*pb.MemberUse) error { n++; return nil }))
	return n
}
