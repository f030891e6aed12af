package client

import (
	"context"
	"maps"
	"slices"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Trial is how one subtask of a step stands.
type Trial struct {
	Index uint32
	// Values are those of the table's Keys.
	Values []string
	State  pb.SubtaskState
	Member string
	// Result is nil until it has ended, and for a subtask of a large step that left nothing.
	Result *pb.Result
}

// Trials are the subtasks of one step, in order of index.
type Trials struct {
	Step *pb.Step
	// Keys are those of the step's grid, or "item" for a step with a list.
	Keys []string
	Rows []Trial
}

// Trials lists the subtasks of NAME or NAME/RANGE in a step. With "" that is the last step reached which has an array,
// a list or a grid, or else the current one.
func (c *Client) Trials(ctx context.Context, selection, step string) (*Trials, error) {
	name, named, err := fleet.ParseSelection(selection)
	if err != nil {
		return nil, err
	}
	work, err := c.Show(ctx, name)
	if err != nil {
		return nil, err
	}
	// They are read after the states, so that no subtask has ended without one.
	results, err := c.Results(ctx, name)
	if err != nil {
		return nil, err
	}
	at, err := trialsStep(work, step)
	if err != nil {
		return nil, err
	}
	table, ended := &Trials{Step: work.GetRecipe().GetSteps()[at]}, map[uint32]*pb.Result{}
	for _, r := range results {
		if r.GetStep() == table.Step.GetName() {
			ended[r.GetIndex()] = r
		}
	}
	subtasks, list := work.GetTask().GetSubtasks(), work.GetTask().GetItems()
	if uint32(at+1) < work.GetTask().GetStep() {
		subtasks, list = &pb.Subtasks{Succeed: pastIndexes(table.Step, ended)}, table.Step.GetEach().GetManifest()
		work.Placements = nil
	}
	indexes := fleet.Indexes(subtasks)
	if named != nil {
		indexes = indexes.Within(named)
	}
	switch {
	case named != nil && len(indexes) == 0:
		return nil, fleet.Refuse(fleet.NotFound, "%s has no subtask in %s; `sublet results %[1]s` lists them", name, named)
	case indexes.Len() > definition.MaxTrials:
		return nil, fleet.Refuse(fleet.Invalid, "%s has more than %d subtasks; name some, as in %[1]s/0-999",
			name, definition.MaxTrials)
	}
	table.addRows(work, subtasks, indexes, ended)
	return table, c.addLines(ctx, table, work.GetKeyspace(), list)
}

func trialsStep(work *pb.WorkDetail, name string) (int, error) {
	reached := work.GetRecipe().GetSteps()[:work.GetTask().GetStep()]
	var names []string
	for i, step := range slices.Backward(reached) {
		if names = append(names, step.GetName()); step.GetName() == name || name == "" && fleet.Fans(step) {
			return i, nil
		}
	}
	if name != "" {
		return 0, fleet.Refuse(fleet.NotFound, "%s has reached no step %.80q; %s",
			work.GetName(), name, suggest.Hint(name, "steps", names))
	}
	return len(reached) - 1, nil
}

// pastIndexes returns the subtasks of a step that is over. Of one that was planned, only its results tell.
func pastIndexes(step *pb.Step, ended map[uint32]*pb.Result) (indexes fleet.Ranges) {
	switch {
	case step.GetArray() != "":
		indexes, _, _ = fleet.ParseArray(step.GetArray()) // It was checked when it was submitted.
	case step.GetEach() != nil:
		indexes = fleet.Span(0, step.GetEach().GetCount())
	case len(step.GetPlan()) == 0:
		indexes = fleet.Span(0, definition.Trials(step.GetGrid()))
	case len(ended) > 0:
		indexes = fleet.Span(0, slices.Max(slices.Collect(maps.Keys(ended)))+1)
	}
	return indexes
}

func (t *Trials) addRows(
	work *pb.WorkDetail, subtasks *pb.Subtasks, indexes fleet.Ranges, ended map[uint32]*pb.Result,
) {
	for _, axis := range t.Step.GetGrid() {
		t.Keys = append(t.Keys, axis.GetKey())
	}
	members := map[uint32]string{}
	for _, p := range work.GetPlacements() {
		members[p.GetIndex()] = p.GetMember()
	}
	for index := range indexes.All() {
		row := Trial{Index: index, Values: definition.GridValues(t.Step.GetGrid(), index), Member: members[index]}
		// One that is being tried again still has the result of its last try.
		if row.State = fleet.StateOf(subtasks, index); ended[index].GetState() == row.State && row.State != fleet.SubRunning {
			row.Result, row.Member = ended[index], ended[index].GetMember()
		}
		t.Rows = append(t.Rows, row)
	}
}

// addLines gives each row its line of a stored list, if there is one.
func (c *Client) addLines(ctx context.Context, t *Trials, keyspace, list string) error {
	if list == "" {
		return nil
	}
	const atOnce = 1000
	t.Keys = []string{"item"}
	for rows := range slices.Chunk(t.Rows, atOnce) {
		var indexes []uint32
		for _, row := range rows {
			indexes = append(indexes, row.Index)
		}
		lines, err := c.Items(ctx, &pb.WorkDetail{Keyspace: keyspace, Task: &pb.Task{Items: list}}, indexes)
		if err != nil {
			return err
		}
		for i, row := range rows {
			rows[i].Values = []string{lines[row.Index]}
		}
	}
	return nil
}
