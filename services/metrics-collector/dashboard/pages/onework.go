package pages

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

type stepRow struct {
	*pb.Step
	State, Subtasks string
}

func stepsOf(work *pb.WorkDetail) (rows []stepRow) {
	t := work.GetTask()
	for i, step := range work.GetRecipe().GetSteps() {
		row := stepRow{step, "to come", "one subtask"}
		switch at := uint32(i + 1); {
		case at < t.GetStep() || t.GetState() == fleet.Succeed:
			row.State = "done"
		case at == t.GetStep():
			row.State = work.GetSummary().GetWords()
		}
		switch {
		case step.GetArray() != "":
			row.Subtasks = fmt.Sprintf("array %.40s", step.GetArray())
		case step.GetEach() != nil:
			row.Subtasks = "each of " + units.Count(step.GetEach().GetCount(), "line")
		case len(step.GetGrid()) > 0:
			row.Subtasks = fmt.Sprint("a grid of ", definition.Trials(step.GetGrid()))
		case len(step.GetPlan()) > 0:
			row.Subtasks = "as its plan says"
		}
		rows = append(rows, row)
	}
	return rows
}

type oneWorkPage struct {
	*Visit
	Work      *pb.WorkDetail
	Words     string
	Actions   []fleet.Cause
	Notes     []string
	Steps     []stepRow
	Subtasks  []subtaskRow
	HasItems  bool
	ItemsNote string
	Pager     pager
	Moves     []*pb.Move
	Log       viewer.LogPart
}

// OnlyIndex links to this page with the output of one index, or with "" of all. The list stays at its page.
func (p *oneWorkPage) OnlyIndex(index string) string { return p.link("index", index, "upto", "") }

// UpTo links to this page with the output that ends at a line, or with 0 the latest.
func (p *oneWorkPage) UpTo(line int) string {
	if line == 0 {
		return p.link("upto", "")
	}
	return p.link("upto", strconv.Itoa(line))
}

func drawOneWork(ctx context.Context, v *Visit) (Page, error) {
	keyspace, name := v.Request.PathValue("keyspace"), v.Request.PathValue("name")
	work, err := v.Own.Show(ctx, keyspace, name)
	if err != nil {
		return Page{}, err
	}
	p := &oneWorkPage{Visit: v, Work: work, Words: wordsOf(work.GetState(), work.GetSummary()), Steps: stepsOf(work)}
	for _, cause := range []fleet.Cause{fleet.Resume, fleet.Retry, fleet.Pause, fleet.Cancel} {
		if _, ok := fleet.Next(work.GetTask(), cause); ok && !v.ReadOnly {
			p.Actions = append(p.Actions, cause)
		}
	}
	extras, cancel := context.WithTimeout(ctx, 3*viewer.BriefWait)
	defer cancel()
	why, _ := v.Own.Why(extras, keyspace, name) // A later frame has what is slow to come.
	p.Notes = why.GetNotes()

	var index *uint32
	known := work.GetResults()
	if n, err := strconv.ParseUint(v.Query("index"), 10, 32); err == nil {
		index = new(uint32(n))
		one, _ := v.Own.Show(extras, keyspace, fmt.Sprint(work.GetName(), "/", n)) // Then its row says less.
		known = slices.Concat(known, one.GetResults())
	}
	p.addSubtasks(extras, known, why)
	upTo, _ := strconv.Atoi(v.Query("upto")) // Then it is the latest.
	p.Log = v.Own.LogOf(extras, work, index, max(upTo, 0))

	_ = v.Own.CatchUp(extras, v.Shared)
	_, moves := v.Own.Activity.Since(v.Now)
	for _, move := range slices.Backward(moves) {
		if move.GetKeyspace() == keyspace && slices.Contains(move.GetPrograms(), work.GetName()) &&
			len(p.Moves) < latestEvents &&
			!move.GetStartedAt().AsTime().Before(work.GetProgram().GetCreatedAt().AsTime()) {
			p.Moves = append(p.Moves, move)
		}
	}
	return Page{work.GetName(), "onework", p}, nil
}
