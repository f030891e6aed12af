// Package control is the leader's mind: Step takes what has arrived and says what to commit, answer and assign.
//
// It does no I/O and reads no clock. Its caller owns the one goroutine that touches a State, and must
// commit a step's changes before it sends the step's replies and assignments. If a commit fails or its
// fate is unknown, the State is spoilt: load the document again and make a new one.
//
// Everything is level-triggered. A beat only records what a member says; the passes that follow compare
// that with the document. So a lost message, a repeated one and a takeover all take the same path.
package control

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/histogram"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// SweepEvery is how often timers are looked at. Call Step at least this often.
const SweepEvery = 100 * time.Millisecond

// sweepPerMember spaces out the looks for silent members, so that they take the same small part of the time in any large fleet.
const sweepPerMember = 50 * time.Microsecond

// A decision starts only while the commit is under these, which leaves room for the largest one
// within the bus's limits of 1,000 messages a batch and 1 MiB a message.
const (
	maxPendingKeys       = 500
	maxPendingEventBytes = 100 << 10
)

// Clock is the time of a step. Whatever safety hangs on is timed by Elapsed. Wall labels records, and gives the ages of stored ones.
type Clock struct {
	Elapsed time.Duration
	Wall    time.Time
}

// Input is something that has arrived: a Beat, Sample, Write, Published, EventBacklog or Regrace.
type Input interface{ input() }

// Beat is a member's beat, and when it arrived. Its reply is a BeatReply.
type Beat struct {
	Member string
	Beat   *pb.Beat
	At     time.Duration
}

// Sample is a member's load.
type Sample struct {
	Member string
	Sample *pb.Sample
}

// Write is a request to change the document. Its reply is a WriteReply.
type Write struct {
	Caller  string
	Request WriteRequest
}

// WriteRequest is any request that carries a key.
type WriteRequest interface {
	proto.Message
	GetKey() string
}

// Published says that the events of every commit up to this version are in the stream.
type Published struct{ Version uint64 }

// Regrace says that the leader was slow, stalled or cut off since its last step, and so may have missed beats.
type Regrace struct{}

func (Beat) input()      {}
func (Sample) input()    {}
func (Write) input()     {}
func (Published) input() {}
func (Regrace) input()   {}

// Reply answers one input. Both fields are nil for an input that gets no answer.
type Reply struct {
	Message proto.Message
	Err     error
}

// Delivery is an assignment to send.
type Delivery struct {
	Member     string
	Assignment *pb.Assignment
}

// Output is what a step decided.
type Output struct {
	// Changes is one commit, ending with the head, or is empty.
	Changes []fleet.Change
	// Outbox holds the commit's events, and is among its changes.
	Outbox *pb.Outbox
	// Replies has an entry for each input that was taken. The rest belong in the next step.
	Replies    []Reply
	Deliveries []Delivery
	// More is set when work was left over for want of room in the commit.
	More bool
}

// State is the document, and what a leader knows besides and may forget.
type State struct {
	doc        *fleet.Document
	view       sched.View
	planner    *sched.Planner
	rebalancer *sched.Rebalancer
	contacts   map[string]*contact
	watches    map[string]*moveWatch
	backoff    *Backoff
	// gathering holds the members whose assignments are being kept back, and since when.
	gathering map[string]time.Duration
	// unsettled programs, and the placements in revisits, wait for time or for room, so every sweep looks at them. due programs are looked at next.
	unsettled, revisits, due fleet.Set
	// tendedAs holds each wide task as it was when all its placements were last looked at.
	tendedAs  map[string]*pb.Task
	published uint64
	// queue was made with queueSettings. shares is the latest table, which may be newer than the stored one.
	queue           *queue.Queue
	queueSettings   fleet.QueueSettings
	shares          *pb.FairShares
	sharesStoredAt  time.Duration
	accountsChanged bool
	reservation     reservation
	// worstPriority is among the tasks that run, as it was at most a second ago.
	worstPriority uint32
	runs          queue.History
	begins        map[string]time.Time
	meter         meter
	// waits are from submission to first start.
	waits *pb.Histogram
	// stirred is set when room may have come free since the last dispatch.
	stirred  bool
	history  history
	receipts receipts
	bounds   bounds
	// roots is the list that is being read page by page.
	roots []string
	// returnedAt is when the latest member that was awaited was heard.
	returnedAt *time.Duration
	// unheard is the part of the elapsed time in which the leader could hear nobody.
	unheard time.Duration
	health  health
	// blackout is set while most members are newly silent.
	blackout bool

	now                                         Clock
	sweptAt, membersSweptAt, gracedAt, choresAt time.Duration
	events                                      []*pb.Event
	eventBytes                                  int
}

// New takes over a document. Every member gets a full grace period from now.
func New(doc *fleet.Document, now Clock) *State {
	s := &State{
		doc: doc, view: newView(doc), health: newHealth(), rebalancer: sched.NewRebalancer(),
		contacts: map[string]*contact{}, watches: map[string]*moveWatch{}, gathering: map[string]time.Duration{},
		unsettled: fleet.Set{}, revisits: fleet.Set{}, due: fleet.Set{}, tendedAs: map[string]*pb.Task{},
		queueSettings: doc.Settings().Queue, shares: doc.Shares.Get(fleet.SharesID), begins: map[string]time.Time{},
		unheard: now.Elapsed, meter: newMeter(now.Elapsed), now: now, sweptAt: now.Elapsed, gracedAt: now.Elapsed, waits: histogram.Long(),
	}
	s.backoff = &Backoff{&s.now, map[string]time.Duration{}, map[string]map[string]failedTarget{}}
	s.planner, doc.Head = sched.NewPlanner(s.view), proto.CloneOf(doc.Head)
	for _, name := range doc.Members.IDs() {
		s.contact(name)
	}
	for _, move := range doc.Moves.All() {
		s.rebalancer.Began(move, now.Elapsed)
	}
	s.rebalancer.Inherit(doc.Head.GetMoveAges(), now.Elapsed)
	s.queue = queue.New(queue.Plugins(doc, &s.runs, now.Wall)...)
	s.queue.Receive(s.shares)
	s.bounds.advice = map[[2]string]string{}
	s.loadHistory()
	s.loadReceipts()
	s.emit(&pb.Event{Kind: "leader.elected"}, "%s leads epoch %d", doc.Head.GetLeader(), doc.Head.GetEpoch())
	if doc.Head.GetRestored() {
		s.emit(&pb.Event{Kind: "fleet.restoring"}, "the fleet comes from a backup, and starts nothing until its members have said what they hold, or lost_after has passed")
	}
	return s
}

// Document returns the document, for reading between steps.
func (s *State) Document() *fleet.Document { return s.doc }

// Step takes inputs, as many as one commit has room for, and decides.
func Step(s *State, inputs []Input, now Clock) Output {
	last := s.now.Elapsed
	if s.now = now; slices.Contains(inputs, Input(Regrace{})) {
		s.regrace(last, inputs)
	}
	var out Output
	for _, in := range inputs {
		if !s.room() {
			break
		}
		out.Replies = append(out.Replies, s.take(in))
	}
	if s.awaitHoldings() {
		out.More = !s.room()
		out.Changes, out.Outbox = s.seal()
	} else {
		// With inputs left over, a silent member's beat may be among them.
		out.More = !s.decide(len(out.Replies) == len(inputs) && now.Elapsed-s.sweptAt >= SweepEvery/2)
		out.Changes, out.Outbox = s.seal()
		out.Deliveries = s.assign(out.More)
	}
	for i, reply := range out.Replies {
		if answer, ok := reply.Message.(*pb.BeatReply); ok {
			s.finishBeatReply(answer, inputs[i], len(out.Changes) > 0)
		}
	}
	return out
}

// decide reports whether it has done all that there is to do.
func (s *State) decide(sweep bool) bool {
	if sweep {
		s.sweptAt = s.now.Elapsed
		if s.now.Elapsed-s.membersSweptAt >= time.Duration(s.doc.Members.Len())*sweepPerMember {
			s.membersSweptAt = s.now.Elapsed
			s.sweepMembers()
			s.blackout = s.manySilent()
		}
		s.doChores()
		s.expire()
		s.expireReceipts()
	}
	s.advanceMoves()
	s.followAccounts()
	ordered := s.tendQueue()
	if s.reconcile(sweep, ordered); sweep {
		s.publishCharges()
	}
	if sweep && s.room() && s.rebalancer.Due(s.now.Elapsed) {
		s.rebalance()
	}
	return s.room() && ordered
}

// doChores does what is too slow for every sweep.
func (s *State) doChores() {
	if s.now.Elapsed < s.choresAt {
		return
	}
	s.choresAt = s.now.Elapsed + time.Second
	clear(s.bounds.advice)
	s.findExpired()
	s.wakeBegun()
	s.findWorstPriority()
	s.storeShares()
}

func (s *State) take(in Input) Reply {
	switch in := in.(type) {
	case Beat:
		return s.takeBeat(in)
	case Sample:
		s.takeSample(in)
	case Write:
		return s.takeWrite(in)
	case Published:
		s.published = max(s.published, in.Version)
	case EventBacklog:
		s.bounds.eventBacklog = reported{in.Keyspaces, s.now.Elapsed + eventBacklogLasts}
	}
	return Reply{}
}

func (s *State) room() bool {
	return s.doc.Pending() < maxPendingKeys && s.eventBytes < maxPendingEventBytes
}

// version is the version of the commit being built.
func (s *State) version() uint64 { return s.doc.Head.GetVersion() + 1 }

// seal turns what has changed into a commit.
func (s *State) seal() ([]fleet.Change, *pb.Outbox) {
	// Once the budget is whole again, that is worth a commit of its own.
	if s.doc.Pending() == 0 && len(s.events) == 0 && (len(s.doc.Head.GetMoveAges()) == 0 || s.rebalancer.Recent(s.now.Elapsed) > 0) {
		return nil, nil
	}
	s.doc.Head.MoveAges = s.rebalancer.Ages(s.doc.Settings().PerMin, s.now.Elapsed)
	// Published outboxes go with the next commit; one of their own could hold up a move.
	for _, outbox := range s.doc.Outboxes.All() {
		if outbox.GetVersion() <= s.published && s.room() {
			s.doc.Outboxes.Delete(fleet.OutboxID(outbox))
		}
	}
	var outbox *pb.Outbox
	if len(s.events) > 0 {
		outbox = &pb.Outbox{Version: s.version(), Events: s.events}
		s.doc.Outboxes.Put(outbox)
		s.events, s.eventBytes = nil, 0
	}
	s.doc.Head.Version++
	return append(s.doc.Flush(), fleet.Change{Key: fleet.HeadKey, Record: proto.CloneOf(s.doc.Head)}), outbox
}

func (s *State) rebalance() {
	option, ok := s.rebalancer.Tick(s.view, s.now.Elapsed)
	if s.reformDue(s.rebalancer.TickGroups(s.view, s.now.Elapsed)); !ok {
		return
	}
	why := option.String()
	if s.doc.Members.Get(option.From.Member).GetBusy() {
		why = "the owner of " + option.From.Member + " is back: " + why
	}
	s.startMove(option.Unit, option.To.Member, pb.MoveCause_MOVE_CAUSE_GAIN, why, "")
}
