// Package journal is the state that guests keep in a chaos run: records of which each holds the hash of all before it.
// Two journals with the same head are the same, so a record that is lost, altered or written twice cannot go unnoticed.
package journal

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// perFile spreads a journal over files of which all but the last stay as they are.
const perFile = 100

// Head names a journal by its length and its last hash.
type Head struct {
	Count int
	Hash  string
}

// Empty is the head of a journal with no record.
var Empty = Head{0, "-"}

func (h Head) next(data string) Head {
	return Head{h.Count + 1, fmt.Sprintf("%.8x", sha256.Sum256([]byte(h.Hash+data)))}
}

// Journal is open for more records.
type Journal struct {
	Head
	dir string
	// tail is the text of the last file.
	tail string
}

func (j *Journal) file() string { return filepath.Join(j.dir, fmt.Sprint("journal.", j.Count/perFile)) }

// Open reads the journal in a directory, and checks every record.
func Open(dir string) (*Journal, error) {
	j := &Journal{Head: Empty, dir: dir}
	for {
		before := j.Count
		text, err := os.ReadFile(j.file())
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for line := range strings.Lines(string(text)) {
			data, hash, _ := strings.Cut(line, " ")
			if j.Head = j.next(data); hash != j.Hash+"\n" {
				return nil, fmt.Errorf("record %d does not follow from those before it: %q", j.Count, line)
			}
		}
		if j.Count-before < perFile {
			j.tail = string(text)
			return j, nil
		}
	}
}

// Append adds a record that no other journal has, and calls announce with the new head just before that is in place.
// No file of the journal is ever open for writing, so a kill, a snapshot or a full disk leaves it whole.
func (j *Journal) Append(announce func(Head)) error {
	data := rand.Text()
	head, draft := j.next(data), filepath.Join(j.dir, "draft")
	tail := j.tail + data + " " + head.Hash + "\n"
	if err := os.WriteFile(draft, []byte(tail), 0o644); err != nil {
		return err
	}
	announce(head)
	if err := os.Rename(draft, j.file()); err != nil {
		return err
	}
	if j.Head, j.tail = head, tail; j.Count%perFile == 0 {
		j.tail = ""
	}
	return nil
}
