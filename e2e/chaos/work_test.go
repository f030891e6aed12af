//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
)

const (
	programs, livePrograms = 6, 2
	taskRecords            = 16
	moveEvery              = 700 * time.Millisecond
	submitEvery            = 4 * time.Second
	askWithin              = 20 * time.Second
)

// workload is a user who keeps moving guests and submitting tasks, whatever else goes on.
type workload struct {
	client          *client.Client
	prefix, witness string
	programs        []string
	// live work is confined and names no mode. All of it is exclusive, so it may never run twice.
	live bool

	mu        sync.Mutex
	exclusive map[string]bool
	// accepted are the tasks of which the fleet said so. Of any other, it may have been just the answer that was lost.
	accepted []string
}

func (w *workload) apply(ctx context.Context, kind, name string, records int, more string) error {
	if !w.live {
		more += ", migrate: state"
	}
	text := fmt.Sprintf("{kind: %s, name: %s, command: [%q, -witness, %q, -tick, 400ms, -journal, %d], "+
		"snapshot_every: 10s, stop: {grace: 5s}, needs: {cpu: 0.02}, %s}",
		kind, name, harness.Guest(), w.witness, records, more)
	file, err := client.Read(strings.NewReader(text), name, "")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	_, err = w.client.ApplyFile(ctx, file, client.ApplyOptions{})
	return err
}

// newWorkload starts the programs, of which every third is exclusive.
func (l *lab) newWorkload(prefix string, programs int, live bool) *workload {
	w := &workload{client: l.client, prefix: prefix, live: live, exclusive: map[string]bool{}}
	if w.witness = l.path(notesDir, prefix+"notes"); live {
		w.client = l.confined
	}
	// Its guests have another uid on each member.
	l.must(errors.Join(os.WriteFile(w.witness, nil, 0o600), os.Chmod(w.witness, 0o666)))
	for i := range programs {
		name := fmt.Sprint(prefix, "program", i)
		w.programs, w.exclusive[name] = append(w.programs, name), live || i%3 == 0
		l.must(w.apply(l.t.Context(), "program", name, math.MaxInt32, fmt.Sprint("exclusive: ", w.exclusive[name])))
	}
	return w
}

// run returns what stops it.
func (w *workload) run(l *lab) (stop func()) {
	ctx, cancel := context.WithCancel(l.t.Context())
	var running sync.WaitGroup
	running.Go(func() { w.keepMoving(ctx) })
	running.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			// A submission under way is left to finish.
			if err := w.submit(l.t.Context(), n); client.Code(err) == client.Invalid {
				l.t.Error(err)
			}
			bus.Pause(ctx, w.pace(submitEvery))
		}
	})
	return func() { cancel(); running.Wait() }
}

// submit makes every fifth task one that is not idempotent.
func (w *workload) submit(ctx context.Context, n int) error {
	name, once := fmt.Sprint(w.prefix, "task", n), n%5 == 4 && !w.live
	err := w.apply(ctx, "task", name, taskRecords, fmt.Sprint("idempotent: ", !once, ", exclusive: ", once || w.live))
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.exclusive[name] = once; err == nil {
		w.accepted = append(w.accepted, name)
	}
	return err
}

func (w *workload) keepMoving(ctx context.Context) {
	for random := rand.New(rand.NewPCG(*seed, 1)); bus.Pause(ctx, w.pace(moveEvery)); {
		w.mu.Lock()
		names := slices.Concat(w.programs, w.accepted[max(len(w.accepted)-1, 0):])
		w.mu.Unlock()
		asking, cancel := context.WithTimeout(ctx, askWithin)
		// Many are refused, and the events count the rest.
		_, _ = w.client.Move(asking, names[random.IntN(len(names))], members[random.IntN(len(members))])
		cancel()
	}
}

// pace slows live work down, since each of its moves costs several times as much.
func (w *workload) pace(every time.Duration) time.Duration {
	if w.live {
		return 2 * every
	}
	return every
}
