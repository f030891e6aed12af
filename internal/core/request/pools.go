package request

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/core/work"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *Definitions) checkPool(def *pb.Definition) error {
	pool, old := def.GetPool(), s.Doc.Pools.Get(fleet.ProgramID(def.GetProgram()))
	name := def.GetProgram().GetName()
	switch {
	case pool == nil && old != nil:
		return field("name", "there is already a pool %s; choose another name", name)
	case pool == nil:
		return nil
	case s.Doc.Work(fleet.PoolID(pool)) != nil:
		return field("name", "there is already a program or task %s; choose another name", name)
	case old.GetWork().GetDeleting():
		return field("name", "the pool %s is being deleted; wait for its runners to go", name)
	case old == nil && s.Doc.Pools.Len() >= definition.MaxPools:
		return field("name", "the fleet has %d pools, which is the limit; delete one", definition.MaxPools)
	case old != nil && (old.GetRepository() != pool.GetRepository() || old.GetApiUrl() != pool.GetApiUrl()):
		return field("repository", "and api_url cannot change, since runners are registered there; delete %s first", name)
	case old == nil && !s.mayCall(pool.GetWork().GetUser(), pool.GetApiUrl()):
		return field("api_url", "is called from the fleet's own machine, so only an admin may name a new one; "+
			"have an admin apply a pool with this api_url first")
	}
	keyspace := pool.GetWork().GetKeyspace()
	for _, named := range [][2]string{{"credential", pool.GetCredential()}, {"webhook_secret", pool.GetWebhookSecret()}} {
		if named[1] != "" && s.Doc.Secrets.Get(fleet.Qualify(keyspace, named[1])) == nil {
			return field(named[0], "keyspace %s has no such secret; "+
				"store it with `sublet secret set NAME`, and give that name here", keyspace)
		}
	}
	return nil
}

// mayCall keeps users from aiming the service at whatever its machine can reach.
func (s *Definitions) mayCall(user, apiURL string) bool {
	same := func(other string) bool { return strings.TrimSuffix(other, "/") == strings.TrimSuffix(apiURL, "/") }
	return same("") || same("https://api.github.com") || s.Doc.Rights(user).Admin ||
		slices.ContainsFunc(s.Doc.Pools.All(), func(p *pb.Pool) bool {
			return same(p.GetApiUrl()) && s.Doc.Rights(p.GetWork().GetUser()).Admin
		})
}

func (s *Definitions) applyPool(caller string, pool *pb.Pool, dryRun bool) *pb.Effect {
	work, old := pool.GetWork(), s.Doc.Pools.Get(fleet.PoolID(pool))
	work.Serial, work.CreatedAt =
		cmp.Or(old.GetWork().GetSerial(), s.Version()), cmp.Or(old.GetWork().GetCreatedAt(), s.Timestamp())
	effect := &pb.Effect{Name: work.GetName(), Result: "updated"}
	if def, err := runnerOf(pool, nil); err == nil {
		if why := s.view.NeverFits(def.GetProgram(), def.GetTask(), def.GetSpec(), s.Doc.Members.All()); why != "" {
			effect.Note = commit.Clip("its runners will wait, since no member could take one even when empty: " + why)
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
	s.Doc.Pools.Put(pool)
	for _, t := range s.Doc.Tasks.Runners(fleet.PoolID(pool)) {
		s.Agenda.Due.Add(fleet.TaskID(t))
	}
	s.work.Runners.EmitPool(pool, effect.GetResult(), caller)
	return effect
}

// deletePool leaves the runners to the service, which has to deregister them.
func (s *Definitions) deletePool(caller string, pool *pb.Pool) *pb.Effect {
	if !pool.GetWork().GetDeleting() {
		s.work.Runners.EmitPool(s.Doc.Pools.Edit(pool, func(p *pb.Pool) { p.Work.Deleting = true }), "deleting", caller)
	}
	if s.work.Runners.DropPool(fleet.PoolID(pool)) {
		return &pb.Effect{Name: pool.GetWork().GetName(), Result: "deleted"}
	}
	return &pb.Effect{
		Name: pool.GetWork().GetName(), Result: "closing",
		Note: "(it is gone once its busy runners have finished; `sublet pools` shows them)",
	}
}

// fetchRunner is given an architecture, an address and a checksum for each build of GitHub's runner.
const fetchRunner = `set -e
case $(uname -m) in x86_64) a=x64 ;; aarch64) a=arm64 ;; *) a=arm ;; esac
while [ $# -gt 0 ] && [ "$1" != $a ]; do shift 3; done
[ $# -gt 0 ] || { echo "GitHub has no runner for $a" >&2; exit 1; }
command -v curl >/dev/null || { echo "fetching GitHub's runner takes curl; install it on $SUBLET_MEMBER" >&2; exit 1; }
printenv ` + fleet.DownloadTokens + ` | sed -n "s/^$a /Authorization: Bearer /p" |
	curl -fsSL --retry 3 -o runner.tar.gz --header @- --url "$2"
echo "$3  runner.tar.gz" | sha256sum -c --status - || { echo "$2 does not have its published checksum" >&2; exit 1; }
tar -xzf runner.tar.gz
rm runner.tar.gz`

const maxDownloads = 8

// runnerOf makes the definition of one of a pool's runners.
func runnerOf(pool *pb.Pool, downloads []*pb.RunnerDownload) (*pb.Definition, error) {
	spec, tokens := proto.CloneOf(pool.GetSpec()), ""
	if len(spec.GetCommand()) == 0 {
		spec.Command, spec.Setup = []string{"./run.sh"}, []string{"sh", "-c", fetchRunner, "fetch"}
		// Without it, run.sh does not pass a stop signal on.
		spec.Env = map[string]string{"RUNNER_MANUALLY_TRAP_SIG": "1"}
		maps.Copy(spec.GetEnv(), pool.GetSpec().GetEnv())
		for _, d := range downloads {
			spec.Setup = append(spec.Setup, d.GetArchitecture(), d.GetUrl(), strings.ToLower(d.GetSha256()))
			if d.GetToken() != "" {
				tokens += d.GetArchitecture() + " " + d.GetToken() + "\n"
			}
		}
	}
	def, err := definition.Complete(&pb.Definition{
		Program: pool.GetWork(), Spec: spec, Task: &pb.Task{Type: "runner"}, Recipe: &pb.Recipe{Idempotent: new(false)},
	})
	if err != nil {
		return nil, err
	}
	// It needs no lease, since GitHub gives a job to one runner only; so an outage of the fleet stops no job.
	def.Spec.Exclusive, def.Spec.SnapshotEvery, def.Spec.Pool, def.Task.Key =
		false, durationpb.New(0), pool.GetWork().GetName(), ""
	if tokens != "" {
		def.Spec.Env[fleet.DownloadTokens] = tokens
		def.Spec.Command = append([]string{"env", "-u", fleet.DownloadTokens}, def.GetSpec().GetCommand()...)
	}
	def.Task.Runner = &pb.Runner{Pool: pool.GetWork().GetName(), Profile: work.ProfileOf(pool)}
	return def, nil
}

// RunnerRequest starts, updates, stops or forgets a runner for the warm-pool service.
func (s *Definitions) RunnerRequest(req *pb.RunnerRequest) (*pb.WriteReply, error) {
	if req.GetAction() == pb.RunnerAction_RUNNER_ACTION_START {
		return s.startRunner(req)
	}
	t := s.Doc.Tasks.Get(fleet.Qualify(req.GetPoolKeyspace(), req.GetName()))
	if t.GetRunner() == nil {
		return nil, fleet.Refuse(fleet.NotFound, "there is no runner %.80q", req.GetName())
	}
	_, cancellable := fleet.Next(t, fleet.Cancel)
	switch action := req.GetAction(); {
	case action == pb.RunnerAction_RUNNER_ACTION_STOP && req.GetRunner().GetId() != t.GetRunner().GetId():
		return nil, fleet.Refuse(fleet.Conflict, "the runner %s has been registered since, and may have a job", req.GetName())
	case action == pb.RunnerAction_RUNNER_ACTION_UPDATE && (cancellable || req.GetRunner().GetId() == 0):
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { s.updateRunner(t, req.GetRunner()) })
	case action == pb.RunnerAction_RUNNER_ACTION_STOP && cancellable:
		s.work.Records.Turn(s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Error = cancellation("its pool", nil) }), fleet.Cancel,
			fleet.WarmPool, "is stopped%s", reason.Aside(t.GetRunner().GetYield()))
	case action == pb.RunnerAction_RUNNER_ACTION_STOP:
	case action == pb.RunnerAction_RUNNER_ACTION_FORGET && fleet.Ended(t):
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Work.Deleting = true })
	default:
		return nil, fleet.Refuse(fleet.Conflict, "the runner %s is %s, and cannot take that",
			req.GetName(), reason.TaskState(t))
	}
	return commit.Effect(req.GetName(), "done", ""), nil
}

// updateRunner changes a record that is being edited.
func (s *Definitions) updateRunner(t *pb.Task, news *pb.Runner) {
	r := t.GetRunner()
	r.Id, r.JobId, r.RunId =
		cmp.Or(news.GetId(), r.GetId()), cmp.Or(news.GetJobId(), r.GetJobId()), cmp.Or(news.GetRunId(), r.GetRunId())
	if r.Wanted, r.Busy = news.GetWanted(), r.GetBusy() || news.GetBusy() ||
		r.GetJobId() != 0; r.GetBusy() && !r.GetOusted() {
		r.Yield = ""
	}
	t.Work.Priority = fleet.MaxPriority
	if pool := s.work.Runners.PoolOf(t); pool != nil && !fleet.Idle(t) {
		t.Work.Priority = pool.GetWork().GetPriority()
	}
}

func (s *Definitions) startRunner(req *pb.RunnerRequest) (*pb.WriteReply, error) {
	pool := s.Doc.Pools.Get(fleet.Qualify(req.GetPoolKeyspace(), req.GetRunner().GetPool()))
	if pool == nil || pool.GetWork().GetDeleting() {
		return nil, fleet.Refuse(fleet.NotFound, "there is no pool %.80q", req.GetRunner().GetPool())
	}
	user, downloads := pool.GetWork().GetUser(), req.GetDownloads()
	unchecked := len(downloads) == 0 || len(downloads) > maxDownloads || slices.ContainsFunc(downloads,
		func(d *pb.RunnerDownload) bool { return !fleet.IsManifest(strings.ToLower(d.GetSha256())) })
	switch live := slices.DeleteFunc(s.Doc.Tasks.Runners(fleet.PoolID(pool)), fleet.Ended); {
	case !s.Doc.Rights(user).Reach(req.GetPoolKeyspace()):
		return nil, fleet.Refuse(fleet.Forbidden,
			"%s, who applied it, has been revoked; have another user apply it again", user)
	case len(live) >= int(pool.GetMax()) || s.Doc.Tasks.RunnerCount() >= definition.MaxRunners:
		return nil, fleet.Refuse(fleet.TryLater, "it has its max of runners, or the fleet its limit of %d",
			definition.MaxRunners)
	case len(pool.GetSpec().GetCommand()) == 0 && unchecked:
		return nil, fleet.Refuse(fleet.Invalid, "GitHub gave no checksum for its runner; name a command of your own")
	}
	def, err := runnerOf(pool, downloads)
	if err == nil {
		err = cmp.Or(s.bounds.CheckWaiting(req.GetPoolKeyspace(), 1), s.checkFeasible(def))
	}
	if err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	for n := s.Doc.Head.GetTasks() + 1; s.Doc.Work(fleet.ProgramID(def.GetProgram())) != nil ||
		s.Doc.Pools.Get(fleet.ProgramID(def.GetProgram())) != nil ||
		s.Doc.Tasks.ByKey(req.GetPoolKeyspace(), def.GetProgram().GetName()) != nil; n++ {
		def.Program.Name = fmt.Sprint(pool.GetWork().GetName(), "-", n)
	}
	def.Task.Work = def.GetProgram()
	s.updateRunner(def.GetTask(), req.GetRunner())
	return &pb.WriteReply{Effects: []*pb.Effect{s.submit(fleet.WarmPool, def, nil, false)}}, nil
}
