package faults

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// member is a machine: its disk, its owner, and its supervisor with the guests.
type member struct {
	*world
	name  string
	facts *pb.Facts
	// These count the faults that are under way, and the owner's visits.
	off, asleep, cut, agentless, full, reclaimed, loaded int
	boots, agents                                        int
	// drift is how much faster than true time its clock runs.
	drift float64
	agent *agent

	directories []*directory
	newest      *pb.Mark
	runs        []*run
	// heardAt is when a leader last took a beat of its, and lostAt the end of its last silence of lost_after or so.
	heardAt, lostAt time.Duration
}

// directory is what is on the disk.
type directory struct {
	member *member
	name   string
	record *pb.DirectoryRecord
	state  state
	// torn is a rough copy, or one that a power cut has caught before it was durable.
	torn, removed bool
	// source is the directory that a move has filled it from.
	source *directory
}

// run is a guest, and its supervisor's record of it.
type run struct {
	*pb.Run
	duty duty
	dir  *directory
	spec *pb.Spec
	// saves is how many its work has in all. A program never ends.
	saves int
	// These are on its member's clock.
	parkedAt, leaseUntil, endsAt time.Duration
}

func newMember(w *world, name string) *member {
	m := &member{world: w, name: name, drift: (w.rng.Float64() - 0.5) / 100}
	m.facts = &pb.Facts{Cores: oneOf[uint32](w, 4, 4, 8), MemoryBytes: 16 << 30, Owner: fleet.Admin, Address: name, Confinement: &pb.Confinement{Uids: true}}
	for i := range uint32(2) {
		m.facts.Gpus = append(m.facts.Gpus, &pb.Gpu{Uuid: fmt.Sprint(name, "-gpu", i), Index: i, MemoryBytes: 1 << 30})
	}
	return m
}

func (m *member) running() bool { return m.off == 0 && m.asleep == 0 }

func (m *member) connected() bool {
	return m.running() && m.agent != nil && m.cut == 0 && m.bus.away == 0
}

// clock counts sleep.
func (m *member) clock() time.Duration { return time.Hour + time.Duration(float64(m.now)*(1+m.drift)) }

func (m *member) bootID() string { return strconv.Itoa(m.boots) }

func (m *member) noteHeard() {
	if m.silent() {
		m.lostAt = m.now
	}
	m.heardAt = m.now
}

// silent allows for a beat that waited in a leader that was unsure of itself.
func (m *member) silent() bool { return m.now-m.heardAt >= m.settings.LostAfter-stallAfter-tick }

func (m *member) tick() {
	if !m.running() {
		return
	}
	for _, r := range m.runs {
		if !r.GetEnded() {
			m.keep(r)
		}
	}
	if m.agent == nil && m.agentless == 0 {
		m.agent = newAgent(m)
	}
	if m.agent != nil {
		m.agent.tick()
	}
}

// keep is a tick of a guest's life. It saves in each.
func (m *member) keep(r *run) {
	if r.leaseUntil != 0 && m.clock() >= r.leaseUntil {
		m.stop(r, "was stopped, as its lease ran out", r.leaseUntil)
	}
	switch {
	case r.GetStopAt() != 0 && m.clock() >= r.endsAt:
		m.end(r)
	case r.GetStopAt() == 0 && m.reclaimed > 0:
		if r.parkedAt == 0 {
			r.parkedAt = m.clock()
		}
	case r.GetStopAt() == 0 && r.dir.state.saves >= r.saves:
		m.exit(r, 0)
	case m.full == 0:
		r.parkedAt = 0
		r.dir.state.saves++
	}
}

// stop counts the grace from when it was due. Some guests take all of it.
func (m *member) stop(r *run, why string, due time.Duration) {
	if r.GetEnded() || r.GetStopAt() != 0 {
		return
	}
	grace := r.spec.GetStop().GetGrace().AsDuration()
	r.StopAt, r.Interrupted, r.Detail, r.parkedAt = int64(m.clock()), true, why, 0
	r.endsAt = due + oneOf(m.world, 0, 0, m.upTo(grace), grace)
}

func (m *member) exit(r *run, code uint32) {
	r.Succeeded, r.Exited, r.ExitCode, r.Detail = code == 0, true, code, fmt.Sprint("exited with code ", code)
	if code == 0 {
		m.successes = append(m.successes, r)
	}
	m.end(r)
}

func (m *member) end(r *run) {
	r.Ended, r.EndedAt = true, int64(m.clock())
	m.say("%s: attempt %d in %s %s, at save %d", m.name, r.GetLaunch().GetAttempt(), r.dir.name, r.GetDetail(), r.dir.state.saves)
}

func (m *member) living() []*run {
	return slices.DeleteFunc(slices.Clone(m.runs), func(r *run) bool { return r.GetEnded() })
}

func (m *member) directory(name string) *directory {
	if i := slices.IndexFunc(m.directories, func(d *directory) bool { return d.name == name }); i >= 0 {
		return m.directories[i]
	}
	d := &directory{member: m, name: name, record: &pb.DirectoryRecord{}, torn: true}
	m.directories = append(m.directories, d)
	return d
}

// losePower takes whatever was not durable: unflushed directories, and perhaps the end of the supervisor's journal.
func (m *member) losePower() {
	m.agent = nil
	m.boots++
	for _, r := range m.living() {
		r.Interrupted, r.Detail = true, "ended when its machine restarted"
		m.end(r)
	}
	m.runs = m.runs[:max(len(m.runs)-m.rng.IntN(3), 0)]
	for _, d := range m.directories {
		d.torn = d.torn || !d.record.GetWhole()
	}
}

func (m *member) loseSupervisor() {
	for _, r := range m.living() {
		due := m.clock()
		if r.leaseUntil != 0 {
			due = 0
		}
		m.stop(r, "was stopped, as its supervisor had died", due)
	}
}
