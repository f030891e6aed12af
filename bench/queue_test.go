//go:build linux

package bench

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/sim"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// crowded is a leader whose members are full, on a clock that moves only when told to.
type crowded struct {
	b       *testing.B
	state   *control.State
	now     control.Clock
	members int
	beats   uint64
}

// step returns how long the leader's loop was held, encoding its commits included.
func (c *crowded) step(inputs ...control.Input) (held time.Duration) {
	for more := true; more; {
		began := time.Now()
		out := control.Step(c.state, inputs, c.now)
		for _, change := range out.Changes {
			if change.Record != nil {
				_, _ = protojson.Marshal(change.Record)
			}
		}
		held += time.Since(began)
		for _, reply := range out.Replies {
			if reply.Err != nil {
				c.b.Fatal(reply.Err)
			}
		}
		if inputs = inputs[len(out.Replies):]; out.Outbox != nil {
			inputs = append(inputs, control.Published{Version: out.Outbox.GetVersion()})
		}
		more = out.More || len(inputs) > 0
	}
	return held
}

func (c *crowded) pass(d time.Duration) {
	c.now, c.beats = control.Clock{Elapsed: c.now.Elapsed + d, Wall: c.now.Wall.Add(d)}, c.beats+1
	var beats []control.Input
	for i := range c.members {
		facts := &pb.Facts{Cores: 16, MemoryBytes: 64 << 30, Confinement: &pb.Confinement{Uids: true}}
		beats = append(beats, control.Beat{
			Member: fmt.Sprint("m", i), Beat: &pb.Beat{Number: c.beats, Facts: facts}, At: c.now.Elapsed,
		})
	}
	c.step(beats...)
}

// BenchmarkFairSharePush times the step that takes a push, and the pass through the reordered queue that follows.
func BenchmarkFairSharePush(b *testing.B) {
	const users, each, kinds = 1000, 100, 4
	doc, user := fleet.New(&pb.Head{Incarnation: "bench"}), func(i int) string { return fmt.Sprint("user", i) }
	for i := range users {
		doc.Identities.Put(&pb.Identity{Name: user(i), Role: pb.Role_ROLE_USER, Keys: []string{user(i)}})
	}
	doc.Flush()
	c := &crowded{b: b, now: control.Clock{Wall: time.Now()}, members: 20}
	c.state = control.New(doc, c.now)
	c.pass(time.Second)
	for i := range users {
		req := &pb.ApplyRequest{}
		for n := range each {
			req.Definitions = append(req.Definitions, &pb.Definition{
				Program: &pb.Program{Keyspace: user(i), Name: fmt.Sprint("t", n)}, Recipe: &pb.Recipe{},
				Spec: &pb.Spec{Command: []string{"job"}, Needs: &pb.Needs{CpuMillis: 1000 << (n % kinds)}},
			})
		}
		c.step(control.Write{Caller: user(i), Request: req})
	}
	var times []time.Duration
	for round := range 31 {
		c.pass(time.Second)
		table, ranks := &pb.FairShares{Digest: fmt.Sprint(round)}, rand.Perm(users)
		for i, rank := range ranks {
			table.Values = append(table.Values,
				&pb.FairShare{User: user(i), Value: (float64(rank) + 1 - float64(round)/100) / users})
		}
		c.now.Elapsed += control.SweepEvery
		times = append(times, c.step(control.Write{Caller: fleet.Priority, Request: table}))
	}
	view := c.state.Views.Queue(doc.Rights(fleet.Admin))
	report(b, times, 20*time.Millisecond)
	b.ReportMetric(float64(len(view.GetTasks())+int(view.GetUnlisted())), "waiting")
}

// BenchmarkEqualUsers has two users compete for three slots for a minute,
// with subtasks of unlike lengths that time themselves.
func BenchmarkEqualUsers(b *testing.B) {
	f := harness.New(b)
	f.Up(1, append([]string{"reserve=0"}, harness.Calm...)...)
	members, err := f.Client().Members(b.Context(), client.MemberOptions{})
	f.Must(err)
	users, seconds := []*harness.Fleet{f.User("ann"), f.User("bob")}, []float64{0, 0}
	for i, length := range []string{"1.7", "0.3"} {
		users[i].Run("run", "--name", "sweep", "--detach", "--no-ship", "--array", "1-1000", "--cpu",
			fmt.Sprintf("%.2f", float64(members[0].GetFacts().GetCores())*0.33), "--",
			"sh", "-c", "began=$(date +%s%N); sleep "+length+"; echo $(($(date +%s%N) - began))")
	}
	time.Sleep(time.Minute)
	for i, user := range users {
		for _, word := range strings.Fields(user.Run("logs", "sweep")) {
			if nanos, err := strconv.ParseFloat(word, 64); err == nil {
				seconds[i] += nanos / 1e9
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(seconds[0], "long-s")
	b.ReportMetric(seconds[1], "short-s")
	b.ReportMetric(100*(1-min(seconds[0], seconds[1])/max(seconds[0], seconds[1])), "%-apart")
	b.ReportMetric(5, "target-%")
}

func BenchmarkQueueOnKTH(b *testing.B) {
	for _, policy := range []string{"fcfs", "easy", "default"} {
		b.Run(policy, func(b *testing.B) {
			log, err := sim.ReadSWF(trace(b, "kth-sp2/KTH-SP2.swf.gz"), 0)
			if err != nil {
				b.Fatal(err)
			}
			result, err := sim.Queue(b.Context(), log, sim.QueuePolicies()[policy])
			if err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(result.MeanBoundedSlowdown, "slowdown")
			b.ReportMetric(result.MaxWaitS, "max-wait-s")
		})
	}
}
