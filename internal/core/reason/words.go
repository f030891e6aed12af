package reason

import (
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// TaskResult is "" until a task has ended.
func TaskResult(t *pb.Task) string {
	switch {
	case !fleet.Ended(t):
		return ""
	case t.GetState() == fleet.Succeed:
		return "ok"
	case t.GetError().GetCancelled():
		return "cancelled"
	}
	return "error"
}

// TaskState is how a task stands, for people.
func TaskState(t *pb.Task) string {
	switch {
	case t.GetWork().GetDeleting():
		return "deleting"
	case !fleet.Ended(t):
		return fleet.Word(t.GetState())
	case t.GetState() == fleet.Succeed:
		return "ok"
	}
	return TaskError(t)
}

// TaskError is how a task has failed.
func TaskError(t *pb.Task) string {
	switch err := t.GetError(); {
	case err.GetCancelled():
		return "cancelled"
	case err.GetExited():
		return fmt.Sprintf("error (exit %d)", err.GetExitCode())
	case err.GetUnrunnable():
		return "error (could not run)"
	}
	return "error"
}

// TaskKind is "task" or "runner".
func TaskKind(t *pb.Task) string {
	if t.GetRunner() != nil {
		return "runner"
	}
	return "task"
}

// Aside puts text in brackets after a space, unless it is empty.
func Aside(text string) string {
	if text == "" {
		return ""
	}
	return " (" + text + ")"
}

// Percent writes a fraction for people.
func Percent(fraction float64) string { return fmt.Sprintf("%.0f%%", fraction*100) }
