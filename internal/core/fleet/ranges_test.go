package fleet

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestRangesAgreeWithAPlainSet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var ranges Ranges
		var plain [40]bool
		for range rapid.IntRange(0, 20).Draw(t, "changes") {
			first, end, add := rapid.Uint32Range(0, 40).Draw(t, "first"), rapid.Uint32Range(0, 40).Draw(t, "end"),
				rapid.Bool().Draw(t, "add")
			if add {
				ranges = ranges.With(Span(first, end))
			} else {
				ranges = ranges.Without(Span(first, end))
			}
			for i := first; i < end; i++ {
				plain[i] = add
			}
		}
		var want []uint32
		for i, in := range plain {
			if in {
				want = append(want, uint32(i))
			}
			if ranges.Has(uint32(i)) != in {
				t.Fatalf("%v is wrong about %d", ranges, i)
			}
		}
		if !slices.Equal(slices.Collect(ranges.All()), want) || int(ranges.Len()) != len(want) ||
			len(slices.Compact(slices.Clone(ranges))) != len(ranges) {
			t.Fatalf("%v is not %v in its shortest form", ranges, want)
		}
	})
}

func TestParseArray(t *testing.T) {
	for text, want := range map[string]string{
		"1-200%8": "1-200", "7": "7", "0-25:10": "0,10,20", "9, 1-3,2-4": "1-4,9",
		"5-1": "write 1-5", "1-5%0": "at once", "-1": "not a range", "1-5:0": "not a range", "": "not a range",
		"{1..5}": "1-5", "[1-5%2]": "1-5", "1–5": "1-5", "1,2,4": "1-2,4", "1:10": "FIRST-LAST", "1-3,5:2": "FIRST-LAST",
		"0-2000000": "more than 2000000", "0-99999:2": "gaps", "1-4294967296": "not a range",
	} {
		got, _, err := ParseArray(text)
		if err == nil && got.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v and %v, want %s", text, got, err, want)
		}
	}
}

func TestShiftRefusesWhatTheTableLacks(t *testing.T) {
	s := &pb.Subtasks{Pending: Span(0, 2), Succeed: One(2)}
	if Shift(s, One(2), SubSucceed, SubFailed) == nil || Shift(s, One(0), SubPending, SubSucceed) == nil ||
		Shift(s, Span(1, 3), SubPending, SubRunning) == nil {
		t.Errorf("it allowed one, and left %v", s)
	}
}
