//go:build linux

package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestNatsCLIReadsTheFleet(t *testing.T) {
	need(t, "nats", "`make tools` installs it")
	f := calmFleet(t, 1)
	f.Apply(counter)
	f.AwaitRunning("counter", "m1")
	shell := func(script string) (string, error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", `eval "$("$0" env)"; `+script, harness.Sublet())
		cmd.Env = append(os.Environ(), "SUBLET_HOME="+f.Home, "HOME="+f.Dir, "XDG_CONFIG_HOME="+f.Dir)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	for script, field := range map[string]string{
		"nats kv get fleet head --raw":                      "epoch",
		"nats kv get fleet placement.admin.counter.0 --raw": "member",
		"nats sub 'sublet.beat.>' --count 1 --raw":          "number",
		"nats sub 'sublet.sample.>' --count 1 --raw":        "memory_total_bytes",
		"nats request sublet.api.admin.status '' --raw":     "leader",
	} {
		output, err := shell(script)
		var fields map[string]any
		if err != nil || json.Unmarshal([]byte(output), &fields) != nil || fields[field] == nil {
			t.Errorf("%s: %v; want JSON with %s, got:\n%s", script, err, field, output)
		}
	}
	output, err := shell("nats micro ls && nats micro info sublet-leader")
	f.Must(err)
	contains(t, output, "sublet-leader", "sublet-metrics", "sublet.api.*.apply")

	if output, err := shell("unset NATS_CREDS; nats kv ls fleet"); err == nil ||
		!strings.Contains(output, "Authorization Violation") {
		t.Errorf("without credentials: %v\n%s", err, output)
	}
}
