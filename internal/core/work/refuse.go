package work

import (
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Refuse fails a task that waits for its first start. One that is paused is validated again when it resumes.
func (s *Tasks) Refuse(t *pb.Task, why string) {
	if state := t.GetState(); t.GetStartedAt() != nil || t.GetWork().GetDeleting() ||
		state != fleet.Pending && state != fleet.Running {
		return
	}
	t = s.records.fault(s.records.ShiftAll(t, fleet.SubPending, fleet.SubCanceled),
		&pb.TaskError{Text: why, ExitCode: exitFailure, Unrunnable: true})
	s.records.Turn(t, fleet.Broke, "", "has failed: %s", t.GetError().GetText())
}
