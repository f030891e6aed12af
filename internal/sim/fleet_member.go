package sim

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const diskBytes = 1 << 40

// member models one machine and its agent. It learns only from the messages that it is handed and
// answers only with messages, so whoever carries those may lose, delay or repeat them.
type member struct {
	machine
	programs    map[string]program
	facts       *pb.Facts
	directories []*directory

	applied *pb.Mark
	lease   *durationpb.Duration
	beats   uint64
	beatAt  time.Duration
	// changed is set from a change of orders or facts until the beat that tells of it.
	changed bool
}

func newMember(m machine, programs map[string]program, firstBeat time.Duration) *member {
	facts := &pb.Facts{Cores: m.cores, MemoryBytes: m.memoryBytes, Owner: fleet.Admin}
	return &member{machine: m, programs: programs, facts: facts, beatAt: firstBeat}
}

func (m *member) hear(reply *pb.BeatReply) {
	if m.lease = reply.GetLease(); reply.GetAssignment() != nil {
		m.accept(reply.GetAssignment())
	}
}

// accept takes an assignment, unless it has had that one or a later one.
func (m *member) accept(a *pb.Assignment) {
	mark := a.GetMark()
	if cmp.Or(cmp.Compare(mark.GetEpoch(), m.applied.GetEpoch()),
		cmp.Compare(mark.GetVersion(), m.applied.GetVersion())) <= 0 {
		return
	}
	m.applied, m.changed = mark, true
	for _, d := range m.directories {
		d.order = nil
	}
	for _, order := range a.GetOrders() {
		m.directory(order).order = order
	}
	m.directories = slices.DeleteFunc(m.directories, func(d *directory) bool {
		return d.order == nil && !d.alive && slices.Contains(a.GetReleased(), d.name)
	})
}

func (m *member) directory(order *pb.Order) *directory {
	name := order.GetDirectory().GetName()
	if i := slices.IndexFunc(m.directories, func(d *directory) bool { return d.name == name }); i >= 0 {
		return m.directories[i]
	}
	d := &directory{name: name, replica: replica{order.GetName(), order.GetIndex()}, program: m.programs[order.GetName()]}
	m.directories = append(m.directories, d)
	return d
}

// work is the machine's part of a tick.
func (m *member) work(now time.Duration) {
	for _, d := range m.directories {
		m.changed = d.advance(now) || m.changed
	}
}

// speak is the agent's part of a tick: a beat and a sample every second, and a beat on any change.
func (m *member) speak(now time.Duration) (said []control.Input) {
	due := now >= m.beatAt
	if due || m.changed {
		said, m.changed = append(said, control.Beat{Member: m.name, Beat: m.beat(now)}), false
	}
	if due {
		said, m.beatAt = append(said, control.Sample{Member: m.name, Sample: m.sample(now)}), now+fleet.BeatEvery
	}
	return said
}

func (m *member) beat(now time.Duration) *pb.Beat {
	m.beats++
	beat := &pb.Beat{Run: "sim", Number: m.beats, Applied: m.applied, Facts: m.facts, Lease: m.lease}
	for _, d := range m.directories {
		if d.order != nil {
			beat.Reports = append(beat.Reports, d.report(now))
		}
	}
	return beat
}

// speed is the share of its cores that each guest gets.
// Guests run at idle priority, so they split what the owner leaves.
func (m *member) speed(now time.Duration) float64 {
	var wanted uint32
	for _, d := range m.directories {
		if d.alive {
			wanted += d.program.cores
		}
	}
	if wanted == 0 {
		return 1
	}
	return min(1, (1-m.owner.at(now))*float64(m.cores)/float64(wanted))
}

func (m *member) sample(now time.Duration) *pb.Sample {
	speed := m.speed(now)
	s := &pb.Sample{
		CpuOwner: m.owner.at(now), CpuPressure: new(1 - speed), MemoryTotalBytes: m.memoryBytes, DiskRoomBytes: diskBytes,
	}
	for _, d := range m.directories {
		if d.alive {
			use := &pb.GuestUse{
				Directory: d.name, Cores: speed * float64(d.program.cores), MemoryBytes: d.program.memoryBytes,
				DiskBytes: d.program.stateBytes,
			}
			s.Guests = append(s.Guests, use)
			s.CpuGuests += use.GetCores() / float64(m.cores)
			s.MemoryGuestsBytes += use.GetMemoryBytes()
		}
	}
	// The agent blames the owner for no more pressure than this.
	s.OwnerPressure = new(min(s.GetCpuPressure(), s.GetCpuOwner()*(s.GetCpuOwner()+s.GetCpuGuests())))
	return s
}
