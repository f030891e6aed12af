package control

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// pageRows keeps the fullest page within one message.
const pageRows = 500

// page returns the sorted ids that follow after, until their rows fill a page, and where the next page starts.
func page(ids []string, after string, rows func(id string) int) (taken []string, next string) {
	start, found := slices.BinarySearch(ids, after)
	if found {
		start++
	}
	for end, total := start, 0; end < len(ids); end++ {
		if total += rows(ids[end]); total > pageRows && end > start {
			return ids[start:end], ids[end-1]
		}
	}
	return ids[start:], ""
}

// Status sums up the fleet.
func (s *State) Status() *pb.Status {
	head := s.doc.Head
	tasks, _ := s.doc.TaskCounts()
	status := &pb.Status{
		Leader: head.GetLeader(), Epoch: head.GetEpoch(), Version: head.GetVersion(), Events: head.GetEvents(),
		Members: uint32(s.doc.Members.Len()), Programs: uint32(s.doc.Programs.Len()), Placements: uint32(s.doc.Placements.Len()),
		MovesRunning: uint32(s.doc.Moves.Len()), Paused: s.doc.Settings().Paused, Tasks: uint32(tasks),
	}
	for _, m := range s.doc.Members.All() {
		if !s.doc.Up(m.GetName()) {
			continue
		}
		if status.MembersUp++; m.GetBusy() {
			status.MembersBusy++
		}
		status.PlacementsRunning += s.shownOn(m.GetName())[pb.PlacementState_PLACEMENT_STATE_RUNNING]
	}
	return status
}

// shownOn counts a member's placements by state. While a fleet is being restored, no assignment marks the counts as stale.
func (s *State) shownOn(member string) map[pb.PlacementState]uint32 {
	c := s.contact(member)
	if c.shown == nil || s.doc.Head.GetRestored() {
		c.shown = map[pb.PlacementState]uint32{}
		for _, p := range s.doc.On(member) {
			c.shown[s.shownState(p)]++
		}
	}
	return c.shown
}

// Members lists a page of members.
func (s *State) Members(req *pb.ListRequest) *pb.MemberPage {
	names := s.doc.Members.IDs()
	if len(req.GetNames()) > 0 {
		names = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(req.GetNames()))), func(name string) bool { return s.doc.Members.Get(name) == nil })
	}
	var views []*pb.MemberView
	names, next := page(names, req.GetAfter(), func(name string) int {
		view := s.memberView(name)
		if req.GetBrief() {
			abridge(view)
		} else if load := s.view.Loads[name]; load != nil {
			view.Load = proto.CloneOf(load.Sample)
			view.Load.Guests, view.Load.SameGuests = nil, false
		}
		views = append(views, view)
		// Most of a view is numbers, which take several times as much room in JSON.
		return 1 + proto.Size(view)/256
	})
	return &pb.MemberPage{Members: views[:len(names)], Next: next}
}

func (s *State) memberView(name string) *pb.MemberView {
	m, booked, c := s.doc.Members.Get(name), s.doc.Booked(name), s.contact(name)
	view := &pb.MemberView{
		Name: name, State: m.GetState(), Busy: m.GetBusy(), Cordoned: m.GetCordoned(), Draining: m.GetDraining(), Removed: m.GetRemoved(),
		Version: c.beat.GetApplied().GetVersion(), Facts: m.GetFacts(), Placements: uint32(booked.Placements + booked.Resting),
		Booked: &pb.Needs{CpuMillis: booked.CPUMillis + booked.MeasuredMillis, MemoryBytes: booked.MemoryBytes, DiskBytes: booked.DiskBytes, Gpus: booked.GPUs},
		Gpus:   s.cardViews(m), Failing: fleet.Failing(m, ""),
	}
	for _, p := range s.doc.On(name) {
		if p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED && p.GetMove() == "" {
			view.Guests++
		}
		if s.shownState(p) == pb.PlacementState_PLACEMENT_STATE_PARKED {
			view.Parked++
		}
	}
	view.Guests += uint32(len(s.doc.MovesOf(name)))
	return view
}

// abridge keeps what a member can be sought by, and what tells whether it and its cards are lent.
func abridge(view *pb.MemberView) {
	facts := view.GetFacts()
	view.Booked, view.Facts = nil, &pb.Facts{
		Owner: facts.GetOwner(), Labels: facts.GetLabels(), Withheld: facts.GetWithheld(), Fault: facts.GetFault(),
		Gpus: slices.DeleteFunc(slices.Clone(facts.GetGpus()), func(card *pb.Gpu) bool { return card.GetBlocked() == "" }),
	}
	for i, card := range view.GetGpus() {
		view.Gpus[i] = &pb.GpuView{Index: card.GetIndex(), Model: card.GetModel(), BookedBytes: card.GetBookedBytes(), Blocked: card.GetBlocked()}
	}
}

// Work lists a page of the programs and tasks that a caller may see.
func (s *State) Work(rights fleet.Rights, req *pb.ListRequest) (*pb.WorkPage, error) {
	if err := rights.NeedKeyspace(cmp.Or(req.GetKeyspace(), rights.Name)); err != nil {
		return nil, err
	}
	ids := slices.DeleteFunc(append(s.doc.Programs.IDs(), s.doc.Tasks.IDs()...), func(id string) bool {
		keyspace := s.doc.Work(id).GetKeyspace()
		return !rights.Reach(keyspace) || !req.GetAll() && keyspace != req.GetKeyspace() || (!req.GetAll() || req.GetUnended()) && fleet.Ended(s.doc.Tasks.Get(id))
	})
	slices.Sort(ids)
	ids, next := page(ids, req.GetAfter(), func(id string) int {
		return 2 + s.doc.Placed(id) + int(min(fleet.Total(s.doc.Tasks.Get(id).GetSubtasks()), narrowStep))
	})
	list, running := &pb.WorkPage{Next: next}, s.running()
	for _, id := range ids {
		if t := s.doc.Tasks.Get(id); t != nil {
			list.Work = append(list.Work, s.taskView(t, s.doc.Replicas(id), running))
		} else {
			list.Work = append(list.Work, s.workView(s.doc.Programs.Get(id), s.doc.Replicas(id)))
		}
	}
	return list, nil
}

// Show describes one program or task, or one of its replicas or subtasks.
func (s *State) Show(req *pb.NameRequest) (*pb.WorkDetail, error) {
	if t, index, placements, err := s.findSubtasks(req.GetKeyspace(), req.GetName()); err != nil {
		return nil, err
	} else if t != nil {
		return s.taskDetail(t, index, placements), nil
	}
	program, replicas, err := s.findReplicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	view := s.workView(program, replicas)
	return &pb.WorkDetail{
		Name: view.GetName(), Keyspace: view.GetKeyspace(), Kind: view.GetKind(), State: view.GetState(), Placements: view.GetPlacements(),
		Program: program, Spec: s.doc.Specs.Get(program.GetSpec()),
	}, nil
}

// detailedRows is how many replicas of one program carry their long texts.
const detailedRows = 50

func (s *State) workView(program *pb.Program, replicas []*pb.Placement) *pb.WorkView {
	return &pb.WorkView{
		Name: program.GetName(), Keyspace: program.GetKeyspace(), Kind: "program", State: s.programState(program), Placements: s.placementViews(program, replicas),
	}
}

func (s *State) placementViews(work *pb.Program, placements []*pb.Placement) (rows []*pb.PlacementView) {
	for i, p := range placements {
		row := &pb.PlacementView{
			Index: p.GetIndex(), Member: p.GetMember(), State: s.shownState(p), Attempt: p.GetAttempt(), Ports: p.GetPorts(),
			Current: p.GetSpec() == work.GetSpec(), Move: p.GetMove(), Directory: p.GetDirectory().GetName(),
			Gpus: fleet.CardIndexes(s.doc.Members.Get(p.GetMember()), p.GetGpus()),
		}
		if row.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING && len(row.GetPorts()) == 0 {
			row.Ports = s.reportOf(p).GetPorts()
		}
		if i < detailedRows {
			row.LastExit, row.Snapshot = p.GetLastExit(), latestSnapshot(p)
			row.Interruptions, row.SnapshotError = latestOnly(p.GetInterruptions()), p.GetSnapshotError()
			row.KeptFiles = p.GetDirectory().GetKeptFiles()
		}
		rows = append(rows, row)
	}
	return rows
}

func (s *State) shownState(p *pb.Placement) pb.PlacementState {
	switch {
	case p.GetMember() != "" && !s.doc.Up(p.GetMember()):
		return pb.PlacementState_PLACEMENT_STATE_LOST
	case s.reportOf(p).GetYield() != nil && s.reportOf(p).GetPhase() == pb.Phase_PHASE_ALIVE:
		return pb.PlacementState_PLACEMENT_STATE_PARKED
	// A subtask has nothing to prove, and its start is not worth a commit.
	case p.GetState() == pb.PlacementState_PLACEMENT_STATE_STARTING && s.doc.Task(p) != nil && s.reportOf(p).GetPhase() == pb.Phase_PHASE_ALIVE:
		return pb.PlacementState_PLACEMENT_STATE_RUNNING
	}
	return p.GetState()
}

// programState is the state that all replicas share, or else "updating" or "degraded" while some run.
func (s *State) programState(program *pb.Program) string {
	if program.GetDeleting() {
		return "deleting"
	}
	var states []string
	var outdated bool
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		if !fleet.Retired(p) {
			states, outdated = append(states, fleet.Word(s.shownState(p))), outdated || p.GetSpec() != program.GetSpec()
		}
	}
	switch {
	case program.GetReplicas() == 0:
		return "stopped"
	case len(states) == 0:
		return "pending"
	case outdated:
		return "updating"
	case slices.Contains(states, "running") && slices.ContainsFunc(states, func(state string) bool { return state != "running" }):
		return "degraded"
	}
	return states[0]
}

// Sched returns the notes of the rebalancer's last tick that a caller may see.
func (s *State) Sched(rights fleet.Rights) *pb.SchedView {
	settings := s.doc.Settings()
	notes := slices.DeleteFunc(slices.Clone(s.rebalancer.Notes), func(n *pb.SchedNote) bool { return !rights.Reach(n.GetKeyspace()) })
	return &pb.SchedView{
		Paused: settings.Paused, PerMin: uint32(settings.PerMin), MovesLastMinute: uint32(s.rebalancer.Recent(s.now.Elapsed)),
		Notes: notes[:min(len(notes), pageRows)],
	}
}

// UnpublishedMoves returns the moves that the event stream may not yet show as ended: those under way, and those just over.
func (s *State) UnpublishedMoves() []*pb.Move {
	moves := s.doc.Moves.All()
	for _, outbox := range s.doc.Outboxes.All() {
		for _, e := range outbox.GetEvents() {
			if e.GetMove().GetEndedAt() != nil {
				moves = append(moves, e.GetMove())
			}
		}
	}
	return moves
}

func percent(fraction float64) string { return fmt.Sprintf("%.0f%%", fraction*100) }
