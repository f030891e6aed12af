package faults

// state is what a working directory holds: so many steps of a line of work. The zero state is an empty directory.
type state struct {
	line  *line
	steps int
}

// line is the work of one run of a guest, which carried on from what it found.
type line struct{ from state }

// includes reports whether nothing of other would be lost by keeping only s.
func (s state) includes(other state) bool {
	for other.line != nil && other.steps == other.line.from.steps {
		other = other.line.from
	}
	for s.line != other.line && s.line != nil {
		s = s.line.from
	}
	return s.line == other.line && s.steps >= other.steps
}
