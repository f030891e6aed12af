//go:build linux

package bench

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// busySample is that of a member with two GPUs and four guests.
func busySample(b *testing.B, member string) *nats.Msg {
	s := &pb.Sample{
		Cores: 16, CpuOwner: rand.Float64() / 2, CpuGuests: rand.Float64() / 2, CpuSublet: rand.Float64() / 100,
		CpuPressure: new(rand.Float64()), MemoryPressure: new(rand.Float64()), IoPressure: new(rand.Float64()),
		OwnerPressure:    new(rand.Float64()),
		MemoryTotalBytes: 64 << 30, MemoryOwnerBytes: rand.Uint64N(32 << 30), MemoryGuestsBytes: rand.Uint64N(32 << 30),
		DiskRoomBytes: rand.Uint64N(1 << 40), Rtt: durationpb.New(rand.N(time.Millisecond)),
	}
	for i := range uint32(2) {
		s.Gpus = append(s.Gpus, &pb.GpuLoad{
			Index: i, Uuid: fmt.Sprintf("GPU-%036x", rand.Uint64()), Utilisation: rand.Float64(), OwnerShare: rand.Float64() / 2,
			GuestsShare: rand.Float64() / 2,
			MemoryBytes: 24 << 30, OwnerMemoryBytes: rand.Uint64N(12 << 30), GuestsMemoryBytes: rand.Uint64N(12 << 30),
		})
	}
	for range 4 {
		s.Guests = append(s.Guests, &pb.GuestUse{
			Directory: fmt.Sprintf("train-%x", rand.Uint64()), Cores: rand.Float64(), MemoryBytes: rand.Uint64N(8 << 30),
			DiskBytes: rand.Uint64N(8 << 30),
		})
	}
	msg, err := bus.Compact(bus.Sample(member), s)
	if err != nil {
		b.Fatal(err)
	}
	return msg
}

func figure(b *testing.B, text, pattern string) float64 {
	found := regexp.MustCompile("(?m)^" + pattern + `\s+(\S+)`).FindStringSubmatch(text)
	if found == nil {
		b.Fatalf("there is no %s", pattern)
	}
	value, err := strconv.ParseFloat(found[1], 64)
	if err != nil {
		b.Fatal(err)
	}
	return value
}

// BenchmarkCollector has 5,000 members' samples cross the bus each second, over one connection, for long enough to end
// two minutes of history. Meanwhile the collector is scraped every 15 s, and at the end all its history is exported.
// The target is to miss no sample, with a peak resident size (VmHWM) within 300 MiB.
func BenchmarkCollector(b *testing.B) {
	const members, seconds, slots, scrapeEvery, targetMiB = 5000, 135, 50, 15 * time.Second, 300
	f := harness.New(b)
	f.Serve("serve", "bus")
	f.Serve("serve", "leader")
	collector := f.Serve("serve", "metrics", "--http", "127.0.0.1:0")
	address := regexp.MustCompile(`http://[\d.:]+`).FindString(collector.Output()) + "/metrics"
	var scrapes []time.Duration
	scrape := func() string {
		began := time.Now()
		req, err := http.NewRequestWithContext(b.Context(), http.MethodGet, address, nil)
		f.Must(err)
		resp, err := http.DefaultClient.Do(req)
		f.Must(err)
		page, err := io.ReadAll(resp.Body)
		f.Must(err)
		f.Must(resp.Body.Close())
		scrapes = append(scrapes, time.Since(began))
		return string(page)
	}
	samples := make([]*nats.Msg, members)
	for i := range samples {
		samples[i] = busySample(b, fmt.Sprint("member-", i))
	}

	nc, sent, began := f.Bus(), make(chan error), time.Now()
	go func() {
		for slot := range seconds * slots {
			time.Sleep(time.Until(began.Add(time.Duration(slot) * time.Second / slots)))
			for i := slot % slots; i < members; i += slots {
				if err := nc.PublishMsg(samples[i]); err != nil {
					sent <- err
					return
				}
			}
		}
		sent <- nc.Flush()
	}()
	var page string
	for sending := true; sending; {
		select {
		case err := <-sent:
			f.Must(err)
			sending = false
		case <-time.After(scrapeEvery):
			page = scrape()
		}
	}
	ended, series := time.Now(), strings.Count(page, "\nsublet_")
	var missed float64
	f.Await("every sample to be counted or missed", func() bool {
		page = scrape()
		missed = figure(b, page, `sublet_missed_messages_total\{stream="samples"\}`)
		return figure(b, page, "sublet_samples_total")+missed >= members*seconds
	})
	behind, cpu := time.Since(ended), figure(b, page, "process_cpu_seconds_total")
	exporting := time.Now()
	rows := strings.Count(f.Run("usage", "--csv", "--step", "1m"), "\n") - 1
	if rows < 3*members {
		b.Errorf("history has only %d rows", rows)
	}
	b.ReportMetric(float64(rows)/time.Since(exporting).Seconds(), "exported-rows/s")
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", collector.PID()))
	f.Must(err)
	peak := figure(b, string(status), "VmHWM:") / 1024

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(members*seconds/ended.Sub(began).Seconds(), "samples/s")
	b.ReportMetric(missed, "missed")
	b.ReportMetric(millis(behind), "behind-ms")
	b.ReportMetric(cpu/seconds, "cores")
	b.ReportMetric(float64(series), "series")
	b.ReportMetric(millis(slices.Max(scrapes)), "worst-scrape-ms")
	b.ReportMetric(figure(b, page, `sublet_store_bytes\{store="HISTORY"\}`)/(1<<20), "history-MiB")
	b.ReportMetric(peak, "peak-MiB")
	if b.ReportMetric(targetMiB, "target-MiB"); missed > 0 || peak > targetMiB {
		b.Log("the target is missed")
	}
}
