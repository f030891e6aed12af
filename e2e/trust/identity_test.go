//go:build linux

package trust

import (
	"strings"
	"syscall"
	"testing"
)

func TestTheNextUserOfANameInheritsNothing(t *testing.T) {
	admin := found(t, 0)
	ann, desk := login(t, admin, "ann"), newHome(t)
	join := []string{"join", invite(admin, "member", "desk"), "--owner", "ann"}
	agent := desk.Serve(join...)
	private := desk.Write("private", "of the owner")
	ann.Run("secret", "set", "TOKEN", "--file", ann.Write("token", "her secret"))
	ann.Run("run", "--no-ship", "--name", "hers", "--", "sh", "-c", `echo her notes | tee "$HOME/notes"`)
	admin.Apply("{kind: account, name: lab, users: [ann]}")
	look := []string{"run", "--no-ship", "--", "sh", "-c", `cat "$HOME/notes" ` + private + "; true"}

	// The member is away meanwhile, and comes back by the command with which it joined.
	agent.End(syscall.SIGTERM)
	contains(t, admin.Run("revoke", "ann"), "--keyspace ann", "desk", "--id ann")
	next := login(t, admin, "ann")
	desk.Serve(join...)
	for _, args := range [][]string{look, {"ps", "--all"}, {"secret", "list"}} {
		seen := next.Run(args...)
		for _, hers := range []string{"her notes", "of the owner", "hers", "TOKEN"} {
			if strings.Contains(seen, hers) {
				breach(t, "the next ann sees %q in %s", hers, seen)
			}
		}
	}
	refuses(t, next, "is not one of", "logs", "hers", "--keyspace", "ann")
	refuses(t, next, "takes orders from nobody else", "reclaim", "desk")
	refuses(t, next, "is in no account", "run", "--no-ship", "--account", "lab", "--", "true")
	contains(t, admin.Run("logs", "hers", "--keyspace", "ann"), "her notes")
	if t.Failed() {
		return
	}

	// From now on the name means her.
	next.Run("login", invite(next, "user", "ann"))
	laptop := newHome(t)
	laptop.Serve("join", invite(admin, "member", "laptop"), "--owner", "ann")
	contains(t, next.Run("lend", "laptop", "--users", "ann"), "ann-2")
	admin.Run("revoke", "ann")
	refuses(t, next, "revoked", "ps")

	ann.Run("login", invite(admin, "user", "ann", "--id", "ann"))
	contains(t, ann.Run(look...), "her notes", "of the owner")
	contains(t, ann.Run("secret", "list")+ann.Run("logs", "hers"), "TOKEN", "her notes")
	ann.Run("reclaim", "desk")
}
