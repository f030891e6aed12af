//go:build linux

package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/linktest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const atOnce = 48

// distant is a fleet with the member near beside its bus, and the member far and its owner at the end of a link.
type distant struct {
	*harness.Fleet
	user          *harness.Fleet
	link          *linktest.Link
	bitsPerSecond float64

	mu    sync.Mutex
	beats []time.Time
}

func newDistant(b *testing.B, bitsPerSecond float64, roundTrip time.Duration) *distant {
	b.Setenv(remote.DirectEnv, "off") // A direct connection would go around the link.
	d := &distant{Fleet: harness.New(b), bitsPerSecond: bitsPerSecond}
	d.Up(1, harness.Calm...)
	d.Run("cordon", "m1")
	d.user = d.User("alice")
	d.Patience, d.user.Patience = 5*time.Minute, 5*time.Minute
	token := strings.TrimSpace(d.Run("invite", "member"))
	d.user.Serve("join", token, "--name", "far", "--owner", "alice").End(syscall.SIGINT)
	d.Must(home.Home(d.user.Home).EditSite(func(site *pb.Site) {
		d.link = linktest.Start(b, site.GetAddresses()[0], bitsPerSecond, roundTrip)
		site.Addresses, site.Learnt = []string{d.link.Address}, nil
	}))
	d.user.Agent("far")
	_, err := d.Bus().Subscribe(bus.Beat("far"), func(*nats.Msg) { d.noteBeat() })
	d.Must(err)
	return d
}

func (d *distant) noteBeat() []time.Time {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.beats = append(d.beats, time.Now())
	return d.beats
}

// measure counts all that crosses the link in both directions, with TLS, beats and requests. The clock starts once a
// thousandth of the bytes have, which leaves out the sender's first reading of its files.
func (d *distant) measure(b *testing.B, bytes int, transfer func()) {
	first, before, began := len(d.noteBeat()), d.link.Bytes(), make(chan time.Time, 1)
	go func() {
		d.link.Await(b.Context(), before+bytes/1000)
		began <- time.Now()
	}()
	transfer()
	seconds, beats := time.Since(<-began).Seconds(), d.noteBeat()
	var gap time.Duration
	for i := first; i < len(beats); i++ {
		gap = max(gap, beats[i].Sub(beats[i-1]))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(d.link.Bytes()-before)/float64(bytes), "times-the-bytes")
	b.ReportMetric(100*8*float64(bytes)/seconds/d.bitsPerSecond, "%-of-link")
	b.ReportMetric(millis(gap), "beat-gap-ms")
	b.ReportMetric(millis(d.link.LongestQueue()), "queue-ms")
	if slices.ContainsFunc(d.Events(), func(e *pb.Event) bool { return e.GetKind() == "member.down" }) {
		b.Error("a member was taken for down")
	}
}

// ship has each of some clients, with a connection of its own, ship its part of the bytes.
func (d *distant) ship(b *testing.B, clients, bytes int) {
	var ships []func() error
	for i := range clients {
		path := d.user.Write(fmt.Sprint("code", i, "/data"), "")
		file, err := os.Create(path)
		d.Must(err)
		_, err = io.CopyN(file, rand.Reader, int64(bytes/clients))
		d.Must(err)
		d.Must(file.Close())
		c, err := client.Connect(client.Options{Home: d.user.Home})
		d.Must(err)
		defer c.Close()
		ships = append(ships, func() error {
			_, err := c.Ship(context.Background(), filepath.Dir(path), client.ShipOptions{Limit: 2 * uint64(bytes+1<<20)})
			return err
		})
	}
	syscall.Sync()
	d.measure(b, bytes, func() {
		var group errgroup.Group
		for _, ship := range ships {
			group.Go(ship)
		}
		d.Must(group.Wait())
	})
}

// results has subtasks on the far member end together, each with its part of the bytes, and then fetches them.
func (d *distant) results(b *testing.B, bytes int) {
	gate := d.user.Path("open")
	script := fmt.Sprintf("head -c %d /dev/urandom >out; touch %[2]s-$SUBLET_INDEX; until [ -e %[2]s ]; do sleep 1; done",
		bytes/atOnce, gate)
	d.user.Run("run", "--detach", "--no-ship", "--name", "sweep", "--cpu", "0.01", "--array", fmt.Sprint("1-", atOnce),
		"--", "sh", "-c", script)
	d.user.Await("the files to be written", func() bool {
		written, _ := filepath.Glob(gate + "-*") // The pattern is sound.
		return len(written) == atOnce
	})
	syscall.Sync()
	b.Run("stored", func(b *testing.B) {
		d.measure(b, bytes, func() {
			d.user.Write("open", "")
			task, err := d.Client().In("alice").Watch(b.Context(), "sweep", client.WatchOptions{})
			if d.Must(err); task.GetSummary().GetSucceed() != atOnce {
				b.Fatal(task.GetSummary())
			}
		})
	})
	b.Run("fetched", func(b *testing.B) { d.measure(b, bytes, func() { d.user.Run("get", "sweep") }) })
}

// move takes a program with a directory of these bytes from the near member to the far one.
func (d *distant) move(b *testing.B, bytes int) {
	d.Run("uncordon", "m1")
	d.Run("cordon", "far")
	script := fmt.Sprintf("[ -e data ] || head -c %d /dev/urandom >data; echo written; exec sleep 3600", bytes)
	d.user.Apply("{kind: program, name: mover, migrate: state, snapshot_every: 0, command: [sh, -c, '" + script + "']}")
	d.user.AwaitOutput("written", "logs", "mover")
	d.Run("uncordon", "far")
	syscall.Sync()
	d.measure(b, bytes, func() { d.user.Run("move", "mover", "far") })
	d.user.AwaitRunning("mover", "far")
}

// BenchmarkLink sends random bytes through a proxy with a round trip of 100 ms and one queue, which drops nothing.
// The targets are 1.1 times the bytes and 80 % of the link.
func BenchmarkLink(b *testing.B) {
	for _, link := range []struct{ megabits, bytes int }{{2, 9_600_000}, {100, 384_000_000}, {1000, 1_920_000_000}} {
		for _, c := range []struct {
			name string
			run  func(*distant, *testing.B)
		}{
			{"ship", func(d *distant, b *testing.B) { d.ship(b, 1, link.bytes) }},
			{"ships", func(d *distant, b *testing.B) { d.ship(b, atOnce, link.bytes) }},
			// The end of each subtask costs a beat and an assignment, about 40 KB, whatever the size of its files.
			{"results", func(d *distant, b *testing.B) { d.results(b, max(link.bytes, atOnce*800_000)) }},
			{"move", func(d *distant, b *testing.B) { d.move(b, link.bytes) }},
		} {
			b.Run(fmt.Sprint(link.megabits, "Mbit/", c.name), func(b *testing.B) {
				c.run(newDistant(b, 1e6*float64(link.megabits), 100*time.Millisecond), b)
			})
		}
	}
}

// BenchmarkBringBack times an attached run from the end of its command, which has made many small files, to its exit.
// A second run makes the same contents in another order, so that each batch is scattered over all of the store's packs.
func BenchmarkBringBack(b *testing.B) {
	for _, files := range []int{5000, 50_000} {
		b.Run(fmt.Sprint(files), func(b *testing.B) {
			f := harness.New(b)
			f.Up(1, harness.Calm...)
			f.InProject("")
			b.ReportMetric(0, "ns/op")
			for _, run := range [][2]string{{"new", "cat"}, {"scattered", "shuf"}} {
				script := fmt.Sprintf("mkdir %s; cd %[1]s; seq %d | %s", run[0], files, run[1]) +
					" | while read i; do n=$((n + 1)); echo $i >$n; done; date +%s%N"
				var ended int64
				_, err := fmt.Sscan(f.Run("run", "--no-ship", "--", "bash", "-c", script), &ended)
				b.ReportMetric(time.Since(time.Unix(0, ended)).Seconds(), run[0]+"-s")
				if f.Must(err); f.Read(fmt.Sprint(run[0], "/", files)) == "" {
					b.Fatal("the last file has not come back")
				}
			}
		})
	}
}
