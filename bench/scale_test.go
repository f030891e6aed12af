//go:build linux

package bench

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/bench/crowd"
	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
)

const (
	coresEach, arraySize = 20, 1000
	watchFor             = 20 * time.Second
)

type scale struct {
	*harness.Fleet
	b        *testing.B
	crowd    *crowd.Crowd
	services map[string]*harness.Process
}

// BenchmarkScale fills a fleet with one-core subtasks, ten times as many waiting,
// and then kills its leader and restarts its bus.
func BenchmarkScale(b *testing.B) {
	for _, members := range []int{500, 5000} {
		b.Run(fmt.Sprint(members), func(b *testing.B) {
			s := &scale{Fleet: harness.New(b), b: b, services: map[string]*harness.Process{}}
			// With both cores full, a slower machine takes many times as long.
			s.Patience = 5 * time.Minute
			for _, service := range []string{"bus", "leader --name a", "leader --name b", "metrics", "priority"} {
				words := strings.Fields(service)
				s.services[words[len(words)-1]] = s.Serve(append([]string{"serve"}, words...)...)
			}
			s.Run("settings", "set", "reserve=0")
			ctx, leave := context.WithCancel(b.Context())
			var err error
			s.crowd, err = crowd.Start(ctx,
				crowd.Config{Home: s.Home, Members: members, Cores: coresEach, Longest: 20 * time.Minute})
			s.Must(err)
			defer s.crowd.Wait()
			defer leave()
			s.awaitAll(time.Now())

			b.ReportMetric(0, "ns/op")
			s.fill()
			s.watch()
			s.takeOver()
			s.restartBus()
		})
	}
}

func (s *scale) report(unit string, figure float64) {
	if s.b.ReportMetric(figure, unit); testing.Verbose() {
		fmt.Printf("%s %10.2f %s\n", time.Now().Format(time.TimeOnly), figure, unit)
	}
}

func (s *scale) awaitAll(since time.Time) {
	s.Await("every member to be answered", func() bool { return s.crowd.AnsweredSince(since) == s.crowd.Members })
}

// fill counts from the first array's submission until 99 % of the cores have been booked.
// Programs go first, and one array in ten saves.
func (s *scale) fill() {
	room := s.crowd.Members * coresEach
	for i := range s.crowd.Members / 500 {
		s.Apply(fmt.Sprintf("{kind: program, name: service%d, replicas: 10, migrate: fresh, needs: {cpu: 1}, "+
			"command: [serve]}", i))
	}
	var arrays []string
	for i := range 11 * room / arraySize {
		mode := map[bool]string{true: ", migrate: state"}[i%10 == 0]
		arrays = append(arrays, fmt.Sprintf("{kind: task, name: sweep%d, array: 1-%d, needs: {cpu: 1}, command: [train]%s}",
			i, arraySize, mode))
	}
	submit := func(arrays []string) {
		for some := range slices.Chunk(arrays, 100) {
			s.Apply(strings.Join(some, "\n---\n"))
		}
	}
	before, began := int(s.Status().GetPlacements()), time.Now()
	submit(arrays[:room/arraySize])
	s.Await("the fleet to be full", func() bool {
		// Counting a fleet that is all changing takes the leader's time.
		time.Sleep(time.Since(began) / 50)
		ended := s.crowd.Started.Load() - s.crowd.Running.Load()
		return int(s.Status().GetPlacements())+int(ended) >= room*99/100
	})
	s.report("committed/s", float64(room*99/100-before)/time.Since(began).Seconds())
	s.Await("all to run", func() bool { return int(s.crowd.Started.Load()) >= room*99/100 })
	s.report("all-running-s", time.Since(began).Seconds())
	submit(arrays[room/arraySize:])
	s.awaitAll(time.Now())
	s.reportHarm("fill")
}

func cpuSeconds(b *testing.B, pid int) float64 {
	process, err := procfs.NewProc(pid)
	stat, errStat := process.Stat()
	if err != nil || errStat != nil {
		b.Fatal(err, errStat)
	}
	return stat.CPUTime()
}

// watch asks 50 times a second: for the status, for one task, and to submit a task, in turn.
func (s *scale) watch() {
	leader := s.Status().GetLeader()
	pids := map[string]int{
		"leader": s.services[leader].PID(), "bus": s.services["bus"].PID(), "metrics": s.services["metrics"].PID(),
		"crowd": os.Getpid(),
	}
	before := map[string]float64{}
	for name, pid := range pids {
		before[name] = cpuSeconds(s.b, pid)
	}
	var times []time.Duration
	began, started, ticks := time.Now(), s.crowd.Started.Load(), time.Tick(20*time.Millisecond)
	for ; time.Since(began) < watchFor; <-ticks {
		asked := time.Now()
		s.ask(len(times))
		times = append(times, time.Since(asked))
	}
	for name, pid := range pids {
		s.report(name+"-cores", (cpuSeconds(s.b, pid)-before[name])/time.Since(began).Seconds())
	}
	slices.Sort(times)
	s.report("request-median-ms", millis(median(times)))
	s.report("request-p99-ms", millis(times[len(times)*99/100]))
	s.report("starts/s", float64(s.crowd.Started.Load()-started)/time.Since(began).Seconds())
	s.report("running", float64(s.Status().GetPlacementsRunning()))
	s.report("leader-peak-MiB", memoryMiB(s.b, s.services[leader], "VmHWM"))
	s.reportHarm("steady")
}

func (s *scale) ask(n int) {
	var err error
	switch n % 3 {
	case 0:
		s.Status()
	case 1:
		_, err = s.Client().Progress(s.b.Context(), "sweep1")
	default:
		err = s.submit(fmt.Sprint("single", n))
	}
	s.Must(err)
}

func (s *scale) submit(name string) error {
	file, err := client.Read(strings.NewReader("{kind: task, needs: {cpu: 1}, command: [train], name: "+name+"}"), name,
		s.Dir)
	if err == nil {
		_, err = s.Client().ApplyFile(s.b.Context(), file, client.ApplyOptions{})
	}
	return err
}

func (s *scale) takeOver() {
	leader := s.Status().GetLeader()
	died := time.Now()
	s.services[leader].Kill()
	s.Await("a task to be accepted", func() bool { return s.submit("after-takeover") == nil })
	s.report("takeover-s", time.Since(died).Seconds())
	s.settle("takeover", died)
}

func (s *scale) restartBus() {
	stopped := time.Now()
	s.services["bus"].End(syscall.SIGTERM)
	s.services["bus"] = s.Serve("serve", "bus")
	s.settle("restart", stopped)
}

// settle waits until all have been answered, and then for long enough that a member which was given up on would show.
func (s *scale) settle(what string, since time.Time) {
	s.awaitAll(time.Now())
	s.report(what+"-all-answered-s", time.Since(since).Seconds())
	s.awaitAll(time.Now().Add(5 * time.Second))
	s.reportHarm(what)
}

// reportHarm counts, from the start, the members that were marked down, the moves, and the guests that were stopped or
// started anew.
func (s *scale) reportHarm(after string) {
	counts := map[string]int{}
	for _, e := range s.Events() {
		counts[e.GetKind()]++
	}
	s.report(after+"-marked-down", float64(counts["member.down"]))
	s.report(after+"-disturbed", float64(counts["move.started"])+float64(s.crowd.Stopped.Load()))
}
