// Package control makes the leader's decisions: Step takes what has arrived and says what to commit, answer and assign.
//
// It does no I/O and reads no clock. Its caller owns the one goroutine that touches a State, and must
// commit a step's changes before it sends the step's replies and assignments. If a commit fails or its
// fate is unknown, the State is spoilt: load the document again and make a new one.
//
// Everything is level-triggered. A beat only records what a member says; the passes that follow compare
// that with the document. So a lost message, a repeated one and a takeover all take the same path.
package control

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/access"
	"github.com/sublet/sublet/internal/core/assign"
	"github.com/sublet/sublet/internal/core/availability"
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/explain"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/request"
	"github.com/sublet/sublet/internal/core/restore"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/usage"
	"github.com/sublet/sublet/internal/core/views"
	"github.com/sublet/sublet/internal/core/work"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// State is the document, and the packages that decide. Each keeps what a leader knows besides, and may forget.
type State struct {
	*commit.Commit
	// These answer what is asked between steps.
	Views      *views.Views
	Grants     *access.Grants
	Identities *access.Identities

	view        sched.View
	rebalancer  *sched.Rebalancer
	meter       *usage.Meter
	members     *liveness.Tracker
	moves       *move.Moves
	bounds      *quota.Bounds
	receipts    *quota.Receipts
	work        *work.Work
	queue       *dispatch.Queue
	dispatcher  *dispatch.Dispatcher
	assigner    *assign.Assigner
	definitions *request.Definitions
	commands    *request.Commands
	restorer    *restore.Restorer

	sweptAt, choresAt time.Duration
}

// New takes over a document. Every member gets a full grace period from now. Each package is given only those that
// are made before it.
func New(doc *fleet.Document, now Clock) *State {
	doc.Head = proto.CloneOf(doc.Head)
	c, view := commit.New(doc, now), newView(doc)
	view.Outlook = availability.NewOutlook(&c.Now.Wall)
	s := &State{Commit: c, view: view, rebalancer: sched.NewRebalancer(), sweptAt: now.Elapsed}
	planner := sched.NewPlanner(view)
	s.meter = usage.NewMeter(c)
	s.members = liveness.NewTracker(c, view, planner, s.rebalancer, s.meter)
	placements := placement.NewLifecycle(c, view, s.meter, s.members)
	s.moves = move.NewMoves(c, view, s.rebalancer, s.members, placements)
	s.bounds = quota.NewBounds(c)
	s.receipts = quota.NewReceipts(c)
	s.work = work.New(c, view, s.rebalancer, s.members, placements, s.moves, s.bounds)
	s.queue = dispatch.NewQueue(c, view, planner, s.meter, s.bounds, s.work)
	s.dispatcher = dispatch.NewDispatcher(c, view, planner, placements, s.moves, s.bounds, s.work, s.queue)
	s.assigner = assign.NewAssigner(c, s.members)
	s.Grants = access.NewGrants(c, s.assigner)
	s.Identities = access.NewIdentities(c)
	s.definitions = request.NewDefinitions(c, view, s.members, s.bounds, s.work, s.queue, s.Identities)
	s.commands = request.NewCommands(c, view, s.rebalancer, placements, s.moves, s.bounds, s.work, s.queue, s.definitions)
	s.restorer = restore.NewRestorer(c, s.members, placements, s.moves, s.work, s.dispatcher)
	explainer := explain.NewExplainer(c, view, s.rebalancer, s.members, placements, s.moves, s.work, s.queue, s.dispatcher)
	s.Views = views.NewViews(c, view, s.rebalancer, s.members, s.work, s.queue, s.dispatcher, s.Grants, explainer)

	for _, move := range doc.Moves.All() {
		s.rebalancer.Began(move, now.Elapsed)
	}
	s.rebalancer.Inherit(doc.Head.GetMoveAges(), now.Elapsed)
	s.Emit(&pb.Event{Kind: "leader.elected"}, "%s leads epoch %d", doc.Head.GetLeader(), doc.Head.GetEpoch())
	if doc.Head.GetRestored() {
		s.Emit(&pb.Event{Kind: "fleet.restoring"}, "the fleet comes from a backup, and starts nothing until its "+
			"members have said what they hold, or lost_after has passed")
	}
	return s
}

// Document returns the document, for reading between steps.
func (s *State) Document() *fleet.Document { return s.Doc }

// newView recalls what the last leader had seen of the subtasks that are under way.
func newView(doc *fleet.Document) sched.View {
	v := sched.View{
		Doc: doc, Loads: map[string]*sched.Load{}, Stalls: map[string]sched.Stall{},
		Expected: map[string]sched.Expectation{}, Reservation: &sched.Reservation{},
	}
	for _, p := range doc.Placements.All() {
		if spec := p.GetSpec(); p.GetCpuMeasured() {
			v.Expected[spec] = sched.Expectation{Millis: max(v.Expected[spec].Millis, p.GetCpuMillis()), Known: true}
		}
	}
	return v
}
