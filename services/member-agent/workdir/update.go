//go:build linux

package workdir

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
)

// Newly shipped code goes into a directory that holds the only copy of some state, so it is done in two parts. Stage
// fetches all that is needed and touches nothing. Apply needs no bus, can be repeated, and once begun is to be finished
// before anything else happens, whatever the orders have become.

const notUpdated = "could not be given its newly shipped files"

func staged(d *Dir, name string) string { return filepath.Join(d.Path, "shipment", name) }

// appliedFile holds the manifest of the last shipment that was applied.
func appliedFile(d *Dir) string { return filepath.Join(d.Path, "laid") }

// Stage fetches the spec's shipment.
func (d *Dir) Stage(ctx context.Context, j Job) (err error) {
	defer func() {
		if err != nil {
			err = failed(notUpdated, errors.Join(err, d.Unstage()))
		}
	}()
	d.Say(waitsForStore)
	// Without the earlier shipment, every file that differs from the new one counts as the guest's own. The store
	// refuses it after an update that the leader never heard the end of, but then it is still here.
	before, err := content.ReadManifest(appliedFile(d))
	if applied, errApplied := content.Encode(before); err != nil || errApplied != nil || applied.ID != j.Shipped() {
		before, err = d.Member.stored(ctx, j, j.Shipped())
	}
	if err != nil && !errors.Is(err, content.ErrGone) && fleet.CodeOf(err) != fleet.Forbidden {
		return err
	}
	store := d.Member.Store(j, j.Spec.GetShip(), 0)
	after, errAfter := fetch(ctx, store)
	// The scan is what lets unchanged files be copied from the directory, and not fetched.
	_, errScan := d.Scan(ctx, j, content.ScanOptions{})
	if err := cmp.Or(errAfter, errScan, os.MkdirAll(staged(d, ""), 0o700)); err != nil {
		return err
	}
	tree := content.NewTree(staged(d, "files"))
	if _, err := d.fill(ctx, j, tree, Files{Manifest: cmp.Or(after, content.Empty(0)), From: store}, nil); err != nil {
		return err
	}
	// Apply writes the files again, and must not run out of disk.
	return errors.Join(d.Member.Disk.Room(content.Bytes(after)), tree.Flush(),
		content.WriteManifest(staged(d, "before"), before), content.WriteManifest(staged(d, "after"), after))
}

// Apply lays the staged shipment in, and returns some of the names that it has left as the guest made them. It works
// from a scan made just now, so that the guest's own files match what is asked for and are left alone.
func (d *Dir) Apply(ctx context.Context) (kept []string, err error) {
	ctx = context.WithoutCancel(ctx)
	before, errBefore := content.ReadManifest(staged(d, "before"))
	after, errAfter := content.ReadManifest(staged(d, "after"))
	working, err := d.Tree.Scan(ctx, content.ScanOptions{})
	if err := errors.Join(errBefore, errAfter, err); err != nil {
		return nil, failed(notUpdated, err)
	}
	merged, kept := content.Overlay(working.Manifest, before, after)
	if _, err = d.Tree.Materialize(ctx, merged, content.ReaderOf(staged(d, "files"), after),
		content.Options{}); err == nil {
		err = errors.Join(d.Tree.Flush(), content.WriteManifest(appliedFile(d), after))
	}
	kept = kept[:min(len(kept), definition.MaxKeptFiles)]
	for i, name := range kept {
		kept[i] = strings.ToValidUTF8(name[:min(len(name), definition.MaxKeptBytes)], "?")
	}
	return kept, failed(notUpdated, err)
}

// Unstage follows Apply, once the record says that it is finished.
func (d *Dir) Unstage() error { return content.RemoveAll(staged(d, "")) }
