package dashboard

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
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
		case len(step.GetPlan()) > 0:
			row.Subtasks = "as its plan says"
		}
		rows = append(rows, row)
	}
	return rows
}

type oneWorkPage struct {
	*visit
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
	Log       logPart
}

func (v *viewer) show(ctx context.Context, keyspace, name string) (*pb.WorkDetail, error) {
	return recall(ctx, v, "show "+keyspace+" "+name, func(ctx context.Context) (*pb.WorkDetail, error) {
		return v.In(keyspace).Show(ctx, name)
	})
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

func drawOneWork(ctx context.Context, v *visit) (page, error) {
	keyspace, name := v.request.PathValue("keyspace"), v.request.PathValue("name")
	work, err := v.own.show(ctx, keyspace, name)
	if err != nil {
		return page{}, err
	}
	p := &oneWorkPage{visit: v, Work: work, Words: wordsOf(work.GetState(), work.GetSummary()), Steps: stepsOf(work)}
	for _, cause := range []fleet.Cause{fleet.Resume, fleet.Retry, fleet.Pause, fleet.Cancel} {
		if _, ok := fleet.Next(work.GetTask(), cause); ok && !v.ReadOnly {
			p.Actions = append(p.Actions, cause)
		}
	}
	extras, cancel := context.WithTimeout(ctx, 3*hurry)
	defer cancel()
	why, _ := v.own.why(extras, keyspace, name) // A later frame has what is slow to come.
	p.Notes = why.GetNotes()

	var index *uint32
	known := work.GetResults()
	if n, err := strconv.ParseUint(v.Query("index"), 10, 32); err == nil {
		index = new(uint32(n))
		one, _ := v.own.show(extras, keyspace, fmt.Sprint(work.GetName(), "/", n)) // Then its row says less.
		known = slices.Concat(known, one.GetResults())
	}
	p.addSubtasks(extras, known, why)
	upTo, _ := strconv.Atoi(v.Query("upto")) // Then it is the latest.
	p.Log = v.own.logOf(extras, work, index, max(upTo, 0))

	_ = v.catchUp(extras)
	_, moves := v.own.past.since(v.Now)
	for _, move := range slices.Backward(moves) {
		if move.GetKeyspace() == keyspace && slices.Contains(move.GetPrograms(), work.GetName()) && len(p.Moves) < latestEvents &&
			move.GetVersion() >= work.GetProgram().GetSerial() {
			p.Moves = append(p.Moves, move)
		}
	}
	return page{work.GetName(), "onework", p}, nil
}
