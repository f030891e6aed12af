package fleet

import (
	"fmt"
	"iter"
	"math"
	"slices"
	"sort"
	"strconv"
	"strings"
)

// Ranges is a set of indexes, as ascending pairs: a first index, then the one after the last.
// Its methods leave it unchanged.
type Ranges []uint32

// Span is the indexes from first up to end, without end.
func Span(first, end uint32) Ranges {
	if first >= end {
		return nil
	}
	return Ranges{first, end}
}

// One is a single index.
func One(index uint32) Ranges { return Ranges{index, index + 1} }

// Len counts the indexes.
func (r Ranges) Len() (n uint32) {
	for i := 0; i+1 < len(r); i += 2 {
		n += r[i+1] - r[i]
	}
	return n
}

// Has reports whether an odd number of bounds lie at or below the index.
func (r Ranges) Has(index uint32) bool {
	return sort.Search(len(r), func(i int) bool { return r[i] > index })%2 == 1
}

// All goes through the indexes in order.
func (r Ranges) All() iter.Seq[uint32] {
	return func(yield func(uint32) bool) {
		for i := 0; i+1 < len(r); i += 2 {
			for index := r[i]; index < r[i+1]; index++ {
				if !yield(index) {
					return
				}
			}
		}
	}
}

// With is the union.
func (r Ranges) With(o Ranges) Ranges { return r.combine(o, func(a, b bool) bool { return a || b }) }

// Without is the difference.
func (r Ranges) Without(o Ranges) Ranges {
	return r.combine(o, func(a, b bool) bool { return a && !b })
}

func (r Ranges) combine(o Ranges, keep func(inR, inO bool) bool) (out Ranges) {
	for i, j := 0, 0; i < len(r) || j < len(o); {
		at := uint32(math.MaxUint32)
		if i < len(r) {
			at = r[i]
		}
		if j < len(o) && o[j] <= at {
			at = o[j]
			j++
		}
		if i < len(r) && r[i] == at {
			i++
		}
		if keep(i%2 == 1, j%2 == 1) != (len(out)%2 == 1) {
			out = append(out, at)
		}
	}
	return out
}

// String is as an array is written, and is cut short after a few stretches.
func (r Ranges) String() string {
	const most = 8
	var parts []string
	for pair := range slices.Chunk(r, 2) {
		switch {
		case len(parts) == most:
			return strings.Join(parts, ",") + ",…"
		case pair[0]+1 == pair[1]:
			parts = append(parts, fmt.Sprint(pair[0]))
		default:
			parts = append(parts, fmt.Sprint(pair[0], "-", pair[1]-1))
		}
	}
	return strings.Join(parts, ",")
}

const (
	// MaxSubtasks bounds one step.
	MaxSubtasks = 2_000_000
	// MaxStretches bounds the separate stretches of an array, and of its failures,
	// so that a task's record fits one message.
	MaxStretches = 10_000
	maxIndex     = 999_999_999
)

// dashes are those of shells and of word processors.
var dashes = strings.NewReplacer("..", "-", "–", "-")

// ParseArray reads indexes such as 1-200, 0-90:10 or 1,5,7-9, and after a % how many may run at once.
func ParseArray(text string) (indexes Ranges, atOnce uint32, err error) {
	var count uint32
	// Slurm lists an array in brackets, and a shell's range has braces.
	list, limit, limited := strings.Cut(dashes.Replace(strings.Trim(text, "[]{} ")), "%")
	if limited {
		if atOnce, err = index(limit); err != nil || atOnce == 0 {
			return nil, 0, fmt.Errorf("%.40q after %% is not how many may run at once; write one such as 1-200%%8", limit)
		}
	}
	for part := range strings.SplitSeq(list, ",") {
		more, err := parseStretch(part)
		if err != nil {
			return nil, 0, err
		}
		// A long list is nearly always in order, and then costs no more than its length.
		if n := len(indexes); n > 0 && more[0] > indexes[n-1] {
			indexes, count = append(indexes, more...), count+more.Len()
		} else {
			indexes = indexes.With(more)
			count = indexes.Len()
		}
		if count > MaxSubtasks {
			return nil, 0, fmt.Errorf("%.40q is more than %d subtasks; have each do several", list, MaxSubtasks)
		}
		if len(indexes) > 2*MaxStretches {
			return nil, 0, fmt.Errorf("%.40q has more than %d gaps; use 0-N, and work the value out from SUBLET_INDEX",
				list, MaxStretches)
		}
	}
	return indexes, atOnce, nil
}

func parseStretch(text string) (indexes Ranges, err error) {
	bounds, by, strided := strings.Cut(text, ":")
	from, to, ranged := strings.Cut(bounds, "-")
	if !ranged {
		to = from
	}
	if !strided {
		by = "1"
	}
	first, errFirst := index(from)
	last, errLast := index(to)
	stride, errStride := index(by)
	switch {
	case strided && !ranged:
		// Python's leaves the end out, and R's does not.
		return nil, fmt.Errorf("%.40q has a colon, which is for a step as in 0-90:10; write FIRST-LAST, as in 1-10", text)
	case errFirst != nil || errLast != nil || errStride != nil || stride == 0:
		return nil, fmt.Errorf("%.40q is not a range of whole numbers from 0 to %d; "+
			"write one such as 1-200, 0-90:10 or 1,5,7", text, maxIndex)
	case last < first:
		return nil, fmt.Errorf("%.40q runs backwards; write %d-%d", text, last, first)
	case stride == 1:
		return Span(first, last+1), nil
	}
	for at := first; at <= last && len(indexes) <= 2*MaxStretches; at += stride {
		indexes = append(indexes, at, at+1)
	}
	return indexes, nil
}

func index(text string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32)
	if err == nil && n > maxIndex {
		err = strconv.ErrRange
	}
	return uint32(n), err
}

// Within is the intersection.
func (r Ranges) Within(o Ranges) Ranges { return r.combine(o, func(a, b bool) bool { return a && b }) }

// ParseSelection splits NAME, NAME/INDEX or NAME/RANGE, such as sweep/3-7,12. indexes is nil for a bare name.
func ParseSelection(text string) (name string, indexes Ranges, err error) {
	name, suffix, ok := strings.Cut(text, "/")
	if !ok {
		return name, nil, nil
	}
	if indexes, atOnce, err := ParseArray(suffix); err == nil && atOnce == 0 {
		return name, indexes, nil
	}
	return "", nil, Refuse(Invalid, "%.80q is neither NAME nor NAME/INDEX; an index is a whole number, "+
		"as in %.63s/0, and several are written as in %.63[2]s/3-7,12", text, name)
}
