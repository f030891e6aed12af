// Package plugins keeps a site's own priority plugins: rules, and programs that run apart from the leader.
//
// The queue never calls either kind. It reads their last answers, and a task for which one has none waits until it
// comes. Rules are evaluated within a budget for each step, and a program fetches its questions when it likes.
package plugins

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxPlugins = 8
	// stepBudget is what all rules may cost in one step, in CEL's units.
	stepBudget = 20_000
	watchEvery = time.Second
)

// Set is a site's plugins, as one leader knows them.
type Set struct {
	*commit.Commit
	work  *work.Work
	sites map[string]*site
	// Changed says that one has come or gone, so the queue must be made again. Replaying is set until it is whole.
	Changed, Replaying bool

	// clock stands still while the leader does, which is not a program's fault. It starts above zero.
	clock, tendedAt, watchedAt time.Duration
	revisions                  uint64
	refusals                   []refusal
}

// refusal is a program's, of a task that has yet to be failed.
type refusal struct {
	id     string
	number uint64
	why    string
}

// NewSet gives each program the whole of Patience to find this leader.
func NewSet(c *commit.Commit, work *work.Work) *Set {
	s := &Set{Commit: c, work: work, sites: map[string]*site{}, clock: 1, tendedAt: c.Now.Elapsed, Replaying: true}
	for _, record := range c.Doc.Plugins.All() {
		s.open(record)
	}
	return s
}

func (s *Set) open(record *pb.Plugin) {
	site := &site{set: s, name: record.GetName(), tasks: map[string]*task{}, unanswered: map[string]time.Duration{}}
	if s.sites[site.name] = site; record.GetRules() == nil {
		site.program = &program{heardAt: s.clock}
		return
	}
	var err error
	// A later release may have stored rules that this one cannot compile.
	if site.rules, err = queue.NewRules(record.GetRules(), s.Now.Wall); err != nil {
		site.rules = &queue.Rules{Overrun: fmt.Errorf("it does not compile: %w", err)}
	}
	if data := s.Doc.PluginData.Get(site.name); data != nil {
		_, _ = site.rules.Receive(data.GetJson()) // It was checked when it was pushed.
	}
}

func (s *Set) each(do func(*site)) {
	for _, name := range s.Doc.Plugins.IDs() {
		do(s.sites[name])
	}
}

// Plugins returns them for a queue, by name.
func (s *Set) Plugins() (plugins []queue.Plugin) {
	s.each(func(site *site) { plugins = append(plugins, queue.Plugin{Name: site.name, Plugin: site}) })
	return plugins
}

// Leave tells of the end of a task that the queue has not been given again since it was last made.
func (s *Set) Leave(id string) {
	for _, site := range s.sites {
		if t := site.tasks[id]; t != nil && t.stage != queue.Inactive {
			site.Enter(&t.Task, t.stage, queue.Inactive)
		}
	}
}

// Tend evaluates rules, watches programs, and fails the tasks that those have refused.
func (s *Set) Tend() {
	s.clock, s.tendedAt = s.clock+min(s.Now.Elapsed-s.tendedAt, watchEvery), s.Now.Elapsed
	watch := s.clock-s.watchedAt >= watchEvery
	if watch {
		s.watchedAt = s.clock
	}
	s.each(func(site *site) {
		if site.rules != nil {
			site.evaluate(stepBudget / uint64(len(s.sites)))
		} else if watch {
			site.watch()
		}
	})
	for ; len(s.refusals) > 0 && s.HasRoom(); s.refusals = s.refusals[1:] {
		if t := s.Doc.Tasks.Get(s.refusals[0].id); t.GetId() == s.refusals[0].number {
			s.work.Tasks.Refuse(t, s.refusals[0].why)
		}
	}
}

// Busy reports whether a task waits for rules that the next step can evaluate.
func (s *Set) Busy() bool {
	for _, site := range s.sites {
		if site.rules != nil && !site.aside() && len(site.unanswered) > 0 && site.changed.Len() > 0 {
			return true
		}
	}
	return false
}

func (s *Set) emit(name, how, actor, text string) {
	s.Emit(&pb.Event{Kind: "plugin." + how, Name: name, Actor: actor}, "the plugin %s %s", name, text)
}

// Change loads rules, takes data, or removes a plugin.
func (s *Set) Change(caller string, req *pb.PluginRequest) (*pb.WriteReply, error) {
	name := req.GetName()
	if req.GetRules() != nil {
		return s.load(caller, name, req.GetRules())
	}
	switch {
	case queue.IsBuiltIn(name):
		return nil, fleet.Refuse(fleet.Invalid,
			"%s is built in; the settings plugins and formula choose those, as in `sublet settings set plugins=age`", name)
	case s.sites[name] == nil:
		return nil, noPlugin(name, s.Doc.Plugins.IDs())
	case !req.GetRemove():
		return s.push(caller, s.sites[name], req.GetData())
	}
	s.Doc.Plugins.Delete(name)
	s.Doc.PluginData.Delete(name)
	delete(s.sites, name)
	s.Changed = true
	s.emit(name, "removed", caller, "is removed")
	return commit.Effect(name, "removed", ""), nil
}

func noPlugin(name string, known []string) error {
	return fleet.Refuse(fleet.NotFound, "there is no plugin %.80q; %s", name, suggest.Hint(name, "plugins", known))
}

func (s *Set) checkNew(name string) error {
	switch err := fleet.CheckName(name); {
	case err != nil:
		return fleet.Refuse(fleet.Invalid, "%v", err)
	case queue.IsBuiltIn(name):
		return fleet.Refuse(fleet.Conflict, "%s is the name of a built-in plugin; choose another", name)
	case len(s.sites) >= maxPlugins:
		return fleet.Refuse(fleet.Conflict,
			"the fleet has %d plugins of its own, which is the limit; remove one with `sublet plugin remove`", maxPlugins)
	}
	return nil
}

// load replaces earlier rules of the same name, and keeps their data.
func (s *Set) load(caller, name string, rules *pb.PluginRules) (*pb.WriteReply, error) {
	old, result := s.Doc.Plugins.Get(name), "updated"
	switch {
	case old == nil:
		if err := s.checkNew(name); err != nil {
			return nil, err
		}
		result = "loaded"
	case old.GetRules() == nil:
		return nil, fleet.Refuse(fleet.Conflict,
			"the plugin %s is a program; choose another name, or run `sublet plugin remove %[1]s`", name)
	case proto.Equal(old.GetRules(), rules) && old.GetSetAside() == "":
		return commit.Effect(name, "unchanged", ""), nil
	}
	if _, err := queue.NewRules(rules, s.Now.Wall); err != nil {
		problem := fleet.Refuse(fleet.Invalid, "%v", err)
		if field, ok := errors.AsType[*definition.FieldError](err); ok {
			problem.Key = field.Key
		}
		return nil, problem
	}
	s.store(&pb.Plugin{Name: name, Rules: rules, LoadedBy: caller, LoadedAt: s.Timestamp()})
	return commit.Effect(name, result, ""), nil
}

func (s *Set) store(record *pb.Plugin) {
	s.Doc.Plugins.Put(record)
	s.open(record)
	s.Changed, s.Replaying = true, true
	s.emit(record.GetName(), "loaded", record.GetLoadedBy(), "is loaded")
}

func (s *Set) push(caller string, site *site, text []byte) (*pb.WriteReply, error) {
	if len(text) > pluginhost.MaxDataBytes {
		return nil, fleet.Refuse(fleet.Invalid, "the data is %s as JSON, and the limit is %s; push only what %s uses",
			units.Size(uint64(len(text))), units.Size(pluginhost.MaxDataBytes), site.name)
	}
	var object map[string]any
	if err := json.Unmarshal(text, &object); err != nil || object == nil {
		return nil, fleet.Refuse(fleet.Invalid, `the data is no JSON object; push one such as {"ann": 2}`)
	}
	old := s.Doc.PluginData.Get(site.name)
	s.Doc.PluginData.Put(&pb.PluginData{
		Name: site.name, Json: text, Version: s.Version(), PushedBy: caller, PushedAt: s.Timestamp(),
	})
	s.emit(site.name, "pushed", caller, "has been given "+units.Size(uint64(len(text)))+" of data")
	if p := site.program; p != nil {
		if p.refused = ""; p.earlier == nil {
			p.earlier = old
		}
		return commit.Effect(site.name, "pushed", ""), nil
	}
	// The data may have been what made the rules too costly.
	if site.failure = ""; site.aside() {
		s.open(s.Doc.Plugins.Edit(site.record(), func(p *pb.Plugin) { p.SetAside = "" }))
		s.Changed = true
	} else {
		_, _ = site.rules.Receive(text) // It has just been checked.
		site.recomputeAll()
	}
	return commit.Effect(site.name, "pushed", ""), nil
}
