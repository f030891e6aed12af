package definition

import (
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/core/fleet"
)

func FuzzTermsAndArrays(f *testing.F) {
	for _, seed := range []string{
		"member=m1", "arch=amd64", "a.b=c", "1-200%8", "0-9:2,20", "name/3", "gpu=a100 and not (rack=1 or rack=2)",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if key, _, err := fleet.ParseTerm(text); err == nil && key == "" {
			t.Errorf("the term %q has no key", text)
		}
		if indexes, _, err := fleet.ParseArray(text); err == nil &&
			(indexes.Len() == 0 || indexes.Len() > fleet.MaxSubtasks || !slices.IsSorted(indexes)) {
			t.Errorf("the array %q is %v", text, indexes)
		}
		// A name becomes part of subjects and paths.
		if fleet.CheckName(text) == nil && strings.ContainsAny(text, "./*> \n\x00") {
			t.Errorf("%q passes for a name", text)
		}
		if c, err := ParseConstraint(text); err != nil && c != nil {
			t.Errorf("the constraint %q is both read and refused", text)
		}
	})
}
