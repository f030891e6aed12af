//go:build linux

package agent

import (
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOlderAssignmentIsRefusedAcrossRestarts(t *testing.T) {
	r := newRig(t)
	// applied runs an agent, answers up to this many beats with one assignment, and returns the mark that it then has.
	applied := func(beatsAtMost int, mark *pb.Mark, adopted string) *pb.Mark {
		defer r.startAgent()()
		for answered := 0; ; {
			beat, answer := r.nextBeat()
			if beat.GetNumber() == 1 {
				answered = 1
			} else if answered == 0 {
				continue // The last run's.
			}
			if answered++; beat.GetApplied() != nil || answered > beatsAtMost {
				return beat.GetApplied()
			}
			answer(&pb.Assignment{Mark: mark, Adopted: adopted})
		}
	}
	if applied(60, &pb.Mark{Incarnation: "x", Epoch: 2, Version: 5}, "") == nil {
		t.Fatal("a first assignment was refused")
	}
	if mark := applied(5, &pb.Mark{Incarnation: "x", Epoch: 1, Version: 9}, ""); mark != nil {
		t.Errorf("a deposed leader's %v was applied", mark)
	}
	if applied(5, &pb.Mark{Incarnation: "y", Epoch: 1, Version: 1}, "") != nil {
		t.Error("a new incarnation was obeyed before it knew what runs here")
	}
	if applied(60, &pb.Mark{Incarnation: "y", Epoch: 1, Version: 1}, "x") == nil {
		t.Error("a new incarnation was refused")
	}
}
