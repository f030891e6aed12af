package fleet

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxFormulaBytes = 2000

var pluginNames = []string{"limits", "fairshare", "age", "size"}

// QueueSettings choose and weigh the plugins that order waiting tasks.
type QueueSettings struct {
	Plugins, Formula           string
	FairShare, Length, Width   time.Duration
	Age                        float64
	MaxTasks, MaxCPUs, MaxGPUs int
}

// UsageSettings say how the priority service counts.
type UsageSettings struct {
	HalfLife             time.Duration
	GPU, Core, MemoryGiB float64
}

// PluginNames lists the chosen plugins.
func (q QueueSettings) PluginNames() []string {
	return strings.FieldsFunc(q.Plugins, func(r rune) bool { return r == ',' || r == ' ' })
}

// Limits are those of every user.
func (q QueueSettings) Limits() *pb.Limits {
	return &pb.Limits{Tasks: uint32(q.MaxTasks), CpuMillis: uint32(q.MaxCPUs) * 1000, Gpus: uint32(q.MaxGPUs)}
}

func (s *Settings) queueTable() []setting {
	const year = 365 * 24 * time.Hour
	q, u := &s.Queue, &s.Usage
	return []setting{
		{"plugins", strings.Join(pluginNames, ","), "what orders the queue; with none, priority and creation alone", value{func() string { return q.Plugins }, q.setPlugins}},
		{"formula", "", "a CEL expression for further hours of head start", value{func() string { return q.Formula }, q.setFormula}},
		{"precedence.fairshare", "12h", "head start of the user who has used least of their share", duration(&q.FairShare, 0, year)},
		{"precedence.age", "1", "head start for each hour of waiting, in hours", number(&q.Age, 1000)},
		{"precedence.length", "6h", "head start for each halving of a predicted run time", duration(&q.Length, 0, year)},
		{"precedence.width", "1d", "head start of a task that needs the whole fleet", duration(&q.Width, 0, year)},
		{"backfill", "true", "lets later tasks start while an earlier one waits for room", flag(&s.Backfill)},
		{"preempt_after", "5m", "how long a subtask runs before one of a better priority may stop it", duration(&s.PreemptAfter, 0, year)},
		{"limit.tasks", "0", "subtasks that each user may run at once; 0 is no limit", count(&q.MaxTasks, 1_000_000)},
		{"limit.cpu", "0", "cores that each user's tasks may book at once", count(&q.MaxCPUs, 1_000_000)},
		{"limit.gpus", "0", "GPUs that each user's tasks may have at once", count(&q.MaxGPUs, 1_000_000)},
		{"half_life", "7d", "time in which past usage comes to count half", duration(&u.HalfLife, time.Second, year)},
		{"usage.gpu", "10", "what an hour of a GPU counts for", number(&u.GPU, 1e6)},
		{"usage.core", "1", "what an hour of a core counts for", number(&u.Core, 1e6)},
		{"usage.memory", "0.125", "what an hour of a GiB of memory counts for", number(&u.MemoryGiB, 1e6)},
	}
}

func (q *QueueSettings) setPlugins(text string) error {
	q.Plugins = strings.ToLower(text)
	chosen := slices.DeleteFunc(q.PluginNames(), func(name string) bool { return name == "none" })
	for _, name := range chosen {
		if !slices.Contains(pluginNames, name) {
			return fmt.Errorf("there is no plugin %.80q; %s", name, suggest.Hint(name, "plugins", pluginNames))
		}
	}
	q.Plugins = strings.Join(slices.DeleteFunc(slices.Clone(pluginNames), func(name string) bool { return !slices.Contains(chosen, name) }), ",")
	return nil
}

// setFormula leaves the compiling to the leader, so that no client links CEL.
func (q *QueueSettings) setFormula(text string) error {
	if q.Formula = text; len(text) > maxFormulaBytes {
		return fmt.Errorf("it is over %d bytes", maxFormulaBytes)
	}
	return nil
}
