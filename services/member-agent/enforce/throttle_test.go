//go:build linux

package enforce

import (
	"slices"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

func TestGuestsStandStillOnlyForAnOwnerWhoWantsEveryCore(t *testing.T) {
	runs := []*pb.Run{
		{Tag: 1, Launch: &pb.Launch{Key: "hog"}},
		{Tag: 2, Launch: &pb.Launch{Key: "sleeper"}},
		{Tag: 3, Launch: &pb.Launch{Key: "service", Ports: []uint32{80}}},
	}
	var h throttle
	for _, c := range []struct {
		second        int
		owner, guests float64
		throttled     bool
	}{
		{1, 0.1, 0.9, false},
		{2, 0.5, 0.2, false},
		{3, 0.5, 0.5, true},
		{4, 0.5, 0.05, false},
		{5, 0.5, 0.5, false},
		{63, 0.7, 0.3, true},
		{64, 0.97, 0, true},
		{72, 0.99, 0, true},
		{73, 0.99, 0, false},
	} {
		uses := map[proc.Tag]*pb.GuestUse{1: {Cores: c.guests}, 3: {Cores: c.guests}}
		keys := h.choose(time.Duration(c.second)*time.Second, &pb.Sample{CpuOwner: c.owner, CpuGuests: c.guests}, runs, uses)
		if want := map[bool][]string{true: {"hog"}}[c.throttled]; !slices.Equal(keys, want) {
			t.Errorf("%+v: got %v", c, keys)
		}
	}
}
