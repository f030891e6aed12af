package control

import (
	"cmp"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// These keep a page within one message, even when its last pool has most of the fleet's runners.
const maxRunnerDetail, poolPageBytes = 300, 64 << 10

func (s *State) checkPool(def *pb.Definition) error {
	pool, old := def.GetPool(), s.doc.Pools.Get(fleet.ProgramID(def.GetProgram()))
	name := def.GetProgram().GetName()
	switch {
	case pool == nil && old != nil:
		return field("name", "there is already a pool %s; choose another name", name)
	case pool == nil:
		return nil
	case s.doc.Work(fleet.PoolID(pool)) != nil:
		return field("name", "there is already a program or task %s; choose another name", name)
	case old.GetWork().GetDeleting():
		return field("name", "the pool %s is being deleted; wait for its runners to go", name)
	case old == nil && s.doc.Pools.Len() >= fleet.MaxPools:
		return field("name", "the fleet has %d pools, which is the limit; delete one", fleet.MaxPools)
	case old != nil && (old.GetRepository() != pool.GetRepository() || old.GetApiUrl() != pool.GetApiUrl()):
		return field("repository", "and api_url cannot change, since runners are registered there; delete %s first", name)
	}
	keyspace := pool.GetWork().GetKeyspace()
	for _, named := range [][2]string{{"credential", pool.GetCredential()}, {"webhook_secret", pool.GetWebhookSecret()}} {
		if named[1] != "" && s.doc.Secrets.Get(fleet.Qualify(keyspace, named[1])) == nil {
			return field(named[0], "keyspace %s has no such secret; store it with `sublet secret set NAME`, and give that name here", keyspace)
		}
	}
	return nil
}

// notAPool explains a pool's name given in place of a program's or a task's.
func (s *State) notAPool(keyspace, name string) error {
	if s.doc.Pools.Get(fleet.Qualify(keyspace, name)) == nil {
		return nil
	}
	return fleet.Refuse(fleet.NotFound, "%s is a pool; `sublet pools` shows how it stands, and `sublet ps` its runners", name)
}

func (s *State) applyPool(caller string, pool *pb.Pool, dryRun bool) *pb.Effect {
	work, old := pool.GetWork(), s.doc.Pools.Get(fleet.PoolID(pool))
	work.Serial, work.CreatedAt = cmp.Or(old.GetWork().GetSerial(), s.version()), cmp.Or(old.GetWork().GetCreatedAt(), s.timestamp())
	effect := &pb.Effect{Name: work.GetName(), Result: "updated"}
	if def, err := runnerOf(pool, nil); err == nil {
		if why := s.view.NeverFits(def.GetProgram(), def.GetTask(), def.GetSpec(), s.doc.Members.All()); why != "" {
			effect.Note = clip("its runners will wait, since no member could take one even when empty: " + why)
		}
	}
	switch {
	case old == nil:
		effect.Result = "created"
	case proto.Equal(old, pool):
		effect.Result = "unchanged"
		return effect
	}
	if dryRun {
		return effect
	}
	s.doc.Pools.Put(pool)
	for _, t := range s.doc.Runners(fleet.PoolID(pool)) {
		s.due.Add(fleet.TaskID(t))
	}
	s.emitPool(pool, effect.GetResult(), caller)
	return effect
}

func (s *State) emitPool(pool *pb.Pool, how, actor string) {
	work := pool.GetWork()
	s.emit(&pb.Event{Kind: "pool." + how, Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor}, "the pool %s is %s", work.GetName(), how)
}

// deletePool leaves the runners to the service, which has to deregister them.
func (s *State) deletePool(caller string, pool *pb.Pool) *pb.Effect {
	if !pool.GetWork().GetDeleting() {
		s.emitPool(s.doc.Pools.Edit(pool, func(p *pb.Pool) { p.Work.Deleting = true }), "deleting", caller)
	}
	if s.dropPool(fleet.PoolID(pool)) {
		return &pb.Effect{Name: pool.GetWork().GetName(), Result: "deleted"}
	}
	return &pb.Effect{Name: pool.GetWork().GetName(), Result: "closing", Note: "(it is gone once its busy runners have finished; `sublet pools` shows them)"}
}

func (s *State) dropPool(id string) bool {
	pool := s.doc.Pools.Get(id)
	if !pool.GetWork().GetDeleting() || len(s.doc.Runners(id)) > 0 {
		return false
	}
	s.doc.Pools.Delete(id)
	s.emitPool(pool, "deleted", "")
	return true
}

// Pools lists a page of pools with their runners, and the secrets that they name, still sealed.
func (s *State) Pools(after string) (list *pb.PoolList, secrets map[string]*pb.Secret) {
	list, secrets = &pb.PoolList{Incarnation: s.doc.Head.GetIncarnation()}, map[string]*pb.Secret{}
	size := 0
	for _, pool := range s.doc.Pools.All() {
		if fleet.PoolID(pool) <= after {
			continue
		}
		if size > poolPageBytes {
			list.Next = fleet.PoolID(list.GetPools()[len(list.GetPools())-1].GetPool())
			break
		}
		entry, command := &pb.PoolEntry{Pool: proto.CloneOf(pool)}, pool.GetSpec().GetCommand()
		entry.Pool.Spec = &pb.Spec{Needs: pool.GetSpec().GetNeeds(), Command: command[:min(len(command), 1)]}
		for _, t := range s.doc.Runners(fleet.PoolID(pool)) {
			entry.Runners = append(entry.Runners, s.runnerView(t, len(entry.GetRunners()) < detailedRows))
		}
		for _, name := range []string{pool.GetCredential(), pool.GetWebhookSecret()} {
			id := fleet.Qualify(pool.GetWork().GetKeyspace(), name)
			secrets[id] = s.doc.Secrets.Get(id)
			size += len(secrets[id].GetSealed())
		}
		list.Pools, size = append(list.Pools, entry), size+proto.Size(entry)
	}
	return list, secrets
}

func (s *State) runnerView(t *pb.Task, explained bool) *pb.RunnerView {
	p := s.doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), 0))
	view := &pb.RunnerView{
		Name: t.GetWork().GetName(), Runner: t.GetRunner(), Member: p.GetMember(), State: pb.RunnerState_RUNNER_STATE_STARTING, Detail: s.reportOf(p).GetDetail(),
		CreatedAt: t.GetWork().GetCreatedAt(), StartedAt: t.GetStartedAt(), EndedAt: t.GetEndedAt(),
	}
	switch {
	case fleet.Ended(t):
		view.State, view.Detail, view.Member = pb.RunnerState_RUNNER_STATE_ENDED, t.GetError().GetText(), s.doc.Result(t, 0).GetMember()
		view.Succeeded, view.Stopped = t.GetState() == fleet.Succeed, t.GetError().GetCancelled()
		view.Interrupted = !view.GetSucceeded() && !view.GetStopped() && t.GetRunner().GetInterrupted()
	case halting(t) || t.GetWork().GetDeleting():
		view.State = pb.RunnerState_RUNNER_STATE_STOPPING
	case p.GetMember() == "":
		if view.State = pb.RunnerState_RUNNER_STATE_WAITING; explained {
			view.Detail, _ = s.explainTask(t)
		}
	case s.reportOf(p).GetPhase() >= pb.Phase_PHASE_ALIVE || p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING:
		view.State = pb.RunnerState_RUNNER_STATE_RUNNING
	}
	view.Detail = clipTo(view.GetDetail(), maxRunnerDetail)
	return view
}

// Reach says which keyspaces a user may see.
func (s *State) Reach(user string) (*pb.Reach, error) {
	rights := s.doc.Rights(user)
	return &pb.Reach{All: rights.Admin, Keyspaces: append([]string{user}, s.doc.Identities.Get(user).GetKeyspaces()...)}, rights.NeedUser()
}
