package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// newSharedLab has subtasks succeed at once, with files if their name says so, unless it says that they are slow.
func newSharedLab(t *testing.T, caps map[string]string) *lab {
	l := newLab(t, "m1")
	if caps != nil {
		l.do(&pb.SetRequest{Values: caps})
	}
	l.fate = func(run *fakeRun) *pb.Outcome {
		switch name := run.order.GetName(); {
		case strings.HasPrefix(name, "slow"):
			return nil
		case strings.HasPrefix(name, "files"):
			return &pb.Outcome{Succeeded: true, Exited: true, Output: someManifest}
		}
		return exit(0)
	}
	return l
}

// floodOf submits tasks in the keyspace flood.
func (l *lab) floodOf(tasks ...string) *pb.ApplyRequest {
	req := &pb.ApplyRequest{}
	for _, task := range tasks {
		def := l.submitting(task).GetDefinitions()[0]
		def.Program.Keyspace, req.Definitions = "flood", append(req.Definitions, def)
	}
	return req
}

func (l *lab) flood(tasks ...string) {
	l.t.Helper()
	for _, task := range tasks {
		l.do(l.floodOf(task))
		l.pass(time.Second)
	}
	l.pass(time.Second)
}

func (l *lab) fetch(id string) {
	t := l.state.Doc.Tasks.Get(id)
	l.do(&pb.FetchedRequest{Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName(), EndedAt: t.GetEndedAt()})
	l.pass(2 * time.Second)
}

func (l *lab) wantTasks(want string) {
	l.t.Helper()
	l.same(strings.Join(l.state.Doc.Tasks.IDs(), " "), want)
}

func TestTenThousandSmallTasksPushOutOnlyTheirOwn(t *testing.T) {
	l := newSharedLab(t, nil)
	l.submit("name: files")
	l.fetch("k.files")
	model := l.floodOf("name: x").GetDefinitions()[0]
	for batch := range 101 {
		req := &pb.ApplyRequest{}
		for i := range 100 {
			def := proto.CloneOf(model)
			def.Program.Name, req.Definitions = fmt.Sprintf("t%03d-%02d", batch, i), append(req.Definitions, def)
		}
		l.do(req)
		l.pass(2 * pace)
		l.events = nil
	}
	l.pass(3 * time.Second)
	tasks := l.state.Doc.Tasks
	if l.task("files") == nil || tasks.Len() != 10_000 || tasks.Get("flood.t000-00") != nil ||
		tasks.Get("flood.t100-99") == nil {
		t.Errorf("%d tasks are left, from %s, and the colleague's is %v", tasks.Len(), tasks.IDs()[0], l.task("files"))
	}
}

func TestWhatWasNeverFetchedStaysAndNewWorkIsRefused(t *testing.T) {
	l := newSharedLab(t, map[string]string{"cap.history": "2"})
	l.flood("name: files1", "name: files2", "name: files3")
	l.takeOver()
	l.refused(l.floodOf("name: more"), "3 ended tasks whose files were never fetched", "cap.history is 2",
		"`sublet delete files1 files2 files3`")
	l.submit("name: files")
	l.wantTasks("flood.files1 flood.files2 flood.files3 k.files")

	l.fetch("flood.files2")
	l.fetch("flood.files3")
	l.flood("name: more")
	l.wantTasks("flood.files1 flood.files3 flood.more k.files")
	l.now.Wall = l.now.Wall.Add(fleet.KeepHistoryFor)
	l.pass(2 * time.Second)
	l.wantTasks("flood.files1 k.files")

	// Whoever fetches late still has time to read the log, or to fetch again.
	l.fetch("flood.files1")
	l.fetch("k.files")
	l.now.Wall = l.now.Wall.Add(fleet.KeepHistoryFor - time.Hour)
	l.takeOver()
	l.fetch("k.files")
	l.wantTasks("flood.files1 k.files")
	l.now.Wall = l.now.Wall.Add(time.Hour)
	l.pass(2 * time.Second)
	l.wantTasks("")
	if _, total := l.state.Doc.Holdings.Of(""); total != (fleet.Holding{}) {
		t.Errorf("an empty document holds %+v", total)
	}
}

func TestARetryMakesFilesUnfetchedAgain(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t")
	l.end(&pb.Outcome{ExitCode: 1, Exited: true, Output: someManifest}, all)
	stale := &pb.FetchedRequest{Keyspace: "k", Name: "t", EndedAt: l.task("t").GetEndedAt()}
	l.do(stale)
	l.same(fmt.Sprint(l.task("t").GetFetched()), "true")
	l.ask(fleet.Retry)
	l.do(stale)
	l.same(fmt.Sprint(fleet.Ended(l.task("t")), l.task("t").GetFetched()), "true false")
}

func TestResultsAreBoundedAndPushOutNoHistory(t *testing.T) {
	l := newSharedLab(t, map[string]string{"cap.results": "64KiB", "cap.history_size": "16KiB"})
	l.submit("name: files")
	l.fetch("k.files")
	l.flood("name: old", "name: files, array: 1-1000%20")
	l.pass(30 * time.Second)
	wide := l.state.Doc.Tasks.Get("flood.files")
	if own, _ := l.state.Doc.Holdings.Of("flood"); own.ResultBytes > 64<<10 || fleet.Ended(wide) ||
		l.state.Doc.Placed("flood.files") > 0 {
		t.Fatalf("it holds %+v, with %v", own, wide.GetSubtasks())
	}
	now, change := l.state.queue.ExplainHold(wide)
	l.has(now+change, "the results of keyspace flood", "share of cap.results is 48KiB", "`sublet delete files`")
	l.refused(l.floodOf("name: more"), "cap.results")
	l.submit("name: files2")
	l.same(reason.TaskState(l.task("files2")), "ok")
	l.wantTasks("flood.files flood.old k.files k.files2")

	l.do(&pb.SetRequest{Values: map[string]string{"cap.results": "1MiB"}})
	l.pass(30 * time.Second)
	l.same(reason.TaskState(l.state.Doc.Tasks.Get("flood.files")), "ok")
	l.fetch("flood.files")
	l.wantTasks("k.files k.files2")
}

func TestWorkThatIsHeldBackCanStillBeCancelled(t *testing.T) {
	l := newSharedLab(t, nil)
	l.fate = func(*fakeRun) *pb.Outcome { return nil }
	l.submit("name: t, on_revert: [undo]")
	l.do(l.submitting("name: waits, priority: 1, begin: 2030-01-01T00:00:05Z"))
	l.wantCode(l.writeAs(fleet.Metrics, &pb.StoreReport{Full: []string{"k"}}), 0)
	l.pass(3 * time.Second)
	l.has(l.why("waits"), "fill its share of the store")
	l.refused(l.submitting("name: more"), "fill its share of the store")
	l.ask(fleet.Cancel)
	l.end(exit(0), stage(fleet.RevertStage))
	l.same(reason.TaskState(l.task("t"))+" "+reason.TaskState(l.task("waits")), "cancelled pending")
	l.pass(storeReportLasts)
	l.same(reason.TaskState(l.task("waits")), "running")
}

func TestACrowdedStoreCostsOnlyItsKeyspacesFetchedFiles(t *testing.T) {
	l := newSharedLab(t, nil)
	l.submit("name: files")
	l.flood("name: bare", "name: files1", "name: files2", "name: files3")
	for _, id := range []string{"k.files", "flood.files2", "flood.files3"} {
		l.fetch(id)
	}
	report := &pb.StoreReport{Crowded: []string{"flood"}}
	l.wantCode(l.try(report).Err, fleet.Forbidden)
	for _, left := range []string{"flood.files3 ", "", ""} {
		l.wantCode(l.writeAs(fleet.Metrics, report), 0)
		l.pass(time.Second)
		l.wantTasks("flood.bare flood.files1 " + left + "k.files")
	}
}

func TestWaitingTasksAreDivided(t *testing.T) {
	l := newSharedLab(t, map[string]string{"cap.waiting": "4"})
	l.flood("name: slow1", "name: slow2", "name: slow3")
	l.refused(l.floodOf("name: slow4", "name: slow5"), "5 tasks yet to end", "cap.waiting is 4")
	l.flood("name: slow4")
	l.submit("name: slow1")
	l.submit("name: slow2")
	l.refused(l.submitting("name: slow3"), "cap.waiting is 2")
}

func TestDefinitionsAreDividedAndCannotGrowPastTheirShare(t *testing.T) {
	l := newSharedLab(t, map[string]string{"cap.definitions": "64KiB"})
	long := strings.Repeat("x", 20<<10)
	l.start("name: p")
	l.submit("name: slow")
	l.flood("name: slow, env: {A: " + long[:15<<10] + "}")
	l.refused(l.floodOf("name: more, env: {A: "+long+"}"), "cap.definitions", "`sublet delete slow`")
	l.submit("name: small")
	l.refused(l.applying("name: p, env: {A: "+long+"}"), "cap.definitions")
	l.refused(l.submitting(`name: escaped, env: {A: "`+strings.Repeat(`\x01`, 2<<10)+`"}`), "cap.definitions")
	grow := asking("slow", fleet.Modify)
	grow.Modification.Meta = new(`"` + long + `"`)
	l.refused(grow, "cap.definitions")
	l.do(&pb.SetRequest{Values: map[string]string{"cap.definitions": "16KiB"}})
	l.apply("name: p, replicas: 2")
}

func TestABacklogOfEventsSlowsOnlyItsKeyspace(t *testing.T) {
	l := newSharedLab(t, nil)
	l.step(EventBacklog{[]string{"flood"}})
	l.wantCode(l.try(l.floodOf("name: t")).Err, fleet.Busy)
	l.submit("name: t")
	l.do(l.floodOf("name: t"))
}

func TestReceiptsOutlastAFloodOfWrites(t *testing.T) {
	l := newLab(t, "m1")
	l.enrolling(&pb.InviteRequest{Role: pb.Role_ROLE_USER, Name: "flood"})
	l.do(l.floodOf("name: t"))
	first := l.submitting("priority: 9")
	first.Key = "first"
	l.do(first)
	n := 0
	write := func() error {
		n++
		change := &pb.Modification{Retries: new(uint32(n % 2))}
		return l.writeAs("flood", &pb.TaskRequest{
			Key: fmt.Sprint(n), Keyspace: "flood", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY,
			Modification: change,
		})
	}
	for range 1000 {
		l.wantCode(write(), 0)
	}
	l.takeOver()
	l.pass(time.Minute)
	l.do(first)
	l.same(fmt.Sprint(l.state.Doc.Tasks.Len(), l.state.Doc.Receipts.Get(fleet.ReceiptID("flood", "1")) != nil),
		"2 true")

	// Large answers stand in for a hundred thousand small ones.
	for i := range maxReceiptBytes / 4 * 3 >> 20 {
		l.state.receipts.Store(fmt.Sprint("large", i), "flood", commit.Effect(strings.Repeat("x", 1<<20), "", ""))
	}
	l.wantCode(write(), fleet.TryLater)
	second := l.submitting("priority: 9")
	second.Key = "second"
	l.do(second)
	l.pass(keepReceiptsFor + 5*time.Second)
	l.wantCode(write(), 0)
	l.do(first)
	if tasks, receipts := l.state.Doc.Tasks.Len(), l.state.Doc.Receipts.Len(); tasks != 3 || receipts > 10 {
		t.Errorf("there are %d tasks and %d receipts", tasks, receipts)
	}
}
