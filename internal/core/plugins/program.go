package plugins

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Patience is how long a program may be silent, or leave a task unanswered, before it is set aside.
	Patience = 10 * time.Second
	// caughtUpWithin is well under that, or a slow program would come and go.
	caughtUpWithin = 2 * time.Second
	// replaceAfter lets a restarted program, or a standby, take over before the plugin is set aside.
	replaceAfter = 3 * time.Second
)

// program is the leader's side of the exchange with a site's program.
type program struct {
	instance, session string
	heardAt           time.Duration
	// number is that of the last request. Its reply is kept for a retry.
	number uint64
	reply  *pb.PluginSyncReply
	report []byte

	// validated is the time of the latest change that it has validated.
	validated time.Time
	// received is the version of the data that it has taken. earlier is what a push has replaced, in case it does not.
	received uint64
	earlier  *pb.PluginData
	refused  string
}

// absent reports whether there is no instance to be told of anything. It is false for rules.
func (p *program) absent() bool { return p != nil && p.instance == "" }

// Sync takes a program's answers, and tells it what has changed. Its first request loads the plugin.
func (s *Set) Sync(caller string, req *pb.PluginSync) (*pb.PluginSyncReply, error) {
	if err := s.Doc.Rights(caller).NeedAdmin("run a plugin"); err != nil {
		return nil, err
	}
	name, first := req.GetName(), req.GetSession() == ""
	switch record := s.Doc.Plugins.Get(name); {
	case req.GetInstance() == "" || len(req.GetReport()) > pluginhost.MaxReportBytes ||
		len(req.GetAnswers()) > pluginhost.PageTasks:
		return nil, fleet.Refuse(fleet.Invalid, "a plugin's request names its instance, and has at most %d answers "+
			"and %s of report; use the Go client", pluginhost.PageTasks, units.Size(pluginhost.MaxReportBytes))
	case record.GetRules() != nil:
		return nil, fleet.Refuse(fleet.Conflict,
			"the plugin %s is a file of rules; choose another name, or run `sublet plugin remove %[1]s`", name)
	case record == nil && !first:
		return nil, fleet.Refuse(fleet.NotFound, "an admin has removed the plugin %.80s", name)
	case record == nil:
		if err := s.checkNew(name); err != nil {
			return nil, err
		}
		s.store(&pb.Plugin{Name: name, LoadedBy: caller, LoadedAt: s.Timestamp(), ValidatedUntil: s.Timestamp()})
	}
	return s.sites[name].sync(req)
}

func (s *site) sync(req *pb.PluginSync) (*pb.PluginSyncReply, error) {
	p := s.program
	switch same := req.GetInstance() == p.instance; {
	case same && req.GetNumber() <= p.number:
		p.heardAt = s.set.clock
		return p.reply, nil
	case !same && !p.absent() && s.set.clock-p.heardAt < replaceAfter:
		return nil, fleet.Refuse(fleet.TryLater, "another copy of the plugin %s is running", s.name)
	case req.GetFailure() != "":
		s.dismiss("its program has ended with a " + pluginhost.Clip(req.GetFailure()))
		return &pb.PluginSyncReply{}, nil
	case !same:
		s.beginSession(req.GetInstance())
	case req.GetSession() == p.session:
		s.takeAnswers(req)
	}
	p.heardAt, p.number, p.reply = s.set.clock, req.GetNumber(), s.page()
	if s.aside() && req.GetSession() == p.session && s.longestWait() < caughtUpWithin {
		s.setAside("")
	}
	return p.reply, nil
}

// beginSession keeps the answers of the last instance until the new one has given its own.
func (s *site) beginSession(instance string) {
	p, head := s.program, s.set.Doc.Head
	s.set.revisions++
	p.instance, p.received, s.changed = instance, 0, pluginhost.Line{}
	p.session = fmt.Sprintf("%s.%d.%d", head.GetIncarnation(), head.GetEpoch(), s.set.revisions)
	for _, id := range s.byAge() {
		s.changed.Add(id)
	}
}

// dismiss sets the plugin aside, and keeps nothing for a program that may never come back.
func (s *site) dismiss(why string) {
	s.setAside(why)
	s.program.instance, s.changed = "", pluginhost.Line{}
	for id, t := range s.tasks {
		if t.stage == plugin.Inactive {
			s.forget(id)
		}
	}
}

func (s *site) page() *pb.PluginSyncReply {
	reply, size := &pb.PluginSyncReply{Session: s.program.session}, 0
	if data := s.set.Doc.PluginData.Get(s.name); data != nil && data.GetVersion() != s.program.received {
		reply.Data = data
	}
	for s.changed.Len() > 0 && len(reply.GetTasks()) < pluginhost.PageTasks && size < pluginhost.PageBytes {
		t := s.tasks[s.changed.Next()]
		if t == nil {
			continue
		}
		m := pluginhost.Message(&t.Task, t.stage)
		m.Revision, m.Validate = t.revision, !t.toValidate.IsZero() && t.stage != plugin.Inactive
		reply.Tasks, size = append(reply.Tasks, m), size+proto.Size(m)
		if t.stage == plugin.Inactive {
			s.forget(t.ID)
		}
	}
	reply.More = s.changed.Len() > 0 || s.set.Replaying
	return reply
}

func (s *site) takeAnswers(req *pb.PluginSync) {
	p := s.program
	if len(req.GetReport()) > 0 {
		p.report = req.GetReport()
	}
	if req.GetDataVersion() != p.received {
		s.takeReceipt(req.GetDataVersion(), pluginhost.Clip(req.GetDataRefused()))
	}
	for _, answer := range req.GetAnswers() {
		t := s.tasks[answer.GetId()]
		if t == nil || t.revision != answer.GetRevision() {
			continue
		}
		if answer = pluginhost.Bound(answer); answer.GetRefusal() != "" && !t.toValidate.IsZero() {
			s.set.refusals = append(s.set.refusals,
				refusal{t.ID, t.Number, fmt.Sprintf("the %s plugin refuses it: %s", s.name, answer.GetRefusal())})
		}
		if t.toValidate.After(p.validated) {
			p.validated = t.toValidate
		}
		t.toValidate = time.Time{}
		s.take(t, answer)
	}
}

// takeReceipt puts back the data that a refused push has replaced, since the next session would be given that push.
func (s *site) takeReceipt(version uint64, refused string) {
	p, data := s.program, &s.set.Doc.PluginData
	if p.received = version; data.Get(s.name).GetVersion() != version {
		return
	}
	if refused != "" {
		p.refused = refused
		if data.Delete(s.name); p.earlier != nil {
			data.Put(p.earlier)
		}
		s.set.emit(s.name, "data_refused", "", "refuses the data that was pushed to it, and keeps what it had")
	}
	p.earlier = nil
}

// toValidate spares the tasks that were there before the plugin, and CI runners, which nobody submits.
func (s *site) toValidate(task *plugin.Task) time.Time {
	t := s.set.Doc.Tasks.Get(task.ID)
	if changed := t.GetChangedAt().AsTime(); s.program != nil && !task.Started && t.GetRunner() == nil &&
		changed.After(s.record().GetValidatedUntil().AsTime()) {
		return changed
	}
	return time.Time{}
}

func (s *site) longestWait() (longest time.Duration) {
	for _, since := range s.unanswered {
		longest = max(longest, s.set.clock-since)
	}
	return longest
}

// watch sets aside a program that has gone or is slow, and records how far one has validated.
func (s *site) watch() {
	switch p, patience := s.program, units.Duration(Patience); {
	case s.set.clock-p.heardAt > Patience:
		s.dismiss("its program has been silent for over " + patience + "; start it, or remove the plugin")
	case !s.aside() && s.longestWait() > Patience:
		s.setAside("its program has left a task unanswered for over " + patience)
	case len(s.unanswered) == 0 && !s.set.Replaying && p.validated.After(s.record().GetValidatedUntil().AsTime()):
		s.set.Doc.Plugins.Edit(s.record(), func(r *pb.Plugin) { r.ValidatedUntil = timestamppb.New(p.validated) })
	}
}
