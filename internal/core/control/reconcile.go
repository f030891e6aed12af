package control

import (
	"cmp"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxRounds bounds how often one step follows its own changes through. What is left stays due.
const maxRounds = 4

// reconcile brings the programs and tasks that something has borne on closer to what they ask for, and then gives out the room that is left.
func (s *State) reconcile(sweep, ordered bool) {
	dispatch, lookAgain := sweep, sweep
	for round := 0; round < maxRounds && s.room(); round++ {
		// What has been waiting for room gets the first look at it, or a stream of subtasks would take it all.
		if lookAgain {
			s.recall()
		}
		programs, tasks := s.takeDue()
		// All replicas exist before any is placed, so that a unit is placed whole.
		for _, program := range programs {
			s.scale(program)
		}
		for _, program := range programs {
			s.tendProgram(program)
		}
		for _, id := range tasks {
			s.tendTask(id)
		}
		dispatch, lookAgain, s.stirred = dispatch || s.stirred || len(tasks) > 0, s.stirred, false
		if len(programs)+len(tasks) == 0 {
			break
		}
	}
	// Nothing starts while the order is being worked out again.
	if dispatch && ordered {
		s.dispatch()
	}
}

func (s *State) takeDue() (programs []*pb.Program, tasks []string) {
	for _, id := range s.doc.TouchedPrograms() {
		s.due.Add(id)
	}
	for _, id := range s.due.Take() {
		delete(s.unsettled, id)
		if program := s.doc.Programs.Get(id); program != nil {
			programs = append(programs, program)
		} else if s.doc.Tasks.Get(id) != nil {
			tasks = append(tasks, id)
		}
	}
	slices.SortStableFunc(programs, func(a, b *pb.Program) int { return cmp.Compare(a.GetPriority(), b.GetPriority()) })
	return programs, tasks
}
