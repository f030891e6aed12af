package sched

import (
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAGroupWaitsForTheMoveThatTheSameTickHasChosen(t *testing.T) {
	w, r := newWorld(t, "m1", "m2", "m3"), NewRebalancer()
	w.set(map[string]string{"hold": "0s", "per_min": "1", "improve": "0.05"})
	w.run("alone", "m1")
	w.put(&pb.Program{Name: "group", Lockstep: true, Reforms: true, Replicas: new(uint32(2))}, &pb.Spec{}, "m1", "m2")
	w.Doc.Groups.Put(&pb.Group{Keyspace: "k", Name: "group"})
	w.busy("m1", true)
	if _, moves := r.Tick(w.View, 0); !moves || len(r.TickGroups(w.View, 0)) > 0 {
		t.Errorf("one tick should start the move and nothing else: %s", notes(r))
	}
	w.Doc.Placements.Delete("k.alone.0")
	if _, moves := r.Tick(w.View, time.Minute); moves || len(r.TickGroups(w.View, time.Minute)) != 1 {
		t.Errorf("the group should re-form now: %s", notes(r))
	}
}
