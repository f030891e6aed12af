// Package views answers the requests that only read.
package views

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/access"
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/explain"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/work"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Views makes pages that each fit one message.
type Views struct {
	*commit.Commit
	view       sched.View
	rebalancer *sched.Rebalancer
	members    *liveness.Tracker
	work       *work.Work
	queue      *dispatch.Queue
	dispatcher *dispatch.Dispatcher
	grants     *access.Grants
	explainer  *explain.Explainer

	// roots is the list that is being read page by page.
	roots []string
}

// NewViews reads between steps.
func NewViews(c *commit.Commit, view sched.View, rebalancer *sched.Rebalancer, members *liveness.Tracker,
	work *work.Work, queue *dispatch.Queue, dispatcher *dispatch.Dispatcher, grants *access.Grants,
	explainer *explain.Explainer,
) *Views {
	return &Views{
		Commit: c, view: view, rebalancer: rebalancer, members: members, work: work, queue: queue, dispatcher: dispatcher,
		grants: grants, explainer: explainer,
	}
}

// Accounting is what the priority service needs to know.
func (s *Views) Accounting() *pb.Accounting {
	usage := s.Doc.Settings().Usage
	a := &pb.Accounting{
		Accounts: s.Doc.Accounts.All(), Users: []string{fleet.Admin}, HalfLife: durationpb.New(usage.HalfLife),
		GpuWeight: usage.GPU, CoreWeight: usage.Core, MemoryGibWeight: usage.MemoryGiB,
		Incarnation: s.Doc.Head.GetIncarnation(), Digest: s.queue.Shares.Table.GetDigest(),
	}
	for _, name := range s.Doc.Identities.IDs() {
		if s.Doc.Rights(name).User {
			a.Users = append(a.Users, name)
		}
	}
	return a
}

func (s *Views) cardViews(m *pb.Member) (views []*pb.GpuView) {
	if len(m.GetFacts().GetGpus()) == 0 {
		return nil
	}
	booked := s.Doc.Ledger.Cards(m.GetName(), nil)
	for _, card := range m.GetFacts().GetGpus() {
		booking := booked[card.GetUuid()]
		if booking.Whole {
			booking.Bytes = card.GetMemoryBytes()
		}
		views = append(views, &pb.GpuView{
			Index: card.GetIndex(), Uuid: card.GetUuid(), Model: card.GetModel(), MemoryBytes: card.GetMemoryBytes(),
			BookedBytes: booking.Bytes,
			Users:       booking.Users, Blocked: s.view.Cards().Block(m.GetName(), card),
			Load:     s.view.Cards().Load(m.GetName(), card.GetUuid()),
			OwnerHas: card.GetOwnerHas(),
			Speed:    s.Doc.Speeds().Card(card),
		})
	}
	return views
}

// DataSets lists a keyspace's named data.
func (s *Views) DataSets(req *pb.ListRequest) (*pb.DataSetList, error) {
	return &pb.DataSetList{DataSets: s.Doc.Find.DataSetsIn(req.GetKeyspace())}, nil
}

// Secrets lists a keyspace's secrets, without their values.
func (s *Views) Secrets(keyspace string) []*pb.Secret {
	secrets := s.Doc.Find.SecretsIn(keyspace)
	for i, secret := range secrets {
		secrets[i] = proto.CloneOf(secret)
		secrets[i].Sealed = nil
	}
	return secrets
}

// Status sums up the fleet.
func (s *Views) Status() *pb.Status {
	head := s.Doc.Head
	tasks, _ := s.Doc.Tasks.Counts()
	status := &pb.Status{
		Leader: head.GetLeader(), Epoch: head.GetEpoch(), Version: head.GetVersion(), Events: head.GetEvents(),
		Members: uint32(s.Doc.Members.Len()), Programs: uint32(s.Doc.Programs.Len()),
		Placements:   uint32(s.Doc.Placements.Len()),
		MovesRunning: uint32(s.Doc.Moves.Len()), Paused: s.Doc.Settings().Paused, Tasks: uint32(tasks),
	}
	architectures := map[string]int{}
	for _, m := range s.Doc.Members.All() {
		if name := m.GetFacts().GetArchitecture(); name != "" && !m.GetRemoved() {
			architectures[name]++
		}
		if !s.Doc.Up(m.GetName()) {
			continue
		}
		if status.MembersUp++; m.GetBusy() {
			status.MembersBusy++
		}
		status.PlacementsRunning += s.members.ShownOn(m.GetName())[pb.PlacementState_PLACEMENT_STATE_RUNNING]
	}
	status.Architectures = slices.SortedFunc(maps.Keys(architectures), func(a, b string) int {
		return cmp.Or(cmp.Compare(architectures[b], architectures[a]), cmp.Compare(a, b))
	})
	return status
}

// Members lists a page of members.
func (s *Views) Members(req *pb.ListRequest) *pb.MemberPage {
	names := s.Doc.Members.IDs()
	if len(req.GetNames()) > 0 {
		names = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(req.GetNames()))),
			func(name string) bool { return s.Doc.Members.Get(name) == nil })
	}
	var views []*pb.MemberView
	names, next := fleet.Page(names, req.GetAfter(), func(name string) int {
		view := s.memberView(name)
		if req.GetBrief() {
			makeBrief(view)
		} else if load := s.view.Loads[name]; load != nil {
			view.Load = proto.CloneOf(load.Sample)
			view.Load.Guests = nil
		}
		views = append(views, view)
		// Most of a view is numbers, which take several times as much room in JSON.
		return 1 + proto.Size(view)/256
	})
	return &pb.MemberPage{Members: views[:len(names)], Next: next}
}

func (s *Views) memberView(name string) *pb.MemberView {
	m, booked := s.Doc.Members.Get(name), s.Doc.Ledger.Booked(name)
	view := &pb.MemberView{
		Name: name, State: m.GetState(), Busy: m.GetBusy(), Cordoned: m.GetCordoned(), Draining: m.GetDraining(),
		Removed: m.GetRemoved(),
		Version: s.members.LastBeat(name).GetApplied().GetVersion(), Facts: m.GetFacts(),
		Placements: uint32(booked.Placements + booked.Resting),
		Booked: &pb.Needs{
			CpuMillis: booked.CPUMillis + booked.MeasuredMillis, DiskBytes: booked.DiskBytes, Gpus: booked.GPUs,
			MemoryBytes: booked.MemoryBytes + s.view.Cards().ToPark(m, nil), Ports: booked.Ports,
		},
		Gpus: s.cardViews(m), Failing: fleet.Failing(m, ""), CoreSpeed: s.Doc.Speeds().Cores(m),
	}
	for _, p := range s.Doc.On(name) {
		if p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED && p.GetMove() == "" {
			view.Guests++
		}
		if s.members.ShownState(p) == pb.PlacementState_PLACEMENT_STATE_PARKED {
			view.Parked++
		}
	}
	view.Guests += uint32(len(s.Doc.MovesOf(name)))
	return view
}

// makeBrief keeps what a member can be sought by, and what tells whether it and its cards are lent.
func makeBrief(view *pb.MemberView) {
	facts := view.GetFacts()
	view.Booked, view.CoreSpeed, view.Facts = nil, 0, &pb.Facts{
		Owner: facts.GetOwner(), Labels: facts.GetLabels(), Withheld: facts.GetWithheld(), Fault: facts.GetFault(),
		Gpus: slices.DeleteFunc(slices.Clone(facts.GetGpus()), func(card *pb.Gpu) bool { return card.GetBlocked() == "" }),
	}
	for i, card := range view.GetGpus() {
		view.Gpus[i] = &pb.GpuView{
			Index: card.GetIndex(), Model: card.GetModel(), BookedBytes: card.GetBookedBytes(),
			Blocked: card.GetBlocked(), OwnerHas: card.GetOwnerHas(),
		}
	}
}

// Work lists a page of the programs and tasks that a caller may see.
func (s *Views) Work(rights fleet.Rights, req *pb.ListRequest) (*pb.WorkPage, error) {
	if err := rights.NeedKeyspace(cmp.Or(req.GetKeyspace(), rights.Name)); err != nil {
		return nil, err
	}
	ids := slices.DeleteFunc(append(s.Doc.Programs.IDs(), s.Doc.Tasks.IDs()...), func(id string) bool {
		keyspace := s.Doc.Work(id).GetKeyspace()
		return !rights.Reach(keyspace) || !req.GetAll() && keyspace != req.GetKeyspace() ||
			(!req.GetAll() || req.GetUnended()) && fleet.Ended(s.Doc.Tasks.Get(id))
	})
	slices.Sort(ids)
	ids, next := fleet.Page(ids, req.GetAfter(), func(id string) int {
		return 2 + s.Doc.Placed(id) + int(min(fleet.Total(s.Doc.Tasks.Get(id).GetSubtasks()), fleet.NarrowStep))
	})
	list, running := &pb.WorkPage{Next: next}, s.queue.Running()
	for _, id := range ids {
		if t := s.Doc.Tasks.Get(id); t != nil {
			list.Work = append(list.Work, s.taskView(t, s.Doc.Replicas(id), running))
		} else {
			list.Work = append(list.Work, s.workView(s.Doc.Programs.Get(id), s.Doc.Replicas(id)))
		}
	}
	return list, nil
}

// Show describes one program or task, or one of its replicas or subtasks.
func (s *Views) Show(req *pb.NameRequest) (*pb.WorkDetail, error) {
	if t, index, placements, err := s.Doc.Find.Subtasks(req.GetKeyspace(), req.GetName()); err != nil {
		return nil, err
	} else if t != nil {
		return s.taskDetail(t, index, placements), nil
	}
	program, replicas, err := s.Doc.Find.Replicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	view := s.workView(program, replicas)
	return &pb.WorkDetail{
		Name: view.GetName(), Keyspace: view.GetKeyspace(), Kind: view.GetKind(), State: view.GetState(),
		Placements: view.GetPlacements(),
		Program:    program, Spec: s.Doc.Specs.Get(program.GetSpec()),
	}, nil
}

func (s *Views) workView(program *pb.Program, replicas []*pb.Placement) *pb.WorkView {
	return &pb.WorkView{
		Name: program.GetName(), Keyspace: program.GetKeyspace(), Kind: "program", State: s.programState(program),
		Placements: s.placementViews(program, replicas),
	}
}

func (s *Views) placementViews(work *pb.Program, placements []*pb.Placement) (rows []*pb.PlacementView) {
	for i, p := range placements {
		row := &pb.PlacementView{
			Index: p.GetIndex(), Member: p.GetMember(), State: s.members.ShownState(p), Attempt: p.GetAttempt(),
			Ports:   p.GetPorts(),
			Current: p.GetSpec() == work.GetSpec(), Move: p.GetMove(), Directory: p.GetDirectory().GetName(),
			Gpus: fleet.CardIndexes(s.Doc.Members.Get(p.GetMember()), p.GetGpus()),
		}
		if row.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING && len(row.GetPorts()) == 0 {
			row.Ports = s.members.ReportOf(p).GetPorts()
		}
		if i < fleet.DetailedRows {
			row.LastExit, row.Snapshot = p.GetLastExit(), fleet.LatestSnapshot(p)
			row.Interruptions, row.SnapshotError = fleet.LatestOnly(p.GetInterruptions()), p.GetSnapshotError()
			row.KeptFiles = p.GetDirectory().GetKeptFiles()
		}
		rows = append(rows, row)
	}
	return rows
}

// programState is the state that all replicas share, or else "updating" or "degraded" while some run.
func (s *Views) programState(program *pb.Program) string {
	if program.GetDeleting() {
		return "deleting"
	}
	var states []pb.PlacementState
	var outdated bool
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if !fleet.Retired(p) {
			states, outdated = append(states, s.members.ShownState(p)), outdated || p.GetSpec() != program.GetSpec()
		}
	}
	switch {
	case program.GetReplicas() == 0:
		return "stopped"
	case len(states) == 0:
		return "pending"
	case outdated:
		return "updating"
	case slices.Contains(states, pb.PlacementState_PLACEMENT_STATE_RUNNING) && slices.Min(states) != slices.Max(states):
		return "degraded"
	}
	return fleet.Word(states[0])
}

// Sched returns the notes of the rebalancer's last tick that a caller may see.
func (s *Views) Sched(rights fleet.Rights) *pb.SchedView {
	settings := s.Doc.Settings()
	notes := slices.DeleteFunc(slices.Clone(s.rebalancer.Notes),
		func(n *pb.SchedNote) bool { return !rights.Reach(n.GetKeyspace()) })
	return &pb.SchedView{
		Paused: settings.Paused, PerMin: uint32(settings.PerMin), MovesLastMinute: uint32(s.rebalancer.Recent(s.Now.Elapsed)),
		Notes: notes[:min(len(notes), fleet.PageRows)],
	}
}

// UnpublishedMoves returns the moves that the event stream may not yet show as ended: those under way,
// and those just over.
func (s *Views) UnpublishedMoves() []*pb.Move {
	moves := s.Doc.Moves.All()
	for _, outbox := range s.Doc.Outboxes.All() {
		for _, e := range outbox.GetEvents() {
			if e.GetMove().GetEndedAt() != nil {
				moves = append(moves, e.GetMove())
			}
		}
	}
	return moves
}

// Why explains a program or task.
func (s *Views) Why(req *pb.NameRequest) (*pb.Explanation, error) { return s.explainer.Why(req) }

// Queue lists the first tasks in line.
func (s *Views) Queue(rights fleet.Rights) *pb.QueueView { return s.dispatcher.List(rights) }

// Holders tells a member who else has a layer that it has been granted.
func (s *Views) Holders(member string, req *pb.GrantRequest) (*pb.LayerHolders, error) {
	if !s.grants.LayerGranted(member, req) {
		return nil, fleet.Refuse(fleet.Forbidden, "%s has no order that uses that layer", member)
	}
	return s.members.Holders(member, req.GetKeyspace(), req.GetManifest()), nil
}
