//go:build linux

package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

const (
	startMS     = "CLI start to command running, ms"
	noOpsRate   = "no-ops a second, eight at a time"
	xargsRate   = "the same by `xargs -P2`, just before"
	smallGapMS  = "move gap, small directory, ms"
	largeGapMS  = "move gap, 1 GiB unchanged, ms"
	failoverMS  = "leader killed to next command running, ms"
	placingRate = "placements committed a second"
	idleMiB     = "idle agent, MiB"
	idlePercent = "idle agent, % of a core"
	guestMiB    = "memory added per guest, MiB"
)

const (
	sleepers, perMachine = 40, 100
	idleFor, noOpsFor    = 20 * time.Second, 5 * time.Second
)

// system is a scheduler that is running, with one machine.
type system interface {
	// submit returns the command line that has a script run.
	submit(script string) []string
	// noOps runs `true` so many times, eight at once, and returns when all have finished.
	noOps(count int)
	// sleep starts guests that run `sleep`.
	sleep(count int)
	// agent lists the processes that a machine runs for it, even when it has no work.
	agent() []int
}

// fleet is a system that can also move work, and outlive its leader. The methods are called in this order.
type fleet interface {
	// serve starts a command on one of two machines, and returns a way to move it with its directory, and one to end it.
	serve(name string, command []string) (move, end func())
	// standBy waits until the leader's death would be survived, and returns a way to cause it.
	standBy() (kill func())
	// prepare adds machines that have room for so many placements each, and will not run them.
	// place returns once all are committed.
	prepare(each int) (count int, place func())
}

func measure(l *lab, start func(*lab) system, wanted *regexp.Regexp) figures {
	s, f := start(l), figures{}
	take := func(name string, figure func() float64) {
		if wanted.MatchString(name) {
			f[name] = figure()
			log.Printf("%s: %s: %s", *only, name, number(f[name]))
		}
	}
	take(startMS, func() float64 { return medianMS(21, func() time.Duration { return l.timeStart(s, func() {}) }) })
	take(idlePercent, func() float64 { return idleCPU(s) })
	take(idleMiB, func() float64 { return mebibytes(s.agent(), func(m procfs.ProcSMapsRollup) uint64 { return m.Rss }) })
	take(xargsRate, func() float64 {
		return rate(2000, func() { l.run("sh", "-c", "seq 2000 | xargs -P2 -n1 true") })
	})
	take(noOpsRate, func() float64 {
		// A slow system gets fewer, and each at least enough to make its start count for little.
		for count := 64; ; count *= 4 {
			if r := rate(count, func() { s.noOps(count) }); float64(count)/r >= noOpsFor.Seconds() {
				return r
			}
		}
	})
	more, ok := s.(fleet)
	if ok {
		take(smallGapMS, func() float64 { return l.gap(more, "small", 7) })
		take(largeGapMS, func() float64 { return l.gap(more, "large", 3, "-payload", "1024") })
	}
	take(guestMiB, func() float64 { return l.perGuest(s) })
	if ok {
		take(failoverMS, func() float64 {
			return medianMS(5, func() time.Duration { return l.timeStart(s, more.standBy()) })
		})
		take(placingRate, func() float64 { return rate(more.prepare(perMachine)) })
	}
	return f
}

func medianMS(runs int, run func() time.Duration) float64 {
	times := make([]time.Duration, runs)
	for i := range times {
		times[i] = run()
	}
	slices.Sort(times)
	return times[runs/2].Seconds() * 1000
}

func rate(count int, work func()) float64 {
	began := time.Now()
	work()
	return float64(count) / time.Since(began).Seconds()
}

// timeStart counts from just before first until a script that is submitted then has read the clock.
func (l *lab) timeStart(s system, first func()) time.Duration {
	words := s.submit(l.write("stamp", "#!/bin/sh\nexec date +%s%N >>"+l.shared("stamps")+"\n"))
	// What the last one left to do is no part of this.
	time.Sleep(200 * time.Millisecond)
	began := time.Now()
	first()
	l.await("a command to be accepted", func() bool { _, err := l.try(words...); return err == nil })
	l.await("the command to run", func() bool { return len(l.lines("stamps")) > 0 })
	return time.Unix(0, value(strconv.ParseInt(l.lines("stamps")[0], 10, 64))).Sub(began)
}

// gap is from the guest's last tick on one machine to its first on the other, by its own word.
func (l *lab) gap(s fleet, name string, moves int, flags ...string) float64 {
	sighting := func(kind string, nth int) (count string, at int64) {
		var lines []string
		l.await(fmt.Sprint("the guest's ", kind, " ", nth), func() bool {
			lines = slices.DeleteFunc(l.lines(name), func(line string) bool { return !strings.HasPrefix(line, kind) })
			return len(lines) >= nth
		})
		words := strings.Fields(lines[nth-1])
		return words[len(words)-2], value(strconv.ParseInt(words[len(words)-1], 10, 64))
	}
	move, end := s.serve(name, append([]string{l.guest, "-witness", l.shared(name), "-tick", "1ms"}, flags...))
	defer end()
	sighting("started", 1)
	done := 0
	return medianMS(moves, func() time.Duration {
		move()
		done++
		left, stoppedAt := sighting("stopping", done)
		resumed, startedAt := sighting("started", done+1)
		if left != resumed {
			log.Fatalf("the guest stopped at %s and resumed at %s", left, resumed)
		}
		return time.Duration(startedAt - stoppedAt)
	})
}

// named lists the processes whose command lines contain some text.
func named(text string) (pids []int) {
	for _, p := range value(procfs.AllProcs()) {
		// It may have ended.
		if words, _ := p.CmdLine(); p.PID != os.Getpid() && strings.Contains(strings.Join(words, " "), text) {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func mebibytes(pids []int, part func(procfs.ProcSMapsRollup) uint64) (total float64) {
	for _, pid := range pids {
		p, _ := procfs.NewProc(pid) // One that has ended holds nothing.
		if memory, err := p.ProcSMapsRollup(); err == nil {
			total += float64(part(memory)) / (1 << 20)
		}
	}
	return total
}

func idleCPU(s system) float64 {
	used := func() (total time.Duration) {
		for _, pid := range s.agent() {
			for _, thread := range value(filepath.Glob(fmt.Sprint("/proc/", pid, "/task/*/schedstat"))) {
				var ran time.Duration
				text, _ := os.ReadFile(thread) // It may have ended.
				_, _ = fmt.Sscan(string(text), &ran)
				total += ran
			}
		}
		return total
	}
	time.Sleep(idleFor / 4)
	before := used()
	time.Sleep(idleFor)
	return 100 * float64(used()-before) / float64(idleFor)
}

const sleepFor = "86399"

// perGuest is the growth in proportional memory of the agent and of all new processes,
// other than the guests themselves.
func (l *lab) perGuest(s system) float64 {
	pss := func(m procfs.ProcSMapsRollup) uint64 { return m.Pss }
	guests := func() []int {
		return slices.DeleteFunc(named(sleepFor), func(pid int) bool {
			name, _ := os.ReadFile(fmt.Sprint("/proc/", pid, "/comm")) // It may have ended.
			return string(name) != "sleep\n"
		})
	}
	time.Sleep(idleFor / 4)
	old, agent := named(""), s.agent()
	before := mebibytes(agent, pss)
	s.sleep(sleepers)
	l.await("the guests to run", func() bool { return len(guests()) == sleepers })
	time.Sleep(idleFor / 4)
	leftOut := slices.Concat(old, guests())
	added := slices.DeleteFunc(named(""), func(pid int) bool { return slices.Contains(leftOut, pid) })
	return (mebibytes(append(added, agent...), pss) - before) / sleepers
}
