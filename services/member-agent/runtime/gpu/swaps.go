package gpu

import "slices"

// Swaps pairs every card of the machine that a process was taken off with one of this machine, since the driver refuses
// a mapping that leaves any out. The cards that it had go to those that it has, in order. Of the others, each that is
// still among the others keeps its place. It returns nil if nothing has changed.
func Swaps(had, othersBefore, has, others []string) (swaps []Swap) {
	if slices.Equal(had, has) {
		return nil
	}
	for i := range min(len(had), len(has)) {
		swaps = append(swaps, Swap{had[i], has[i]})
	}
	stays := func(card string) bool { return slices.Contains(othersBefore, card) }
	free := slices.DeleteFunc(slices.Clone(others), stays)
	for _, card := range othersBefore {
		if slices.Contains(others, card) {
			swaps = append(swaps, Swap{card, card})
		} else if len(free) > 0 {
			swaps, free = append(swaps, Swap{card, free[0]}), free[1:]
		}
	}
	return swaps
}
