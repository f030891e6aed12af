//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Newly shipped code goes into a directory that holds the only copy of some state, so it is done in two parts.
// The first fetches all that is needed and touches nothing. The second needs no bus, can be repeated,
// and once begun is finished before anything else happens, whatever the orders have become.

func (w *worker) staged(name string) string { return filepath.Join(w.dir, "shipment", name) }

// laid holds the manifest of the last shipment that was laid in.
func (w *worker) laid() string { return filepath.Join(w.dir, "laid") }

func overlayFailed(err error) error {
	return fmt.Errorf("could not be given its newly shipped files: %w", err)
}

// overlay is the first part.
func (w *worker) overlay(ctx context.Context, v view) error {
	w.say(waitsForStore)
	if err := w.stage(ctx, v); err != nil {
		return overlayFailed(errors.Join(err, content.RemoveAll(w.staged(""))))
	}
	return w.amend(func(r *pb.DirectoryRecord) {
		r.Laying, r.Shipped, r.SetUpFor, r.KeptFiles = true, v.spec.GetShip(), "", nil
	})
}

func (w *worker) stage(ctx context.Context, v view) error {
	// Without the earlier shipment, every file that differs from the new one counts as the guest's own. The store
	// refuses it after an update that the leader never heard the end of, but then it is still here.
	before, err := readManifest(w.laid())
	if laid, errLaid := content.Encode(before); err != nil || errLaid != nil || laid.ID != v.shipped() {
		before, err = w.stored(ctx, v.shipped())
	}
	if err != nil && !errors.Is(err, content.ErrGone) && fleet.CodeOf(err) != fleet.Forbidden {
		return err
	}
	id := v.spec.GetShip()
	after, err := w.stored(ctx, id)
	if err != nil {
		return err
	}
	// The scan is what lets unchanged files be copied from the directory, and not fetched.
	if _, err := w.tree.Scan(ctx, content.ScanOptions{}); err != nil {
		return err
	}
	held := content.FirstOf(w.tree.Read, w.held(v.order.GetKeyspace()))
	opts := content.SyncOptions{Room: w.room, Local: func(hash content.Hash) []byte {
		w.otherWork.Add(1)
		return held(hash)
	}}
	if err := os.MkdirAll(w.staged(""), 0o700); err != nil {
		return err
	}
	files := content.NewTree(w.staged("files"))
	if _, err := files.Sync(ctx, cmp.Or(after, content.Empty(0)), w.holder(fleet.Store, id), opts); err != nil {
		return err
	}
	// The second part writes the files again, and must not run out of disk.
	return errors.Join(w.room(content.Bytes(after)), files.Flush(), writeManifest(w.staged("before"), before), writeManifest(w.staged("after"), after))
}

// finishOverlay is the second part.
func (w *worker) finishOverlay(ctx context.Context) error {
	kept, err := w.layIn(context.WithoutCancel(ctx))
	if err != nil {
		return overlayFailed(err)
	}
	kept = kept[:min(len(kept), fleet.MaxKeptFiles)]
	for i, name := range kept {
		kept[i] = strings.ToValidUTF8(name[:min(len(name), fleet.MaxKeptBytes)], "?")
	}
	if err := w.amend(func(r *pb.DirectoryRecord) { r.Laying, r.KeptFiles = false, kept }); err != nil {
		return err
	}
	return content.RemoveAll(w.staged(""))
}

// layIn works from a scan made just now, so that the guest's own files match what is asked for and are left alone.
func (w *worker) layIn(ctx context.Context) (kept []string, err error) {
	before, errBefore := readManifest(w.staged("before"))
	after, errAfter := readManifest(w.staged("after"))
	working, err := w.tree.Scan(ctx, content.ScanOptions{})
	if err := errors.Join(errBefore, errAfter, err); err != nil {
		return nil, err
	}
	merged, kept := content.Overlay(working.Manifest, before, after)
	if _, err := w.tree.Sync(ctx, merged, content.ReaderOf(w.staged("files"), after), content.SyncOptions{}); err != nil {
		return nil, err
	}
	return kept, errors.Join(w.tree.Flush(), writeManifest(w.laid(), after))
}

// lastTry is what a retried subtask had made. If it ran on another shipment, nothing of that is laid over the new base.
func (w *worker) lastTry(ctx context.Context, id string, ranOn *string, base *pb.Manifest) (*pb.Manifest, error) {
	last, err := w.stored(ctx, id)
	if last == nil || err != nil || ranOn == nil {
		return last, err
	}
	before, err := w.stored(ctx, *ranOn)
	return content.Outlasting(last, before, base), err
}

func writeManifest(path string, manifest *pb.Manifest) error {
	raw, err := proto.Marshal(manifest)
	if err != nil {
		return err
	}
	return home.WriteFile(path, raw)
}

func readManifest(path string) (*pb.Manifest, error) {
	manifest := &pb.Manifest{}
	raw, err := os.ReadFile(path)
	return manifest, errors.Join(err, proto.Unmarshal(raw, manifest))
}
