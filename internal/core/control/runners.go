package control

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A runner is a task that runs once. The leader places it like any other, but never stops it by itself: GitHub could give it
// a job at that moment. It marks the runner, and the warm-pool service deregisters it and then asks for the stop.

// fetchRunner is given an architecture, an address and a checksum for each build of GitHub's runner.
const fetchRunner = `set -e
case $(uname -m) in x86_64) a=x64 ;; aarch64) a=arm64 ;; *) a=arm ;; esac
while [ $# -gt 0 ] && [ "$1" != $a ]; do shift 3; done
[ $# -gt 0 ] || { echo "GitHub has no runner for $a" >&2; exit 1; }
curl -fsSL --retry 3 -o runner.tar.gz --url "$2"
echo "$3  runner.tar.gz" | sha256sum -c --status - || { echo "$2 does not have its published checksum" >&2; exit 1; }
tar -xzf runner.tar.gz
rm runner.tar.gz`

const maxDownloads = 8

// runnerOf makes the definition of one of a pool's runners.
func runnerOf(pool *pb.Pool, downloads []*pb.RunnerDownload) (*pb.Definition, error) {
	spec := proto.CloneOf(pool.GetSpec())
	if len(spec.GetCommand()) == 0 {
		spec.Command, spec.Setup = []string{"./run.sh"}, []string{"sh", "-c", fetchRunner, "fetch"}
		// Without it, run.sh does not pass a stop signal on.
		spec.Env = map[string]string{"RUNNER_MANUALLY_TRAP_SIG": "1"}
		maps.Copy(spec.GetEnv(), pool.GetSpec().GetEnv())
		for _, d := range downloads {
			spec.Setup = append(spec.Setup, d.GetArchitecture(), d.GetUrl(), strings.ToLower(d.GetSha256()))
		}
	}
	def, err := fleet.Complete(&pb.Definition{Program: pool.GetWork(), Spec: spec, Task: &pb.Task{Type: "runner"}, Recipe: &pb.Recipe{Idempotent: new(false)}})
	if err != nil {
		return nil, err
	}
	// It needs no lease, since GitHub gives a job to one runner only; so an outage of the fleet stops no job.
	def.Spec.Exclusive, def.Spec.SnapshotEvery, def.Spec.Pool, def.Task.Key = false, durationpb.New(0), pool.GetWork().GetName(), ""
	def.Task.Runner = &pb.Runner{Pool: pool.GetWork().GetName(), Profile: profileOf(pool)}
	return def, nil
}

// profileOf leaves out what does not bear on a runner that exists.
func profileOf(pool *pb.Pool) string {
	return fleet.Digest(&pb.Pool{Labels: pool.GetLabels(), RunnerGroup: pool.GetRunnerGroup(), Work: pool.GetWork(), Spec: pool.GetSpec()})
}

func (s *State) runnerRequest(req *pb.RunnerRequest) (*pb.WriteReply, error) {
	if req.GetAction() == pb.RunnerAction_RUNNER_ACTION_START {
		return s.startRunner(req)
	}
	t := s.doc.Tasks.Get(fleet.Qualify(req.GetPoolKeyspace(), req.GetName()))
	if t.GetRunner() == nil {
		return nil, fleet.Refuse(fleet.NotFound, "there is no runner %.80q", req.GetName())
	}
	_, cancellable := fleet.Next(t, fleet.Cancel)
	switch action := req.GetAction(); {
	case action == pb.RunnerAction_RUNNER_ACTION_STOP && req.GetRunner().GetId() != t.GetRunner().GetId():
		return nil, fleet.Refuse(fleet.Conflict, "the runner %s has been registered since, and may have a job", req.GetName())
	case action == pb.RunnerAction_RUNNER_ACTION_UPDATE && (cancellable || req.GetRunner().GetId() == 0):
		s.doc.Tasks.Edit(t, func(t *pb.Task) { s.updateRunner(t, req.GetRunner()) })
	case action == pb.RunnerAction_RUNNER_ACTION_STOP && cancellable:
		s.turn(s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Error = cancellation("its pool", nil) }), fleet.Cancel, fleet.WarmPool, "is stopped%s", aside(t.GetRunner().GetYield()))
	case action == pb.RunnerAction_RUNNER_ACTION_STOP:
	case action == pb.RunnerAction_RUNNER_ACTION_FORGET && fleet.Ended(t):
		s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Work.Deleting = true })
	default:
		return nil, fleet.Refuse(fleet.Conflict, "the runner %s is %s, and cannot take that", req.GetName(), s.words(t))
	}
	return effect(req.GetName(), "done", ""), nil
}

// updateRunner changes a record that is being edited.
func (s *State) updateRunner(t *pb.Task, news *pb.Runner) {
	r := t.GetRunner()
	r.Id, r.JobId, r.RunId = cmp.Or(news.GetId(), r.GetId()), cmp.Or(news.GetJobId(), r.GetJobId()), cmp.Or(news.GetRunId(), r.GetRunId())
	if r.Wanted, r.Busy = news.GetWanted(), r.GetBusy() || news.GetBusy() || r.GetJobId() != 0; r.GetBusy() && !r.GetOusted() {
		r.Yield = ""
	}
	t.Work.Priority = fleet.MaxPriority
	if pool := s.poolOf(t); pool != nil && !fleet.Idle(t) {
		t.Work.Priority = pool.GetWork().GetPriority()
	}
}

func (s *State) poolOf(t *pb.Task) *pb.Pool {
	return s.doc.Pools.Get(fleet.Qualify(t.GetWork().GetKeyspace(), t.GetRunner().GetPool()))
}

func (s *State) startRunner(req *pb.RunnerRequest) (*pb.WriteReply, error) {
	pool := s.doc.Pools.Get(fleet.Qualify(req.GetPoolKeyspace(), req.GetRunner().GetPool()))
	if pool == nil || pool.GetWork().GetDeleting() {
		return nil, fleet.Refuse(fleet.NotFound, "there is no pool %.80q", req.GetRunner().GetPool())
	}
	user, downloads := pool.GetWork().GetUser(), req.GetDownloads()
	unchecked := len(downloads) == 0 || len(downloads) > maxDownloads || slices.ContainsFunc(downloads, func(d *pb.RunnerDownload) bool { return !fleet.IsManifest(strings.ToLower(d.GetSha256())) })
	switch live := slices.DeleteFunc(s.doc.Runners(fleet.PoolID(pool)), fleet.Ended); {
	case !s.doc.Rights(user).Reach(req.GetPoolKeyspace()):
		return nil, fleet.Refuse(fleet.Forbidden, "%s, who applied it, has been revoked; have another user apply it again", user)
	case len(live) >= int(pool.GetMax()) || s.doc.RunnerCount() >= fleet.MaxRunners:
		return nil, fleet.Refuse(fleet.TryLater, "it has its max of runners, or the fleet its limit of %d", fleet.MaxRunners)
	case len(pool.GetSpec().GetCommand()) == 0 && unchecked:
		return nil, fleet.Refuse(fleet.Invalid, "GitHub gave no checksum for its runner; name a command of your own")
	}
	def, err := runnerOf(pool, downloads)
	if err == nil {
		err = cmp.Or(s.checkWaiting(req.GetPoolKeyspace(), 1), s.checkFeasible(def))
	}
	if err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	for n := s.doc.Head.GetTasks() + 1; s.doc.Work(fleet.ProgramID(def.GetProgram())) != nil || s.doc.Pools.Get(fleet.ProgramID(def.GetProgram())) != nil ||
		s.doc.TaskByKey(req.GetPoolKeyspace(), def.GetProgram().GetName()) != nil; n++ {
		def.Program.Name = fmt.Sprint(pool.GetWork().GetName(), "-", n)
	}
	def.Task.Work = def.GetProgram()
	s.updateRunner(def.GetTask(), req.GetRunner())
	return &pb.WriteReply{Effects: []*pb.Effect{s.submit(fleet.WarmPool, def, nil, false)}}, nil
}

// tendRunner marks a runner that should go. One with a job is left to finish it, unless its member's owner stays.
func (s *State) tendRunner(t *pb.Task, p *pb.Placement) {
	unit := s.noteParking(fleet.Unit{p})
	cause, why := s.compulsion(unit)
	switch member := s.doc.Members.Get(p.GetMember()); {
	case s.ousted(unit) != "":
		s.yield(t, s.ousted(unit), true)
	case t.GetRunner().GetBusy():
	case cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED:
		s.yield(t, why, false)
	case unit.Head().GetParked() != "":
		s.yield(t, unit.Head().GetParked(), false)
	case member.GetBusy():
		s.yield(t, "the owner of "+member.GetName()+" is back", false)
	case t.GetRunner().GetProfile() != profileOf(s.poolOf(t)):
		s.yield(t, "its pool has changed", false)
	}
}

func (s *State) yield(t *pb.Task, why string, ousted bool) {
	if r := s.doc.Tasks.Get(fleet.TaskID(t)).GetRunner(); r.GetYield() == "" || ousted && !r.GetOusted() {
		s.emitTask(s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Runner.Yield, t.Runner.Ousted = clipTo(why, maxRunnerDetail), ousted }), "yielding", "", "is to give way, as %s", why)
	}
}
