//go:build linux

package sample

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

func TestWhoseLoadItIs(t *testing.T) {
	ours, theirs := proc.NewSupervisorTag(), proc.NewSupervisorTag()
	guest, neighbour := ours.NewRun(), theirs.NewRun()
	type tasks = map[taskID]task
	for name, c := range map[string]struct {
		before, now tasks
		// Over one second on one core.
		busy, stalled float64
		want          string
	}{
		"guests that starve each other": {
			tasks{{id: 1}: {tag: guest, own: 5}}, tasks{{id: 1}: {tag: guest, own: 5.5}, {id: 2}: {tag: guest, own: 0.5}},
			1, 1, "owner 0.0, guests 1.0, pressure 0.0",
		},
		"an owner who starves a guest": {
			tasks{{id: 1}: {tag: guest, own: 5}}, tasks{{id: 1}: {tag: guest, own: 5.1}},
			1, 1, "owner 0.9, guests 0.1, pressure 0.9",
		},
		"pressure on other cores": {nil, nil, 0.3, 1, "owner 0.3, guests 0.0, pressure 0.1"},
		"children that live between readings": {
			tasks{{id: 1}: {tag: guest, reaped: 2}, {id: 2}: {tag: guest, own: 1}, {id: 9}: {tag: ours}},
			tasks{{id: 1}: {tag: guest, reaped: 3.7}, {id: 9}: {tag: ours, reaped: 0.3}},
			1, 0, "owner 0.0, guests 1.0, pressure 0.0",
		},
		"a child that nobody here reaped": {
			tasks{{id: 1}: {tag: guest}, {id: 2}: {tag: guest, own: 60}}, tasks{{id: 1}: {tag: guest, own: 0.9}},
			1, 0, "owner 0.1, guests 0.9, pressure 0.0",
		},
		"a neighbour's guest on our core": {nil, tasks{{id: 1}: {tag: neighbour, own: 1, onLent: 1}}, 1, 0,
			"owner 0.0, guests 0.0, pressure 0.0"},
		"a neighbour's guest on its own": {nil, tasks{{id: 1}: {tag: neighbour, own: 1}}, 1, 0,
			"owner 1.0, guests 0.0, pressure 0.0"},
		"sublet's own threads": {
			nil, tasks{{id: 1}: {tag: proc.Own, own: 0.8, onLent: 1}, {id: 2}: {tag: proc.Own, own: 0.5}},
			1, 0, "owner 0.2, guests 0.0, pressure 0.0",
		},
	} {
		s, _ := new(Sampler).compare(
			reading{tasks: c.before}, reading{
				at: time.Second, busy: c.busy, total: 1, stalled: map[string]float64{"cpu": c.stalled}, tasks: c.now,
			}, ours)
		if got := fmt.Sprintf("owner %.1f, guests %.1f, pressure %.1f",
			s.GetCpuOwner(), s.GetCpuGuests(), s.GetOwnerPressure()); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestMachineWithoutPSI(t *testing.T) {
	root := t.TempDir()
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(root, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("meminfo", "MemTotal: 1000 kB\nMemAvailable: 400 kB\n")
	write("stat", "cpu0 0 0 0 0 0 0 0 0 0 0\ncpu4000 100 0 100 100 0 0 0 0 0 0\n")
	s, err := New(root, []int{4000})
	if err != nil {
		t.Fatal(err)
	}
	write("stat", "cpu0 99 0 0 1 0 0 0 0 0 0\ncpu4000 140 0 110 130 0 0 0 20 0 0\n")
	sample, _, err := s.Take(proc.NewSupervisorTag())
	if err != nil || fmt.Sprintf("%.2f", sample.GetCpuOwner()) != "0.50" || sample.CpuPressure != nil ||
		sample.OwnerPressure != nil || sample.GetMemoryTotalBytes() != 1000<<10 {
		t.Errorf("got %v, %v", sample, err)
	}
}

func TestWhatAGuestWants(t *testing.T) {
	supervisor := proc.NewSupervisorTag()
	guest := supervisor.NewRun()
	type waiting = map[proc.Tag]int
	for name, c := range map[string]struct {
		isNew       bool
		used        float64
		before, now waiting
		want        string
	}{
		"with cores to spare":        {used: 0.4, want: "0.4"},
		"starved":                    {used: 0.01, before: waiting{guest: 1}, now: waiting{guest: 1}, want: "1.0"},
		"more threads than cores":    {before: waiting{guest: 9}, now: waiting{guest: 9}, want: "2.0"},
		"a sleeper caught awake":     {before: waiting{}, now: waiting{guest: 1}, want: "0.0"},
		"the cores have just filled": {now: waiting{guest: 1}, want: "unknown"},
		"only starting up":           {isNew: true, used: 0.05, want: "unknown"},
		"busy from its start":        {isNew: true, used: 0.7, want: "0.7"},
	} {
		before := reading{tasks: map[taskID]task{{id: 1}: {tag: guest}}, waiting: c.before}
		if c.isNew {
			before.tasks = nil
		}
		now := reading{at: time.Second, total: 2, tasks: map[taskID]task{{id: 1}: {tag: guest, own: c.used}}, waiting: c.now}
		_, uses := (&Sampler{cpus: []int{0, 1}}).compare(before, now, supervisor)
		got := "unknown"
		if wanted := uses[guest].WantedCores; wanted != nil {
			got = fmt.Sprintf("%.1f", *wanted)
		}
		if got != c.want {
			t.Errorf("%s: it wants %s, not %s", name, got, c.want)
		}
	}
}

func TestOnlyACalmMemberWithoutGuestsSkipsItsProcesses(t *testing.T) {
	root, busy, idle := t.TempDir(), 0, 0
	spend := func(ticks int) {
		busy, idle = busy+ticks, idle+100-ticks
		for name, text := range map[string]string{
			"meminfo": "MemTotal: 1000 kB\nMemAvailable: 400 kB\n",
			"stat":    fmt.Sprintf("cpu0 %d 0 0 %d 0 0 0 0 0 0\n", busy, idle),
		} {
			if err := os.WriteFile(filepath.Join(root, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	spend(0)
	s, err := New(root, []int{0})
	if err != nil {
		t.Fatal(err)
	}
	// A reading that goes through the processes does not find this one.
	ghost, got := taskID{id: 1 << 30}, ""
	for _, step := range []struct {
		noGuests bool
		ticks    int
	}{{false, 1}, {true, 1}, {true, 1}, {true, 1}, {true, 1}, {true, 1}, {true, 1}, {true, 50}, {true, 1}, {false, 1}} {
		spend(step.ticks)
		s.NoGuests, s.last.tasks[ghost] = step.noGuests, task{tag: proc.Own}
		if _, _, err := s.Take(proc.NewSupervisorTag()); err != nil {
			t.Fatal(err)
		}
		_, skipped := s.last.tasks[ghost]
		got += map[bool]string{true: "-", false: "P"}[skipped]
	}
	if want := "PP----PP-P"; got != want {
		t.Errorf("it went through the processes at %s, not at %s", got, want)
	}
}
