package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func dataLayer(digit string) *pb.Layer {
	return &pb.Layer{Kind: fleet.DataLayer, Manifest: strings.Repeat(digit, 64), Path: "/data"}
}

func (r *registry) wantRoots(want string) {
	r.t.Helper()
	r.same(fmt.Sprintf("%.3s", r.state.Views.Roots("").GetManifests()), want)
}

func TestDataSetsHaveVersionsThatTheStoreKeeps(t *testing.T) {
	r := newRegistry(t)
	r.login(forUser("ann"))
	data := func(layer *pb.Layer, version uint32) *pb.DataRequest {
		return &pb.DataRequest{Keyspace: "k", Name: "set", Layer: layer, Version: version}
	}
	does := func(req *pb.DataRequest, want string) {
		t.Helper()
		effect := r.granted(r.try(req)).GetEffects()[0]
		r.same(effect.GetName()+" "+effect.GetResult(), want)
	}
	r.refused(r.send("ann", data(dataLayer("a"), 0)), "is not one of ann's")
	r.refused(r.try(data(dataLayer("x"), 0)), "not the id of a manifest")
	does(data(dataLayer("a"), 0), "set@1 created")
	does(data(dataLayer("b"), 0), "set@2 created")
	does(data(dataLayer("b"), 0), "set@2 unchanged")
	does(data(nil, 2), "set@2 deleted")
	r.refused(r.try(data(nil, 2)), "there is no set@2")
	r.takeOver()
	does(data(dataLayer("c"), 0), "set@3 created")
	r.wantRoots("[k.a k.c]")
	does(data(nil, 0), "set deleted")
	r.wantRoots("[]")
	r.refused(r.try(data(nil, 0)), "has no data set set")
}

func TestLayersAreKeptAndGrantedOnlyToTheMemberThatRunsThem(t *testing.T) {
	r := newRegistry(t, "m1", "m2")
	req := &pb.ApplyRequest{Definitions: []*pb.Definition{{
		Program: &pb.Program{Keyspace: "k", Name: "a", Pin: "m1"},
		Spec:    &pb.Spec{Command: []string{"a"}, Layers: []*pb.Layer{dataLayer("a"), dataLayer("b")}},
	}}}
	r.refused(r.try(req), "something else is shown at /data")
	spec := req.GetDefinitions()[0].GetSpec()
	spec.Layers = spec.GetLayers()[:1]
	r.do(req)
	r.pass(time.Second)
	granted := func(member, digit string) bool {
		return r.state.Grants.Granted(&pb.GrantRequest{
			Caller: member, Access: pb.Access_ACCESS_FILES, Keyspace: "k", Manifest: dataLayer(digit).GetManifest(),
		})
	}
	r.same(fmt.Sprint(granted("m1", "a"), granted("m1", "b"), granted("m2", "a")), "true false false")
	r.wantRoots("[k.a]")
}
