// Package queue orders waiting tasks: by priority, then by a precedence that plugins give, then by age.
//
// It does no I/O and reads no clock. A precedence is in hours of head start, and is a term for the task plus a term for
// its user's account, so new fair shares reorder accounts and never tasks.
package queue

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// These are as plugins know them.
type (
	// Stage is where a task is on its way through the queue.
	Stage = plugin.Stage
	// Association is a user in an account.
	Association = plugin.Association
)

// The stages.
const (
	Inactive = plugin.Inactive
	Depend   = plugin.Depend
	Priority = plugin.Priority
	Sched    = plugin.Sched
	Run      = plugin.Run
)

// Asked is the precedence of a task for which an answer is on its way. Such a wait is brief, and no news.
const Asked = plugin.Unavailable("it has yet to answer")

// Ticket is what plugins see of a task, and the records that it comes from.
type Ticket struct {
	plugin.Task
	Work  *pb.Program
	Needs *pb.Needs
	// Reverting is set while it clears up after itself, which no dependency may hold back.
	Reverting bool
}

// Running is what each association's tasks have booked.
type Running func() map[Association]fleet.Bookings

// Plugin is one in the queue. It runs in the leader's loop, and must never block.
type Plugin struct {
	Name string
	plugin.Plugin
}

// IsBuiltIn reports whether a name is that of one of sublet's own plugins, whether or not it is in use.
func IsBuiltIn(name string) bool {
	return name == formulaName || slices.Contains(fleet.DefaultSettings().Queue.PluginNames(), name)
}

// Plugins makes the built-in ones that the settings choose. Ages count from epoch.
func Plugins(doc *fleet.Document, epoch time.Time) (plugins []Plugin) {
	s := doc.Settings().Queue
	for _, name := range s.PluginNames() {
		switch name {
		case "limits":
			plugins = append(plugins, Plugin{name, limits{doc: doc}})
		case FairShareName:
			plugins = append(plugins, Plugin{name, &FairShare{doc: doc}})
		case "age":
			plugins = append(plugins, Plugin{name, age{epoch: epoch, weight: s.Age}})
		case "size":
			plugins = append(plugins, Plugin{name, &size{settings: s, waiting: map[string]int{}}})
		}
	}
	if s.Formula != "" {
		plugins = append(plugins, Plugin{formulaName, newFormula(s.Formula)})
	}
	return plugins
}
