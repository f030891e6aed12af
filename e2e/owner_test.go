//go:build linux

package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func needTwoCores(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("an owner and a guest need a core each")
	}
}

func TestDemo(t *testing.T) {
	needTwoCores(t)
	// The tests of installing run the demo where there is no CRIU.
	harness.NeedCRIU(t)
	output := harness.New(t).Run("demo")
	contains(t, output, "no code for checkpoints", "is back on", "is busy",
		"holding", "is done: a gap of", "the results are equal")
	if strings.Count(output, " 10% of ") != 1 || strings.Contains(output, "resumed at step") {
		t.Errorf("the guest started again:\n%s", output)
	}
}

const keys = 100_000

// redis sends one command for each key, and checks each reply's last line.
func redis(t *testing.T, port uint32, command, reply func(i int) string) {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	go func() {
		w := bufio.NewWriter(conn)
		for i := range keys {
			_, _ = w.WriteString(command(i) + "\r\n")
		}
		_ = w.Flush()
	}()
	lines := bufio.NewScanner(conn)
	for i := range keys {
		if lines.Scan(); strings.HasPrefix(lines.Text(), "$") && lines.Text() != "$-1" {
			lines.Scan()
		}
		if lines.Text() != reply(i) {
			t.Fatalf("%s gave %q, want %q (%v)", command(i), lines.Text(), reply(i), lines.Err())
		}
	}
}

func TestRedisMovesWhenTheOwnerReturnsAndNotForGuests(t *testing.T) {
	needTwoCores(t)
	need(t, "redis-server", "install the package of that name")
	f := harness.New(t)
	f.Up(2)
	example, err := os.ReadFile("../examples/redis.yaml")
	f.Must(err)
	f.Run("apply", "-f", f.Write("project/redis.yaml", string(example)))
	before := f.AwaitRunning("cache", "m1")
	value := func(i int) string { return fmt.Sprintf("value-%d", i*7) }
	redis(t, before.GetPorts()[0], func(i int) string { return fmt.Sprintf("SET key-%d %s", i, value(i)) },
		func(int) string { return "+OK" })
	members, err := f.Client().Members(t.Context(), client.MemberOptions{})
	f.Must(err)
	cores, err := units.ParseCPUs(members[0].GetFacts().GetCpus())
	f.Must(err)

	// Guests fill the member for longer than it would take an owner to cause a move.
	f.Apply(fmt.Sprintf("{kind: program, name: hog, command: [$GUEST, -spin, -1], pin: m1, replicas: %d}", 2*len(cores)))
	samples, err := f.Bus().SubscribeSync(bus.Sample("m1"))
	f.Must(err)
	for full, seen := 0, 0; full < 20; seen++ {
		msg, err := samples.NextMsg(time.Minute)
		f.Must(err)
		sample := &pb.Sample{}
		f.Must(bus.DecodeCompact(msg.Header, msg.Data, sample))
		if sample.GetCpuGuests() > 0.7 {
			full++
		} else if seen > 60 {
			t.Fatalf("the guests' use does not show: %v", sample)
		}
	}
	if i := slices.IndexFunc(f.Events(),
		func(e *pb.Event) bool { return e.GetKind() == "member.busy" || e.GetMove() != nil }); i >= 0 {
		t.Fatalf("guests alone caused: %s", f.Events()[i].GetText())
	}
	f.Run("delete", "hog")

	returned := time.Now()
	for _, core := range cores {
		f.Start(harness.Guest(), "-spin", fmt.Sprint(core))
	}
	moves, err := f.Bus().SubscribeSync(bus.Event("move.*"))
	f.Must(err)
	_, err = moves.NextMsg(time.Minute)
	f.Must(err)
	move := f.AwaitVerdict("mv1")
	after := move.GetStartedAt().AsTime().Sub(returned)
	t.Logf("the move began %s after the owner returned: %s", after, move.GetWhy())
	if after < 10*time.Second || after > 20*time.Second {
		t.Errorf("the move began after %s, want 10 to 20 s", after)
	}
	if move.GetState() != pb.MoveState_MOVE_STATE_DONE || move.GetForced() {
		t.Fatalf("want a voluntary move that is done, got %v", move)
	}
	port := f.AwaitRunning("cache", "m2").GetPorts()[0]
	// Redis listens while it is still loading.
	f.Await("Redis to have loaded", func() bool {
		return strings.Count(f.Run("logs", "cache"), "Ready to accept connections") == 2
	})
	redis(t, port, func(i int) string { return fmt.Sprint("GET key-", i) }, value)
	contains(t, f.Run("why", "cache"), "the owner of m1 is back", "busy with its owner's work")
}
