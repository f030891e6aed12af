//go:build linux

package agent

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestReclaimWithNoAgentStopsTheGuests(t *testing.T) {
	r := newRig(t)
	r.serveSpec(&pb.Spec{Id: "spec", User: "ann", Keyspace: "ann", Command: []string{"sleep", "600"}, Stop: &pb.Stop{Signal: "TERM", Grace: durationpb.New(patience)}})
	assignment := &pb.Assignment{Mark: &pb.Mark{Incarnation: "x", Epoch: 1, Version: 1}, Orders: []*pb.Order{{
		Directory: &pb.Directory{Name: "d"}, Goal: pb.Goal_GOAL_RUN, Keyspace: "ann", Name: "app", Attempt: 1, Spec: "spec",
	}}}
	stop := r.startAgent()
	r.await("the guest to start", func() bool {
		beat, answer := r.nextBeat()
		answer(assignment)
		return slices.ContainsFunc(beat.GetReports(), func(report *pb.Report) bool { return report.GetPhase() == pb.Phase_PHASE_ALIVE })
	})
	stop()
	for _, want := range [][]string{{"1 guest to save and stop"}, nil} {
		var told []string
		r.Must(evict(t.Context(), r.cfg.Dir, r.cfg.KeeperCommand, func(way []string) { told = way }))
		if !slices.Equal(told, want) {
			t.Errorf("it waited for %q, not %q", told, want)
		}
	}
}
