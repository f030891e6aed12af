package control

import (
	"cmp"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *State) rebalance() {
	option, ok := s.rebalancer.Tick(s.view, s.Now.Elapsed)
	if s.work.Groups.ReformDue(s.rebalancer.TickGroups(s.view, s.Now.Elapsed)); !ok {
		return
	}
	why := option.String()
	if s.Doc.Members.Get(option.From.Member).GetBusy() {
		why = "the owner of " + option.From.Member + " is back: " + why
	}
	s.moves.Start(option.Unit, option.To.Member, pb.MoveCause_MOVE_CAUSE_GAIN, why, "")
}

// maxRounds bounds how often one step follows its own changes through. What is left stays due.
const maxRounds = 4

// Step takes inputs, as many as one commit has room for, and decides.
func Step(s *State, inputs []Input, now commit.Clock) Output {
	last := s.Now.Elapsed
	if s.Begin(now); slices.Contains(inputs, Input(Regrace{})) {
		var beats []time.Duration
		for _, in := range inputs {
			if beat, ok := in.(Beat); ok {
				beats = append(beats, beat.At)
			}
		}
		s.moves.ForgiveStalls(s.members.Regrace(last, beats))
	}
	s.Identities.RevokeAgain()
	var out Output
	reports := 0
	for _, in := range inputs {
		if !s.HasRoom() || reports >= commit.MaxLooks/2 {
			break
		}
		if beat, ok := in.(Beat); ok && s.Settling() {
			reports += len(beat.Beat.GetReports())
		}
		out.Replies = append(out.Replies, s.take(in))
	}
	if s.restorer.AwaitHoldings() {
		out.More = !s.HasRoom()
		out.Changes, out.Outbox = s.seal()
	} else {
		// With inputs left over, a silent member's beat may be among them.
		out.More = !s.decide(len(out.Replies) == len(inputs) && now.Elapsed-s.sweptAt >= SweepEvery/2)
		out.Changes, out.Outbox = s.seal()
		out.Deliveries = s.assigner.Assign(out.More)
	}
	for i, reply := range out.Replies {
		if answer, ok := reply.Message.(*pb.BeatReply); ok {
			beat := inputs[i].(Beat)
			s.assigner.FinishBeatReply(answer, beat.Member, len(out.Changes) > 0)
			if beat.Beat.GetQuiet() && answer.GetQuiet() {
				out.Replies[i] = Reply{}
			}
		}
	}
	return out
}

func (s *State) take(in Input) Reply {
	switch in := in.(type) {
	case Beat:
		reply, err := s.members.TakeBeat(liveness.Beat(in))
		if err != nil {
			return Reply{Err: err}
		}
		s.restorer.TakeHoldings(in.Member)
		return Reply{Message: reply}
	case Sample:
		if before, taken := s.members.TakeSample(in.Member, in.Sample); taken {
			s.work.Uses.Take(s.Doc.Members.Get(in.Member), before)
		}
	case Write:
		if sync, ok := in.Request.(PluginSync); ok {
			reply, err := s.queue.Site.Sync(in.Caller, sync.PluginSync)
			return Reply{reply, err}
		}
		return s.takeWrite(in)
	case Published:
		s.Published = max(s.Published, in.Version)
	case EventBacklog:
		s.bounds.NoteEventBacklog(in.Keyspaces)
	}
	return Reply{}
}

// decide reports whether it has done all that there is to do.
func (s *State) decide(sweep bool) bool {
	if sweep {
		s.sweptAt = s.Now.Elapsed
		s.members.Sweep()
		s.doChores()
		s.work.History.Expire()
		s.receipts.Expire()
	}
	s.moves.Advance(s.work.Groups.Launch)
	s.queue.Tend()
	// Nothing starts while the order is being worked out again.
	if changed := s.reconcile(sweep); changed && s.queue.Ordered() {
		s.dispatcher.Dispatch()
	}
	if sweep {
		s.meter.Publish(s.queue.Len() > 0)
	}
	if sweep && s.HasRoom() && s.rebalancer.Due(s.Now.Elapsed) {
		s.rebalance()
	}
	return s.HasRoom() && s.queue.Done()
}

// doChores does what is too slow for every sweep.
func (s *State) doChores() {
	if s.Now.Elapsed < s.choresAt {
		return
	}
	s.choresAt = s.Now.Elapsed + time.Second
	s.bounds.ForgetAdvice()
	s.work.History.FindExpired()
	s.work.Tasks.WakeBegun()
	s.dispatcher.FindWorstPriority()
	s.queue.Shares.Store()
}

// reconcile brings the programs and tasks that something has borne on closer to what they ask for. It reports whether
// the queue should be gone through.
func (s *State) reconcile(sweep bool) bool {
	changed, lookAgain := sweep, sweep
	for round := 0; round < maxRounds && s.HasRoom(); round++ {
		// What has been waiting for room gets the first look at it, or a stream of subtasks would take it all.
		programs, tasks := s.Agenda.Take(s.Doc, lookAgain)
		// All replicas exist before any is placed, so that a unit is placed whole.
		for _, program := range programs {
			s.work.Programs.Scale(program)
		}
		for _, program := range programs {
			s.work.Programs.Tend(program)
		}
		for _, id := range tasks {
			s.work.Tasks.Tend(id)
			s.queue.Enqueue(id, false)
		}
		lookAgain, s.Agenda.RoomFreed = s.Agenda.RoomFreed, false
		if changed = changed || lookAgain || len(tasks) > 0; len(programs)+len(tasks) == 0 {
			break
		}
	}
	return changed
}

func (s *State) seal() ([]fleet.Change, *pb.Outbox) {
	// Once the budget of moves is whole again, that is worth a commit of its own.
	whole := len(s.Doc.Head.GetMoveAges()) > 0 && s.rebalancer.Recent(s.Now.Elapsed) == 0
	if s.Doc.Pending() == 0 && s.Events() == 0 && !whole {
		return nil, nil
	}
	s.Doc.Head.MoveAges = s.rebalancer.Ages(s.Doc.Settings().PerMin, s.Now.Elapsed)
	return s.Seal()
}

// takeWrite runs a write at most once. Each handler checks everything before it changes anything.
func (s *State) takeWrite(in Write) Reply {
	id := fleet.ReceiptID(in.Caller, in.Request.GetKey())
	if receipt := s.Doc.Receipts.Get(id); receipt != nil {
		return Reply{Message: receipt.GetReply()}
	}
	err := s.Grants.Permit(in.Caller, in.Request)
	if err == nil && in.Request.GetKey() != "" {
		err = s.receipts.Check(in.Caller)
	}
	if err = cmp.Or(err, s.bounds.CheckBacklog(in.Request)); err != nil {
		return Reply{Err: err}
	}
	events := s.Events()
	reply, err := s.write(in)
	if err != nil {
		return Reply{Err: err}
	}
	if in.Request.GetKey() != "" && s.Events() > events {
		s.receipts.Store(id, in.Caller, reply)
	}
	return Reply{Message: reply}
}

func (s *State) write(in Write) (*pb.WriteReply, error) {
	switch req := in.Request.(type) {
	case *pb.ApplyRequest:
		return s.definitions.Apply(in.Caller, req)
	case *pb.DeleteRequest:
		return s.definitions.Delete(in.Caller, req)
	case *pb.TaskRequest:
		return s.commands.Task(in.Caller, req)
	case *pb.FetchedRequest:
		return s.work.History.TakeFetched(req), nil
	case *pb.StoreReport:
		s.bounds.NoteStoreFull(req.GetFull())
		for _, keyspace := range req.GetCrowded() {
			s.work.History.ShedFiles(keyspace)
		}
		return &pb.WriteReply{}, nil
	case *pb.MoveRequest:
		return s.commands.RequestMove(in.Caller, req)
	case *pb.ReformRequest:
		return s.commands.RequestReform(in.Caller, req)
	case *pb.FairShares:
		return s.queue.Shares.Take(req), nil
	case *pb.PluginRequest:
		return s.queue.Site.Change(in.Caller, req)
	case *pb.RunnerRequest:
		return s.definitions.RunnerRequest(req)
	case *pb.PinRequest:
		return s.commands.Pin(in.Caller, req)
	case *pb.CordonRequest:
		return s.commands.Cordon(in.Caller, req)
	case *pb.SetRequest:
		return s.commands.Set(in.Caller, req)
	case *pb.DataRequest:
		return s.commands.Data(in.Caller, req)
	case *pb.ContactRequest:
		return s.commands.Contact(in.Caller, req)
	case *pb.NotificationRequest:
		return s.commands.Notification(req), nil
	case *pb.SecretRequest:
		return s.commands.Secret(in.Caller, req)
	case *pb.InviteRequest:
		return s.Identities.Invite(req)
	case *pb.AdmitRequest:
		return s.Identities.Admit(req)
	case *pb.RevokeRequest:
		return s.Identities.Revoke(in.Caller, req)
	}
	return nil, fleet.Refuse(fleet.Invalid, "%T is not a write", in.Request)
}
