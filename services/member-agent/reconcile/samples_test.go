package reconcile

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// filtered gives, for each second, the seconds whose samples were sent then, each with how many it says were omitted.
func filtered(quiet bool, seconds int, change func(second int, s *pb.Sample)) string {
	var filter SampleFilter
	var story []string
	for second := range seconds {
		s := &pb.Sample{Cores: uint32(second), CpuOwner: 0.01, Guests: []*pb.GuestUse{{Directory: "d", Cores: 1}}}
		change(second, s)
		sent := ""
		for _, s := range filter.Pass(s, quiet) {
			sent += fmt.Sprintf("(%d+%d)", s.GetCores(), s.GetOmitted())
		}
		story = append(story, sent)
	}
	return strings.Join(story, ",")
}

func TestOnlySamplesThatSayNothingNewAreLeftOut(t *testing.T) {
	same := func(int, *pb.Sample) {}
	if got := filtered(false, 3, same); got != "(0+0),(1+0),(2+0)" {
		t.Errorf("a member that is not quiet sent %s", got)
	}
	if got := filtered(true, 7, same); got != "(0+0),,,,,(5+4)," {
		t.Errorf("with no change it sent %s", got)
	}
	for what, change := range map[string]func(*pb.Sample){
		"the owner's cores":    func(s *pb.Sample) { s.CpuOwner = 0.06 },
		"the owner's pressure": func(s *pb.Sample) { s.OwnerPressure = new(0.06) },
		"the owner's memory":   func(s *pb.Sample) { s.MemoryOwnerBytes = units.GiB },
		"a guest's wants":      func(s *pb.Sample) { s.Guests[0].WantedCores = new(0.0) },
		"a guest's end":        func(s *pb.Sample) { s.Guests = nil },
		"a booked reclaim":     func(s *pb.Sample) { s.ReclaimedIn = durationpb.New(0) },
		"a handback":           func(s *pb.Sample) { s.Handbacks = []*pb.Handback{{}} },
	} {
		if got := filtered(true, 4, func(second int, s *pb.Sample) {
			if second == 3 {
				change(s)
			}
		}); got != "(0+0),,,(2+1)(3+0)" {
			t.Errorf("for %s it sent %s", what, got)
		}
	}
	if got := filtered(true, 3, func(_ int, s *pb.Sample) { s.CpuOwner = 0.9 }); got != "(0+0),(1+0),(2+0)" {
		t.Errorf("with its owner at work it sent %s", got)
	}
}
