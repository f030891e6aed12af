package control

import (
	"strings"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestWhyRulesOutADrainedMemberAndEstimatesAStart(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.submit("name: first, slots: 4, time: 10m")
	l.submit("name: second, slots: 4, time: 10m")
	drained := l.state.Doc.Replicas("k.second")[0].GetMember()
	l.cordon(drained, pb.Cordon_CORDON_DRAIN)
	l.submit("name: third, slots: 4")
	l.pass(5 * time.Second)
	for _, name := range []string{"second", "third"} {
		why, err := l.state.Views.Why(&pb.NameRequest{Keyspace: "k", Name: name})
		if err != nil {
			t.Fatal(err)
		}
		l.has(strings.Join(why.GetNotes(), "\n"), "expected to start in about 10m")
		refusals := map[string]string{}
		for _, c := range why.GetPlacements()[0].GetCandidates() {
			refusals[c.GetMember()] = c.GetRefusal()
		}
		l.same(refusals[drained], "is drained")
	}
}

func TestAMoveOffADrainedMemberRulesThatOut(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: a")
	from := w.state.Doc.Replicas("k.a")[0].GetMember()
	w.cordon(from, pb.Cordon_CORDON_DRAIN)
	w.pass(5 * time.Second)
	source := w.lastMove().GetScores()[0]
	w.same(source.GetMember()+" "+source.GetRefusal(), from+" is drained")
}
