package control

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *registry) login(req *pb.InviteRequest) string {
	r.t.Helper()
	r.pass(time.Second)
	return fleet.IdentityID(r.granted(r.admit(r.invite(req), "", fmt.Sprint("key-", r.requests))).GetIdentity())
}

func returning(name, id string) *pb.InviteRequest {
	return &pb.InviteRequest{Role: pb.Role_ROLE_USER, Name: name, UserId: id}
}

func TestANameGoesToANewPersonAndAnIDNever(t *testing.T) {
	r := newRegistry(t)
	r.same(r.login(forUser("ann")), "ann")
	r.same(r.login(forUser("ann-2")), "ann-2")
	r.has(r.granted(r.revoke(fleet.Admin, "ann")).GetEffects()[0].GetNote(), "--keyspace ann", "--id ann")
	r.has(r.granted(r.tryInvite(forUser("ann"))).GetEffects()[0].GetNote(), "new person", "ann-3", "--id ann")
	r.refused(r.tryInvite(forUser("ann-3")), "the id of the user ann")
	r.same(r.login(forUser("ann")), "ann-3")
	r.takeOver()
	if rights := r.state.Doc.Rights("ann-3"); !rights.Reach("ann-3") || rights.Reach("ann") ||
		r.state.Doc.Rights("ann").User {
		t.Errorf("the new ann has %+v", rights)
	}
	for _, name := range []string{"ann", "ann-3"} {
		r.same(r.login(&pb.InviteRequest{Actor: "ann-3", Role: pb.Role_ROLE_USER, Name: name}), "ann-3")
	}
	r.refused(r.tryInvite(&pb.InviteRequest{Actor: "ann-3", Role: pb.Role_ROLE_USER, Name: "ann", UserId: "ann"}),
		"only an admin")
	r.refused(r.tryInvite(forUser("ann-3")), "the id of the user ann")
	r.refused(r.tryInvite(forMember("ann-3")), "is taken")
	r.refused(r.tryInvite(returning("ann", "ann")), "the user with the id ann-3 has it")
	r.refused(r.tryInvite(returning("bob", "ann")), "not of bob")
	r.refused(r.tryInvite(returning("ann", "nobody")), "no user")

	r.granted(r.revoke(fleet.Admin, "ann"))
	if r.state.Doc.Rights("ann-3").User {
		t.Error("revoking a name missed whoever has it")
	}
	newcomer := r.invite(forUser("ann"))
	r.same(r.login(returning("ann", "ann")), "ann")
	r.refused(r.admit(newcomer, "", "late-key"), "the name ann is taken")
}

func TestAnAccountGoesOnMeaningThePersonThatItListed(t *testing.T) {
	r := newRegistry(t)
	apply := func(account string, users ...string) string {
		a := &pb.Account{Name: account}
		for _, user := range users {
			a.Users = append(a.Users, &pb.AccountUser{Name: user})
		}
		return r.do(&pb.ApplyRequest{Definitions: []*pb.Definition{{Account: a}}}).GetEffects()[0].GetNote()
	}
	r.login(forUser("ann"))
	apply("old", "ann")
	r.granted(r.revoke(fleet.Admin, "ann"))
	r.login(forUser("ann"))
	r.has(apply("old", "ann"), "ann has been revoked", "list ann-2")
	apply("new", "ann", "ann-2")
	r.same(fmt.Sprint(r.state.Doc.Accounts.Of("ann-2"), len(r.state.Doc.Accounts.Get("new").GetUsers())), "[new] 1")
	r.granted(r.revoke(fleet.Admin, "ann"))
	r.login(forUser("ann"))
	apply("new", "ann")
	r.same(fmt.Sprint(r.state.Doc.Accounts.Of("ann-3")), "[]")
}
