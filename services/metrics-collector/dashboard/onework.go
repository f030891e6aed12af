package dashboard

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/sublet/sublet/internal/fleet"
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

type placementRow struct {
	*pb.PlacementView
	Why *pb.PlacementExplanation
}

type oneWorkPage struct {
	*visit
	Work       *pb.WorkDetail
	Words      string
	Actions    []fleet.Cause
	Notes      []string
	Steps      []stepRow
	Placements []placementRow
	Pager      pager
	Moves      []*pb.Move
	Log        []line
	LogNote    string
}

func (p *oneWorkPage) addPlacements(why *pb.Explanation) {
	if p.Work.GetSummary().GetEnded() {
		return
	}
	var placements []*pb.PlacementView
	placements, p.Pager = paged(p.visit, p.Work.GetPlacements(), rowsPerPage)
	for _, placement := range placements {
		row := placementRow{PlacementView: placement}
		if i := slices.IndexFunc(why.GetPlacements(), func(e *pb.PlacementExplanation) bool { return e.GetIndex() == placement.GetIndex() }); i >= 0 {
			row.Why = why.GetPlacements()[i]
		}
		p.Placements = append(p.Placements, row)
	}
}

func drawOneWork(ctx context.Context, v *visit) (page, error) {
	keyspace, name := v.request.PathValue("keyspace"), v.request.PathValue("name")
	work, err := recall(ctx, v.own, "show "+keyspace+" "+name, func(ctx context.Context) (*pb.WorkDetail, error) { return v.own.In(keyspace).Show(ctx, name) })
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
	p.addPlacements(why)

	var index *uint32
	if n, err := strconv.ParseUint(v.Query("index"), 10, 32); err == nil {
		index = new(uint32(n))
	}
	p.Log, p.LogNote = v.own.logOf(extras, work, index)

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
