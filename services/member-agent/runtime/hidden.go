//go:build linux

package runtime

import (
	"context"
	"slices"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/private"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// hiddenFrom lists what a user's sandbox covers. A guest with no uid of its own has the owner's, so it must also be
// kept from the private files in the system's directories.
func (g *Guest) hiddenFrom(ctx context.Context, u user) ([]string, error) {
	if u.confinement == nil || u.confinement.GetUids() {
		return g.Users.Private, nil
	}
	scope := private.Scope{Trees: sandbox.SystemTrees(), Except: sandbox.Shared(u.confinement)}
	for _, dir := range g.Users.Private {
		scope.Except = append(scope.Except, home.Resolve(dir))
	}
	waited := false
	found, err := g.privateFiles.Find(ctx, scope, g.Users.Log, func() {
		waited = true
		g.Say("waits while its member looks for private files to hide from it")
	})
	if waited {
		g.Say("")
	}
	return slices.Concat(g.Users.Private, found), err
}

// awaitHidden waits for the first search for private files, which takes seconds.
func (g *Guest) awaitHidden(ctx context.Context, v reconcile.View) error {
	if g.Users.Confinement.GetUids() {
		return nil
	}
	u, err := g.Users.of(v.Spec)
	if err == nil {
		_, err = g.hiddenFrom(ctx, u)
	}
	return err
}
