package faults

// state is what a working directory holds: a line of work, up to one of its saves.
// The zero state is an empty directory.
type state struct {
	line  *line
	saves int
}

// line is the work of one run of a guest, which carried on from what it found.
type line struct{ from state }

// includes reports whether nothing of other would be lost by keeping only s.
func (s state) includes(other state) bool {
	for other.line != nil && other.saves == other.line.from.saves {
		other = other.line.from
	}
	for s.line != other.line && s.line != nil {
		s = s.line.from
	}
	return s.line == other.line && s.saves >= other.saves
}
