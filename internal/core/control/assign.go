package control

import (
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// assign returns the assignments that the commit has changed. swamped says that it had no room for all that there is to decide.
func (s *State) assign(swamped bool) []Delivery {
	var deliveries []Delivery
	for _, member := range s.dueMembers(swamped) {
		if s.doc.Members.Get(member) == nil {
			delete(s.contacts, member)
			delete(s.gathering, member)
			continue
		}
		c := s.contact(member)
		c.shown = nil
		next := &pb.Assignment{Mark: c.assignment.GetMark(), Orders: s.orders(member)}
		next.Adopted, next.Spared = s.doc.Members.Get(member).GetAdopted(), s.doc.Members.Get(member).GetStrays()
		if settings := s.doc.Settings(); len(s.doc.Members.Get(member).GetFacts().GetGpus()) > 0 {
			next.ParkFor, next.GpuRest = durationpb.New(settings.ParkFor), durationpb.New(settings.GPURest)
		}
		for _, release := range s.doc.Members.Get(member).GetReleases() {
			next.Released = append(next.Released, release.GetDirectory())
		}
		if swamped && s.gathers(member, c.assignment, next) {
			continue
		}
		if delete(s.gathering, member); c.assignment != nil && sameAssignment(next, c.assignment) {
			continue
		}
		head := s.doc.Head
		next.Mark = &pb.Mark{Incarnation: head.GetIncarnation(), Epoch: head.GetEpoch(), Version: head.GetVersion()}
		if c.assignment = next; s.isMember(member) {
			deliveries = append(deliveries, Delivery{member, next})
		}
	}
	return deliveries
}

// sameAssignment is quick where orders have been kept, since the library sees at once that a message equals itself.
func sameAssignment(a, b *pb.Assignment) bool {
	return slices.EqualFunc(a.GetOrders(), b.GetOrders(), func(x, y *pb.Order) bool { return proto.Equal(x, y) }) && sameButOrders(a, b)
}

func sameButOrders(a, b *pb.Assignment) bool {
	return slices.Equal(a.GetReleased(), b.GetReleased()) && slices.Equal(a.GetSpared(), b.GetSpared()) && a.GetAdopted() == b.GetAdopted() &&
		proto.Equal(a.GetParkFor(), b.GetParkFor()) && proto.Equal(a.GetGpuRest(), b.GetGpuRest())
}

func (s *State) orders(member string) []*pb.Order {
	c, placements := s.contact(member), s.doc.On(member)
	orders, kept := make([]*pb.Order, 0, len(placements)), make(map[*pb.Placement]*pb.Order, len(placements))
	for _, p := range placements {
		if p.GetMove() != "" {
			continue
		}
		order := c.orders[p]
		if order == nil {
			order = s.order(p)
			order.Ship = s.doc.Specs.Get(order.GetSpec()).GetShip()
		}
		if orders = append(orders, order); c.orders[p] != nil || order.GetSubtask() && !s.doc.Program(p).GetLockstep() {
			kept[p] = order
		}
	}
	c.orders = kept
	for _, move := range s.doc.MovesOf(member) {
		for _, l := range move.GetLegs() {
			order := s.moveOrder(move, l, member == move.GetTo())
			order.Ship, orders = s.doc.Specs.Get(order.GetSpec()).GetShip(), append(orders, order)
		}
	}
	s.sequence(orders)
	s.nameUnits(orders)
	return orders
}

func (s *State) order(p *pb.Placement) *pb.Order {
	order := &pb.Order{
		Directory: p.GetDirectory(), Goal: pb.Goal_GOAL_RUN, Keyspace: p.GetKeyspace(), Name: p.GetProgram(), Index: p.GetIndex(),
		Serial: s.doc.Program(p).GetSerial(), Attempt: p.GetAttempt(), Spec: p.GetSpec(), Snapshot: latestSnapshot(p).GetManifest(),
		Gpus: p.GetGpus(), Discard: fleet.Retired(p), Rendezvous: s.rendezvous(p), Privilege: p.GetProcess().GetPrivilege(),
	}
	// A retry may be for the sake of a file that was missing.
	if t := s.doc.Task(p); t != nil && t.GetRetried() == 0 {
		order.SubmittedAt = t.GetWork().GetCreatedAt().AsTime().UnixNano()
	}
	if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		order.Goal = pb.Goal_GOAL_STOP
	}
	if s.doc.Task(p) != nil {
		order.Subtask, order.Collect, order.RanFor = true, s.collected(p), p.GetRanFor()
		order.Unsaved = p.GetUnsaved()
	}
	return order
}

func (s *State) moveOrder(move *pb.Move, l *pb.Leg, isTarget bool) *pb.Order {
	p := s.doc.Placements.Get(l.GetPlacement())
	order := s.order(p)
	order.Move, order.Traceparent = move.GetId(), fleet.Traceparent(move)
	source, target := attempts(move, p)
	if isTarget {
		order.Directory, order.Attempt, order.Spec, order.Gpus = l.GetTarget(), target, l.GetTargetSpec(), l.GetTargetGpus()
		if !switched(move) {
			order.Goal = pb.Goal_GOAL_RECEIVE
		} else if move.GetStep() == pb.MoveStep_MOVE_STEP_REVERT {
			order.Goal = pb.Goal_GOAL_STOP
		}
		return order
	}
	if order.Attempt, order.Spec = source, l.GetSourceSpec(); switched(move) {
		order.Directory, order.Gpus = l.GetSource(), l.GetSourceGpus()
	}
	if move.GetStep() != pb.MoveStep_MOVE_STEP_WARM {
		order.Goal = pb.Goal_GOAL_STOP
	}
	if l.GetTarget().GetFromHolder() != nil {
		order.Reader = move.GetTo()
	}
	return order
}

// sequence makes a producer stop before what it feeds, and start after it.
func (s *State) sequence(orders []*pb.Order) {
	for _, producer := range orders {
		if producer.GetSubtask() {
			continue
		}
		feeds := s.doc.Programs.Get(fleet.Qualify(producer.GetKeyspace(), producer.GetName())).GetFeeds()
		if len(feeds) == 0 {
			continue
		}
		for _, consumer := range orders {
			if consumer.GetKeyspace() != producer.GetKeyspace() || consumer.GetIndex() != producer.GetIndex() ||
				consumer.GetGoal() != producer.GetGoal() || !slices.Contains(feeds, consumer.GetName()) {
				continue
			}
			if producer.GetGoal() == pb.Goal_GOAL_RUN {
				producer.After = append(producer.After, consumer.GetDirectory().GetName())
			} else if producer.GetGoal() == pb.Goal_GOAL_STOP {
				consumer.After = append(consumer.After, producer.GetDirectory().GetName())
			}
		}
	}
}
