package control

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// assign returns the assignments that the commit has changed.
func (s *State) assign() []Delivery {
	var deliveries []Delivery
	for _, member := range s.doc.TouchedMembers() {
		c := s.contact(member)
		next := &pb.Assignment{Mark: c.assignment.GetMark(), Orders: s.orders(member)}
		for _, release := range s.doc.Members.Get(member).GetReleases() {
			next.Released = append(next.Released, release.GetDirectory())
		}
		if c.assignment != nil && proto.Equal(next, c.assignment) {
			continue
		}
		head := s.doc.Head
		next.Mark = &pb.Mark{Incarnation: head.GetIncarnation(), Epoch: head.GetEpoch(), Version: head.GetVersion()}
		c.assignment = next
		deliveries = append(deliveries, Delivery{member, next})
	}
	return deliveries
}

func (s *State) orders(member string) []*pb.Order {
	var orders []*pb.Order
	for _, p := range s.doc.On(member) {
		if p.GetMove() == "" {
			orders = append(orders, s.order(p))
		}
	}
	for _, move := range s.doc.MovesOf(member) {
		for _, l := range move.GetLegs() {
			orders = append(orders, s.moveOrder(move, l, member == move.GetTo()))
		}
	}
	s.sequence(orders)
	return orders
}

func (s *State) order(p *pb.Placement) *pb.Order {
	order := &pb.Order{
		Directory: p.GetDirectory(), Goal: pb.Goal_GOAL_RUN, Keyspace: p.GetKeyspace(), Name: p.GetProgram(), Index: p.GetIndex(),
		Serial: s.doc.Program(p).GetSerial(), Attempt: p.GetAttempt(), Spec: p.GetSpec(), Snapshot: latestSnapshot(p).GetManifest(),
	}
	if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		order.Goal = pb.Goal_GOAL_STOP
	}
	return order
}

func (s *State) moveOrder(move *pb.Move, l *pb.Leg, isTarget bool) *pb.Order {
	p := s.doc.Placements.Get(l.GetPlacement())
	order := s.order(p)
	order.Move, order.Traceparent = move.GetId(), fleet.Traceparent(move)
	source, target := attempts(move, p)
	if isTarget {
		order.Directory, order.Attempt, order.Spec = l.GetTarget(), target, l.GetTargetSpec()
		if !switched(move) {
			order.Goal = pb.Goal_GOAL_RECEIVE
		} else if move.GetStep() == pb.MoveStep_MOVE_STEP_REVERT {
			order.Goal = pb.Goal_GOAL_STOP
		}
		return order
	}
	if order.Attempt, order.Spec = source, l.GetSourceSpec(); switched(move) {
		order.Directory = l.GetSource()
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

// SpecFor returns a spec to a member that has been ordered to run it.
func (s *State) SpecFor(member, id string) (*pb.Spec, error) {
	if c := s.contacts[member]; c != nil && slices.ContainsFunc(c.assignment.GetOrders(), func(o *pb.Order) bool { return o.GetSpec() == id }) {
		return s.doc.Specs.Get(id), nil
	}
	return nil, fleet.Refuse(fleet.Forbidden, "%s has no order that uses spec %.40q", member, id)
}

// Granted reports whether a caller may read a stored manifest: the admin any, and a member those that its orders need.
func (s *State) Granted(caller, manifest string) bool {
	if c := s.contacts[caller]; c != nil && manifest != "" {
		return slices.ContainsFunc(c.assignment.GetOrders(), func(o *pb.Order) bool {
			dir := o.GetDirectory()
			return slices.Contains([]string{dir.GetFromManifest(), dir.GetShipped(), o.GetSnapshot(), s.doc.Specs.Get(o.GetSpec()).GetShip()}, manifest)
		})
	}
	return caller == fleet.Admin
}

// Roots lists the stored manifests that must be kept.
func (s *State) Roots(after string) *pb.RootPage {
	roots := fleet.Set{}
	keep := func(dir *pb.Directory) {
		roots.Add(dir.GetFromManifest())
		roots.Add(dir.GetShipped())
	}
	for _, spec := range s.doc.Specs.All() {
		roots.Add(spec.GetShip())
	}
	for _, p := range s.doc.Placements.All() {
		keep(p.GetDirectory())
		for _, snapshot := range p.GetSnapshots() {
			roots.Add(snapshot.GetManifest())
			roots.Add(snapshot.GetShipped())
		}
	}
	for _, move := range s.doc.Moves.All() {
		for _, l := range move.GetLegs() {
			keep(l.GetSource())
			keep(l.GetTarget())
		}
	}
	ids, next := page(roots.Sorted(), after, func(string) int { return 1 })
	return &pb.RootPage{Manifests: ids, Next: next}
}
