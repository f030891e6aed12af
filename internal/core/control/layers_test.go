package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// applyWith applies a program with one layer, and returns its explanation.
func (w *world) applyWith(layer *pb.Layer) *pb.PlacementExplanation {
	w.t.Helper()
	w.pass(time.Second)
	w.do(&pb.ApplyRequest{Definitions: []*pb.Definition{{
		Program: &pb.Program{Keyspace: "k", Name: "a"}, Spec: &pb.Spec{Command: []string{"a"}, Layers: []*pb.Layer{layer}},
	}}})
	w.pass(time.Second)
	why, err := w.state.Views.Why(&pb.NameRequest{Keyspace: "k", Name: "a"})
	if err != nil {
		w.t.Fatalf("%v", err)
	}
	return why.GetPlacements()[0]
}

func TestAMemberWithTooOldACLibraryIsRuledOut(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.members["m1"].libc, w.members["m3"].libc = "2.9", "2.28"
	why := w.applyWith(&pb.Layer{
		Kind: fleet.EnvironmentLayer, Manifest: strings.Repeat("a", 64), Path: "/env", Libc: "2.28",
	})
	said := why.GetMember()
	for _, c := range why.GetCandidates()[1:] {
		said += "; " + c.GetRefusal()
	}
	w.same(said, "m3; has glibc 2.9, and /env needs glibc 2.28; has another C library, and /env needs glibc 2.28")
}

func TestHoldersArePreferredAndNamedOnlyToAMemberWithAGrant(t *testing.T) {
	w, layer := newWorld(t, "m1", "m2", "m3", "m4", "m5"), dataLayer("a")
	layer.Bytes = 1 << 20
	for name, held := range map[string]*pb.HeldLayer{
		"m1": {Keyspace: "other", Whole: true}, "m2": {Keyspace: "k"},
		"m3": {Keyspace: "k", Whole: true}, "m4": {Keyspace: "k", Whole: true},
	} {
		held.Manifest, w.members[name].layers = layer.GetManifest(), []*pb.HeldLayer{held}
	}
	w.same(w.applyWith(layer).GetMember(), "m3")
	req := &pb.GrantRequest{Caller: "m3", Keyspace: "k", Manifest: layer.GetManifest()}
	holders, _ := w.state.Views.Holders("m3", req)
	w.same(fmt.Sprint(holders.GetMembers(), holders.GetArriving(), w.state.Grants.Visitor("m4", req)), "[m4] [m2] true")
	_, err := w.state.Views.Holders("m5", req)
	w.wantCode(err, fleet.Forbidden)
	req.Caller = "m5"
	w.same(fmt.Sprint(w.state.Grants.Visitor("m4", req)), "false")
}
