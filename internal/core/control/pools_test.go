package control

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestPoolsAreRefusedByName(t *testing.T) {
	l := pooled(t, "warm: 1", "m1")
	l.start("name: cache")
	for pool, why := range map[string]string{
		"name: cache":                                   "already a program or task cache",
		"repository: lab/other":                         "delete ci first",
		"api_url: 'http://127.0.0.1:1'":                 "delete ci first",
		"name: b, credential: OTHER":                    "no such secret",
		"name: b, webhook_secret: OTHER":                "no such secret",
		"name: b, repository: a/b/c":                    "neither OWNER/REPOSITORY",
		"name: b, repository: lab/..":                   "neither OWNER/REPOSITORY",
		"name: b, credential: ghp_abc":                  "never the token itself",
		"name: b, api_url: 'http://git.example'":        "not an https address",
		"name: b, warm: 3, max: 2":                      "more than max",
		"name: b, hours: {'9-17': 1}":                   "not a range",
		"name: b, labels: ['a,b']":                      "not a label",
		"name: b, runner_group: 2":                      "for an organisation",
		"name: b, secrets: [TOKEN]":                     "would give every job",
		"name: b, setup: make":                          "a command of your own",
		"name: " + strings.Repeat("b", 49) + ", max: 1": "up to 48",
	} {
		file, err := spec.Parse("test", poolFile(pool))
		if err == nil {
			err = l.try(&pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}}).Err
		}
		if err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%s: got %v, want %q", pool, err, why)
		}
	}
	l.refused(l.applying("name: ci"), "already a pool ci")
	l.refused(secretIn("k", "TOKEN", ""), "ci uses TOKEN")
}

func TestOnlyAnAdminNamesANewAPI(t *testing.T) {
	w := peopled(t)
	w.do(secretIn("k", "TOKEN", "sealed"))
	const enterprise = "api_url: 'https://git.example/api/v3'"
	for _, step := range []struct {
		user, pool string
		allowed    bool
	}{
		{"alice", "name: a", true},
		{"alice", "name: b, api_url: 'https://api.github.com/'", true},
		{"alice", "name: c, api_url: 'https://api.github.com.example'", false},
		{"alice", "name: c, api_url: 'http://127.0.0.1:1'", false},
		{"alice", "name: c, " + enterprise, false},
		{"ruth", "name: d, " + enterprise, true},
		{"alice", "name: c, api_url: 'https://git.example/other'", false},
		{"alice", "name: c, " + enterprise, true},
		// A pool keeps its address when no admin's has it any more, but passes it on to no other.
		{"alice", "name: d, warm: 1, " + enterprise, true},
		{"alice", "name: c, warm: 1, " + enterprise, true},
		{"alice", "name: e, " + enterprise, false},
	} {
		err := w.writeAs(step.user, w.pooling(step.pool))
		if (err == nil) != step.allowed || err != nil && !strings.Contains(err.Error(), "only an admin") {
			t.Errorf("%s applied %s: %v", step.user, step.pool, err)
		}
	}
}

func TestApplyingAPoolSaysWhatChanged(t *testing.T) {
	l := pooled(t, "warm: 1", "m1")
	result := func(req *pb.ApplyRequest) string { return l.do(req).GetEffects()[0].GetResult() }
	l.takeOver()
	l.same(result(l.pooling("warm: 1")), "unchanged")
	dry := l.pooling("warm: 2")
	dry.DryRun = true
	l.same(result(dry), "updated")
	l.same(result(l.pooling("warm: 2")), "updated")
	l.wantStory("secret.set pool.created leader.elected pool.updated")
}

func TestADeletedPoolStaysUntilItsRunnersAreForgotten(t *testing.T) {
	l := pooled(t, "command: [x]", "m1")
	deleting := &pb.DeleteRequest{Keyspace: "k", Names: []string{"ci"}}
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(updateRunner, "ci-1", &pb.Runner{Id: 7, JobId: 70})
	l.same(l.do(deleting).GetEffects()[0].GetResult(), "closing")
	l.takeOver()
	l.refused(l.pooling("command: [x]"), "is being deleted")
	l.refused(secretIn("k", "TOKEN", ""), "ci uses TOKEN")
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(startRunner, "", &pb.Runner{})), fleet.NotFound)
	l.end(nil, all)
	l.wantRunners("ci-1@m1:running")
	l.end(exit(0), all)
	l.serve(forgetRunner, "ci-1", &pb.Runner{})
	l.has(l.story(), "task.deleted pool.deleted")

	l.do(l.pooling("command: [x]"))
	l.same(l.do(deleting).GetEffects()[0].GetResult(), "deleted")
	l.do(secretIn("k", "TOKEN", ""))
}

func TestWhoMayAskAboutPools(t *testing.T) {
	w := peopled(t)
	w.do(secretIn("k", "TOKEN", "sealed"))
	var applied, started, reach []string
	for _, caller := range append([]string{fleet.WarmPool}, everyCaller...) {
		if w.writeAs(caller, w.pooling("command: [x]")) == nil {
			applied = append(applied, caller)
		}
	}
	for _, caller := range append([]string{fleet.WarmPool}, everyCaller...) {
		if w.writeAs(caller, aboutRunner(startRunner, "", &pb.Runner{})) == nil {
			started = append(started, caller)
		}
		if r, err := w.state.Grants.Reach(caller); err == nil {
			reach = append(reach, fmt.Sprint(r.GetKeyspaces(), r.GetAll()))
		}
	}
	w.same(fmt.Sprint(applied, started), "[admin ruth alice] [warmpool]")
	w.same(strings.Join(reach, ", "), "[admin] true, [ruth] true, [alice k] false, [bob] false")
	w.same(w.state.Doc.Tasks.Get("k.ci-1").GetWork().GetUser(), "alice")
	w.wantCode(w.writeAs("bob", &pb.DeleteRequest{Keyspace: "k", Names: []string{"ci"}}), fleet.Forbidden)
	w.do(&pb.RevokeRequest{Name: "alice"})
	w.wantCode(w.writeAs(fleet.WarmPool, aboutRunner(startRunner, "", &pb.Runner{})), fleet.Forbidden,
		"for a user who was revoked")
}

func TestTheListOfPoolsComesInPages(t *testing.T) {
	l := newLab(t, "m1")
	l.do(secretIn("k", "TOKEN", strings.Repeat("x", definition.MaxSecretBytes)))
	for i := range definition.MaxPools {
		l.do(l.pooling(fmt.Sprint("name: p", i)))
	}
	l.refused(l.pooling("name: more"), "which is the limit")
	listed := fleet.Set{}
	for after, more := "", true; more; more = after != "" {
		page, _ := l.state.Views.Pools(after)
		if len(page.GetPools())*definition.MaxSecretBytes > 512<<10 {
			t.Fatalf("a page of %d pools would not fit a message", len(page.GetPools()))
		}
		for _, entry := range page.GetPools() {
			listed.Add(fleet.PoolID(entry.GetPool()))
		}
		after = page.GetNext()
	}
	l.same(fmt.Sprint(len(listed)), fmt.Sprint(definition.MaxPools))
}
