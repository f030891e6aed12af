//go:build linux

package trust

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
)

func TestAFloodingUserOrMemberStarvesNobody(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(1, harness.Calm...)
	user, err := auth.User(home.Home(f.User("flooder").Home))
	f.Must(err)
	member, err := auth.Issue(home.Home(f.Home), "noisy")
	f.Must(err)

	refused, done := make(chan error, 1), make(chan struct{})
	var flooding sync.WaitGroup
	defer flooding.Wait()
	defer close(done)
	flood := func(id bus.Identity, subject, format string) {
		nc, err := bus.Connect(id)
		f.Must(err)
		inbox := nc.NewInbox()
		_, err = nc.Subscribe(inbox, func(msg *nats.Msg) {
			if err := bus.ProblemIn(msg); fleet.CodeOf(err) == fleet.Busy && len(refused) == 0 {
				refused <- err
			}
		})
		f.Must(err)
		flooding.Go(func() {
			defer nc.Close()
			for n, bursts := 1, time.Tick(100*time.Millisecond); ; n++ {
				if _ = nc.PublishRequest(subject, inbox, fmt.Appendf(nil, format, n)); n%200 == 0 {
					select {
					case <-done:
						return
					case <-bursts:
					}
				}
			}
		})
	}
	flood(user, bus.API("flooder", bus.Apply), `{"key": "%d"}`)
	flood(member, bus.Beat("noisy"), `{"run": "r", "number": %d}`)

	f.Await("the flood to be refused", func() bool { return len(refused) > 0 })
	if stdout := f.Run("run", "--no-ship", "--on", "m1", "--", "echo", "served"); stdout != "served\n" {
		t.Errorf("it printed %q", stdout)
	}
	if events := f.Run("events"); strings.Contains(events, "m1 is down") {
		t.Error(events)
	}
}
