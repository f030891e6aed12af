package control

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/plugins"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (l *lab) loading(text string) *pb.PluginRequest {
	l.t.Helper()
	file, err := spec.ParsePlugin("test", []byte(text))
	if err != nil {
		l.t.Fatalf("%v", err)
	}
	return &pb.PluginRequest{Name: file.Name, Change: &pb.PluginRequest_Rules{Rules: file.Rules}}
}

func pushing(name, data string) *pb.PluginRequest {
	return &pb.PluginRequest{Name: name, Change: &pb.PluginRequest_Data{Data: []byte(data)}}
}

func removing(name string) *pb.PluginRequest {
	return &pb.PluginRequest{Name: name, Change: &pb.PluginRequest_Remove{Remove: true}}
}

func (l *lab) plugin(name string) *pb.PluginDetail {
	l.t.Helper()
	detail, err := l.state.Views.Plugin(l.state.Doc.Rights(fleet.Admin), name)
	if err != nil {
		l.t.Fatalf("%v", err)
	}
	return detail
}

func (l *lab) warnings() string {
	return strings.Join(l.state.Views.Queue(l.state.Doc.Rights("ann")).GetWarnings(), "\n")
}

func TestRulesRefuseHoldAndOrderByTheirData(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	l.do(l.loading(`
name: site
refuse: {when: hours == 11 && 2 * gpus != 2.0, why: it is too long}
depend: {name: audit, when: "name in data.?audits.orValue([])", why: it is being looked at}
unavailable: {when: "!(user in data)", why: its user has no grant}
precedence: data[user]`))
	l.has(l.writeAs("ann", l.submitting("name: t, time: 11h")).Error(), "the site plugin refuses it: it is too long")
	l.submitAs("ann", "name: a, slots: 4")
	l.submitAs("bob", "name: b, slots: 4")
	l.wantQueue("a:priority b:priority")
	longer := asking("a", fleet.Modify)
	longer.Modification.Time = durationpb.New(11 * time.Hour)
	l.refused(longer, "it is too long")
	l.has(l.why("a"), "the site plugin, as its user has no grant")

	l.do(pushing("site", `{"ann": 1, "bob": 5}`))
	l.wantQueue("b a")
	l.do(pushing("site", `{"ann": 1, "bob": 5, "audits": ["b"]}`))
	l.takeOver()
	l.wantQueue("a b:depend")
	l.has(l.why("b"), "it waits for audit (site plugin): it is being looked at")

	// Both keep the precedence that they have, though it is no longer available.
	l.do(pushing("site", `{}`))
	l.wantQueue("b a")
	l.do(removing("site"))
	l.wantQueue("a b")
	l.same(fmt.Sprint(l.state.Doc.Plugins.Len(), l.state.Doc.PluginData.Len()), "0 0")
}

func TestTheDeadlineExampleFollowsTheTime(t *testing.T) {
	text, err := os.ReadFile("../../../examples/plugins/deadlines.yaml")
	if err != nil {
		t.Fatal(err)
	}
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	l.do(l.loading(string(text)))
	l.submitAs("ann", "name: a, slots: 4")
	l.submitAs("bob", "name: b, slots: 4")
	l.wantQueue("a b")
	l.do(pushing("deadlines", fmt.Sprintf(`{"bob": %q}`, l.now.Wall.Add(30*time.Second).Format(time.RFC3339))))
	l.wantQueue("b a")
	l.pass(time.Minute)
	l.wantQueue("a b")
}

func TestOnlyAdminsChangePluginsAndOnlyWithinBounds(t *testing.T) {
	l := queueLab(t, "m1")
	for rules, want := range map[string]string{
		"name: p, precedence: gpu":                          "precedence: at character 1: undeclared reference to 'gpu'",
		"name: p, precedence: user":                         "must give a number",
		"name: p, refuse: {when: gpus, why: no}":            "refuse.1.when: it gives a double, and must give true or false",
		"name: p, refuse: {when: gpus > 1}":                 "refuse.1.why",
		"name: p, depend: {when: gpus > 1, why: no}":        "depend.1: has no name",
		"name: fairshare, precedence: 1":                    "built-in",
		"name: a.b, precedence: 1":                          "not a valid name",
		"name: p, precedence: " + strings.Repeat("1", 2001): "over 2000 bytes",
	} {
		l.refused(l.loading("{"+rules+"}"), want)
	}
	for i := range 8 {
		l.do(l.loading(fmt.Sprintf("{name: p%d, precedence: 1}", i)))
	}
	l.refused(l.loading("{name: p, precedence: 1}"), "which is the limit")
	l.refused(pushing("p0", "[1]"), "no JSON object")
	l.refused(pushing("p0", `{"a": "`+strings.Repeat("x", pluginhost.MaxDataBytes)+`"}`), "the limit is 256")
	l.refused(pushing("q0", "{}"), "there is no plugin")
	l.refused(removing("age"), "is built in")
	for _, req := range []WriteRequest{
		l.loading("{name: p0, precedence: 2}"), pushing("p0", "{}"), removing("p0"),
		PluginSync{&pb.PluginSync{Name: "mine", Instance: "a", Number: 1}},
	} {
		l.wantCode(l.writeAs("ann", req), fleet.Forbidden)
	}
	_, err := l.state.Views.Plugin(l.state.Doc.Rights("ann"), "p0")
	l.wantCode(err, fleet.Forbidden)
}

func TestARuleThatFailsIsSetAsideForThatTaskAlone(t *testing.T) {
	l := queueLab(t, "m1")
	l.do(l.loading(`
name: site
depend: [{name: odd, when: "labels['x'] == 'y'", why: no}, {name: bob, when: user == 'bob', why: he waits}]
precedence: double(labels['rush'])`))
	l.submitAs("ann", "name: a")
	l.submitAs("bob", "name: b")
	l.wantRunning("a")
	l.wantQueue("b:depend")
	view := l.plugin("site").GetPlugin()
	l.has(fmt.Sprintf("%s %d %s", view.GetState(), view.GetFailed(), view.GetTrouble()), "failing 2", "k/b", "no such key")
	l.same(fmt.Sprint(strings.Count(l.story(), "plugin.failed")), "1")
	for _, view := range l.state.Views.Plugins(l.state.Doc.Rights("ann")).GetPlugins() {
		l.same(view.GetTrouble(), "")
	}
}

func TestCostlyRulesAreSetAsideUntilTheirDataChanges(t *testing.T) {
	l := queueLab(t, "m1")
	l.do(l.loading(`{name: site, depend: {name: d, when: "data.n.all(a, data.n.all(b, a == b))", why: no}}`))
	l.do(pushing("site", `{"n": [1`+strings.Repeat(",1", 500)+`]}`))
	l.submitAs("ann", "name: a")
	l.wantRunning("a")
	l.takeOver()
	l.has(l.plugin("site").GetPlugin().GetTrouble(), "depend.1 takes over 10000 steps")
	l.has(l.warnings(), "the plugin site is set aside")
	l.do(pushing("site", `{"n": [1]}`))
	l.submitAs("ann", "name: b")
	l.wantQueue("b:depend")
}

// oneEach lets each user run one task and have one more waiting, and is told whom to favour.
type oneEach struct {
	plugin.Base
	active   map[string]int
	favoured string
	changed  bool
}

func (o *oneEach) Validate(t *plugin.Task) error {
	if o.active[t.User] > 1 {
		return errors.New("two are enough")
	}
	return nil
}

func (o *oneEach) Enter(t *plugin.Task, from, to plugin.Stage) {
	if t.Name == "fatal" {
		panic("lost count")
	}
	if o.changed = true; from == plugin.Inactive {
		o.active[t.User]++
	} else if to == plugin.Inactive {
		o.active[t.User]--
	}
}

func (o *oneEach) Dependencies(t *plugin.Task) ([]plugin.Dependency, error) {
	if t.Name == "odd" {
		panic("odd name")
	}
	if o.active[t.User] > 1 && !t.Started {
		return []plugin.Dependency{{Name: "other", Why: "one at a time"}}, nil
	}
	return nil, nil
}

func (o *oneEach) Standing(a plugin.Association) float64 {
	if strings.Contains(o.favoured, a.User) {
		return 5
	}
	return 0
}

func (o *oneEach) Receive(data []byte) (plugin.Recompute, error) {
	if strings.Contains(string(data), "bad") {
		return plugin.Recompute{}, errors.New("it is bad")
	}
	o.favoured = string(data)
	return plugin.Recompute{Standings: true}, nil
}

func (o *oneEach) Tick(time.Time) plugin.Recompute {
	defer func() { o.changed = false }()
	return plugin.Recompute{All: o.changed}
}

func (o *oneEach) Query() any { return o.active }

// served is a plugin's program, which gets on only when a test lets it.
type served struct {
	*lab
	host *pluginhost.Host
	req  *pb.PluginSync
}

func (l *lab) program(instance string) *served {
	host := pluginhost.New("one", instance, func() plugin.Plugin { return &oneEach{active: map[string]int{}} })
	return &served{l, host, host.Next(nil, l.now.Wall)}
}

// exchange sends each request twice, as a client does whose reply is late.
func (s *served) exchange() error {
	s.try(PluginSync{s.req})
	reply := s.try(PluginSync{s.req})
	if reply.Err == nil && s.req.GetFailure() == "" {
		s.req = s.host.Next(reply.Message.(*pb.PluginSyncReply), s.now.Wall)
	}
	return reply.Err
}

func (s *served) run() {
	s.t.Helper()
	for range 2 {
		s.pass(time.Second)
		for range 5 {
			s.wantCode(s.exchange(), 0)
		}
	}
}

func TestAProgramValidatesHoldsAndCountsAcrossATakeover(t *testing.T) {
	l := queueLab(t, "m1")
	program := l.program("a")
	program.run()
	l.story()
	l.submitAs("ann", "name: first")
	l.wantQueue("first:priority")
	l.has(l.why("first"), "waits for an answer from the one plugin")
	program.run()
	l.wantRunning("first")
	if story := l.story(); strings.Contains(story, "queue.") {
		t.Errorf("a brief wait for an answer is news: %s", story)
	}

	l.submitAs("ann", "name: second")
	l.submitAs("ann", "name: third")
	program.run()
	l.has(l.task("third").GetError().GetText(), "the one plugin refuses it: two are enough")
	l.do(asking("third", fleet.Retry))
	program.run()
	l.same(fleet.Word(l.task("third").GetState()), "failed")

	l.takeOver()
	program.run()
	l.wantQueue("second:depend")
	l.same(string(l.plugin("one").GetReport()), `{"ann":2}`)
	l.finish("first", 0)
	program.run()
	l.wantRunning("second")
}

func TestAProgramDoesNotRefuseWhatCameBeforeIt(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	for _, name := range []string{"a", "b", "c"} {
		l.submitAs("ann", "name: "+name+", slots: 4")
	}
	program := l.program("a")
	program.run()
	l.wantQueue("a:depend b:depend c:depend")
	l.do(removing("one"))
	l.wantQueue("a b c")
	l.wantCode(program.exchange(), fleet.NotFound)
}

func TestAProgramKeepsItsDataAndMayRefuseNew(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	program := l.program("a")
	program.run()
	l.submitAs("ann", "name: a, slots: 4")
	l.submitAs("bob", "name: b, slots: 4")
	l.do(pushing("one", `{"bob": 1}`))
	program.run()
	l.wantQueue("b a")
	l.do(pushing("one", `{"bad": 1}`))
	program.run()
	l.same(l.plugin("one").GetDataRefused(), "it is bad")
	l.takeOver()
	program.run()
	l.wantQueue("b a")
}

func TestWorkGoesOnWithoutAProgramThatHasGone(t *testing.T) {
	l := queueLab(t, "m1")
	program, standby := l.program("a"), l.program("b")
	program.run()
	l.wantCode(standby.exchange(), fleet.TryLater)
	l.submitAs("ann", "name: a")
	program.run()
	l.submitAs("ann", "name: held")
	program.run()
	l.submitAs("bob", "name: b")
	l.wantRunning("a")
	l.pass(plugins.Patience + time.Second)
	l.wantRunning("a b held")
	l.has(l.story(), "plugin.set_aside")
	l.has(l.plugin("one").GetPlugin().GetTrouble(), "has been silent")

	// A new leader does not wait for it again.
	l.takeOver()
	l.submit("name: c")
	l.wantRunning("a b c held")
	standby.run()
	l.has(l.story(), "plugin.restored")
	l.submitAs("bob", "name: later")
	standby.run()
	l.wantQueue("later:depend")
}

func TestWorkGoesOnWithoutAProgramThatNeverAnswers(t *testing.T) {
	l := queueLab(t, "m1")
	l.program("a").run()
	l.submitAs("ann", "name: a")
	// It is started again and again, and each time gets only as far as its first request.
	for i := range 3 {
		l.pass(4 * time.Second)
		l.wantCode(l.program(fmt.Sprint(i)).exchange(), 0)
	}
	l.wantRunning("a")
	l.has(l.plugin("one").GetPlugin().GetTrouble(), "left a task unanswered")
}

func TestAProgramThatPanics(t *testing.T) {
	l := queueLab(t, "m1")
	program := l.program("a")
	program.run()
	l.submitAs("ann", "name: odd")
	program.run()
	l.wantRunning("odd")
	l.has(l.plugin("one").GetPlugin().String(), "failing", "panic: odd name")
	l.submitAs("bob", "name: fatal")
	program.run()
	l.wantRunning("fatal odd")
	l.has(l.plugin("one").GetPlugin().String(), "set aside", "panic: lost count")
}

func TestALongQueueIsJudgedAPageAtATime(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	for batch := range 7 {
		req := &pb.ApplyRequest{}
		for i := range 100 {
			req.Definitions = append(req.Definitions,
				l.submitting(fmt.Sprintf("name: t%d-%d, slots: 4", batch, i)).GetDefinitions()...)
		}
		l.do(req)
	}
	l.do(l.loading("{name: rules, unavailable: {when: 'true', why: no}}"))
	l.same(fmt.Sprint(l.plugin("rules").GetPlugin().GetHolds()), "700")
	l.do(removing("rules"))
	program := l.program("a")
	program.run()
	l.same(string(l.plugin("one").GetReport()), `{"admin":701}`)
	l.same(fmt.Sprint(l.state.queue.Len(), l.plugin("one").GetPlugin().GetHolds()), "0 700")
}
