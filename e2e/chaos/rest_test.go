//go:build linux

package chaos

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// size is one figure, and how far above its first value it may come to rest.
type size struct{ value, slack float64 }

// sizes are by names such as "m1.agent goroutines".
type sizes map[string]size

const mib = float64(units.MiB)

// An idle Go program collects every two minutes. Its live heap is as of the last time, and its pools last for two.
const restWithin = 5 * time.Minute

// measure takes the figures of a fleet that has no work. Servers have more slack: which of them leads a store,
// or has a client, changes.
func (l *lab) measure() sizes {
	const onServers = "all servers' goroutines"
	all := sizes{}
	for _, s := range l.services() {
		figures, slack := s.scrape(), 1.0
		if s.role != "agent" {
			// A leader has a goroutine for each kind of request, which a standby lacks. One of them leads both before and
			// after, though not the same one, so it is their sum that must stay.
			slack = 10
			all[onServers] = size{all[onServers].value + figures["go_goroutines"], 60}
		} else {
			// One looks after each directory that is kept for its day.
			all[s.String()+" goroutines"] = size{figures["go_goroutines"] - float64(len(s.orphans())), 6}
		}
		all[s.String()+" descriptors"] = size{figures["process_open_fds"], 3 * slack}
		all[s.String()+" heap MiB"] = size{figures["go_gc_heap_live_bytes"] / mib, 6 * slack}
	}
	for _, name := range members {
		m := l.machines[name]
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", m.keeper())) // Processes are counted too.
		all[name+".keeper descriptors"] = size{float64(len(descriptors)), 1}
		all[name+".keeper resident MiB"] = size{anonymous(m.keeper()) / mib, 8}
		all[name+" processes"] = size{float64(len(m.processes())), 0}
		// Most of the slack is for the keeper's journal, which is written anew at 1 MiB.
		all[name+" disk MiB"] = size{(float64(m.diskUsed()) - treeBytes(m.orphans()...)) / mib, 1.5}
	}
	for _, name := range servers {
		m := l.machines[name]
		// Stores are there to grow, up to their caps. What is left is mostly the logs of replication.
		stores, _ := filepath.Glob(filepath.Join(m.home, "store", "*", "jetstream", "*", "streams")) // The pattern is sound.
		all[name+" disk MiB, less its stores"] = size{(float64(m.diskUsed()) - treeBytes(stores...)) / mib, 24}
	}
	return all
}

func (s *service) scrape() map[string]float64 {
	const token = "chaos"
	figures := map[string]float64{}
	s.must(os.WriteFile(filepath.Join(s.home, "auth", "metrics.token"), []byte(token), 0o600))
	s.await(s.String()+" to give its figures", func() bool {
		req, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, "http://"+s.http+"/metrics/process", nil)
		s.must(err)
		req.Header.Set("Authorization", "Bearer "+token)
		resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body) // Then figures are missing.
		for line := range strings.Lines(string(text)) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
			figures[name], _ = strconv.ParseFloat(value, 64)
		}
		return figures["go_goroutines"] > 0 && figures["process_open_fds"] > 0 && figures["go_gc_heap_live_bytes"] > 0
	})
	return figures
}

func anonymous(pid int) (bytes float64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // Processes are counted too.
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	_, _ = fmt.Sscan(rest, &bytes)
	return bytes * 1024
}

func treeBytes(roots ...string) (bytes float64) {
	for _, root := range roots {
		_ = filepath.Walk(root, func(_ string, info os.FileInfo, err error) error {
			if err == nil && info.Mode().IsRegular() {
				bytes += float64((info.Size() + 4095) &^ 4095)
			}
			return nil
		})
	}
	return bytes
}

func (m *machine) directories() []string {
	paths, _ := filepath.Glob(filepath.Join(m.home, "members", m.name, "directories", "*")) // The pattern is sound.
	return paths
}

// orphans are the directories that the agent will delete after a day.
func (m *machine) orphans() []string {
	return slices.DeleteFunc(m.directories(), func(path string) bool {
		record := &pb.DirectoryRecord{}
		text, err := os.ReadFile(filepath.Join(path, "directory.json"))
		return err != nil || bus.Decode(text, record) != nil || record.GetOrphanedAt() == 0
	})
}

// checkAtRest also holds that a member keeps a directory only where it might be all that there is of some records.
func (l *lab) checkAtRest(before sizes, events []*pb.Event) {
	var now sizes
	var excess []string
	if !l.reachesWithin(restWithin, func() bool {
		now, excess = l.measure(), nil
		for name, s := range now {
			if s.value > before[name].value+s.slack {
				excess = append(excess, name)
			}
		}
		for _, name := range members {
			if m := l.machines[name]; len(m.directories()) > len(m.orphans()) {
				excess = append(excess, name+" directories")
			}
		}
		return len(excess) == 0
	}) {
		l.t.Errorf("these did not come to rest: %s", strings.Join(excess, "; "))
	}
	var table strings.Builder
	for _, name := range slices.Sorted(maps.Keys(now)) {
		fmt.Fprintf(&table, "\n%-32s %7.1f %7.1f", name, before[name].value, now[name].value)
	}
	l.t.Log("at rest, before and after:" + table.String())
	for _, name := range members {
		for _, path := range l.machines[name].orphans() {
			work := strings.Split(filepath.Base(path), ".")[1]
			if !slices.ContainsFunc(events, func(e *pb.Event) bool {
				return e.GetName() == work && (strings.Contains(e.GetText(), name+" was silent") ||
					strings.Contains(e.GetText(), "the target was lost"))
			}) {
				l.t.Errorf("%s keeps %s, though it was never lost with that work", name, filepath.Base(path))
			}
		}
	}
}
