//go:build linux

package chaos

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/sublet/sublet/e2e/chaos/audit"
)

// kind is a sort of fault. strike begins one, and returns what ends it.
type kind struct {
	name string
	on   []string
	// kills gives a process a fresh start, and silences keeps a member from being heard.
	kills, silences bool
	strike          func(m *machine, f fault) (heal func())
}

var kinds = []kind{
	{"kill", members, true, true, killService},
	{"kill", servers, true, false, killService},
	{"kill the keeper", members, true, false, killKeeper},
	{"power off", members, true, true, powerOff},
	{"power off", servers, true, false, powerOff},
	{"freeze", members, false, true, freezeService},
	{"freeze", servers, false, false, freezeService},
	{asleep, members, false, true, sleep},
	{"unplug", members, false, true, unplug},
	{"unplug", servers, false, false, unplug},
	{"cut from one server", members, false, false, cutFromOneServer},
	{"cut from one server", servers, false, false, cutFromOneServer},
	{"cut from the other servers", servers, false, false, cutFromOtherServers},
	{"fill the disk", members, false, false, fillDisk},
	{"fill the disk", servers, false, false, fillDisk},
}

const (
	asleep = "put to sleep"
	// elder is never killed, so that whatever leaks in it has the whole run to show.
	// Nothing is killed in the last fifth either.
	elder = "m1"
)

type fault struct {
	kind
	machine   string
	at, lasts time.Duration
	// pick chooses among a machine's services, or among servers.
	pick int
}

func (f fault) String() string {
	return fmt.Sprintf("%s: %s (%d), for %s", f.machine, f.name, f.pick, f.lasts.Round(100*time.Millisecond))
}

// schedule deals the kinds like cards, so that even a short run has most of them. A machine has one fault at a time.
// Two members are always sound, and mostly two servers.
func schedule(seed uint64, length time.Duration) (faults []fault) {
	random := rand.New(rand.NewPCG(seed, 0))
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	gap := min(max(length/16, time.Second), 7*time.Second)
	var deck []kind
	for at := upTo(gap); at < length; at += gap/2 + upTo(gap) {
		if at >= length*4/5 {
			deck = slices.DeleteFunc(deck, func(k kind) bool { return k.kills })
		}
		if len(deck) < len(kinds)/3 {
			for _, i := range random.Perm(len(kinds)) {
				deck = append(deck, kinds[i])
			}
		}
		f := fault{at: at, lasts: time.Second + upTo(7*time.Second), pick: random.IntN(6)}
		if random.IntN(5) == 0 {
			f.lasts += lostAfter + upTo(lostAfter)
		}
		f.lasts = min(f.lasts, length-at)
		for i, k := range deck {
			sound := slices.DeleteFunc(slices.Clone(k.on), func(name string) bool {
				return slices.ContainsFunc(faults, func(o fault) bool { return o.machine == name && o.at+o.lasts >= at })
			})
			if len(sound) < 2 || len(sound) == 2 && (len(k.on) == len(members) || random.IntN(8) > 0) {
				continue
			}
			if f.kind, f.machine = k, sound[random.IntN(len(sound))]; !k.kills || f.machine != elder && at < length*4/5 {
				faults, deck = append(faults, f), slices.Delete(deck, i, i+1)
				break
			}
		}
	}
	return faults
}

// inflict returns once every fault has come and gone.
func (l *lab) inflict(faults []fault) {
	type step struct {
		at time.Duration
		do func()
	}
	var steps []step
	for _, f := range faults {
		var heal func()
		var from time.Time
		steps = append(steps, step{f.at, func() {
			from = time.Now()
			l.t.Log(from.Format(time.TimeOnly), f)
			heal = f.strike(l.machines[f.machine], f)
		}}, step{f.at + f.lasts, func() {
			if heal(); f.silences {
				l.outages = append(l.outages, audit.Outage{Member: f.machine, From: from, To: time.Now(), Asleep: f.name == asleep})
			}
		}})
	}
	steps = append(steps, step{*duration, func() {}})
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	began := time.Now()
	for _, s := range steps {
		for time.Since(began) < s.at {
			l.pause(min(s.at-time.Since(began), pollEvery))
		}
		s.do()
	}
}

func killService(m *machine, f fault) func() {
	s := m.services[f.pick%len(m.services)]
	s.end(syscall.SIGKILL)
	return s.start
}

func killKeeper(m *machine, _ fault) func() {
	m.await("a keeper on "+m.name, func() bool {
		pid := m.keeper()
		return pid != 0 && syscall.Kill(pid, syscall.SIGKILL) == nil
	})
	return func() {}
}

// powerOff closes no connection. The disk keeps all that was written to it, synced or not.
func powerOff(m *machine, _ fault) func() {
	m.plug(false)
	m.signalAll(syscall.SIGSTOP)
	for _, s := range m.services {
		s.end(syscall.SIGKILL)
	}
	m.signalAll(syscall.SIGKILL)
	return func() {
		m.plug(true)
		for _, s := range m.services {
			s.start()
		}
	}
}

func freezeService(m *machine, f fault) func() {
	process := m.services[f.pick%len(m.services)].cmd.Process
	m.must(process.Signal(syscall.SIGSTOP))
	return func() { m.must(process.Signal(syscall.SIGCONT)) }
}

func sleep(m *machine, _ fault) func() {
	m.plug(false)
	wake := m.suspend()
	return func() {
		wake()
		m.plug(true)
	}
}

func unplug(m *machine, _ fault) func() {
	m.plug(false)
	return func() { m.plug(true) }
}

func (m *machine) otherServers() (others []*machine) {
	for _, name := range servers {
		if name != m.name {
			others = append(others, m.machines[name])
		}
	}
	return others
}

func cutFromOneServer(m *machine, f fault) func() {
	others := m.otherServers()
	return m.loseTo(others[f.pick%len(others)])
}

// cutFromOtherServers leaves members a server that answers, and is of no use.
func cutFromOtherServers(m *machine, _ fault) func() {
	others := m.otherServers()
	first, second := m.loseTo(others[0]), m.loseTo(others[1])
	return func() { first(); second() }
}

func fillDisk(m *machine, _ fault) func() {
	m.fillDisk()
	return func() { m.must(m.resizeDisk(diskSize)) }
}
