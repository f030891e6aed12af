package metrics

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func collected(ms *Members, now time.Time) map[*prometheus.Desc]int {
	metrics, counts := make(chan prometheus.Metric), map[*prometheus.Desc]int{}
	go func() {
		defer close(metrics)
		ms.collect(metrics, now, &pb.Vitals{})
	}()
	for metric := range metrics {
		counts[metric.Desc()]++
	}
	return counts
}

func TestMembersSeriesAreBoundedAndEnd(t *testing.T) {
	ms, now := &Members{}, time.Now()
	report := func(name string, at time.Time) {
		s := &pb.Sample{}
		for i := range uint32(8) {
			s.Gpus = append(s.Gpus, &pb.GpuLoad{Index: i})
		}
		ms.Watch(name, at, time.Second, s)
	}
	for i := range 2 * maxMembers {
		report(fmt.Sprint("m", i), now)
	}
	if got := collected(ms, now); got[memberCores] != maxMembers || got[cardMemory] != maxCards || got[memberStalls] != 0 {
		t.Errorf("%d members, %d cards and %d stalls have series", got[memberCores], got[cardMemory], got[memberStalls])
	}
	if got := collected(ms, now.Add(2*staleAfter)); len(got) != 0 {
		t.Errorf("silent members have %v", got)
	}
	now = now.Add(2 * forgetAfter)
	report("late", now)
	if got := collected(ms, now); got[memberCores] != 1 || got[cardMemory] != 8 {
		t.Errorf("a member that came after the others had gone has %v", got)
	}
}

func TestASampleThatIsReadAgainCountsOnce(t *testing.T) {
	ms, now := &Members{}, time.Now()
	for _, second := range []int{0, 1, 0, 1, 2} {
		ms.Watch("m1", now.Add(time.Duration(second)*time.Second), time.Second, &pb.Sample{Cores: 4, CpuGuests: 0.5})
	}
	if got := ms.byName["m1"].guests; got != 6 {
		t.Errorf("guests used %g core-seconds, want 6", got)
	}
}

func TestTheManualAndTheAlertsNameRealMetrics(t *testing.T) {
	name := regexp.MustCompile(`sublet_[a-z_]+`)
	read := func(path string) string {
		text, err := os.ReadFile("../../../" + path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	manual, served := read("docs/reference.md"), map[string]bool{}
	for _, metric := range Catalogue() {
		served[metric.Name] = true
	}
	for _, metric := range name.FindAllString(manual+read("deploy/compose/prometheus/alerts.yml"), -1) {
		if !served[strings.TrimSuffix(strings.TrimSuffix(metric, "_bucket"), "_count")] {
			t.Errorf("%s is not served", metric)
		}
	}
}
