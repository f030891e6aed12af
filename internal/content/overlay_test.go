package content

import (
	"slices"
	"strings"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// manifestOf takes files as NAME=CONTENT.
func manifestOf(t *testing.T, files ...string) *pb.Manifest {
	p := newPair(t, t.TempDir())
	for _, file := range files {
		name, content, _ := strings.Cut(file, "=")
		p.write(name, []byte(content))
	}
	return p.scan(ScanOptions{}).Manifest
}

func wantFiles(t *testing.T, got *pb.Manifest, files ...string) {
	t.Helper()
	have, errHave := Digest(got)
	want, errWant := Digest(manifestOf(t, files...))
	if must(t, Check(got), errHave, errWant); have != want {
		t.Errorf("it holds %q, want %q", Names(got), files)
	}
}

func TestOverlayTouchesOnlyWhatTheShipmentsDifferIn(t *testing.T) {
	got, kept := Overlay(
		manifestOf(t, "code=1", "data=mine", "state=s", "gone/a=1", "edited=mine", "used/a=1", "used/out=o"),
		manifestOf(t, "code=1", "data=seed", "gone/a=1", "edited=1", "used/a=1", "lib/old=1"),
		manifestOf(t, "code=2", "data=seed", "lib/old=1", "lib/new=2"),
	)
	if wantFiles(t, got, "code=2", "data=mine", "state=s", "edited=mine", "used/out=o", "lib/new=2"); len(kept) > 0 {
		t.Errorf("it tells of %q", kept)
	}
}

func TestOverlayPutsTheShippedVersionBesideWhatTheGuestChanged(t *testing.T) {
	before := manifestOf(t, "db=seed", "both=1", "lib/a=1", "pkg/a=1", "taken=2")
	after := manifestOf(t, "db=seed2", "both=2", "lib/a=2", "pkg=2", "taken=3", "made=2", "logs=2")
	got := manifestOf(t, "db=rows", "both=2", "lib=mine", "pkg/a=1", "taken=2", "taken.sublet-new=2", "made=mine",
		"logs/1=mine")
	// An agent that is cut short does it again.
	for range 2 {
		var kept []string
		got, kept = Overlay(got, before, after)
		wantFiles(t, got, "db=rows", "db.sublet-new=seed2", "both=2", "lib=mine", "lib.sublet-new/a=2", "pkg=2",
			"taken=3",
			"made=mine", "made.sublet-new=2", "logs/1=mine", "logs.sublet-new=2")
		if !slices.Equal(kept, []string{"db", "lib", "logs", "made"}) {
			t.Errorf("it tells of %q", kept)
		}
	}
}

func TestNoOldCodeOutlastsANewShipment(t *testing.T) {
	before := manifestOf(t, "code=1", "gone=1", "config=1", "notes=1")
	output := manifestOf(t, "code=1", "gone=1", "config=mine", "notes=mine", "out/ckpt=20", "made=mine")
	after := manifestOf(t, "code=2", "config=2", "notes=1", "out/ckpt=10", "made=2")
	list(after)["out/ckpt"].ModifiedNs = 0
	wantFiles(t, Outlasting(output, before, after), "notes=mine", "out/ckpt=20")
}

func TestEditedLeavesOutWhatWasBroughtBack(t *testing.T) {
	got := Edited(
		manifestOf(t, "code=1", "gone=1", "log=", "config=1", "same=1"),
		manifestOf(t, "code=2", "lib/new=2", "log=a", "config=2", "same=1", "ckpt=10"),
		manifestOf(t, "log=a", "config=mine", "ckpt=20"),
	)
	if !slices.Equal(got, []string{"code", "config", "gone", "lib/new"}) {
		t.Errorf("it lists %q", got)
	}
}
