package control

import (
	"fmt"
	"math"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// levelTable says that ann and bob have used nothing until now. No later one comes.
func (l *lab) levelTable(annShares uint32) {
	l.wantCode(l.writeAs(fleet.Priority, &pb.FairShares{
		Digest: "level", CountedUntil: timestamppb.New(l.now.Wall),
		Values: []*pb.FairShare{{User: "ann", Value: 1, Shares: annShares}, {User: "bob", Value: 1, Shares: 1}},
	}), 0)
}

func TestRoomThatComesFreeAtOnceIsDealtOut(t *testing.T) {
	l := queueLab(t, "m1")
	l.levelTable(1)
	l.submit("name: hog, slots: 4")
	l.submitAs("ann", "name: a, array: 1-99, slots: 1")
	l.submitAs("bob", "name: b, array: 1-99, slots: 1")
	l.finish("hog", 0)
	l.wantRunning("a a b b")
}

func TestUsersKeepToTheirSharesBetweenTables(t *testing.T) {
	for _, annShares := range []uint32{1, 3} {
		l := queueLab(t, "m1")
		l.levelTable(annShares)
		l.submit("name: hog, slots: 4")
		l.submitAs("ann", "name: ann, array: 1-999, slots: 1")
		l.submitAs("bob", "name: bob, array: 1-999, slots: 1")
		l.finish("hog", 0)
		lengths := map[string]time.Duration{"ann": 7 * time.Second, "bob": 2 * time.Second}
		for range 100 {
			l.end(exit(0), func(r *fakeRun) bool {
				name := r.order.GetName()
				p := l.state.Doc.Placements.Get(fleet.ReplicaID("k."+name, r.order.GetIndex()))
				return l.state.RanFor(p) >= lengths[name]
			})
		}
		used := l.state.meter.Uncounted()
		ratio := used[fairshare.Association{User: "ann"}] / used[fairshare.Association{User: "bob"}]
		if !(math.Abs(ratio/float64(annShares)-1) < 0.1) {
			t.Errorf("with %d shares to bob's one, ann has used %.2f times as much: %v", annShares, ratio, used)
		}
	}
}

func TestTheQueueSaysWhenSharesAreStale(t *testing.T) {
	l := queueLab(t, "m1")
	l.favourBob()
	l.pass(fairshare.StaleAfter - time.Second)
	l.same(l.warnings(), "")
	l.pass(time.Second)
	l.has(l.warnings(), "fair shares are stale", "sublet serve priority")
	l.same(fmt.Sprint(l.plugin("fairshare").GetPlugin().GetState(), " ", string(l.plugin("fairshare").GetReport())),
		`stale {"ann":0.5,"bob":1}`)
	l.state.Views.NoteSharesCurrent()
	l.same(l.warnings(), "")
	l.set("plugins", "age")
	l.pass(fairshare.StaleAfter)
	l.same(l.warnings(), "")
}
