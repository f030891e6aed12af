package work

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Dependency says whether an entry of after has been met, or why it never will be.
func (s *Tasks) Dependency(keyspace, entry string) (met bool, never string) {
	condition, name := fleet.SplitAfter(entry)
	other := s.Doc.Tasks.Get(fleet.Qualify(keyspace, name))
	ended, succeeded := fleet.Ended(other), other.GetState() == fleet.Succeed
	switch {
	case condition == fleet.AfterOK && succeeded, condition == fleet.AfterAny && ended,
		condition == fleet.AfterFailed && ended && !succeeded,
		condition == fleet.AfterStart && (other.GetStartedAt() != nil || succeeded):
		return true, ""
	case other == nil || other.GetWork().GetDeleting():
		return false, name + " was deleted"
	case ended:
		return false, name + " ended as " + reason.TaskState(other)
	}
	return false, ""
}

// awaitOthers reports whether anything that a task waits for has happened.
func (s *Tasks) awaitOthers(t *pb.Task) bool {
	var left []string
	for _, entry := range t.GetAfter() {
		met, never := s.Dependency(t.GetWork().GetKeyspace(), entry)
		if never != "" {
			t = s.records.fault(s.records.ShiftAll(t, fleet.SubPending, fleet.SubCanceled),
				&pb.TaskError{Text: "it was to run after " + entry + ", and " + never, ExitCode: exitFailure, Unrunnable: true})
			s.records.Turn(t, fleet.Broke, "", "has failed: %s", t.GetError().GetText())
			return true
		}
		if !met {
			left = append(left, entry)
		}
	}
	begin := t.GetBegin()
	if begin != nil && !s.Now.Wall.Before(begin.AsTime()) {
		begin = nil
	} else if begin != nil {
		s.begins[fleet.TaskID(t)] = begin.AsTime()
	}
	changed := !slices.Equal(left, t.GetAfter()) || begin != t.GetBegin()
	s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.After, t.Begin = left, begin })
	return changed
}

// WakeBegun looks once a second for tasks whose time has come.
func (s *Tasks) WakeBegun() {
	for id, at := range s.begins {
		if !s.Now.Wall.Before(at) || s.Doc.Tasks.Get(id) == nil {
			delete(s.begins, id)
			s.Agenda.Due.Add(id)
		}
	}
}

// ExplainDependency says what a task waits for others to do.
func (s *Tasks) ExplainDependency(t *pb.Task) (now, change string) {
	var parts []string
	for _, entry := range t.GetAfter() {
		condition, name := fleet.SplitAfter(entry)
		if parts = append(parts, name+" to "+map[string]string{
			fleet.AfterOK: "succeed", fleet.AfterStart: "start", fleet.AfterAny: "end", fleet.AfterFailed: "fail",
		}[condition]); change == "" {
			change = "`sublet why " + name + "` says what that waits for"
		}
	}
	if t.GetBegin() != nil {
		parts = append(parts, t.GetBegin().AsTime().Format(time.RFC3339))
	}
	if t.GetHeld() {
		parts = append(parts, "its submitter's machine to send its files")
		change = cmp.Or(change, "if that has restarted, running `squeue` there")
	}
	return "it waits for " + strings.Join(parts, ", and for "), change
}

// Hopeless says why a retry would end at once.
func (s *Tasks) Hopeless(t *pb.Task) (why, remedy string) {
	for _, entry := range t.GetAfter() {
		if _, never := s.Dependency(t.GetWork().GetKeyspace(), entry); never != "" {
			_, name := fleet.SplitAfter(entry)
			if remedy = "submit " + name +
				" again first"; fleet.Retriable(s.Doc.Tasks.Get(fleet.Qualify(t.GetWork().GetKeyspace(), name))) {
				remedy = "`sublet retry " + name + "` first"
			}
			return "it is to run after " + entry + ", and " + never, remedy
		}
	}
	return "", ""
}
