package control

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (l *lab) bookAhead(member string, sample func(*pb.Sample)) {
	l.members[member].restoring, l.members[member].says = &pb.Restoring{}, func(facts *pb.Facts, s *pb.Sample) {
		facts.ReclaimedFrom = timestamppb.New(time.Unix(1, 0))
		sample(s)
	}
	l.pass(time.Second)
}

func TestOnlyWhatCanEndOrLeaveIsPlacedAheadOfABookedReclaim(t *testing.T) {
	l := newLab(t, "m1")
	l.bookAhead("m1", func(s *pb.Sample) { s.ReclaimedIn = durationpb.New(2 * time.Hour) })
	// Those that wait come first, and have the same needs as those that do not.
	for _, task := range []string{
		"name: a-endless", "name: b-long, time: 3h", "name: c-short, time: 1h", "name: d-saves, migrate: state",
	} {
		l.submit(task)
	}
	l.start("name: e-moves", "name: f-rooted, migrate: never")
	l.want("c-short@m1:running#1 d-saves@m1:running#1 e-moves@m1:running#1 f-rooted@:pending#0")
	l.has(l.why("b-long"), "m1 is booked by its owner in 2h", "--time")
	l.members["m1"].says = nil
	l.pass(2 * time.Second)
	l.has(l.why("a-endless")+l.why("f-rooted"), "placed on m1")
	l.same(l.states("b-long")[1], "running")
}

func TestABookedCardKeepsOutOnlyWorkThatWantsOne(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].gpus = 1
	l.bookAhead("m1", func(s *pb.Sample) { s.GpusReclaimedIn = durationpb.New(time.Hour) })
	l.submit("name: card, needs: {gpus: 1}")
	l.submit("name: plain")
	l.want("plain@m1:running#1")
}

func TestEvictedWorkLeavesAndHoldsUpNoOther(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.cordon("m2", pb.Cordon_CORDON_SET)
	l.start("name: a", "name: b")
	l.members["m1"].says = func(facts *pb.Facts, _ *pb.Sample) { facts.Evicted = []string{"k.a", "k.first"} }
	l.submit("name: other")
	l.submit("name: first")
	l.submit("name: second")
	l.has(l.why("first"), "has had first sent away by its owner")
	l.cordon("m2", pb.Cordon_CORDON_LIFT)
	l.pass(5 * time.Second)
	l.want("a@m2:running#2 b@m1:running#1 first@m2:running#1 other@m1:running#1 second@m1:running#1")
}

func TestAWholeCardBooksWhatItsGuestHolds(t *testing.T) {
	l := newLab(t, "m1")
	var held, owners uint64 = 4 << 30, 0
	l.members["m1"].gpus, l.members["m1"].says = 1, func(_ *pb.Facts, s *pb.Sample) {
		s.Gpus, s.MemoryOwnerBytes = []*pb.GpuLoad{{Uuid: "m1-0", GuestsMemoryBytes: held}}, owners
	}
	l.pass(time.Second)
	l.submit("name: card, needs: {gpus: 1}")
	l.submit("name: large, needs: {memory: 10GiB}")
	l.has(l.why("large"), "beside the 4GiB that its GPUs' guests would be parked in")
	if booked := l.m1().GetBooked().GetMemoryBytes(); booked != held {
		t.Errorf("%d bytes are shown as booked", booked)
	}
	owners = 13 << 30
	l.pass(time.Second)
	l.has(l.why("card"), "card cannot be parked", "holds 4GiB of GPU memory, and the host has only 3GiB free")
	held, owners = 1<<30, 0
	l.pass(2 * time.Second)
	l.want("card@m1:running#1 large@m1:running#1")
}

func TestACardWithAnIdleNotebookIsGivenOnlyInShares(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].gpus, l.members["m1"].says = 2, func(facts *pb.Facts, _ *pb.Sample) {
		for _, card := range facts.GetGpus() {
			card.OnlyShares = card.GetIndex() == 0
		}
	}
	l.pass(time.Second)
	l.submit("name: first, needs: {gpus: 1}")
	l.submit("name: share, needs: {gpu_memory: 1GiB}")
	l.same(l.state.Doc.Placements.Get("k.first.0").GetGpus()[0], "m1-1")
	l.same(l.state.Doc.Placements.Get("k.share.0").GetGpus()[0], "m1-0")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "share" })
	l.submit("name: second, needs: {gpus: 1}")
	l.has(l.why("second"), "beside its owner's idle processes, and so is given only by --gpu-memory")
}
