// Gpucap is a priority plugin that caps each user's GPU hours in a week, which begins on Monday. Past the cap, their
// tasks that need a GPU start no more subtasks. Copy it into a module of your own, and run it as an admin:
//
//	go run . -hours 100
//	echo 'ann: 200' | sublet plugin push gpucap -
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func main() {
	hours := flag.Float64("hours", 100, "the cap of a user whom the pushed data does not name")
	flag.Parse()
	if err := serve(*hours); err != nil {
		log.Fatal(err)
	}
}

func serve(hours float64) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	c, err := client.Connect(client.Options{})
	if err != nil {
		return err
	}
	defer c.Close()
	return c.Plugins().Serve(ctx, "gpucap", func(ctx context.Context) plugin.Plugin {
		g := &gpuCap{usual: hours, tasks: map[string]bool{}, ledger: &ledger{hours: map[string]float64{}}}
		go g.ledger.follow(ctx, c.Plugins())
		return g
	})
}

type gpuCap struct {
	plugin.Base
	usual  float64
	caps   map[string]float64
	ledger *ledger
	// tasks holds the ids of the active tasks that need a GPU, which are all that new usage bears on.
	tasks map[string]bool
	// seen is the ledger's count of changes when those were last recomputed.
	seen int
}

func (g *gpuCap) capOf(user string) float64 {
	if hours, ok := g.caps[user]; ok {
		return hours
	}
	return g.usual
}

func (g *gpuCap) Validate(t *plugin.Task) error {
	if hours := t.Time.Hours() * float64(t.GPUs*t.Ranks); hours > g.capOf(t.User) {
		return fmt.Errorf("it asks for %g GPU hours, and %s has %g a week; give it a shorter --time",
			hours, t.User, g.capOf(t.User))
	}
	return nil
}

func (g *gpuCap) Enter(t *plugin.Task, _, to plugin.Stage) {
	if to == plugin.Inactive {
		delete(g.tasks, t.ID)
	}
}

func (g *gpuCap) Dependencies(t *plugin.Task) ([]plugin.Dependency, error) {
	if t.GPUs == 0 {
		return nil, nil
	}
	// A later step may need a GPU though the first did not, so this is noted here and not on entering.
	g.tasks[t.ID] = true
	if used, _ := g.ledger.used(t.User); used >= g.capOf(t.User) {
		why := fmt.Sprintf("%s has used this week's %g GPU hours", t.User, g.capOf(t.User))
		return []plugin.Dependency{{Name: "next-week", Why: why}}, nil
	}
	return nil, nil
}

func (g *gpuCap) Precedence(t *plugin.Task) (float64, error) {
	if _, whole := g.ledger.used(t.User); t.GPUs > 0 && !whole {
		return 0, plugin.Unavailable("it is still adding up this week's GPU hours")
	}
	return 0, nil
}

func (g *gpuCap) Receive(data []byte) (plugin.Recompute, error) {
	var caps map[string]float64
	if err := json.Unmarshal(data, &caps); err != nil {
		return plugin.Recompute{}, fmt.Errorf("give each user a number of hours, as in ann: 200 (%w)", err)
	}
	g.caps = caps
	return plugin.Recompute{All: true}, nil
}

func (g *gpuCap) Tick(time.Time) (r plugin.Recompute) {
	g.ledger.mu.Lock()
	defer g.ledger.mu.Unlock()
	if g.seen != g.ledger.changes {
		g.seen = g.ledger.changes
		for id := range g.tasks {
			r.Tasks = append(r.Tasks, id)
		}
	}
	return r
}

func (g *gpuCap) Query() any {
	g.ledger.mu.Lock()
	defer g.ledger.mu.Unlock()
	users := map[string]any{}
	for user, hours := range g.ledger.hours {
		users[user] = map[string]float64{"used": hours, "cap": g.capOf(user)}
	}
	return map[string]any{"week": g.ledger.week.Format(time.DateOnly), "users": users}
}

// ledger adds up this week's charges, as far back as the fleet's events reach. It reads them in a goroutine of its own,
// since a plugin's methods must not wait.
type ledger struct {
	mu    sync.Mutex
	week  time.Time
	hours map[string]float64
	// whole is set once it has read to the end.
	whole   bool
	changes int
}

func (l *ledger) used(user string) (hours float64, whole bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hours[user], l.whole
}

func (l *ledger) follow(ctx context.Context, fleet client.Plugins) {
	for after := uint64(0); ctx.Err() == nil; {
		page, err := fleet.Charges(ctx, after)
		if err == nil {
			l.count(page.GetEvents(), time.Now())
		} else if ctx.Err() == nil {
			log.Print("reading charges: ", err)
		}
		if after = max(after, page.GetThrough()); len(page.GetEvents()) == 0 {
			time.Sleep(time.Second)
		}
	}
}

func (l *ledger) count(events []*pb.Event, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	sinceMonday := (int(now.Weekday()) + 6) % 7
	week := time.Date(now.Year(), now.Month(), now.Day()-sinceMonday, 0, 0, 0, 0, now.Location())
	if !week.Equal(l.week) {
		l.week, l.hours = week, map[string]float64{}
		l.changes++
	}
	for _, e := range events {
		for _, c := range e.GetCharges() {
			if c.GetGpuSeconds() != 0 && !e.GetAt().AsTime().Before(week) {
				l.hours[c.GetUser()] += c.GetGpuSeconds() / time.Hour.Seconds()
				l.changes++
			}
		}
	}
	if len(events) == 0 && !l.whole {
		l.whole = true
		l.changes++
	}
}
