//go:build linux

package bench

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/busserver"
)

// trio is a bus of three servers, each with a leader in its process.
type trio struct {
	homes     map[string]*harness.Fleet
	processes map[string]*harness.Process
}

func newTrio(b *testing.B) trio {
	c, names := trio{map[string]*harness.Fleet{}, map[string]*harness.Process{}},
		[]string{busserver.FirstServer, "s2", "s3"}
	for _, name := range slices.Backward(names) {
		c.homes[name] = harness.New(b)
	}
	address := func(i, port int) string { return fmt.Sprintf("127.251.%d.%d:%d", os.Getpid()&0xff, 1+i%3, port) }
	flags := func(i int) []string {
		return []string{
			"--listen", address(i, 14222), "--peer-listen", address(i, 16222),
			"--peers", address(i+1, 16222) + "," + address(i+2, 16222),
		}
	}
	first := c.homes[names[0]]
	alone := first.Serve("up", "--members", "0", "--listen", address(0, 14222))
	for i, name := range names[1:] {
		token := strings.TrimSpace(first.Run("invite", "server", name))
		c.processes[name] = c.homes[name].Serve(append([]string{"join", token}, flags(i+1)...)...)
	}
	alone.End(syscall.SIGINT)
	c.processes[names[0]] = first.Serve(append([]string{"up", "--members", "0"}, flags(0)...)...)
	return c
}

// slowest writes ten times a second, and returns the longest that a write took. It ends a while after the kill.
func slowest(b *testing.B, killed <-chan struct{}, write func(n int) error) (longest time.Duration) {
	for n, after := 0, 0; after < 10; n++ {
		time.Sleep(100 * time.Millisecond)
		began := time.Now()
		if err := write(n); err != nil {
			b.Error(err)
		}
		longest = max(longest, time.Since(began))
		select {
		case <-killed:
			after++
		default:
		}
	}
	return longest
}

// BenchmarkServerKilled kills the one of three servers that leads the fleet's stream. Beside a user, a bare client
// writes to that stream and tries again every 100 ms. Its slowest write is the servers' election, and so the floor.
func BenchmarkServerKilled(b *testing.B) {
	c := newTrio(b)
	admin := c.homes[busserver.FirstServer]
	js, err := jetstream.New(admin.Bus())
	admin.Must(err)
	var users, floors, excesses []time.Duration
	for range 5 {
		var victim string
		admin.Await("the stream to be on three servers", func() bool {
			info, err := bus.StreamInfo(b.Context(), js, bus.FleetStream, time.Second)
			if err == nil && info.Config.Replicas == 3 && len(bus.Lagging(info)) == 0 {
				victim = info.Cluster.Leader
			}
			return victim != ""
		})
		var user, floor time.Duration
		var writing sync.WaitGroup
		killed, fleet := make(chan struct{}), admin.Client()
		writing.Go(func() {
			user = slowest(b, killed, func(n int) error {
				_, err := fleet.Set(b.Context(), map[string]string{"per_min": fmt.Sprint(10 + n%2)})
				return err
			})
		})
		writing.Go(func() { floor = slowest(b, killed, func(int) error { return writeBare(b.Context(), js) }) })
		time.Sleep(time.Second)
		c.processes[victim].Kill()
		close(killed)
		writing.Wait()
		users, floors, excesses = append(users, user), append(floors, floor), append(excesses, user-floor)
		c.processes[victim] = c.homes[victim].Serve("up")
	}
	report(b, users, noTarget)
	b.ReportMetric(millis(median(floors)), "floor-median-ms")
	b.ReportMetric(millis(median(excesses)), "over-floor-median-ms")
	b.ReportMetric(millis(slices.Max(excesses)), "over-floor-worst-ms")
	if testing.Verbose() {
		b.Log("a user:", users, "a bare client:", floors)
	}
}

// writeBare writes a key of a kind that no leader knows.
func writeBare(ctx context.Context, js jetstream.JetStream) (err error) {
	for range 600 {
		try, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		if _, err = js.Publish(try, bus.Key("bare"), []byte("{}")); err != nil {
			<-try.Done()
		}
		if cancel(); err == nil {
			break
		}
	}
	return err
}
