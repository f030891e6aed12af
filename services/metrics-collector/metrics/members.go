package metrics

import (
	"maps"
	"strconv"
	"sync"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/history"
)

const (
	// Members and cards beyond these count only in the fleet's series. The first to report keep their places.
	maxMembers, maxCards = 1000, 4000
	// A member's series end once it has been silent for staleAfter, and its place is free after forgetAfter.
	staleAfter, forgetAfter = 10 * time.Second, 10 * time.Minute
)

// The values of the label `by`.
const byOwner, byGuests, bySublet = "owner", "guests", "sublet"

var (
	memberState      = describe("member_state", "1 for the state that a member is in.", "member", "state")
	memberCores      = describe("member_cores", "The cores that it lends.", "member")
	memberCPU        = describe("member_cpu_seconds_total", "Time used on those cores.", "member", "by")
	memberMemory     = describe("member_memory_bytes", "Its machine's memory.", "member")
	memberMemoryUsed = describe("member_memory_used_bytes", "What is used of that.", "member", "by")
	memberDisk       = describe("member_disk_room_bytes", "What its guests may still write.", "member")
	memberStalls     = describe("member_pressure_stalled_seconds_total",
		"Time in which some process of its machine stalled (PSI).", "member", "resource")
	cardTime       = describe("gpu_seconds_total", "Time used on a GPU.", "member", "gpu", "by")
	cardMemory     = describe("gpu_memory_bytes", "A GPU's memory.", "member", "gpu")
	cardMemoryUsed = describe("gpu_memory_used_bytes", "What is used of that. The owner's includes their reserve.",
		"member", "gpu", "by")
)

// Members holds each member's latest sample and its counters, which start from zero with the collector.
// The zero value is ready.
type Members struct {
	mu      sync.Mutex
	byName  map[string]*member
	cards   int
	sweptAt time.Time
}

type member struct {
	at                    time.Time
	sample                *pb.Sample
	owner, guests, sublet float64
	stalls                [3]float64
	cards                 map[uint32]*card
}

type card struct {
	at            time.Time
	load          *pb.GpuLoad
	owner, guests float64
}

// Watch is a history.Watcher.
func (ms *Members) Watch(name string, at time.Time, over time.Duration, s *pb.Sample) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if at.Sub(ms.sweptAt).Abs() > time.Minute {
		ms.sweep(at)
	}
	m := ms.byName[name]
	switch {
	case m == nil && len(ms.byName) >= maxMembers:
		return
	case m == nil:
		m = &member{cards: map[uint32]*card{}}
		ms.byName[name] = m
	case !at.After(m.at):
		return
	}
	seconds := over.Seconds()
	coreSeconds := seconds * float64(s.GetCores())
	m.owner += coreSeconds * history.Fraction(s.GetCpuOwner())
	m.guests += coreSeconds * history.Fraction(s.GetCpuGuests())
	m.sublet += coreSeconds * history.Fraction(s.GetCpuSublet())
	for i, pressure := range pressures(s) {
		if pressure != nil {
			m.stalls[i] += seconds * history.Fraction(*pressure)
		}
	}
	for _, load := range s.GetGpus() {
		if m.cards[load.GetIndex()] == nil && ms.cards < maxCards && len(m.cards) < history.MaxCards {
			m.cards[load.GetIndex()] = &card{}
			ms.cards++
		}
		if c := m.cards[load.GetIndex()]; c != nil {
			c.at, c.owner, c.guests =
				at, c.owner+seconds*history.Fraction(load.GetOwnerShare()), c.guests+seconds*history.Fraction(load.GetGuestsShare())
			c.load = &pb.GpuLoad{
				MemoryBytes: load.GetMemoryBytes(), OwnerMemoryBytes: load.GetOwnerMemoryBytes(),
				GuestsMemoryBytes: load.GetGuestsMemoryBytes(),
			}
		}
	}
	// Only what has a fixed size is kept.
	m.at, m.sample = at, s
	s.Guests, s.Gpus, s.Handbacks = nil, nil, nil
}

func pressures(s *pb.Sample) [3]*float64 {
	return [3]*float64{s.CpuPressure, s.MemoryPressure, s.IoPressure}
}

// sweep also forgets those heard in what is now the future, after a clock was set back.
func (ms *Members) sweep(now time.Time) {
	if ms.sweptAt, ms.cards = now, 0; ms.byName == nil {
		ms.byName = map[string]*member{}
	}
	maps.DeleteFunc(ms.byName, func(_ string, m *member) bool { return now.Sub(m.at).Abs() > forgetAfter })
	for _, m := range ms.byName {
		ms.cards += len(m.cards)
	}
}

func (ms *Members) collect(out sink, now time.Time, vitals *pb.Vitals) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	for name, state := range vitals.GetMemberStates() {
		out.gauge(memberState, 1, name, state)
	}
	// The leader names only so many.
	allNamed := vitals != nil && len(vitals.GetMemberStates()) == notUp(vitals)
	for name, m := range ms.byName {
		if now.Sub(m.at) > staleAfter {
			continue
		}
		if m.collect(out, name); allNamed && vitals.GetMemberStates()[name] == "" {
			out.gauge(memberState, 1, name, "up")
		}
	}
}

func notUp(vitals *pb.Vitals) (count int) {
	for state, n := range vitals.GetMembers() {
		if state != "up" {
			count += int(n)
		}
	}
	return count
}

func (m *member) collect(out sink, name string) {
	s := m.sample
	out.gauge(memberCores, float64(s.GetCores()), name)
	out.counter(memberCPU, m.owner, name, byOwner)
	out.counter(memberCPU, m.guests, name, byGuests)
	out.counter(memberCPU, m.sublet, name, bySublet)
	out.gauge(memberMemory, float64(s.GetMemoryTotalBytes()), name)
	out.gauge(memberMemoryUsed, float64(s.GetMemoryOwnerBytes()), name, byOwner)
	out.gauge(memberMemoryUsed, float64(s.GetMemoryGuestsBytes()), name, byGuests)
	out.gauge(memberDisk, float64(s.GetDiskRoomBytes()), name)
	for i, resource := range []string{"cpu", "memory", "io"} {
		if pressures(s)[i] != nil {
			out.counter(memberStalls, m.stalls[i], name, resource)
		}
	}
	for index, c := range m.cards {
		if gpu := strconv.FormatUint(uint64(index), 10); c.at.Equal(m.at) {
			out.counter(cardTime, c.owner, name, gpu, byOwner)
			out.counter(cardTime, c.guests, name, gpu, byGuests)
			out.gauge(cardMemory, float64(c.load.GetMemoryBytes()), name, gpu)
			out.gauge(cardMemoryUsed, float64(c.load.GetOwnerMemoryBytes()), name, gpu, byOwner)
			out.gauge(cardMemoryUsed, float64(c.load.GetGuestsMemoryBytes()), name, gpu, byGuests)
		}
	}
}
