package main

import (
	"testing"

	"github.com/sublet/sublet/e2e/overlay"
)

func TestEveryBugStillHasItsPlace(t *testing.T) {
	t.Chdir("../..")
	for _, bug := range bugs {
		if _, err := overlay.Write(t.TempDir(), []overlay.Edit{bug.edit}); err != nil {
			t.Errorf("%s: %v", bug.name, err)
		}
	}
}
