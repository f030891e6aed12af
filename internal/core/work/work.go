// Package work says which placements each program, task, group and runner wants, and what follows when one ends. Its
// types call only those that come before them in Work.
package work

import (
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Work holds a type for each kind.
type Work struct {
	Records  *Records
	Groups   *Groups
	Programs *Programs
	Runners  *Runners
	Uses     *Uses
	Subtasks *Subtasks
	Tasks    *Tasks
	History  *History
	// Runs has how long each user's subtasks have taken.
	Runs *queue.History
}

// base is the packages that all kinds of work call.
type base struct {
	*commit.Commit
	view       sched.View
	members    *liveness.Tracker
	placements *placement.Lifecycle
	moves      *move.Moves
}

// New recalls from the document how long tasks have run.
func New(c *commit.Commit, view sched.View, rebalancer *sched.Rebalancer, members *liveness.Tracker,
	placements *placement.Lifecycle, moves *move.Moves, bounds *quota.Bounds,
) *Work {
	b := base{c, view, members, placements, moves}
	w := &Work{Records: &Records{c}, Groups: &Groups{b, rebalancer}, Runs: &queue.History{}}
	w.Programs, w.Runners = &Programs{b, w.Groups}, &Runners{b}
	w.Uses = &Uses{b, map[string]map[string]time.Duration{}}
	w.Subtasks = &Subtasks{
		b, w.Records, w.Groups, w.Runners, w.Uses, liveness.NewHealth(c), w.Runs, map[string]*time.Duration{},
	}
	w.Tasks = &Tasks{b, w.Records, w.Groups, w.Runners, w.Subtasks, bounds, map[string]*pb.Task{}, map[string]time.Time{}}
	w.History = &History{Commit: c, tasks: w.Tasks, bounds: bounds}
	w.History.recall(w.Runs)
	return w
}
