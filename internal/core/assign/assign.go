// Package assign turns the document into each member's assignment.
package assign

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Assigner remembers what each member was last told.
type Assigner struct {
	*commit.Commit
	members *liveness.Tracker

	sent map[string]*sent
	// gathering holds the members whose assignments are being kept back, and since when.
	gathering map[string]time.Duration
	// unheard holds those whose first assignment after a takeover waits for their first beat, whose answer carries it.
	unheard fleet.Set
}

// NewAssigner has told nobody anything.
func NewAssigner(c *commit.Commit, members *liveness.Tracker) *Assigner {
	return &Assigner{
		Commit: c, members: members, sent: map[string]*sent{}, gathering: map[string]time.Duration{}, unheard: fleet.Set{},
	}
}

// Delivery is an assignment to send.
type Delivery struct {
	Member     string
	Assignment *pb.Assignment
}

// sent is what a member was last told.
type sent struct {
	assignment *pb.Assignment
	// orders are those that follow from a placement's record alone, which is never changed in place.
	orders map[*pb.Placement]*pb.Order
	// leased is set if an order is for an exclusive guest.
	leased bool
}

// Of returns a member's latest assignment, or nil.
func (s *Assigner) Of(member string) *pb.Assignment {
	// It is carrying out the last leader's orders, and keeps the access that they give.
	if s.unheard.Has(member) {
		return &pb.Assignment{Orders: s.orders(member, &sent{})}
	}
	return cmp.Or(s.sent[member], &sent{}).assignment
}

// Assign returns the assignments that the commit has changed.
// swamped says that it had no room for all that there is to decide.
func (s *Assigner) Assign(swamped bool) []Delivery {
	var deliveries []Delivery
	for _, member := range s.dueMembers(swamped) {
		awaited := s.unheard.Has(member)
		delete(s.unheard, member)
		if s.members.Changed(member); s.Doc.Members.Get(member) == nil {
			delete(s.sent, member)
			delete(s.gathering, member)
			continue
		}
		if s.sent[member] == nil && s.awaits(member) {
			s.unheard.Add(member)
			continue
		}
		c := cmp.Or(s.sent[member], &sent{})
		s.sent[member] = c
		next := &pb.Assignment{Mark: c.assignment.GetMark(), Orders: s.orders(member, c)}
		next.Adopted, next.Spared = s.Doc.Members.Get(member).GetAdopted(), s.Doc.Members.Get(member).GetStrays()
		if settings := s.Doc.Settings(); len(s.Doc.Members.Get(member).GetFacts().GetGpus()) > 0 {
			next.ParkFor, next.GpuRest = durationpb.New(settings.ParkFor), durationpb.New(settings.GPURest)
		}
		for _, release := range s.Doc.Members.Get(member).GetReleases() {
			next.Released = append(next.Released, release.GetDirectory())
		}
		if swamped && s.gathers(member, c.assignment, next) {
			continue
		}
		if delete(s.gathering, member); c.assignment != nil && sameAssignment(next, c.assignment) {
			continue
		}
		head := s.Doc.Head
		next.Mark = &pb.Mark{Incarnation: head.GetIncarnation(), Epoch: head.GetEpoch(), Version: head.GetVersion()}
		c.leased = slices.ContainsFunc(next.GetOrders(), func(order *pb.Order) bool {
			return s.Doc.Specs.Get(order.GetSpec()).GetExclusive()
		})
		if c.assignment = next; s.Doc.IsMember(member) && !awaited {
			deliveries = append(deliveries, Delivery{member, next})
		}
	}
	return deliveries
}

// sameAssignment is quick where orders have been kept, since the library sees at once that a message equals itself.
func sameAssignment(a, b *pb.Assignment) bool {
	return slices.EqualFunc(a.GetOrders(), b.GetOrders(), func(x, y *pb.Order) bool { return proto.Equal(x, y) }) &&
		sameButOrders(a, b)
}

func sameButOrders(a, b *pb.Assignment) bool {
	return slices.Equal(a.GetReleased(), b.GetReleased()) && slices.Equal(a.GetSpared(), b.GetSpared()) &&
		a.GetAdopted() == b.GetAdopted() &&
		proto.Equal(a.GetParkFor(), b.GetParkFor()) && proto.Equal(a.GetGpuRest(), b.GetGpuRest())
}

func (s *Assigner) orders(member string, c *sent) []*pb.Order {
	placements := s.Doc.On(member)
	orders, kept := make([]*pb.Order, 0, len(placements)), make(map[*pb.Placement]*pb.Order, len(placements))
	for _, p := range placements {
		if p.GetMove() != "" {
			continue
		}
		order := c.orders[p]
		if order == nil {
			order = s.order(p)
			order.Ship = s.Doc.Specs.Get(order.GetSpec()).GetShip()
		}
		if orders = append(orders, order); c.orders[p] != nil || order.GetSubtask() && standsAlone(s.Doc.Program(p)) {
			kept[p] = order
		}
	}
	c.orders = kept
	for _, move := range s.Doc.MovesOf(member) {
		for _, l := range move.GetLegs() {
			order := s.moveOrder(move, l, member == move.GetTo())
			order.Ship, orders = s.Doc.Specs.Get(order.GetSpec()).GetShip(), append(orders, order)
		}
	}
	s.sequence(orders)
	s.nameUnits(orders)
	s.attachFollowers(orders)
	return orders
}

func standsAlone(work *pb.Program) bool { return !work.GetLockstep() && work.GetColocateWith() == "" }

func (s *Assigner) order(p *pb.Placement) *pb.Order {
	order := &pb.Order{
		Directory: p.GetDirectory(), Goal: pb.Goal_GOAL_RUN, Keyspace: p.GetKeyspace(), Name: p.GetProgram(),
		Index:  p.GetIndex(),
		Serial: s.Doc.Program(p).GetSerial(), Attempt: p.GetAttempt(), Spec: p.GetSpec(),
		Snapshot: fleet.LatestSnapshot(p).GetManifest(),
		Gpus:     p.GetGpus(), Discard: fleet.Retired(p), Rendezvous: s.rendezvous(p),
		Privilege: p.GetProcess().GetPrivilege(),
	}
	// A retry may be for the sake of a file that was missing.
	if t := s.Doc.Task(p); t != nil && fleet.Retries(t, p.GetIndex()) == 0 {
		order.SubmittedAt = t.GetWork().GetCreatedAt().AsTime().UnixNano()
	}
	if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		order.Goal = pb.Goal_GOAL_STOP
	}
	if s.Doc.Task(p) != nil {
		order.Subtask, order.Collect, order.RanFor = true, s.Doc.Collected(p), p.GetRanFor()
		order.Unsaved = p.GetUnsaved()
	}
	can := fleet.MobilityOf(s.Doc.Spec(p))
	order.NoDump, order.FallsBack = !can.Live, can.FallsBack
	if can.Tries() && order.GetGoal() == pb.Goal_GOAL_STOP {
		order.NoDump = !p.GetRestsAsDump()
	} else if can.Tries() && !order.GetSubtask() {
		order.NoDump = s.Doc.SharesNetwork(p)
	}
	return order
}

func (s *Assigner) moveOrder(move *pb.Move, l *pb.Leg, isTarget bool) *pb.Order {
	p := s.Doc.Placements.Get(l.GetPlacement())
	order := s.order(p)
	order.Move, order.Traceparent = move.GetId(), fleet.Traceparent(move)
	order.NoDump = !s.Doc.MovesLive(move, p)
	source, target := fleet.Attempts(move, p)
	if isTarget {
		if order.GetNoDump() {
			order.Privilege = pb.Privilege_PRIVILEGE_UNSPECIFIED
		}
		order.Directory, order.Attempt, order.Spec, order.Gpus = l.GetTarget(), target, l.GetTargetSpec(), l.GetTargetGpus()
		if !fleet.Switched(move) {
			order.Goal = pb.Goal_GOAL_RECEIVE
		} else if move.GetStep() == pb.MoveStep_MOVE_STEP_REVERT {
			order.Goal = pb.Goal_GOAL_STOP
		}
		return order
	}
	if order.Attempt, order.Spec = source, l.GetSourceSpec(); fleet.Switched(move) {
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
func (s *Assigner) sequence(orders []*pb.Order) {
	for _, producer := range orders {
		if producer.GetSubtask() {
			continue
		}
		feeds := s.Doc.Programs.Get(fleet.Qualify(producer.GetKeyspace(), producer.GetName())).GetFeeds()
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

func (s *Assigner) rendezvous(p *pb.Placement) *pb.Rendezvous {
	if !s.Doc.Program(p).GetLockstep() {
		return nil
	}
	g := s.Doc.Group(s.Doc.Program(p))
	return &pb.Rendezvous{
		WorldSize: g.GetSize(), MasterAddr: g.GetMasterAddr(), MasterPort: g.GetMasterPort(), Checkpoint: g.GetCheckpoint(),
		CheckpointFrom: g.CheckpointFrom, Peers: g.GetPeers(),
	}
}

// FinishBeatReply adds the member's assignment, if it lacks that. Otherwise it may be quiet, unless a guest of its
// hangs on the lease that each answer renews.
func (s *Assigner) FinishBeatReply(reply *pb.BeatReply, member string, committed bool) {
	if !s.Doc.IsMember(member) {
		return
	}
	assignment := s.Of(member)
	reply.Mark = cmp.Or(assignment.GetMark(), &pb.Mark{Incarnation: s.Doc.Head.GetIncarnation()})
	// One that this very commit has changed is on its way already. If that is lost, the next beat gets it.
	applied, mark := s.members.LastBeat(member).GetApplied(), reply.GetMark()
	underWay := committed && mark.GetVersion() == s.Doc.Head.GetVersion() && mark.GetEpoch() == applied.GetEpoch()
	switch {
	case underWay:
	case !proto.Equal(applied, mark):
		reply.Assignment = assignment
	default:
		reply.Quiet = assignment != nil && !s.sent[member].leased && s.members.MayBeQuiet(member)
	}
}
