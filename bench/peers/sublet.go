//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/bench/crowd"
	"github.com/sublet/sublet/client"
)

// sublet has each service in a process of its own, and a standby leader.
type sublet struct {
	*lab
	binary  string
	leaders map[string]*os.Process
	first   *os.Process
	second  bool
}

func newSublet(l *lab) system {
	s := &sublet{lab: l, binary: value(filepath.Abs(*subletPath)), leaders: map[string]*os.Process{}}
	l.env = []string{"SUBLET_HOME=" + l.path("home")}
	s.service("bus", "bus")
	s.standBy()
	s.service("metrics", "metrics")
	s.service("priority", "priority")
	// What is being timed would count as an owner's load.
	s.cli("settings", "set", "owner_share=0", "owner_psi=1", "paused=true", "reserve=0")
	s.first = s.service("m1", "agent", "--name", "m1")
	return s
}

func (s *sublet) service(name string, args ...string) *os.Process {
	p := s.daemon(name, append([]string{s.binary, "serve"}, args...)...)
	s.await(name+" to be ready", func() bool {
		return slices.ContainsFunc(s.lines(name+".log"), func(line string) bool { return strings.HasPrefix(line, "ready") })
	})
	return p
}

func (s *sublet) cli(args ...string) string { return s.run(append([]string{s.binary}, args...)...) }

func (s *sublet) submit(script string) []string {
	return []string{s.binary, "run", "--no-ship", "--", script}
}

func (s *sublet) noOps(count int) {
	s.cli("run", "--no-ship", "--array", fmt.Sprintf("1-%d%%8", count), "--", "true")
}

func (s *sublet) sleep(count int) {
	s.cli("run", "--no-ship", "--detach", "--on", "m1", "--cpu", "0.01", "--array", fmt.Sprint("1-", count), "--",
		"sleep", sleepFor)
}

func (s *sublet) agent() []int { return append(named(s.path("home/members/m1/keeper")), s.first.Pid) }

func (s *sublet) serve(name string, command []string) (move, end func()) {
	if !s.second {
		s.second = s.service("m2", "agent", "--name", "m2") != nil
	}
	program := map[string]any{
		"kind": "program", "name": name, "command": command, "snapshot_every": 0, "prefer": []string{"member=m1"},
	}
	s.cli("apply", "-f", s.write("program.json", string(value(json.Marshal(program)))))
	next := map[string]string{"m1": "m2", "m2": "m1"}
	here := "m1"
	return func() { here = next[here]; s.cli("move", name, here) }, func() { s.cli("delete", name) }
}

func (s *sublet) standBy() func() {
	for _, name := range []string{"a", "b"} {
		if s.leaders[name] == nil {
			s.leaders[name] = s.service(name, "leader", "--name", name)
		}
	}
	var status struct{ Leader string }
	must(json.Unmarshal([]byte(s.cli("status", "--json")), &status))
	return func() {
		must(s.leaders[status.Leader].Kill())
		delete(s.leaders, status.Leader)
	}
}

func (s *sublet) prepare(each int) (count int, place func()) {
	count = 100 * each
	members := value(crowd.Start(context.Background(), crowd.Config{
		Home: s.path("home"), Members: count / each, Cores: each, Longest: 1000 * time.Hour,
	}))
	s.await("the crowd to join", func() bool {
		return members.AnsweredSince(time.Now().Add(-2*time.Second)) == count/each
	})
	fleet := value(client.Connect(client.Options{Home: s.path("home")}))
	before := value(fleet.Status(context.Background())).GetPlacements()
	return count, func() {
		s.cli("run", "--no-ship", "--detach", "--cpu", "1", "--avoid", "member=m1", "--avoid", "member=m2", "--array",
			fmt.Sprint("1-", count), "--", "true")
		s.await("all to be placed", func() bool {
			return int(value(fleet.Status(context.Background())).GetPlacements()-before) == count
		})
	}
}
