package work

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func showTask(out *cli.Page, work *pb.WorkDetail) {
	summary, t := work.GetSummary(), work.GetTask()
	out.Line("%s is a task: %s", work.GetName(), strings.TrimSuffix(summary.GetWords()+"; "+words.Progress(summary), "; "))
	out.Table("  ", taskRows(work)...)
	if !summary.GetSingle() {
		out.Line("")
		out.Table("", stepRows(t, work.GetRecipe())...)
	}
	if !summary.GetEnded() && len(work.GetPlacements()) > 0 {
		out.Line("")
		out.Table("", withItems(work, placementRows(work.GetPlacements()), work.GetPlacements())...)
	}
	if len(work.GetResults()) == 0 {
		return
	}
	rows := cli.Heading("INDEX|MEMBER|RESULT|ATTEMPT|FILES|END")
	for _, r := range work.GetResults() {
		rows = append(rows, []string{
			cli.Number(r.GetIndex()), r.GetMember(), words.Result(r), cli.Number(r.GetAttempt()),
			map[bool]string{true: "yes"}[r.GetOutput() != ""], r.GetDetail(),
		})
	}
	out.Line("")
	out.Table("", withItems(work, rows, work.GetResults())...)
	ended := summary.GetSucceed() + summary.GetFailed() + summary.GetCanceled()
	if listed := len(work.GetResults()); listed > 1 && listed < int(ended) {
		out.Line("These are %d of the %d that have ended, failures first; `sublet show %s/INDEX` shows another.",
			listed, ended, work.GetName())
	}
}

// withItems puts each subtask's line after its index, if its step has a list.
func withItems[T interface{ GetItem() string }](work *pb.WorkDetail, rows [][]string, subtasks []T) [][]string {
	const most = 60
	if work.GetTask().GetItems() == "" {
		return rows
	}
	rows[0] = slices.Insert(rows[0], 1, "ITEM")
	for i, subtask := range subtasks {
		item := []rune(subtask.GetItem())
		if len(item) > most && len(subtasks) > 1 {
			item = append(item[:most], '…')
		}
		rows[i+1] = slices.Insert(rows[i+1], 1, string(item))
	}
	return rows
}

func taskRows(work *pb.WorkDetail) [][]string {
	t, r, s := work.GetTask(), work.GetRecipe(), proto.CloneOf(work.GetRecipe().GetSpec())
	if work.GetSummary().GetSingle() {
		s.Command = r.GetSteps()[0].GetCommand()
	}
	rows := slices.DeleteFunc(definitionRows(work.GetProgram(), s),
		func(row []string) bool { return row[0] == "replicas" || row[0] == "ready" })
	when := func(show bool, text string) string { return map[bool]string{true: text}[show] }
	count := func(n uint32) string { return when(n > 0, cli.Number(n)) }
	rows = append(rows, [][]string{
		{"started", when(t.GetStartedAt() != nil, cli.Clock(t.GetStartedAt()))},
		{"ended", when(t.GetEndedAt() != nil, cli.Clock(t.GetEndedAt()))},
		{"key", when(t.GetKey() != work.GetName(), t.GetKey())},
		{"type", t.GetType()},
		{"scope", t.GetScope()},
		{"after", strings.Join(t.GetAfter(), ", ")},
		{"needs.paths", strings.Join(r.GetPaths(), ", ")},
		{"output", strings.Join(r.GetOutputs(), ", ")},
		{"time", when(r.GetTime().AsDuration() > 0, units.Duration(r.GetTime().AsDuration()))},
		{"retries", count(t.GetRetries())},
		{"max_members", count(t.GetMaxMembers())},
		{"per_member", count(t.GetPerMember())},
		{"max_runtime_slots", count(r.GetMaxRuntimeSlots())},
		{"idempotent", when(!r.GetIdempotent(), "no")},
		{"on_error", fleet.Word(t.GetOnError())},
		{"on_revert", words.Command(r.GetOnRevert())},
		{"meta", when(r.GetMeta() != "{}", fmt.Sprintf("%.200s", r.GetMeta()))},
		{"state", work.GetState()},
		{"failed", when(!work.GetSummary().GetSingle(), fleet.In(t.GetSubtasks(), fleet.SubFailed).String())},
		{"used", when(work.GetSummary().GetSingle(), words.Consumed(work.GetResults(), work.GetSpec().GetNeeds()))},
		{"first error", t.GetError().GetText()},
		{"then", t.GetRevertError()},
	}...)
	return slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })
}

func stepRows(t *pb.Task, r *pb.Recipe) [][]string {
	rows := cli.Heading("STEP|STATE|SUBTASKS|COMMAND")
	for i, step := range r.GetSteps() {
		state, subtasks := "", "one"
		switch at := uint32(i + 1); {
		case at < t.GetStep() || t.GetState() == fleet.Succeed:
			state = "done"
		case at == t.GetStep():
			state = "current"
		}
		switch {
		case step.GetArray() != "":
			subtasks = fmt.Sprintf("array %.40s", step.GetArray())
		case step.GetEach() != nil:
			subtasks = "each of " + units.Count(step.GetEach().GetCount(), "line")
		case len(step.GetGrid()) > 0:
			subtasks = "a grid of " + cli.Number(definition.Trials(step.GetGrid()))
		case len(step.GetPlan()) > 0:
			subtasks = fmt.Sprintf("planned by %.40s", words.Command(step.GetPlan()))
		}
		rows = append(rows, []string{step.GetName(), state, subtasks, fmt.Sprintf("%.80s", words.Command(step.GetCommand()))})
	}
	return rows
}

func showLosses(out *cli.Page, work *pb.WorkDetail) {
	tell := func(index uint32, interruptions []*pb.Interruption) {
		label := fmt.Sprint(work.GetName(), "/", index)
		for _, i := range interruptions {
			out.Line("%s: %s", label, words.Interruption(label, i))
		}
	}
	for _, p := range work.GetPlacements() {
		if p.GetSnapshotError() != "" {
			out.Line("%s/%d: its last snapshot failed: %s", work.GetName(), p.GetIndex(), p.GetSnapshotError())
		}
		// An ended task's placements are made from its results.
		if !work.GetSummary().GetEnded() {
			tell(p.GetIndex(), p.GetInterruptions())
		}
	}
	for _, r := range work.GetResults() {
		tell(r.GetIndex(), r.GetInterruptions())
	}
}
