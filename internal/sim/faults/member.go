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
	// setups are the folders in which a task's has finished, and evicted the directories that give way to a shortage.
	setups, evicted fleet.Set
	// heardAt is when a leader last took a beat of its, and lostAt the end of its last silence of lost_after or so.
	heardAt, lostAt time.Duration
}

func newMember(w *world, name string) *member {
	m := &member{world: w, name: name, setups: fleet.Set{}, evicted: fleet.Set{}, drift: (w.rng.Float64() - 0.5) / 100}
	m.facts = &pb.Facts{
		Cores: oneOf[uint32](w, 4, 4, 8), MemoryBytes: 16 << 30, Owner: fleet.Admin, Address: name,
		Confinement: &pb.Confinement{Uids: true},
	}
	m.facts.Restoring = &pb.Restoring{Owners: true, Others: true, Platform: &pb.Platform{}}
	// The others have room for all that needs CRIU.
	if len(w.members) >= LeastMembers && w.chance(0.5) {
		m.facts.Restoring = &pb.Restoring{Lack: "it has no CRIU"}
	}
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
			m.supervise(r)
		}
	}
	if m.agent == nil && m.agentless == 0 {
		startAgent(m)
	}
	if m.agent != nil {
		m.agent.tick()
	}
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
	m.stopAgent()
	m.boots++
	for _, r := range m.living() {
		m.change(r, func() { r.Interrupted, r.Detail = true, "ended when its machine restarted" })
		m.end(r)
	}
	m.runs = m.runs[:max(len(m.runs)-m.rng.IntN(3), 0)]
	for _, d := range m.directories {
		d.torn, d.dump.current = d.torn || !d.record.GetWhole(), d.dump.current && d.dump.durable
	}
}
