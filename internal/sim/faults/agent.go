package faults

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const reclaimed = "its owner has reclaimed it"

// agent is one run of a member's agent. All of it is forgotten in a crash.
type agent struct {
	*member
	id                     string
	beats                  uint64
	beatAt                 time.Duration
	applied, latest        *pb.Mark
	lease                  reconcile.Lease
	repeater               reconcile.Repeater
	specs                  map[string]*pb.Spec
	workers                []*worker
	changed, wasUnanswered bool
}

func newAgent(m *member) *agent {
	m.agents++
	return &agent{member: m, id: fmt.Sprint(m.agents), latest: m.newest, specs: map[string]*pb.Spec{}}
}

func (a *agent) tick() {
	for _, w := range a.workers {
		w.tick()
	}
	a.workers = slices.DeleteFunc(a.workers, func(w *worker) bool { return w.dir.removed })
	due := a.now >= a.beatAt
	if due || a.changed || a.wasUnanswered {
		a.beat()
	}
	if due {
		a.beatAt = a.now + fleet.BeatEvery
		sample := &pb.Sample{CpuOwner: float64(min(a.loaded, 1)), OwnerPressure: new(0.0), MemoryTotalBytes: a.facts.GetMemoryBytes(), DiskRoomBytes: 1 << 40}
		if a.full > 0 {
			sample.DiskRoomBytes = 0
		}
		a.ask(a.member, control.Sample{Member: a.name, Sample: sample}, nil)
	}
}

func (a *agent) beat() {
	if a.changed, a.wasUnanswered = false, true; !a.connected() {
		return
	}
	a.beats++
	beat := &pb.Beat{Run: a.id, Number: a.beats, Applied: a.applied, Facts: a.facts, Lease: durationpb.New(a.lease.Length)}
	if a.reclaimed > 0 {
		beat.Facts = proto.CloneOf(a.facts)
		beat.Facts.Withheld = reclaimed
	}
	for _, w := range a.workers {
		if w.order != nil {
			beat.Reports = append(beat.Reports, w.report())
		}
	}
	sentAt := a.clock()
	beat = a.repeater.Shorten(beat)
	a.ask(a.member, control.Beat{Member: a.name, Beat: beat}, func(l *leader, reply control.Reply) {
		a.send(l, a.member, func() {
			if a.repeater.Answered(beat, reply.Err) {
				a.changed = true
			}
			if a.agent == a && reply.Err == nil {
				a.hear(beatReply(reply), sentAt)
			}
		})
	})
}

func (a *agent) hear(reply *pb.BeatReply, sentAt time.Duration) {
	if a.wasUnanswered = false; reply.GetAssignment() != nil {
		a.offer(reply.GetAssignment())
	}
	if !a.lease.Renew(reply, a.applied, sentAt) {
		return
	}
	for _, r := range a.runs {
		if r.leaseUntil != 0 && !r.GetEnded() && a.worker(r.dir.name).wants(r.GetLaunch().GetAttempt()) {
			r.leaseUntil = a.lease.Until
		}
	}
}

func (a *agent) offer(assignment *pb.Assignment) {
	mark := assignment.GetMark()
	if reconcile.Older(mark, a.latest) || proto.Equal(mark, a.applied) {
		return
	}
	if mark.GetEpoch() != a.newest.GetEpoch() && a.full == 0 {
		a.newest = mark
	}
	orders := map[string]*pb.Order{}
	for _, order := range assignment.GetOrders() {
		orders[a.directory(order.GetDirectory().GetName()).name] = order
	}
	for _, d := range a.directories {
		w := a.worker(d.name)
		if w == nil {
			w = &worker{agent: a, dir: d}
			a.workers = append(a.workers, w)
		}
		w.give(orders[d.name], slices.Contains(assignment.GetReleased(), d.name))
	}
	a.applied, a.latest, a.changed = mark, mark, true
	a.checkBookings(a.member, assignment)
}

func (a *agent) worker(name string) *worker {
	if i := slices.IndexFunc(a.workers, func(w *worker) bool { return w.dir.name == name }); i >= 0 {
		return a.workers[i]
	}
	return nil
}

// spec returns nil while there is no leader to give it.
func (a *agent) spec(id string) *pb.Spec {
	if a.specs[id] == nil && a.connected() && a.active() != nil {
		a.specs[id] = a.active().Document().Specs.Get(id)
	}
	return a.specs[id]
}
