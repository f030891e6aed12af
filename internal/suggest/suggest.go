// Package suggest finishes an error about an unknown name with the nearest known one.
package suggest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

const (
	maxListed = 24
	// Distance costs the product of the lengths, and nothing this long is a slip of the finger.
	maxCompared = 128
)

// Nearest returns the known name closest to name, or "" if none is close.
func Nearest(name string, known []string) string {
	if len(name) > maxCompared {
		return ""
	}
	name = strings.ToLower(name)
	best, bestDistance := "", min(max(1, len(name)/3), 2, len(name)-1)+1
	for _, candidate := range slices.Sorted(slices.Values(known)) {
		lower := strings.ToLower(candidate)
		distance := levenshtein.ComputeDistance(name, lower)
		// An abbreviation, or two letters swapped, is one slip.
		if len(name) >= 3 && strings.HasPrefix(lower, name) || distance == 2 && letters(lower) == letters(name) {
			distance = min(distance, 1)
		}
		if distance < bestDistance {
			best, bestDistance = candidate, distance
		}
	}
	return best
}

func letters(text string) string { return string(slices.Sorted(slices.Values([]byte(text)))) }

// Hint says `did you mean "x"?`, or lists what is known. plural names the kind of thing.
func Hint(name, plural string, known []string) string {
	if near := Nearest(name, known); near != "" {
		return fmt.Sprintf("did you mean %q?", near)
	}
	return List(plural, known)
}

// List says which names are known.
func List(plural string, known []string) string {
	if len(known) == 0 {
		return "there are no " + plural
	}
	names := slices.Sorted(slices.Values(known))
	if len(names) > maxListed {
		names = append(names[:maxListed], "…")
	}
	return fmt.Sprintf("known %s: %s", plural, strings.Join(names, ", "))
}
