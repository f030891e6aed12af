package control

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// registry is a world in which the test plays the registrar.
type registry struct {
	*world
	requests int
}

func newRegistry(t *testing.T, members ...string) *registry {
	return &registry{world: newWorld(t, members...)}
}

func forUser(name string, keyspaces ...string) *pb.InviteRequest {
	return &pb.InviteRequest{Role: pb.Role_ROLE_USER, Name: name, Keyspaces: keyspaces}
}

func forMember(name string) *pb.InviteRequest {
	return &pb.InviteRequest{Role: pb.Role_ROLE_MEMBER, Name: name}
}

func (r *registry) send(caller string, req WriteRequest) Reply { return r.step(Write{caller, req})[0] }

func (r *registry) tryInvite(req *pb.InviteRequest) Reply {
	r.requests++
	req.Actor, req.Key = cmp.Or(req.GetActor(), fleet.Admin), fmt.Sprint(r.requests)
	return r.send(fleet.Registrar, req)
}

func (r *registry) granted(reply Reply) *pb.WriteReply {
	r.t.Helper()
	if reply.Err != nil {
		r.t.Fatalf("%v", reply.Err)
	}
	return reply.Message.(*pb.WriteReply)
}

func (r *registry) refused(reply Reply, why string) {
	r.t.Helper()
	r.has(fmt.Sprint(reply.Err), why)
}

func (r *registry) invite(req *pb.InviteRequest) string {
	r.t.Helper()
	return r.granted(r.tryInvite(req)).GetInvitation().GetId()
}

func (r *registry) admit(invitation, name, key string) Reply {
	return r.send(fleet.Registrar, &pb.AdmitRequest{Invitation: invitation, Name: name, PublicKey: key})
}

// enrol gives the identity the key NAME-key, and a member an agent.
func (r *registry) enrol(req *pb.InviteRequest) {
	r.t.Helper()
	r.granted(r.admit(r.invite(req), "", req.GetName()+"-key"))
	if req.GetRole() == pb.Role_ROLE_MEMBER {
		r.members[req.GetName()] = &member{enrolled: true}
		r.pass(time.Second)
	}
}

func (r *registry) revoke(caller, name string) Reply {
	return r.send(caller, &pb.RevokeRequest{Name: name})
}

func (r *registry) wantRevokedKeys(want string) {
	r.t.Helper()
	r.same(strings.Join(r.state.Identities.RevokedKeys().GetKeys(), " "), want)
}

func TestInvitationIsSpentOncePerKey(t *testing.T) {
	r := newRegistry(t)
	id := r.invite(&pb.InviteRequest{Role: pb.Role_ROLE_MEMBER, Uses: 2})
	r.granted(r.admit(id, "a", "key-a"))
	r.refused(r.admit(id, "a", "key-b"), "the name a is taken")
	r.refused(r.admit(id, fleet.Leader, "key-b"), fleet.Leader)
	r.takeOver()
	r.granted(r.admit(id, "b", "key-b"))
	// The first answer may have been lost.
	r.granted(r.admit(id, "a", "key-a"))
	r.refused(r.admit(id, "c", "key-c"), "already been used")
	r.wantStory("invitation.made identity.enrolled leader.elected identity.enrolled")
}

func TestInvitationEnds(t *testing.T) {
	r := newRegistry(t)
	brief, withdrawn := r.invite(&pb.InviteRequest{Role: pb.Role_ROLE_USER, Lasts: durationpb.New(5 * time.Second)}),
		r.invite(forUser(""))
	open := r.invite(forUser("carol"))
	r.granted(r.revoke(fleet.Admin, withdrawn))
	r.pass(5 * time.Second)
	r.refused(r.admit(brief, "alice", "key"), "expired")
	r.refused(r.admit(withdrawn, "alice", "key"), "withdrawn")
	if listed := r.state.Identities.List(r.state.Doc.Rights(fleet.Admin), "").GetInvitations(); len(listed) != 1 ||
		listed[0].GetId() != open {
		t.Errorf("the open invitations are %v", listed)
	}
	r.same(r.granted(r.admit(open, "alice", "key")).GetIdentity().GetName(), "carol")
}

func TestInvitationsThatAreRefused(t *testing.T) {
	r := newRegistry(t, "m1")
	r.enrol(forUser("alice", "vision"))
	r.enrol(forMember("lab"))
	for _, c := range []struct {
		req *pb.InviteRequest
		why string
	}{
		{&pb.InviteRequest{}, "a member, a user or a server"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_SERVER}, "by name"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_USER, Admin: true}, "by name"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_MEMBER, Admin: true}, "only a user"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_MEMBER, Name: "x", Uses: 2}, "only one machine"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_USER, Lasts: durationpb.New(-time.Hour)}, "lasts from"},
		{&pb.InviteRequest{Role: pb.Role_ROLE_USER, Lasts: durationpb.New(invitationLastsAtMost + 1)}, "lasts from"},
		{forMember("lab"), "sublet revoke lab"},
		{forMember("m1"), "a member's"},
		{forMember("alice"), "a user's"},
		{forUser("vision"), "shared keyspace"},
		{forUser("bob", "alice"), "cannot be shared"},
		{forUser("bob", fleet.Admin), "keyspace: "},
		{&pb.InviteRequest{Actor: "alice", Role: pb.Role_ROLE_USER, Name: "bob"}, "only an admin"},
		{&pb.InviteRequest{Actor: "alice", Role: pb.Role_ROLE_USER, Name: "alice", Admin: true}, "only an admin"},
		{&pb.InviteRequest{Actor: "alice", Role: pb.Role_ROLE_USER, Name: "alice", Keyspaces: []string{"other"}},
			"only an admin"},
		{&pb.InviteRequest{Actor: "lab", Role: pb.Role_ROLE_MEMBER}, "no user"},
	} {
		r.refused(r.tryInvite(c.req), c.why)
	}
	// Only the registrar's word for who is asking counts.
	r.refused(r.send("alice", &pb.InviteRequest{Actor: fleet.Admin, Role: pb.Role_ROLE_USER}), "may not send")
	r.refused(r.send("alice", &pb.AdmitRequest{Invitation: r.invite(forUser("")), Name: "eve"}), "may not send")
}

func TestOpenInvitationClaimsNothingOfAnothers(t *testing.T) {
	r := newRegistry(t, "m1")
	r.enrol(forUser("alice"))
	r.enrol(forUser("gone"))
	r.granted(r.revoke(fleet.Admin, "gone"))
	r.invite(forUser("expected"))
	r.start("name: p")
	open := r.invite(forUser(""))
	for _, name := range []string{"alice", "gone", "expected", "k", "m1"} {
		r.refused(r.admit(open, name, "key"), "the name "+name+" is taken")
	}
	r.granted(r.admit(open, "newcomer", "key"))
}

func TestUserInvitesThemselvesWithinBounds(t *testing.T) {
	r := newRegistry(t)
	r.enrol(forUser("alice", "vision"))
	self := func() *pb.InviteRequest {
		return &pb.InviteRequest{Actor: "alice", Role: pb.Role_ROLE_USER, Name: "alice"}
	}
	identity := r.granted(r.admit(r.invite(self()), "", "laptop-key")).GetIdentity()
	r.same(fmt.Sprint(identity.GetKeys(), identity.GetKeyspaces()), "[alice-key laptop-key] [vision]")
	for range maxInvitationsByUser {
		r.invite(self())
	}
	r.refused(r.tryInvite(self()), "too many invitations")
	if listed := r.state.Identities.List(r.state.Doc.Rights("alice"), "").GetInvitations(); len(listed) > 0 {
		t.Errorf("a user sees the invitations %v", listed)
	}
}

func TestRevokedUserKeepsNothing(t *testing.T) {
	r := newRegistry(t)
	r.enrol(&pb.InviteRequest{Role: pb.Role_ROLE_USER, Name: "alice", Admin: true, Keyspaces: []string{"vision"}})
	r.enrol(forUser("bob"))
	hers := r.invite(&pb.InviteRequest{Actor: "alice", Role: pb.Role_ROLE_USER, Name: "friend"})
	r.refused(r.revoke("bob", "alice"), "only an admin")
	r.refused(r.revoke("alice", fleet.Admin), "cannot be revoked")
	r.refused(r.revoke(fleet.Admin, "alise"), "alice")
	r.granted(r.revoke(fleet.Admin, "alice"))
	r.takeOver()
	r.wantRevokedKeys("alice-key")
	r.refused(r.revoke("alice", "bob"), "revoked")
	r.refused(r.admit(hers, "", "key"), "withdrawn")
	r.same(r.granted(r.revoke(fleet.Admin, "alice")).GetEffects()[0].GetResult(), "unchanged")

	r.granted(r.admit(r.invite(returning("alice", "alice")), "", "new-key"))
	r.wantRevokedKeys("alice-key")
	if rights := r.state.Doc.Rights("alice"); !rights.User || rights.Admin || rights.Reach("vision") {
		t.Errorf("invited again, she has %+v", rights)
	}
}

func TestRevokedMemberIsReplacedThenForgotten(t *testing.T) {
	r := newRegistry(t, "m1")
	r.enrol(forMember("lab"))
	r.start("name: p, migrate: fresh, prefer: [member=lab]")
	r.want("p@lab:running#1")
	r.granted(r.revoke(fleet.Admin, "lab"))
	// It beats on, as it would until the bus has heard.
	r.refused(r.step(r.members["lab"].beat("lab", r.now.Elapsed))[0], "has been revoked")
	r.pass(5 * time.Second)
	r.has(r.why("p"), "placed anew on m1")
	r.has(r.story(), "identity.revoked", "member.removed")
	r.wantRevokedKeys("lab-key")
}

func TestMemberMayOnlyTakeItselfOut(t *testing.T) {
	r := newRegistry(t, "m1")
	r.enrol(forMember("lab"))
	r.enrol(forMember("other"))
	r.refused(r.revoke("lab", "other"), "no user")
	r.refused(r.send("lab", &pb.CordonRequest{Member: "other", Cordon: pb.Cordon_CORDON_DRAIN}), "no user")
	r.refused(r.send("lab", &pb.CordonRequest{Member: "lab", Cordon: pb.Cordon_CORDON_LIFT}), "no user")
	r.refused(r.revoke(fleet.Admin, "m1"), "has no key to revoke")
	r.refused(r.step(new(member).beat("lab", r.now.Elapsed))[0], "another --name")
	r.granted(r.send("lab", &pb.CordonRequest{Member: "lab", Cordon: pb.Cordon_CORDON_DRAIN}))
	r.granted(r.revoke("lab", "lab"))
	r.wantRevokedKeys("lab-key")
}
