package control

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (w *world) writeAs(caller string, req WriteRequest) error {
	return w.step(Write{caller, req})[0].Err
}

func (w *world) wantCode(err error, want uint32, what ...any) {
	w.t.Helper()
	if fleet.CodeOf(err) != want || want == 0 && err != nil {
		w.t.Fatalf("%v: got %v, want code %d", what, err, want)
	}
}

// enrolling invites and admits, as the registrar would for the admin.
func (w *world) enrolling(req *pb.InviteRequest) {
	w.t.Helper()
	req.Actor, req.Key = fleet.Admin, req.GetName()
	w.wantCode(w.writeAs(fleet.Registrar, req), 0)
	w.wantCode(w.writeAs(fleet.Registrar, &pb.AdmitRequest{
		Invitation: fleet.InvitationID(fleet.Admin, req.GetKey()), PublicKey: "key of " + req.GetName(),
	}), 0)
}

// peopled has alice in the keyspace k, bob outside it, the admin ruth, and rex,
// who was an admin in k until he was revoked.
func peopled(t *testing.T) *world {
	w := newWorld(t, "m1", "m2")
	for _, req := range []*pb.InviteRequest{
		{Name: "alice", Keyspaces: []string{"k"}}, {Name: "bob"}, {Name: "ruth", Admin: true},
		{Name: "rex", Admin: true, Keyspaces: []string{"k"}},
	} {
		req.Role = pb.Role_ROLE_USER
		w.enrolling(req)
	}
	w.do(&pb.RevokeRequest{Name: "rex"})
	return w
}

var everyCaller = []string{
	fleet.Admin, "ruth", "alice", "bob", "rex", "stranger", "m1", "m2", fleet.Metrics, fleet.Registrar,
}

func secretIn(keyspace, name, sealed string) *pb.SecretRequest {
	return &pb.SecretRequest{Keyspace: keyspace, Name: name, Sealed: []byte(sealed)}
}

func TestWhoMayMakeEachWrite(t *testing.T) {
	const admins, inK = "admin ruth", "admin ruth alice"
	mixed := peopled(t).applying("name: own", "name: q")
	mixed.Definitions[0].Program.Keyspace = "bob"
	for name, c := range map[string]struct {
		req WriteRequest
		may string
	}{
		"apply":                  {peopled(t).applying("name: q"), inK},
		"apply in two keyspaces": {mixed, admins},
		"delete":                 {&pb.DeleteRequest{Keyspace: "k", Names: []string{"p"}}, inK},
		"move":                   {&pb.MoveRequest{Keyspace: "k", Name: "p", Member: "m2"}, inK},
		"pin":                    {&pb.PinRequest{Keyspace: "k", Name: "p", Member: "m1"}, inK},
		"secret":                 {secretIn("k", "A", "sealed"), inK},
		"private secret":         {secretIn("bob", "A", "sealed"), "admin ruth bob"},
		"set":                    {&pb.SetRequest{Values: map[string]string{"hold": "11s"}}, admins},
		"cordon":                 {&pb.CordonRequest{Member: "m1", Cordon: pb.Cordon_CORDON_SET}, admins},
		"uncordon":               {&pb.CordonRequest{Member: "m1", Cordon: pb.Cordon_CORDON_LIFT}, admins},
		"drain":                  {&pb.CordonRequest{Member: "m1", Cordon: pb.Cordon_CORDON_DRAIN}, admins + " m1"},
		"revoke":                 {&pb.RevokeRequest{Name: "bob"}, admins},
		"invite as the admin":    {&pb.InviteRequest{Role: pb.Role_ROLE_MEMBER, Actor: fleet.Admin}, fleet.Registrar},
	} {
		t.Run(name, func(t *testing.T) {
			for _, caller := range everyCaller {
				w := peopled(t)
				w.start("name: p, prefer: [member=m1]")
				if name == "uncordon" {
					w.cordon("m1", pb.Cordon_CORDON_SET)
					w.story()
				}
				version, err := w.state.Doc.Head.GetVersion(), w.writeAs(caller, c.req)
				if slices.Contains(strings.Fields(c.may), caller) {
					w.wantCode(err, 0, caller)
					if actor := w.events[w.read].GetActor(); actor != caller && caller != fleet.Registrar {
						t.Errorf("the event of %s's write names %q", caller, actor)
					}
				} else if w.wantCode(err, fleet.Forbidden, caller); w.state.Doc.Head.GetVersion() != version {
					t.Errorf("%s was refused, and yet the document changed", caller)
				}
			}
		})
	}
}

func TestWorkIsItsCallersWhateverItClaims(t *testing.T) {
	w := peopled(t)
	w.members["m1"].exposed, w.members["m2"].exposed = true, true
	w.pass(time.Second)
	req := w.applying("name: p")
	req.Definitions[0].Program.User, req.Definitions[0].Spec.User = fleet.Admin, fleet.Admin
	w.wantCode(w.writeAs("alice", req), 0)
	w.pass(time.Second)
	w.same(w.state.Doc.Specs.All()[0].GetUser(), "alice")
	w.has(w.why("p"), "confine")
	w.same(w.state.Doc.Placements.All()[0].GetMember(), "")

	w.members["m2"].exposed = false
	w.pass(2 * time.Second)
	w.want("p@m2:running#1")
}

func TestARetrysKeyGivesNobodyElseItsAnswer(t *testing.T) {
	w := peopled(t)
	req := w.applying("name: p")
	req.Key = "key"
	w.wantCode(w.writeAs("alice", req), 0)
	w.wantCode(w.writeAs("bob", req), fleet.Forbidden)
}

func TestWhoIsGrantedWhat(t *testing.T) {
	w, shipped := peopled(t), strings.Repeat("ab", 32)
	req := w.applying("name: p, prefer: [member=m1]")
	req.Definitions[0].Spec.Ship = shipped
	w.do(req)
	w.pass(time.Second)
	for _, c := range []struct {
		access                  pb.Access
		keyspace, manifest, may string
	}{
		{pb.Access_ACCESS_LOGS, "k", "", "admin ruth alice"},
		{pb.Access_ACCESS_UPLOAD, "k", "", "admin ruth alice m1"},
		{pb.Access_ACCESS_FILES, "k", shipped, "admin ruth alice m1"},
		{pb.Access_ACCESS_FILES, "k", strings.Repeat("cd", 32), "admin ruth alice"},
		{pb.Access_ACCESS_FILES, "k", "", "admin ruth alice"},
		{pb.Access_ACCESS_FILES, "bob", shipped, "admin ruth bob"},
		{pb.Access_ACCESS_UPLOAD, "m1", "", "admin ruth"},
	} {
		granted := slices.DeleteFunc(slices.Clone(everyCaller), func(caller string) bool {
			return !w.state.Grants.Granted(&pb.GrantRequest{
				Caller: caller, Access: c.access, Keyspace: c.keyspace, Manifest: c.manifest,
			})
		})
		if got := strings.Join(granted, " "); got != c.may {
			t.Errorf("%v: granted to %q", c, got)
		}
	}
}

func TestSecretsAndSpecsFollowTheWork(t *testing.T) {
	w := peopled(t)
	w.do(secretIn("k", "A", "ours"))
	w.do(secretIn("k", "B", "unused"))
	w.do(secretIn("bob", "A", "bob's"))
	w.start("name: p, secrets: [A], prefer: [member=m1]")
	spec := w.state.Doc.Specs.IDs()[0]
	given := func() (all string) {
		for _, caller := range everyCaller {
			secrets, err := w.state.Grants.SecretsFor(caller, spec)
			if _, errSpec := w.state.Grants.SpecFor(caller, spec); (err == nil) != (errSpec == nil) {
				t.Errorf("%s: the secrets gave %v, and the spec %v", caller, err, errSpec)
			}
			for _, secret := range secrets {
				all += fmt.Sprintf("%s:%s ", caller, secret.GetSealed())
			}
		}
		return all
	}
	w.same(given(), "m1:ours ")
	w.move("p", "m2")
	w.pass(3 * time.Second)
	w.want("p@m2:running#2")
	w.same(given(), "m2:ours ")

	for _, listed := range w.state.Views.Secrets("k") {
		w.same(string(listed.GetSealed()), "")
	}
	w.takeOver()
	w.pass(time.Second)
	w.same(given(), "m2:ours ")
}

func TestASecretExistsForAsLongAsWorkNeedsIt(t *testing.T) {
	w := peopled(t)
	w.do(secretIn("bob", "A", "sealed"))
	w.has(fmt.Sprint(w.try(w.applying("name: p, secrets: [A]")).Err), "sublet secret set A")
	w.wantCode(w.try(secretIn("k", "A", "")).Err, fleet.NotFound)
	w.do(secretIn("k", "A", "sealed"))
	w.start("name: p, secrets: [A]")
	w.wantCode(w.try(secretIn("k", "A", "")).Err, fleet.Conflict)
	w.has(w.do(secretIn("k", "A", "newer")).GetEffects()[0].GetNote(), "keep the old value")
	w.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"p"}})
	w.pass(2 * time.Second)
	w.same(w.do(secretIn("k", "A", "")).GetEffects()[0].GetResult(), "deleted")
}

func TestTheBoundsOnSecrets(t *testing.T) {
	w := newWorld(t)
	w.wantCode(w.try(secretIn("k", "a.b", "sealed")).Err, fleet.Invalid)
	w.wantCode(w.try(secretIn("k.*", "A", "sealed")).Err, fleet.Invalid)
	w.wantCode(w.try(secretIn("k", "A", strings.Repeat("x", 2*definition.MaxSecretBytes))).Err, fleet.Invalid)
	for i := range maxSecretsPerKeyspace {
		w.do(secretIn("k", fmt.Sprint("S", i), "sealed"))
	}
	w.wantCode(w.try(secretIn("k", "A", "sealed")).Err, fleet.Conflict)
	w.do(secretIn("k", "S0", "newer"))
	w.do(secretIn("other", "A", "sealed"))
}

func TestOneKeyspaceCannotFillTheDocument(t *testing.T) {
	l := newLab(t, "m1")
	l.start("name: cache")
	large := func(n int) *pb.ApplyRequest {
		req := l.submitting(fmt.Sprint("slots: 64, name: t", n))
		req.Definitions[0].Spec.Env = map[string]string{"PADDING": strings.Repeat("x", 100<<10), "N": fmt.Sprint(n)}
		return req
	}
	accepted := 0
	for accepted < 5000 && l.try(large(accepted)).Err == nil {
		accepted++
	}
	if accepted < 500 || accepted > 1400 {
		t.Fatalf("%d tasks of 100 KiB were accepted", accepted)
	}
	l.takeOver()
	l.refused(large(accepted), "keyspace k", "192MiB")
	l.apply("name: cache, replicas: 2")
	other := l.submitting("name: small")
	other.Definitions[0].Program.Keyspace = "other"
	l.do(other)
	l.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"t10", "t11"}})
	l.pass(time.Second)
	l.do(large(accepted))
}

func TestAnOpenInvitationGainsNoTasksOrUrgency(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t")
	l.do(l.accounts("name: oncall, urgent: true", "name: night, parent: oncall, users: [nora]",
		"name: class, users: [sam]"))
	invite := &pb.InviteRequest{Role: pb.Role_ROLE_USER, Uses: 5, Actor: fleet.Admin, Key: "open"}
	l.wantCode(l.writeAs(fleet.Registrar, invite), 0)
	for name, code := range map[string]uint32{"k": fleet.Conflict, "nora": fleet.Conflict, "sam": 0} {
		admit := &pb.AdmitRequest{
			Invitation: fleet.InvitationID(fleet.Admin, "open"), Name: name, PublicKey: "key of " + name,
		}
		l.wantCode(l.writeAs(fleet.Registrar, admit), code, name)
	}
}

func TestRevokingAUserTellsOfTheirTasks(t *testing.T) {
	l := newLab(t, "m1")
	l.enrolling(&pb.InviteRequest{Name: "alice", Role: pb.Role_ROLE_USER, Keyspaces: []string{"k"}})
	l.wantCode(l.writeAs("alice", l.submitting("name: t")), 0)
	l.has(l.do(&pb.RevokeRequest{Name: "alice"}).GetEffects()[0].GetNote(), "1 task will carry on")
}
