package faults

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	keyspace     = "sim"
	requestEvery = 2 * time.Second
	askAgainIn   = time.Second
	common       = "keyspace: sim, stop: {grace: 2s}"
	stateful     = "migrate: state, snapshot_every: 10s"
	unnamed      = "snapshot_every: 10s"
	live         = "migrate: process, snapshot_every: 10s"
)

// users keep asking for things, and repeat each request until it is answered.
type users struct {
	*world
	keys     int
	open     []*asked
	programs []program
	// tasks has what each is to do in all, by its id.
	tasks map[string][]duty
	// accepted has the key of all work that the fleet has said it took, and dropped the names that have been deleted
	// or cancelled.
	accepted []string
	dropped  fleet.Set
	// shipments are the versions of their code.
	shipments [2]string
	// content users ask for no moves.
	content bool
}

type asked struct {
	control.Write
	again    time.Duration
	answered bool
}

type program struct{ name, keys string }

func newUsers(w *world) users {
	u := users{world: w, tasks: map[string][]duty{}, dropped: fleet.Set{}, content: w.chance(0.3)}
	kinds := []string{
		oneOf(w, stateful, live, unnamed) + ", exclusive: true", "migrate: fresh, exclusive: true",
		oneOf(w, stateful, unnamed, live+", fallback: restart") + ", needs: {gpus: 1, cpu: 0.5}",
		stateful + ", lockstep: true, replicas: 2", oneOf(w, stateful+", ready: {command: [check]}", live, unnamed),
	}
	for i := range len(w.members) + 1 {
		u.programs = append(u.programs, program{fmt.Sprint("p", i), kinds[i%len(kinds)] + u.drawSetup()})
	}
	for i := range u.shipments {
		u.shipments[i] = w.keep(kept{files: files{code: manifest(len(w.kept))}})
	}
	return u
}

func (u *users) connected() bool { return u.bus.away == 0 }

func (u *users) request(caller string, req control.WriteRequest) {
	u.keys++
	message := req.ProtoReflect()
	message.Set(message.Descriptor().Fields().ByName("key"), protoreflect.ValueOfString(fmt.Sprint(u.keys)))
	u.open = append(u.open, &asked{Write: control.Write{Caller: caller, Request: req}})
}

func (u *users) apply(text string, args ...any) {
	file, err := spec.Parse("the simulated work", fmt.Appendf(nil, text, args...))
	if err != nil {
		panic(err)
	}
	def := file.Definitions[0].Definition
	if def.GetPool() == nil {
		def.Spec.Ship = oneOf(u.world, "", u.shipments[0], u.shipments[1])
	}
	u.request(fleet.Admin, &pb.ApplyRequest{Definitions: []*pb.Definition{def}})
}

func (u *users) drawSetup() string { return oneOf(u.world, "", ", setup: [prepare]") }

func (u *users) applyProgram(p program) {
	u.apply("{kind: program, name: %s, command: [serve, v%d], %s, %s}", p.name, u.rng.IntN(2), common, p.keys)
}

func (u *users) tick() {
	switch {
	case u.now == tick:
		u.request(fleet.Admin, &pb.SetRequest{Values: hasty})
		u.request(fleet.Admin, &pb.SecretRequest{Keyspace: keyspace, Name: "TOKEN", Sealed: []byte("sealed")})
	case u.now == 2*time.Second:
		for _, p := range u.programs {
			u.applyProgram(p)
		}
		u.apply("{kind: pool, name: ci, keyspace: sim, repository: lab/code, credential: TOKEN, command: [30], " +
			"needs: {cpu: 0.5}}")
	case u.calm:
		u.tidy()
	case u.now > 2*time.Second && u.chance(float64(tick)/float64(requestEvery)*float64(len(u.members))/LeastMembers):
		u.meddle()
	}
	u.servePool()
	u.open = slices.DeleteFunc(u.open, func(a *asked) bool { return a.answered })
	for _, a := range u.open {
		if u.now >= a.again {
			a.again = u.now + askAgainIn
			u.ask(u, a.Write, func(l *leader, reply control.Reply) { u.send(l, u, func() { u.hear(a, reply) }) })
		}
	}
}

func (u *users) hear(a *asked, reply control.Reply) {
	req, applies := a.Request.(*pb.ApplyRequest)
	if applies && reply.Err == nil && !a.answered {
		def := req.GetDefinitions()[0]
		if id := fleet.ProgramID(def.GetProgram()); def.GetTask() != nil {
			u.accepted = append(u.accepted, "task."+id)
			u.Tasks++
		} else if def.GetPool() == nil {
			u.accepted = append(u.accepted, "program."+id)
		}
	}
	if !applies && !a.answered && u.story != nil {
		text, _ := json.Marshal(a.Request) // It is only told.
		u.say("asked: %s %s: %v", a.Request.ProtoReflect().Descriptor().Name(), text, cmp.Or[any](reply.Err, "done"))
	}
	a.answered = true
}

func (u *users) meddle() {
	p, member := oneOf(u.world, u.programs...), oneOf(u.world, u.members...).name
	task := fmt.Sprint("t", max(len(u.tasks)-1-u.rng.IntN(3), 0))
	var req control.WriteRequest
	switch u.rng.IntN(16) {
	case 0, 1, 2, 3:
		u.submit()
	case 4:
		u.applyProgram(p)
	case 5, 6, 7:
		// These use up the budget, so some runs go without.
		if u.content {
			return
		}
		req = &pb.MoveRequest{Keyspace: keyspace, Name: oneOf(u.world, p.name, p.name, task), Member: member}
	case 8:
		req = &pb.CordonRequest{Member: member, Cordon: pb.Cordon_CORDON_DRAIN}
	case 9, 10:
		req = &pb.CordonRequest{Member: member, Cordon: pb.Cordon_CORDON_LIFT}
	case 11:
		req = &pb.PinRequest{Keyspace: keyspace, Name: p.name, Member: oneOf(u.world, member, "")}
	case 12:
		req = &pb.ReformRequest{Keyspace: keyspace, Name: oneOf(u.world, "p3", task)}
	case 13, 14:
		req = &pb.TaskRequest{
			Keyspace: keyspace, Name: task,
			Action: oneOf(u.world, pb.TaskAction_TASK_ACTION_PAUSE, pb.TaskAction_TASK_ACTION_RESUME),
		}
	default:
		u.dropped.Add(task)
		req = oneOf[control.WriteRequest](u.world,
			&pb.TaskRequest{Keyspace: keyspace, Name: task, Action: pb.TaskAction_TASK_ACTION_CANCEL},
			&pb.DeleteRequest{Keyspace: keyspace, Names: []string{task}})
	}
	if req != nil {
		u.request(fleet.Admin, req)
	}
}

// tidy undoes whatever users have done to hold work back.
func (u *users) tidy() {
	if len(u.open) > 0 || u.active() == nil {
		return
	}
	doc := u.active().Document()
	for _, m := range doc.Members.All() {
		if m.GetCordoned() {
			u.request(fleet.Admin, &pb.CordonRequest{Member: m.GetName(), Cordon: pb.Cordon_CORDON_LIFT})
		}
	}
	for _, p := range doc.Programs.All() {
		if p.GetPin() != "" {
			u.request(fleet.Admin, &pb.PinRequest{Keyspace: keyspace, Name: p.GetName()})
		}
	}
	for _, t := range doc.Tasks.Active() {
		if t.GetState() == fleet.Paused {
			u.request(fleet.Admin, &pb.TaskRequest{
				Keyspace: keyspace, Name: t.GetWork().GetName(), Action: pb.TaskAction_TASK_ACTION_RESUME,
			})
		}
	}
}

// servePool does the warm-pool service's part: it keeps a runner going, stops those that are to give way,
// and forgets those that have ended.
func (u *users) servePool() {
	if u.now%time.Second != 0 || u.active() == nil ||
		slices.ContainsFunc(u.open, func(a *asked) bool { return a.Caller == fleet.WarmPool }) {
		return
	}
	list, _ := u.active().Views.Pools("")
	for _, pool := range list.GetPools() {
		ask := func(action pb.RunnerAction, name string) {
			u.request(fleet.WarmPool, &pb.RunnerRequest{
				PoolKeyspace: keyspace, Action: action, Name: name, Runner: &pb.Runner{Pool: "ci"},
			})
		}
		for _, r := range pool.GetRunners() {
			if r.GetState() == pb.RunnerState_RUNNER_STATE_ENDED {
				ask(pb.RunnerAction_RUNNER_ACTION_FORGET, r.GetName())
			} else if r.GetRunner().GetYield() != "" && r.GetState() != pb.RunnerState_RUNNER_STATE_STOPPING {
				ask(pb.RunnerAction_RUNNER_ACTION_STOP, r.GetName())
			}
		}
		if len(pool.GetRunners()) == 0 && !u.calm {
			ask(pb.RunnerAction_RUNNER_ACTION_START, "")
		}
	}
}
