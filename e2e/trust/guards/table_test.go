package main

import (
	"testing"

	"github.com/sublet/sublet/e2e/overlay"
)

func TestEveryGuardStillHasItsPlace(t *testing.T) {
	t.Chdir("../../..")
	for _, g := range guards {
		// Each is tried alone, so that one which is out of date does not hide the next.
		for _, edit := range g.edits {
			if _, err := overlay.Write(t.TempDir(), []overlay.Edit{edit}); err != nil {
				t.Errorf("%s: %v", g.name, err)
			}
		}
	}
}
