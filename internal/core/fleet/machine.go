package fleet

import (
	"fmt"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The states of a task.
const (
	Pending    = pb.TaskState_TASK_STATE_PENDING
	Running    = pb.TaskState_TASK_STATE_RUNNING
	Succeed    = pb.TaskState_TASK_STATE_SUCCEED
	Failed     = pb.TaskState_TASK_STATE_FAILED
	Reverting  = pb.TaskState_TASK_STATE_REVERTING
	Reverted   = pb.TaskState_TASK_STATE_REVERTED
	Awaiting   = pb.TaskState_TASK_STATE_AWAITING_RESOLUTION
	Cancelling = pb.TaskState_TASK_STATE_CANCELLING
	Pausing    = pb.TaskState_TASK_STATE_PAUSING
	Paused     = pb.TaskState_TASK_STATE_PAUSED
	Resuming   = pb.TaskState_TASK_STATE_RESUMING
	Modifying  = pb.TaskState_TASK_STATE_MODIFYING
)

// The states of a subtask.
const (
	SubPending  = pb.SubtaskState_SUBTASK_STATE_PENDING
	SubRunning  = pb.SubtaskState_SUBTASK_STATE_RUNNING
	SubSucceed  = pb.SubtaskState_SUBTASK_STATE_SUCCEED
	SubFailed   = pb.SubtaskState_SUBTASK_STATE_FAILED
	SubCanceled = pb.SubtaskState_SUBTASK_STATE_CANCELED
	SubPaused   = pb.SubtaskState_SUBTASK_STATE_PAUSED
)

// Cause is why a task changes state.
type Cause string

// The requests, and then the leader's own causes.
const (
	Cancel Cause = "cancel"
	Pause  Cause = "pause"
	Resume Cause = "resume"
	Modify Cause = "modify"
	Retry  Cause = "retry"

	// Stepped is the start of the first step's work, or of a later step.
	Stepped Cause = "stepped"
	// Finished means that no step is left.
	Finished Cause = "finished"
	// GaveUp is a failed plan, or a failed subtask under on_error: revert.
	GaveUp Cause = "gave up"
	// Held is a failed subtask under on_error: wait.
	Held Cause = "held"
	// Broke means that sublet could not run it, or that a step under on_error: continue has ended with failures.
	Broke Cause = "broke"
	// Settled means that what a passing state waits for is over.
	Settled Cause = "settled"
)

// back stands for the state that a task was modified from.
const back = pb.TaskState_TASK_STATE_UNSPECIFIED

var taskTable = map[pb.TaskState]map[Cause]pb.TaskState{
	Pending: {
		Stepped: Running, Finished: Succeed, GaveUp: Reverting, Broke: Failed, Cancel: Cancelling, Pause: Pausing,
		Modify: Modifying,
	},
	Running: {
		Stepped: Running, Finished: Succeed, GaveUp: Reverting, Held: Awaiting, Broke: Failed, Cancel: Cancelling,
		Pause: Pausing, Modify: Modifying,
	},
	Cancelling: {Settled: Reverting},
	Reverting:  {Settled: Reverted},
	// A pause can wait for hours on a subtask that may not be stopped, so it must not shut out a cancel.
	Pausing:   {Settled: Paused, Cancel: Cancelling},
	Paused:    {Resume: Resuming, Modify: Modifying, Cancel: Cancelling},
	Resuming:  {Settled: Running},
	Modifying: {Settled: back},
	Awaiting:  {Retry: Running, Cancel: Cancelling},
	Failed:    {Retry: Running},
	Reverted:  {Retry: Running},
}

var subtaskTable = map[pb.SubtaskState][]pb.SubtaskState{
	SubPending:  {SubRunning, SubPaused, SubCanceled, SubFailed},
	SubRunning:  {SubSucceed, SubFailed, SubCanceled, SubPaused, SubPending},
	SubPaused:   {SubPending, SubCanceled},
	SubFailed:   {SubPending},
	SubCanceled: {SubPending},
	// This is only for a rank whose group has to start again.
	SubSucceed: {SubPending},
}

// Next returns the state that a cause takes a task to, and whether it can happen now.
func Next(t *pb.Task, cause Cause) (pb.TaskState, bool) {
	next, ok := taskTable[t.GetState()][cause]
	if next == back {
		next = t.GetModifiedFrom()
	}
	return next, ok
}

// StatesFor names the states in which a cause can happen.
func StatesFor(cause Cause) (words []string) {
	for state := Pending; state <= Modifying; state++ {
		if _, ok := taskTable[state][cause]; ok {
			words = append(words, Word(state))
		}
	}
	return words
}

// Retriable reports whether a task is in a state that retry takes.
func Retriable(t *pb.Task) bool {
	_, ok := Next(t, Retry)
	return ok
}

// Ended reports whether a task is in history, which only a retry takes it out of.
func Ended(t *pb.Task) bool {
	return t.GetState() == Succeed || t.GetState() == Failed || t.GetState() == Reverted
}

func holder(s *pb.Subtasks, state pb.SubtaskState) *[]uint32 {
	return [...]*[]uint32{
		SubPending: &s.Pending, SubRunning: &s.Running, SubSucceed: &s.Succeed, SubFailed: &s.Failed,
		SubCanceled: &s.Canceled, SubPaused: &s.Paused,
	}[state]
}

// In returns the subtasks that are in a state. s may be nil.
func In(s *pb.Subtasks, state pb.SubtaskState) Ranges {
	if s == nil {
		return nil
	}
	return *holder(s, state)
}

// StateOf returns a subtask's state, which is unspecified for an index that the step lacks.
func StateOf(s *pb.Subtasks, index uint32) pb.SubtaskState {
	for state := SubPending; state <= SubPaused; state++ {
		if In(s, state).Has(index) {
			return state
		}
	}
	return pb.SubtaskState_SUBTASK_STATE_UNSPECIFIED
}

// Total counts the subtasks in every state.
func Total(s *pb.Subtasks) (n uint32) {
	for state := SubPending; state <= SubPaused; state++ {
		n += In(s, state).Len()
	}
	return n
}

// Shift is the only way for subtasks to change state.
// It refuses what the table lacks, and any subtask that is not in the state given.
func Shift(s *pb.Subtasks, which Ranges, from, to pb.SubtaskState) error {
	if len(which) == 0 {
		return nil
	}
	if !slices.Contains(subtaskTable[from], to) || len(which.Without(In(s, from))) > 0 {
		return fmt.Errorf("subtasks %s cannot go from %s to %s", which, Word(from), Word(to))
	}
	*holder(s, from), *holder(s, to) = In(s, from).Without(which), In(s, to).With(which)
	return nil
}
