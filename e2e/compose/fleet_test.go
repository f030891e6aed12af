//go:build linux

package compose

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

const admin = "docker compose exec leader-a sublet "

// The steps share one fleet, since building and starting it is most of the cost, and each needs what the last one left.
func TestFleet(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("the members need a core each")
	}
	s := newStack(t)
	for _, step := range []struct {
		name string
		run  func(*stack)
	}{
		{"comes up from nothing", comesUp},
		{"publishes on loopback only", publishesOnLoopback},
		{"keeps its keys from members", keepsKeysFromMembers},
		{"moves the sample when the owner returns", movesWhenOwnerReturns},
		{"shows the move in Jaeger", showsMoveInJaeger},
		{"confines another user", confinesAnotherUser},
		{"survives down and up", func(s *stack) { survivesRestart(s, mainFile) }},
		{"grows to three servers", func(s *stack) { survivesRestart(s, mainFile, clusterFile) }},
		{"takes writes with a server killed", takesWritesWithServerKilled},
	} {
		passed := t.Run(step.name, func(sub *testing.T) {
			s.t = sub
			defer func() { s.t = t }()
			step.run(s)
		})
		if !passed {
			break
		}
	}
}

func comesUp(s *stack) {
	s.up(rootFile)
	s.t.Logf("images:\n%s", s.run("docker compose --profile cli config --images | sort -u"))
	s.awaitCounting("m1")
	s.run(s.documented("fleet.md", admin+"ps"))
}

func publishesOnLoopback(s *stack) {
	var published []string
	for _, service := range s.project.Services() {
		details, err := s.container(service).Inspect(s.t.Context())
		s.must(err)
		for port, bindings := range details.NetworkSettings.Ports {
			for _, binding := range bindings {
				published = append(published, fmt.Sprintf("%s %s on %s", service, port, binding.HostIP))
			}
		}
	}
	slices.Sort(published)
	if want := []string{
		"jaeger 16686/tcp on 127.0.0.1", "metrics 8080/tcp on 127.0.0.1", "nats 4222/tcp on 127.0.0.1",
	}; !slices.Equal(published, want) {
		s.t.Errorf("published %q, want %q", published, want)
	}
}

func keepsKeysFromMembers(s *stack) {
	for _, member := range []string{"m1", "m2"} {
		details, err := s.container(member).Inspect(s.t.Context())
		s.must(err)
		if len(details.Mounts) != 1 || details.Mounts[0].Name != s.name+"_"+member {
			s.t.Errorf("%s mounts %+v, want only its own volume", member, details.Mounts)
		}
	}
}

func movesWhenOwnerReturns(s *stack) {
	events := s.start(s.documented("fleet.md", "docker compose run --rm cli nats sub 'sublet.event.>'"))
	s.awaitText("Subscribing", events)
	s.wantCounterOnlyIn("m1")
	s.start(s.documented("fleet.md", "docker compose exec m1 sublet demo owner 0 --for 45s"))
	s.awaitText("sublet.event.move.done", events)
	s.awaitCounting("m2")
	s.wantCounterOnlyIn("m2")
	if why := s.run(s.documented("fleet.md", admin+"why counter")); !strings.Contains(why, "the owner of m1 is back") {
		s.t.Errorf("it moved for another reason:\n%s", why)
	}
	// Killing the client leaves its container, which would hold on to the network.
	s.run("docker rm --force $(docker compose ps --all --quiet cli)")
}

func showsMoveInJaeger(s *stack) {
	url, err := s.container("jaeger").PortEndpoint(s.t.Context(), "16686/tcp", "http")
	s.must(err)
	want := []string{"sublet-agent-m1", "sublet-agent-m2", "sublet-leader"}
	s.await(fmt.Sprint("one trace from ", want), func() (string, bool) {
		// The search that the manual has a newcomer make.
		request, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet,
			url+"/api/traces?service=sublet-leader", nil)
		s.must(err)
		response, err := http.DefaultClient.Do(request)
		s.must(err)
		defer func() { s.must(response.Body.Close()) }()
		body, err := io.ReadAll(response.Body)
		s.must(err)
		var found struct {
			Data []struct {
				Spans     []struct{ ProcessID string }
				Processes map[string]struct{ ServiceName string }
			}
		}
		if json.Unmarshal(body, &found) != nil || len(found.Data) != 1 {
			return string(body), false
		}
		services := map[string]bool{}
		for _, span := range found.Data[0].Spans {
			services[found.Data[0].Processes[span.ProcessID].ServiceName] = true
		}
		return string(body), slices.Equal(slices.Sorted(maps.Keys(services)), want)
	})
}

func confinesAnotherUser(s *stack) {
	const bob = "docker compose exec -e SUBLET_HOME=/tmp/bob leader-a sublet "
	s.run(bob + `login "$(` + admin + `invite user bob)"`)
	s.run(bob + `apply -f - <<'END'
kind: program
name: whoami
command: [sh, -c, 'echo "uid $(id -u), $(cat /var/lib/sublet/token 2>&1), end"; exec sleep 1000']
END`)
	logs := func() string { return s.run(bob + "logs whoami") }
	s.awaitText(", end", logs)
	if said := logs(); !regexp.MustCompile(`uid [1-9]\d*, cat: .*Permission denied, end`).MatchString(said) {
		s.t.Errorf("want a guest that is not root and cannot read its member's token, got: %s", said)
	}
}

func survivesRestart(s *stack, files ...string) {
	identity := func() string {
		return s.run("docker compose exec leader-a cat /var/lib/sublet/ca.pem") + s.run(admin+"moves --json")
	}
	before := identity()
	s.down()
	s.up(files...)
	if after := identity(); after != before {
		s.t.Errorf("the fleet's certificate and moves were:\n%s\nand are now:\n%s", before, after)
	}
	s.awaitCounting("m2")
	s.awaitText("running", func() string { return s.run(admin + "ps --keyspace bob") })
}

func takesWritesWithServerKilled(s *stack) {
	// The first server is the one that every service knew before there were three.
	s.must(s.container("nats").Stop(s.t.Context(), new(time.Duration)))
	s.await("a write", func() (string, bool) {
		output, err := s.try(admin + "pin counter m1")
		return output, err == nil
	})
	s.awaitCounting("m1")
}

var countLine = regexp.MustCompile(`(?m)(\d+) on (m\d)$`)

// awaitCounting waits for the sample to count on a member, and checks that its whole life has been one count.
func (s *stack) awaitCounting(member string) {
	s.t.Helper()
	var lines [][]string
	// The first new line may be one that was still on its way.
	enough := 0
	s.await("the sample to count on "+member, func() (string, bool) {
		logs, err := s.try(admin + "logs counter")
		if err != nil {
			return logs, false
		}
		if lines = countLine.FindAllStringSubmatch(logs, -1); enough == 0 {
			enough = len(lines) + 2
		}
		return logs, len(lines) >= enough && lines[len(lines)-1][2] == member
	})
	last := 0
	for _, line := range lines {
		count, err := strconv.Atoi(line[1])
		s.must(err)
		// A signal between counting and printing swallows one line.
		if count != last+1 && count != last+2 {
			s.t.Fatalf("%q follows %d", line[0], last)
		}
		last = count
	}
}

func (s *stack) wantCounterOnlyIn(want string) {
	s.t.Helper()
	for _, member := range []string{"m1", "m2"} {
		// A process may end between the listing and the reading.
		processes := s.run("docker compose exec " + member + " sh -c 'cat /proc/[0-9]*/cmdline; true'")
		if runs := strings.Contains(processes, "cat count"); runs != (member == want) {
			s.t.Errorf("want the sample only in %s, but %s runs %q", want, member, processes)
		}
	}
}
