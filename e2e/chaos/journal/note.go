package journal

import (
	"fmt"
	"strings"
	"time"
)

// What a guest notes.
const (
	// Began has the head that it found.
	Began = "began"
	// Saving has a head that may not have reached the directory, and Saved one that has.
	Saving = "saving"
	Saved  = "saved"
	// Broken means that the journal failed its check, and Crowded that another guest is at work in the directory.
	Broken  = "broken"
	Crowded = "crowded"
)

// Note is a line of the witness file, which all guests share and no fault reaches.
type Note struct {
	What, Name, Member, Directory string
	Attempt                       uint32
	Head
	At time.Time
}

func (n Note) String() string {
	return fmt.Sprint(n.What, " ", n.Name, " ", n.Member, " ", n.Directory, " ", n.Attempt, n.Count, " ", n.Hash, " ",
		n.At.UTC().Format(time.RFC3339Nano))
}

// ParseNotes leaves out a last line that is still being written.
func ParseNotes(text string) (notes []Note, err error) {
	for line := range strings.Lines(text[:strings.LastIndexByte(text, '\n')+1]) {
		var n Note
		var at string
		if _, err = fmt.Sscan(line, &n.What, &n.Name, &n.Member, &n.Directory, &n.Attempt, &n.Count, &n.Hash,
			&at); err == nil {
			n.At, err = time.Parse(time.RFC3339Nano, at)
		}
		if err != nil {
			return nil, fmt.Errorf("the note %q: %w", line, err)
		}
		notes = append(notes, n)
	}
	return notes, nil
}
