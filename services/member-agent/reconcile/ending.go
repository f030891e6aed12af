package reconcile

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Outcome is how a subtask that is to be collected has ended, before its files are stored.
func Outcome(runs Runs, f Facts) *pb.Outcome {
	switch guest := runs.Guest; {
	case guest == nil:
		return &pb.Outcome{ExitCode: 1, Unstarted: !f.Started && !f.Begun}
	case runs.Interrupted:
		return &pb.Outcome{ExitCode: 1}
	default:
		return &pb.Outcome{Succeeded: guest.GetSucceeded(), ExitCode: guest.GetExitCode(), Exited: guest.GetExited(), Unstarted: guest.GetUnstarted()}
	}
}

// AddEnding completes the report of a subtask that has no process left. collected is nil until it has been.
func AddEnding(r *pb.Report, runs Runs, f Facts, collected *pb.Outcome) {
	switch {
	case collected != nil:
		r.Outcome, r.Interrupted = collected, runs.Interrupted
	case f.Failed && !f.Started && !r.GetLost() && r.GetGoal() == pb.Goal_GOAL_RUN:
		r.Outcome = &pb.Outcome{ExitCode: 1, Unstarted: true}
	case runs.Interrupted && !runs.Guest.GetInterrupted():
		r.Detail, r.Interrupted = "had ended when its machine restarted, but its files may not have reached the disk", true
	}
}
