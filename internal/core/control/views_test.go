package control

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestEachPageOfMembersWithGPUsFitsAMessage(t *testing.T) {
	const members, third = 600, 1.0 / 3
	w := newWorld(t)
	for i := range members {
		name, sample := fmt.Sprint("m", i), &pb.Sample{CpuOwner: third, CpuGuests: third, MemoryTotalBytes: 16 << 30}
		for card := range uint32(8) {
			sample.Gpus = append(sample.Gpus, &pb.GpuLoad{
				Index: card, Uuid: fmt.Sprint(name, "-", card), Utilisation: third, OwnerShare: third, GuestsShare: third,
				MemoryBytes: testCardBytes, OwnerMemoryBytes: 1 << 30, GuestsMemoryBytes: 1 << 30,
			})
		}
		w.members[name] = &member{gpus: 8}
		w.step(w.members[name].beat(name, w.now.Elapsed), Sample{name, sample})
	}
	listed := 0
	for after, more := "", true; more; more = after != "" {
		page := w.state.Views.Members(&pb.ListRequest{After: after})
		if text, err := protojson.Marshal(page); err != nil || len(text) > 900<<10 {
			t.Fatalf("a page of %d members has %d bytes: %v", len(page.GetMembers()), len(text), err)
		}
		listed, after = listed+len(page.GetMembers()), page.GetNext()
	}
	if listed != members {
		t.Errorf("%d were listed", listed)
	}
}

func TestMembersAreListedInBriefOrByName(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.members["m2"].withheld = "is reclaimed"
	w.pass(time.Second)
	describe := func(req *pb.ListRequest) (text string) {
		for _, m := range w.state.Views.Members(req).GetMembers() {
			text += fmt.Sprintf("%s:%d:%v:%s ",
				m.GetName(), m.GetFacts().GetCores(), m.GetLoad() != nil, m.GetFacts().GetWithheld())
		}
		return text
	}
	w.same(describe(&pb.ListRequest{Brief: true}), "m1:0:false: m2:0:false:is reclaimed m3:0:false: ")
	w.same(describe(&pb.ListRequest{Names: []string{"m3", "m9", "m1", "m3"}}), "m1:64:true: m3:64:true: ")
}
