// Package plugin is what a priority plugin implements. The queue's own plugins, fair share among them, do so too.
//
// A site's plugin is a small program of its own, which runs on any machine where an admin has logged in:
//
//	c, err := client.Connect(client.Options{})
//	...
//	err = c.Plugins().Serve(ctx, "mine", func(context.Context) plugin.Plugin { return &mine{} })
//
// The leader never waits for it. A new task waits for its answer, but for no more than ten seconds: a plugin that is
// slower, or has gone, is set aside until it has caught up, and the queue goes on without it.
//
// A plugin needs no storage. It is made anew when it is loaded and after each change of leader, and is then given
// the data that was last pushed to it, and every active task. examples/plugins/gpucap is a whole one.
package plugin

import (
	"strings"
	"time"
)

// Plugin orders and holds back tasks, and keeps no queue. Embed Base to leave methods out.
//
// Its methods are called one at a time and must return quickly. They must not change a Task, and may keep it.
// Validate, Dependencies or Precedence may fail for one task, by a panic or an error as below. That method is then
// set aside for that task, and `sublet plugin list` says so. A panic in any other method ends the program.
type Plugin interface {
	// Validate refuses a task by returning the error that its user is to see. It comes before the task's Enter, and
	// again after a retry, a resumption or a modification of one that has never started. A task that a program
	// refuses fails without having started.
	Validate(t *Task) error
	// Enter tells of a change of stage, and is the place to count. Each active task first enters from Inactive, and
	// last to Inactive. A program may not hear of a stage that was over at once.
	Enter(t *Task, from, to Stage)
	// Dependencies lists what a task waits for. One is added by being listed, and removed by being left out the next
	// time. While it has any, none of the task's subtasks starts, and those that run carry on.
	Dependencies(t *Task) ([]Dependency, error)
	// Precedence gives a task's hours of head start. With Unavailable, a task that has none yet waits until it is
	// recomputed, and one that has keeps it.
	Precedence(t *Task) (hours float64, err error)
	// Standing gives further hours to all of an association's tasks.
	Standing(a Association) (hours float64)
	// Receive takes data that replaces the last whole: for a site's plugin, the JSON of `sublet plugin push`.
	// With an error it must keep what it had, and whoever pushed is told why.
	Receive(data []byte) (Recompute, error)
	// Tick is called several times a second, so that the plugin can follow the time and its own state.
	Tick(now time.Time) Recompute
	// Query returns what `sublet plugin query` shows, as a value for encoding/json.
	Query() any
}

// Recompute says whose answers may have changed. A task is also asked about whenever it changes itself.
type Recompute struct {
	// Tasks holds ids, and All stands for every task. Many are gone through a few at a time.
	Tasks []string
	All   bool
	// Standings asks for that of every association.
	Standings bool
}

// Stage is where a task is on its way through the queue.
type Stage string

// A task that runs, and has more subtasks waiting, is in Sched. One that is paused or has ended is Inactive.
const (
	Inactive Stage = ""
	Depend   Stage = "depend"
	Priority Stage = "priority"
	Sched    Stage = "sched"
	Run      Stage = "run"
)

// Association is a user in an account. The empty account is the root.
type Association struct{ User, Account string }

// Task is what a plugin sees of one: its current step, without its environment.
type Task struct {
	Association
	// ID is unique among the active tasks, and Number counts up with their creation.
	ID     string
	Number uint64
	// Kind is the task's type.
	Keyspace, Name, Kind string
	// Labels are KEY=VALUE. A program gets the first 4 KiB of the Command.
	Labels, Command []string
	// Priority comes before any precedence, and a lower one goes first.
	Priority int
	// These are for each subtask, and Ranks of those start together.
	CPU, MemoryGiB float64
	GPUs, Ranks    int
	// Time is each subtask's limit, and Predicted how long it is expected to run. Either may be zero.
	Time, Predicted time.Duration
	// Width is the share of the fleet that its next start takes.
	Width float64
	// Since is its submission or, once it has Started, its latest start.
	Submitted, Since time.Time
	Started          bool
}

// Label returns the value of one, or "".
func (t *Task) Label(key string) string {
	for _, term := range t.Labels {
		if value, ok := strings.CutPrefix(term, key+"="); ok {
			return value
		}
	}
	return ""
}

// Dependency is something that a task waits for. Its user is shown both the name and why.
type Dependency struct{ Name, Why string }

// Unavailable is the error by which Precedence says why it has no answer yet, as in "ann has no quota".
type Unavailable string

func (u Unavailable) Error() string { return string(u) }

// Base is a plugin that has no opinion.
type Base struct{}

// Validate takes anything.
func (Base) Validate(*Task) error { return nil }

// Enter does nothing.
func (Base) Enter(*Task, Stage, Stage) {}

// Dependencies lists none.
func (Base) Dependencies(*Task) ([]Dependency, error) { return nil, nil }

// Precedence is zero.
func (Base) Precedence(*Task) (float64, error) { return 0, nil }

// Standing is zero.
func (Base) Standing(Association) float64 { return 0 }

// Receive ignores the data.
func (Base) Receive([]byte) (Recompute, error) { return Recompute{}, nil }

// Tick asks for nothing.
func (Base) Tick(time.Time) Recompute { return Recompute{} }

// Query shows nothing.
func (Base) Query() any { return nil }
