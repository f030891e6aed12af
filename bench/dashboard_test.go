//go:build linux

package bench

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/e2e/browser"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// keepReporting has members with two GPUs each beat and send a sample every second, as their agents would,
// until ctx ends.
func keepReporting(ctx context.Context, b *testing.B, f *harness.Fleet, members int) (wait func()) {
	const slots = 20
	nc := f.Bus()
	samples, facts := make([]*nats.Msg, members), make([]*pb.Facts, members)
	for i := range members {
		sample := &pb.Sample{}
		samples[i], facts[i] = busySample(b, fmt.Sprintf("member-%04d", i)),
			&pb.Facts{Cores: 16, MemoryBytes: 64 << 30, Owner: fmt.Sprint("user-", i), Confinement: &pb.Confinement{Uids: true}}
		f.Must(bus.DecodeCompact(samples[i].Header, samples[i].Data, sample))
		for _, card := range sample.GetGpus() {
			facts[i].Gpus = append(facts[i].Gpus, &pb.Gpu{
				Uuid: card.GetUuid(), Index: card.GetIndex(), Model: "NVIDIA GeForce RTX 4090", MemoryBytes: card.GetMemoryBytes(),
			})
		}
	}
	var running sync.WaitGroup
	for slot := range slots {
		running.Go(func() {
			time.Sleep(time.Duration(slot) * time.Second / slots)
			for number, next := uint64(1), time.Now(); bus.Pause(ctx, time.Until(next)); number, next = number+1,
				next.Add(time.Second) {
				for i := slot; i < members; i += slots {
					name := fmt.Sprintf("member-%04d", i)
					// A member that these fail for is not shown as up, which the benchmark checks.
					beat, _ := bus.Encode(&pb.Beat{Number: number, Facts: facts[i]})
					_ = nc.PublishRequest(bus.Beat(name), bus.Inbox(name)+".beat", beat)
					_ = nc.PublishMsg(samples[i])
				}
			}
		})
	}
	return running.Wait
}

// openFleetPage clicks the link to the fleet page, and gives the milliseconds until the browser has painted it.
const openFleetPage = `new Promise((done) => {
	const began = performance.now();
	new MutationObserver((_, observer) => {
		if (!document.getElementById("cards")) return;
		observer.disconnect();
		requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
	}).observe(document.getElementById("page"), {childList: true});
	document.querySelector('#menu a[href="/"]').click();
})`

// BenchmarkFleetPage times the fleet page in Chromium, from the click on its link until it is painted, against a target
// of 200 ms. A real leader and collector hear 1,000 members, whose agents are imitated. Before each click the browser
// rests on a page that shows no member, for long enough that the dashboard must ask the leader for them all again.
func BenchmarkFleetPage(b *testing.B) {
	const members, clicks, rest = 1000, 9, 5 * time.Second
	f := harness.New(b)
	f.Up(0, "replace=30s")
	ctx, stop := context.WithCancel(b.Context())
	defer keepReporting(ctx, b, f, members)()
	defer stop()
	f.Await("every member to be up", func() bool { return f.Status().GetMembersUp() == members })
	tab := browser.Open(b)
	tab.Load(strings.TrimSpace(f.Run("dashboard")))
	tab.Await(".tiles", fmt.Sprint(members, " of ", members))
	var times []time.Duration
	for range clicks {
		tab.Click(`#menu a[href="/pools"]`)
		tab.AwaitGone("#cards")
		time.Sleep(rest)
		times = append(times, time.Duration(browser.Eval[float64](tab, "%s", openFleetPage)*float64(time.Millisecond)))
		if shown := browser.Eval[int](tab, `document.querySelectorAll("#dots a:not(.down)").length`); shown != members {
			b.Fatalf("it shows %d members as up", shown)
		}
	}
	report(b, times, 200*time.Millisecond)
}
