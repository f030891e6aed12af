//go:build linux

package runtime

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// withOwnHome gives a runner a HOME that goes with its directory, so that no job leaves files for the next.
func (g *Guest) withOwnHome(ctx context.Context, v reconcile.View, u user) (user, error) {
	u.home = filepath.Join(g.Dir.Path, reconcile.SetupHome)
	if _, err := os.Lstat(u.home); err != nil && len(v.Spec.GetSetup()) > 0 {
		made, err := g.Dir.Member.Setup(ctx, v)
		if err != nil {
			return u, err
		}
		if made != nil {
			if err := copyHome(ctx, filepath.Join(made.Dir, reconcile.SetupHome), u); err != nil {
				return u, fmt.Errorf("could not be given its setup's HOME: %w", err)
			}
		}
	}
	if err := u.makeDir(u.home); err != nil {
		return u, fmt.Errorf("could not be given a HOME: %w", err)
	}
	return u, nil
}

// copyHome leaves the user's HOME whole or absent.
func copyHome(ctx context.Context, from string, u user) error {
	left, err := content.NewTree(from).Scan(ctx, content.ScanOptions{})
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The setup ran under a release that gave it none.
	}
	if err != nil {
		return err
	}
	draft, source, options := u.home+".draft", content.ReaderOf(from, left.Manifest), content.Options{Owner: u.owner}
	if _, err := content.NewTree(draft).Materialize(ctx, left.Manifest, source, options); err != nil {
		return err
	}
	return os.Rename(draft, u.home)
}
