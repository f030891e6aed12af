// Package queue orders waiting tasks: by priority, then by a precedence that plugins give, then by age.
//
// It does no I/O and reads no clock. A precedence is in hours of head start, and is a term for the task plus a term for
// its user's account, so new fair shares reorder accounts and never tasks.
package queue

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Stage is where a task is on its way through the queue.
type Stage string

// A task that is running and has more subtasks waiting is in Sched. One that is paused or has ended is Inactive.
const (
	Inactive Stage = ""
	Depend   Stage = "depend"
	Priority Stage = "priority"
	Sched    Stage = "sched"
	Run      Stage = "run"
)

// Association is a user in an account. The empty account is the root.
type Association struct{ User, Account string }

// Ticket is what plugins see of a task.
type Ticket struct {
	Association
	// ID names the task in the document, and Number counts up with its creation.
	ID     string
	Number uint64
	Work   *pb.Program
	Type   string
	Needs  *pb.Needs
	// Time is each subtask's limit, or zero.
	Time time.Duration
	// Since is its submission or, once it has Started, its latest start.
	Since   time.Time
	Started bool
	// Width is the share of the fleet that its next start takes.
	Width float64
}

// Running is what each association's tasks have booked.
type Running func() map[Association]fleet.Bookings

// Recompute is what a plugin asks for after its data has changed.
type Recompute struct {
	// Accounts asks for the terms of these associations, and AllAccounts for all of them.
	Accounts    []Association
	AllAccounts bool
	// Tasks asks for every task's term too. That is done a little at a time.
	Tasks bool
}

// Plugin runs in the leader's loop, and must never block. It keeps no queue. Embed Base to leave methods out.
type Plugin interface {
	Name() string
	// Validate may refuse a submission.
	Validate(t *Ticket) error
	// Enter tells of every change of stage.
	// After a takeover, or a change of plugins, each active task enters from Inactive.
	Enter(t *Ticket, from, to Stage)
	// Precedence gives a task's term, or says why it is unavailable. The task then waits until a Recompute.
	Precedence(t *Ticket) (hours float64, unavailable string)
	// Standing gives the term for all of an association's tasks.
	Standing(a Association) (hours float64)
	// Allow says how many more of a task's subtasks may start, and why no more.
	Allow(t *Ticket, running Running) (most int, why string)
	// Receive is its endpoint for outside data, and ignores what is not meant for it.
	Receive(data proto.Message) Recompute
}

// Base is a plugin that has no opinion.
type Base struct{}

// Validate takes anything.
func (Base) Validate(*Ticket) error { return nil }

// Enter does nothing.
func (Base) Enter(*Ticket, Stage, Stage) {}

// Precedence is zero.
func (Base) Precedence(*Ticket) (float64, string) { return 0, "" }

// Standing is zero.
func (Base) Standing(Association) float64 { return 0 }

// Allow sets no limit.
func (Base) Allow(*Ticket, Running) (int, string) { return fleet.MaxSubtasks, "" }

// Receive ignores everything.
func (Base) Receive(proto.Message) Recompute { return Recompute{} }

// Plugins makes those that the settings choose. Ages count from epoch.
func Plugins(doc *fleet.Document, history *History, epoch time.Time) (plugins []Plugin) {
	s := doc.Settings().Queue
	for _, name := range s.PluginNames() {
		switch name {
		case "limits":
			plugins = append(plugins, limits{doc: doc})
		case "fairshare":
			plugins = append(plugins, newFairShare(doc))
		case "age":
			plugins = append(plugins, age{epoch: epoch, weight: s.Age})
		case "size":
			plugins = append(plugins, &size{settings: s, history: history, waiting: map[string]int{}})
		}
	}
	if s.Formula != "" {
		plugins = append(plugins, newFormula(s.Formula, history))
	}
	return plugins
}
