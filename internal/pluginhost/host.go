package pluginhost

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	reportEvery = time.Second
	// judgedAtOnce keeps a program in touch with the leader while it recomputes a long queue.
	judgedAtOnce = 5 * PageTasks
)

// Host is a program's side of its exchange with the leader.
type Host struct {
	name, instance string
	create         func() plugin.Plugin
	number         uint64
	session
}

// session is all that starts afresh with a new leader.
type session struct {
	id     string
	plugin plugin.Plugin
	tasks  map[string]*task
	// changed tasks go before those that the plugin has asked to have recomputed.
	changed, due Line
	// counted is set once the plugin has been told of every task. Until then its counts would be short.
	counted bool

	dataVersion uint64
	dataRefused string
	report      []byte
	reportedAt  time.Time
}

type task struct {
	*plugin.Task
	stage    plugin.Stage
	revision uint64
	// These are what Validate has said.
	refusal, failure string
	sent             *pb.PluginAnswer
}

// New returns a host that calls create for each session. instance tells it from other copies of the program.
func New(name, instance string, create func() plugin.Plugin) *Host {
	return &Host{name: name, instance: instance, create: create}
}

// Next takes the leader's last reply, which is nil at first, and returns what to send. After a request with a
// failure the host is of no more use.
func (h *Host) Next(reply *pb.PluginSyncReply, now time.Time) *pb.PluginSync {
	h.number++
	req := &pb.PluginSync{Name: h.name, Instance: h.instance, Number: h.number}
	if reply == nil {
		return req
	}
	if err := guard(func() error {
		h.take(reply)
		h.recompute(h.plugin.Tick(now))
		req.Answers, req.Report = h.answers(), h.newReport(now)
		return nil
	}); err != nil {
		req.Failure = Clip(err.Error())
	}
	req.Session, req.DataVersion, req.DataRefused = h.id, h.dataVersion, h.dataRefused
	return req
}

// Busy reports whether tasks are left to be judged.
func (h *Host) Busy() bool { return h.changed.Len()+h.due.Len() > 0 }

func (h *Host) take(reply *pb.PluginSyncReply) {
	if reply.GetSession() != h.id {
		h.session = session{id: reply.GetSession(), plugin: h.create(), tasks: map[string]*task{}}
	}
	if data := reply.GetData(); data != nil {
		asked, err := h.plugin.Receive(data.GetJson())
		if h.dataVersion, h.dataRefused = data.GetVersion(), ""; err != nil {
			h.dataRefused = Clip(cmp.Or(err.Error(), "it gives no reason"))
		}
		h.recompute(asked)
	}
	for _, m := range reply.GetTasks() {
		h.enter(m)
	}
	h.counted = h.counted || !reply.GetMore()
}

func (s *session) enter(m *pb.PluginTask) {
	old := cmp.Or(s.tasks[m.GetId()], &task{})
	t := &task{Task: taskOf(m), stage: plugin.Stage(m.GetStage()), revision: m.GetRevision()}
	// It leaves as what it was, which may have been another task of its name, or another association's.
	if old.stage != plugin.Inactive && (old.Number != t.Number || old.Association != t.Association) {
		s.plugin.Enter(old.Task, old.stage, plugin.Inactive)
		old = &task{}
	}
	switch {
	case old.revision == t.revision:
		t.refusal, t.failure, t.sent = old.refusal, old.failure, old.sent
	case m.GetValidate():
		err := guard(func() error { return s.plugin.Validate(t.Task) })
		if _, failed := errors.AsType[panicked](err); failed {
			t.failure = err.Error()
		} else if err != nil {
			t.refusal = cmp.Or(err.Error(), "it gives no reason")
		}
	}
	if s.tasks[t.ID] = t; t.stage != old.stage {
		s.plugin.Enter(t.Task, old.stage, t.stage)
	}
	if s.changed.Add(t.ID); t.stage == plugin.Inactive {
		delete(s.tasks, t.ID)
	}
}

func (s *session) recompute(r plugin.Recompute) {
	if r.All || r.Standings {
		r.Tasks = slices.Sorted(maps.Keys(s.tasks))
	}
	for _, id := range r.Tasks {
		if s.tasks[id] != nil {
			s.due.Add(id)
		}
	}
}

// answers leaves out those that the leader has already.
func (s *session) answers() (answers []*pb.PluginAnswer) {
	size := 0
	for n := 0; s.counted && n < judgedAtOnce && len(answers) < PageTasks && size < PageBytes; n++ {
		id := s.changed.Next()
		if id == "" {
			id = s.due.Next()
		}
		if id == "" {
			break
		}
		t := s.tasks[id]
		if t == nil {
			continue
		}
		answer := &pb.PluginAnswer{Id: id}
		if t.refusal == "" {
			answer = Ask(s.plugin, t.Task)
		}
		answer.Revision, answer.Refusal = t.revision, t.refusal
		answer.Failure = cmp.Or(t.failure, answer.GetFailure())
		if !proto.Equal(Bound(answer), t.sent) {
			answers, size, t.sent = append(answers, answer), size+proto.Size(answer), answer
		}
	}
	return answers
}

func (s *session) newReport(now time.Time) []byte {
	if now.Sub(s.reportedAt) < reportEvery {
		return nil
	}
	report := Report(s.plugin)
	if s.reportedAt = now; bytes.Equal(report, s.report) {
		return nil
	}
	s.report = report
	return report
}

// Report is a plugin's answer to a query, in JSON, or else a text that says why there is none.
func Report(p plugin.Plugin) []byte {
	report, err := json.Marshal(p.Query())
	if err == nil && len(report) > MaxReportBytes {
		err = fmt.Errorf("it is %d bytes long, and the limit is %d", len(report), MaxReportBytes)
	}
	if err != nil {
		report, _ = json.Marshal("its report cannot be shown: " + err.Error()) // Any text can be encoded.
	}
	return report
}
