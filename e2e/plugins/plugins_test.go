//go:build linux

// Package plugins tests a site's own priority plugins: rules from the command line, and the example program.
package plugins

import (
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func refused(t *testing.T, f *harness.Fleet, want string, args ...string) {
	t.Helper()
	if _, stderr, code := f.Try(args...); code == 0 || !strings.Contains(stderr, want) {
		t.Errorf("sublet %s exits with %d, and does not say %q:\n%s", strings.Join(args, " "), code, want, stderr)
	}
}

func TestRulesAndTheirDataOutliveTheFleet(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(0)
	ann := f.User("ann")
	rules := f.Write("rules.yaml", `name: site
refuse: {when: hours > 10, why: it is too long}
depend:
  - name: audit
    when: data[?user].orValue(false)
    why: its user is being audited
`)
	refused(t, ann, "only an admin may", "plugin", "load", rules)
	refused(t, f, "wrong.yaml:3: precedence: at character 1", "plugin", "load",
		f.Write("wrong.yaml", "name: site\n\nprecedence: gpu\n"))
	_, example, _ := strings.Cut(f.Run("plugin", "load", "--help"), "<<'END'\n")
	example, _, _ = strings.Cut(example, "  END")
	f.Run("plugin", "load", f.Write("example.yaml", example))
	f.Run("plugin", "remove", "house-rules")
	f.Run("plugin", "load", rules)
	f.Run("plugin", "push", "site", f.Write("data.yaml", "ann: true"))
	refused(t, ann, "the site plugin refuses it: it is too long", "run", "--no-ship", "--time", "11h", "--", "true")
	ann.Run("run", "--name", "t", "--detach", "--no-ship", "--", "true")
	ann.AwaitOutput(`t is in the stage depend`, "events")

	up.End(syscall.SIGTERM)
	f.Up(0)
	ann.AwaitOutput(`audit \(site plugin\): its user is being audited`, "why", "t")
	ann.AwaitOutput(`site +rules +active +1 `, "plugin", "list")
	f.AwaitOutput(`"ann": true`, "plugin", "query", "site", "--json")
	f.Run("plugin", "remove", "site")
	ann.AwaitOutput(`t is in the stage sched`, "events")
}

func TestTheExampleProgramCapsGPUHours(t *testing.T) {
	t.Parallel()
	f, binary := harness.New(t), filepath.Join(t.TempDir(), "gpucap")
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-o", binary,
		"github.com/sublet/sublet/examples/plugins/gpucap").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	// With no member, a task may ask for a GPU, and waits.
	f.Up(0)
	program := f.Start(binary, "-hours", "2")
	f.AwaitOutput(`gpucap +program +active`, "plugin", "list")
	f.Run("run", "--name", "short", "--detach", "--no-ship", "--gpus", "1", "--time", "1h", "--", "true")
	f.AwaitOutput(`short +admin +sched .*gpucap 0.00`, "queue")
	f.Try("run", "--name", "long", "--detach", "--no-ship", "--gpus", "1", "--time", "3h", "--", "true")
	f.AwaitOutput(`it asks for 3 GPU hours, and admin has 2 a week`, "why", "long")

	f.Try("plugin", "push", "gpucap", f.Write("wrong.yaml", "admin: many"))
	f.AwaitOutput(`"data": null`, "plugin", "query", "gpucap", "--json")
	f.Run("plugin", "push", "gpucap", f.Write("caps.yaml", "admin: 0"))
	f.AwaitOutput(`short +admin +depend .*admin has used this week's 0 GPU hours`, "queue")

	f.Run("plugin", "remove", "gpucap")
	f.AwaitOutput(`short +admin +sched`, "queue")
	if code := program.Wait(); code != 1 || !strings.Contains(program.Output(), "an admin has removed the plugin") {
		t.Errorf("it exits with %d:\n%s", code, program.Output())
	}
}
