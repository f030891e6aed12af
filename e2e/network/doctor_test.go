//go:build linux

package network

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// verdicts runs doctor, and returns each finding as MEMBER/CHECK=VERDICT.
func (m *machine) verdicts(wantCode int, args ...string) string {
	m.t.Helper()
	stdout, stderr, code := m.exec(append(words(harness.Sublet(), "doctor", "--json"), args...)...)
	var findings []struct{ Member, Check, Verdict, Detail, Fix string }
	if err := json.Unmarshal([]byte(stdout), &findings); err != nil || code != wantCode {
		m.t.Fatalf("doctor exited with %d (%v):\n%s%s", code, err, stdout, stderr)
	}
	var all []string
	for _, f := range findings {
		if all = append(all, f.Member+"/"+f.Check+"="+f.Verdict); f.Detail == "" || (f.Verdict == "ok") != (f.Fix == "") {
			m.t.Errorf("every finding needs a detail, and all but the good ones a fix: %+v", f)
		}
	}
	return strings.Join(all, " ")
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	newMachine(t).says(1, words("doctor"), "no fleet is running", "fix: start one")
	admin, up := found(t)
	contains(t, admin.verdicts(0), "/members=warn")
	m1, _ := admin.addMember("m1")
	_, agent := admin.addMember("m2")
	admin.Await("a sample", func() bool { return admin.member("m1").GetLoad() != nil })

	// How the rest turn out depends on this machine.
	own := words("/bus=ok", "/leader=ok", "m1/connectivity=", "m1/version=ok", "m1/psi=", "m1/disk=", "m1/cgroups=",
		"m1/confinement=")
	contains(t, admin.verdicts(0), append(own, "/metrics=ok", "/registrar=ok", "/stores=ok", "m2/connectivity=")...)
	contains(t, admin.addUser("alice").verdicts(0), append(own, "/metrics=ok", "/registrar=ok", "/stores=ok")...)
	contains(t, m1.verdicts(0), own...)
	admin.says(1, words("doctor", "m3"), `no member "m3"`, "m1")

	agent.Kill()
	admin.awaitDown("m2")
	contains(t, admin.verdicts(1, "m2"), "m2/connectivity=fail")
	admin.says(1, words("doctor"), "fix: start `sublet serve agent` on m2", "1 check failed")
	if only := admin.verdicts(0, "m1"); strings.Contains(only, "m2/") {
		t.Errorf("asked about m1, it found %s", only)
	}

	up.Kill()
	contains(t, m1.verdicts(1), "/bus=fail")
	admin.says(1, words("doctor"), "fix: start one with `sublet up`")
	admin.serve("serve", "bus")
	contains(t, admin.verdicts(1), "/bus=ok", "/leader=fail")
}
