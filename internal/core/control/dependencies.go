package control

import (
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// dependency says whether an entry of after has been met, or why it never will be.
func (s *State) dependency(keyspace, entry string) (met bool, never string) {
	condition, name := fleet.SplitAfter(entry)
	other := s.doc.Tasks.Get(fleet.Qualify(keyspace, name))
	ended, succeeded := fleet.Ended(other), other.GetState() == fleet.Succeed
	switch {
	case condition == fleet.AfterOK && succeeded, condition == fleet.AfterAny && ended, condition == fleet.AfterFailed && ended && !succeeded,
		condition == fleet.AfterStart && (other.GetStartedAt() != nil || succeeded):
		return true, ""
	case other == nil || other.GetWork().GetDeleting():
		return false, name + " was deleted"
	case ended:
		return false, name + " ended as " + s.words(other)
	}
	return false, ""
}

// awaitOthers reports whether anything that a task waits for has happened.
func (s *State) awaitOthers(t *pb.Task) bool {
	var left []string
	for _, entry := range t.GetAfter() {
		met, never := s.dependency(t.GetWork().GetKeyspace(), entry)
		if never != "" {
			t = s.fault(s.shiftAll(t, fleet.SubPending, fleet.SubCanceled), &pb.TaskError{Text: "it was to run after " + entry + ", and " + never, ExitCode: exitFailure, Unrunnable: true})
			s.turn(t, fleet.Broke, "", "has failed: %s", t.GetError().GetText())
			return true
		}
		if !met {
			left = append(left, entry)
		}
	}
	begin := t.GetBegin()
	if begin != nil && !s.now.Wall.Before(begin.AsTime()) {
		begin = nil
	} else if begin != nil {
		s.begins[fleet.TaskID(t)] = begin.AsTime()
	}
	changed := !slices.Equal(left, t.GetAfter()) || begin != t.GetBegin()
	s.doc.Tasks.Edit(t, func(t *pb.Task) { t.After, t.Begin = left, begin })
	return changed
}

// wakeBegun looks once a second for tasks whose time has come.
func (s *State) wakeBegun() {
	for id, at := range s.begins {
		if !s.now.Wall.Before(at) || s.doc.Tasks.Get(id) == nil {
			delete(s.begins, id)
			s.due.Add(id)
		}
	}
}

func (s *State) explainDependency(t *pb.Task) (now, change string) {
	var parts []string
	for _, entry := range t.GetAfter() {
		condition, name := fleet.SplitAfter(entry)
		if parts = append(parts, name+" to "+map[string]string{fleet.AfterOK: "succeed", fleet.AfterStart: "start", fleet.AfterAny: "end", fleet.AfterFailed: "fail"}[condition]); change == "" {
			change = "`sublet why " + name + "` says what that waits for"
		}
	}
	if t.GetBegin() != nil {
		parts = append(parts, t.GetBegin().AsTime().Format(time.RFC3339))
	}
	return "it waits for " + strings.Join(parts, ", and for "), change
}

// circle returns the way by which a task in a request would wait for itself, or nil.
func circle(work *pb.Program, request []*pb.Definition) []string {
	seen := fleet.Set{}
	var follow func(name string) []string
	follow = func(name string) []string {
		i := slices.IndexFunc(request, func(def *pb.Definition) bool {
			return def.GetProgram().GetName() == name && def.GetProgram().GetKeyspace() == work.GetKeyspace()
		})
		if i < 0 || seen.Has(name) {
			return nil
		}
		seen.Add(name)
		for _, entry := range request[i].GetTask().GetAfter() {
			if _, next := fleet.SplitAfter(entry); next == work.GetName() {
				return []string{name, next}
			} else if way := follow(next); way != nil {
				return append([]string{name}, way...)
			}
		}
		return nil
	}
	return follow(work.GetName())
}
