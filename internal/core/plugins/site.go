package plugins

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// tellFailuresEvery keeps a plugin that fails for every task from filling the event stream.
const tellFailuresEvery = time.Minute

// site stands in the queue for one of the site's plugins. It notes what there is to ask, and repeats the last answers.
type site struct {
	plugin.Base
	set  *Set
	name string
	// One of these two is set.
	rules   *queue.Rules
	program *program

	tasks map[string]*task
	// changed tasks are asked about before those that are only due to be recomputed.
	changed, due pluginhost.Line
	// unanswered says since when each task has waited for its answer, by the set's clock.
	unanswered map[string]time.Duration
	// news is what the queue has yet to take in.
	news plugin.Recompute

	failure       string
	failureToldAt time.Time
}

type task struct {
	plugin.Task
	stage    plugin.Stage
	revision uint64
	// toValidate is the time of the change that a program has yet to validate, or zero.
	toValidate time.Time
	answer     *pb.PluginAnswer
}

func (s *site) record() *pb.Plugin { return s.set.Doc.Plugins.Get(s.name) }

func (s *site) aside() bool { return s.record().GetSetAside() != "" }

// see notes how a task stands. The last answer holds until the next comes, unless the task now needs something else.
func (s *site) see(now *plugin.Task) *task {
	t := s.tasks[now.ID]
	switch {
	case t == nil || t.stage == plugin.Inactive && t.answer != nil || !needsTheSame(&t.Task, now):
		s.set.revisions++
		t = &task{Task: *now, stage: cmp.Or(t, &task{}).stage, revision: s.set.revisions, toValidate: s.toValidate(now)}
		if s.tasks[t.ID] = t; s.unanswered[t.ID] == 0 {
			s.unanswered[t.ID] = s.set.clock
		}
	case t.Since.Equal(now.Since) && t.Started == now.Started && t.Predicted == now.Predicted && t.Width == now.Width:
		return t
	}
	t.Task = *now
	s.changed.Add(t.ID)
	return t
}

func needsTheSame(a, b *plugin.Task) bool {
	return a.Number == b.Number && a.Association == b.Association && a.Priority == b.Priority && a.CPU == b.CPU &&
		a.GPUs == b.GPUs && a.MemoryGiB == b.MemoryGiB && a.Time == b.Time && slices.Equal(a.Command, b.Command)
}

// Enter keeps a task that has left until the plugin has been told.
func (s *site) Enter(now *plugin.Task, _, to plugin.Stage) {
	s.see(now).stage = to
	if s.changed.Add(now.ID); to == plugin.Inactive && s.program.absent() {
		s.forget(now.ID)
	}
}

func (s *site) forget(id string) {
	delete(s.tasks, id)
	delete(s.unanswered, id)
}

// Validate is for rules. A program validates a task after its submission, since the leader cannot wait for it.
func (s *site) Validate(t *plugin.Task) error {
	if s.rules == nil || s.aside() {
		return nil
	}
	err := s.rules.Validate(t)
	if failure := s.rules.Failure; failure != nil {
		s.rules.Failure = nil
		s.noteFailure(cmp.Or(t.Name, "a submission"), failure.Error())
	}
	if err != nil {
		return Refusal{fmt.Errorf("the %s plugin refuses it: %w", s.name, err)}
	}
	return nil
}

// Refusal is a plugin's, which is of the task as a whole and not of one of its keys.
type Refusal struct{ error }

func (s *site) Dependencies(t *plugin.Task) (dependencies []plugin.Dependency, _ error) {
	if answer := s.see(t).answer; !s.aside() {
		for _, d := range answer.GetDependencies() {
			dependencies = append(dependencies, plugin.Dependency{Name: d.GetName(), Why: d.GetWhy()})
		}
	}
	return dependencies, nil
}

func (s *site) Precedence(t *plugin.Task) (float64, error) {
	switch answer := s.see(t).answer; {
	case s.aside():
		return 0, nil
	case answer == nil:
		return 0, queue.Asked
	case answer.GetUnavailable() != "":
		return 0, plugin.Unavailable(answer.GetUnavailable())
	default:
		return answer.GetHours(), nil
	}
}

func (s *site) Tick(time.Time) (news plugin.Recompute) {
	news, s.news = s.news, plugin.Recompute{}
	return news
}

func (s *site) take(t *task, answer *pb.PluginAnswer) {
	// A task that has a precedence keeps it, so that a gap in the data takes nothing out of the line.
	if answer.GetUnavailable() != "" && t.answer != nil && t.answer.GetUnavailable() == "" {
		answer.Hours, answer.Unavailable = t.answer.GetHours(), ""
	}
	if answer.GetFailure() != "" {
		s.noteFailure(t.Keyspace+"/"+t.Name, answer.GetFailure())
	}
	if delete(s.unanswered, t.ID); !sameOpinion(t.answer, answer) {
		s.news.Tasks = append(s.news.Tasks, t.ID)
	}
	t.answer = answer
}

func sameOpinion(a, b *pb.PluginAnswer) bool {
	return a != nil && a.GetHours() == b.GetHours() && a.GetUnavailable() == b.GetUnavailable() &&
		slices.EqualFunc(a.GetDependencies(), b.GetDependencies(), func(a, b *pb.PluginDependency) bool {
			return a.GetName() == b.GetName() && a.GetWhy() == b.GetWhy()
		})
}

// noteFailure leaves the task and the error out of the event, which every user can read.
func (s *site) noteFailure(task, failure string) {
	s.failure = "for " + task + ", " + pluginhost.Clip(failure)
	if now := s.set.Now.Wall; now.Sub(s.failureToldAt).Abs() >= tellFailuresEvery {
		s.failureToldAt = now
		s.set.emit(s.name, "failed", "", "has failed for a task, and what failed is set aside for that one; "+
			"`sublet plugin list` tells an admin why")
	}
}

// setAside has the queue go on without the plugin or, with no reason, with it again.
func (s *site) setAside(why string) {
	if s.aside() == (why != "") {
		return
	}
	s.set.Doc.Plugins.Edit(s.record(), func(p *pb.Plugin) { p.SetAside = why })
	if s.news.All = true; why == "" {
		s.set.emit(s.name, "restored", "", "counts again")
	} else {
		s.set.emit(s.name, "set_aside", "", "is set aside, and the queue goes on without it; "+
			"`sublet plugin list` tells an admin why")
	}
}

// byAge lists the ids of its tasks, oldest first.
func (s *site) byAge() []string {
	return slices.SortedFunc(maps.Keys(s.tasks), func(a, b string) int {
		return cmp.Compare(s.tasks[a].Number, s.tasks[b].Number)
	})
}

func (s *site) recomputeAll() {
	for _, id := range s.byAge() {
		s.due.Add(id)
	}
}

// evaluate asks the rules about tasks until they have cost so much.
func (s *site) evaluate(budget uint64) {
	if s.rules.Tick(s.set.Now.Wall).All {
		s.recomputeAll()
	}
	for s.rules.Spent = 0; s.rules.Spent < budget && s.changed.Len()+s.due.Len() > 0; s.rules.Spent++ {
		id := s.changed.Next()
		if id == "" {
			id = s.due.Next()
		}
		switch t := s.tasks[id]; {
		case t == nil:
		case t.stage == plugin.Inactive:
			s.forget(id)
		case !s.aside():
			answer := pluginhost.Ask(s.rules, &t.Task)
			if s.rules.Failure != nil {
				answer.Failure, s.rules.Failure = pluginhost.Clip(s.rules.Failure.Error()), nil
			}
			s.take(t, answer)
		}
	}
	if s.rules.Overrun != nil {
		s.setAside(s.rules.Overrun.Error())
	}
}
