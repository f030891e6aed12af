//go:build linux

package trust

import (
	"strings"
	"testing"
)

func TestAMemberWithoutMountNamespacesTakesNoWorkThatHasSeenAnotherPath(t *testing.T) {
	admin, bare := found(t, 1), agent{without: "namespaces"}
	admin.Apply("{kind: program, name: job, command: [sleep, '600']}")
	admin.AwaitRunning("job", "m1")
	bare.join(t, admin, bare.prepare(t), "box")
	contains(t, admin.Run("doctor", "box"), "it can make no mount namespace")
	refuses(t, admin, "at the path that the work has seen", "move", "job", "box")
	if path := admin.Run("run", "--no-ship", "--on", "box", "--", "pwd"); !strings.Contains(path, "/members/box/") {
		t.Errorf("new work ran at %q", path)
	}
}
